# InternVL 2.5 8B: InternViT-300M and internlm2_5-7b-chat, stages 1, 1.5 and 2.
#
#   internvl-train train internvl2_5-8b data.sources=pretraining.json stages.stage2.data.sources=finetuning.json
#
# Stage 2 has the recipe's length, whatever the data. stages.stage2.train.max_steps=null makes it one epoch.
base: internvl2_5
output_dir: runs/internvl2_5-8b
model:
  vision: OpenGVLab/InternViT-300M-448px
  llm: internlm/internlm2_5-7b-chat
stages:
  - {name: stage1}
  - {name: stage1.5, train: {stage: 1.5, learning_rate: 1e-5, drop_path: 0.1}}
  - {name: stage2, train: {max_steps: 5500}}
