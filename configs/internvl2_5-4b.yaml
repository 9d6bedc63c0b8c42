# InternVL 2.5 4B: InternViT-300M and Qwen2.5-3B-Instruct, stages 1 and 2.
#
#   internvl-train train internvl2_5-4b data.sources=pretraining.json stages.stage2.data.sources=finetuning.json
#
# Stage 2 has the recipe's length, whatever the data. stages.stage2.train.max_steps=null makes it one epoch.
base: internvl2_5
output_dir: runs/internvl2_5-4b
model:
  vision: OpenGVLab/InternViT-300M-448px-V2_5
  llm: Qwen/Qwen2.5-3B-Instruct
train:
  weight_decay: 0.01
stages:
  - {name: stage2, train: {max_steps: 11000}}
