# InternVL 2.5 26B: InternViT-6B and internlm2_5-20b-chat, stages 1, 1.5 and 2.
#
#   internvl-train train internvl2_5-26b data.sources=pretraining.json stages.stage2.data.sources=finetuning.json
#
# Stage 2 has the recipe's length, whatever the data. stages.stage2.train.max_steps=null makes it one epoch.
base: internvl2_5
output_dir: runs/internvl2_5-26b
model:
  vision: OpenGVLab/InternViT-6B-448px-V1-5
  llm: internlm/internlm2_5-20b-chat
engine:
  zero_stage: 3
stages:
  - {name: stage1}
  - {name: stage1.5, train: {stage: 1.5, learning_rate: 1e-5, drop_path: 0.4}}
  - {name: stage2, train: {max_steps: 5500, learning_rate: 2e-5, drop_path: 0.4}}
