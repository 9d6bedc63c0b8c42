# What the InternVL 2.5 recipes share. Name a ViT and an LLM over it for a model of your own.
#
# Stage 1 trains the projector on the pre-training mix. Stage 2 trains everything on the fine-tuning mix.
# Both use AdamW with a cosine decay, ChatML, the square-averaged loss and 512 packs a step.
data:
  max_tiles: 12
  pack_tokens: 16384
  pack_tiles: 48
train:
  loss_average: square
  weight_decay: 0.05
engine:
  zero_stage: 1 # under the deepspeed launcher; torchrun picks DDP or FSDP2
stages:
  - {name: stage1, train: {stage: 1, learning_rate: 2e-4}}
  - {name: stage2, train: {stage: 2, learning_rate: 4e-5, drop_path: 0.1}}
