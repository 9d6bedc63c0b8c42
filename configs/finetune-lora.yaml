# Fine-tunes a released model on your data by LoRA on its LLM, for one epoch. Nothing else trains.
#
#   internvl-train train finetune-lora data.sources=meta.json [model.path=OpenGVLab/InternVL2_5-8B]
#
# The run writes a small adapter/, and model/ with the adapter merged in.
base: finetune
output_dir: runs/finetune-lora
train:
  llm_lora_rank: 16
  freeze: [vision, projector]
