# Distils InternViT-6B into InternViT-300M, which then goes on into stage 1 beside Qwen2.5-0.5B-Instruct.
#
#   internvl-train train distill-6b-to-300m data.sources=pretraining.json [stages.distill.data.sources=images/]
#
# Distillation reads only the pictures. The InternVL report gives its loss, and no other setting of it.
output_dir: runs/distill-6b-to-300m
model:
  vision: OpenGVLab/InternViT-300M-448px
  llm: Qwen/Qwen2.5-0.5B-Instruct
engine:
  zero_stage: 1 # under the deepspeed launcher; torchrun picks DDP or FSDP2
stages:
  - name: distill
    train: {objective: distill, teacher: OpenGVLab/InternViT-6B-448px-V2_5, packs_per_step: 64}
  - name: stage1
    train: {stage: 1}
