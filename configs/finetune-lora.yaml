# Fine-tunes a released model on your data by LoRA on its LLM, for one epoch.
#
#   internvl-train train finetune-lora data.sources=labels.csv [model.path=OpenGVLab/InternVL2_5-8B]
#
# The run writes a small adapter/, and model/ with the adapter merged in unless train.merge_lora=false.
base: finetune
output_dir: runs/finetune-lora
train:
  llm_lora_rank: 16
  freeze: [vision, projector]
