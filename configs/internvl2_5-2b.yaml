# InternVL 2.5 2B: InternViT-300M and internlm2_5-1_8b-chat, stages 1 and 2.
#
#   internvl-train train internvl2_5-2b data.sources=pretraining.json stages.stage2.data.sources=finetuning.json
#
# Stage 2 has the recipe's length, whatever the data. stages.stage2.train.max_steps=null makes it one epoch.
base: internvl2_5
output_dir: runs/internvl2_5-2b
model:
  vision: OpenGVLab/InternViT-300M-448px-V2_5
  llm: internlm/internlm2_5-1_8b-chat
train:
  weight_decay: 0.01
stages:
  - {name: stage2, train: {max_steps: 22000}}
