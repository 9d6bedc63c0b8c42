# InternVL 2.5 78B: InternViT-6B and Qwen2.5-72B-Instruct, stages 1 and 2.
#
#   internvl-train train internvl2_5-78b data.sources=pretraining.json stages.stage2.data.sources=finetuning.json
#
# Stage 2 has the recipe's length, whatever the data. stages.stage2.train.max_steps=null makes it one epoch.
base: internvl2_5
output_dir: runs/internvl2_5-78b
model:
  vision: OpenGVLab/InternViT-6B-448px-V2_5
  llm: Qwen/Qwen2.5-72B-Instruct
engine:
  zero_stage: 3
stages:
  - {name: stage2, train: {max_steps: 5500, learning_rate: 2e-5, drop_path: 0.4}}
