# InternVL 2.5 38B MPO: the preference stage, on the released model or on the one that your stage 2 saved.
#
#   internvl-train train internvl2_5-38b-mpo data.sources=pairs.json [model.path=runs/internvl2_5-38b/stage2/model]
base: mpo
output_dir: runs/internvl2_5-38b-mpo
model:
  path: OpenGVLab/InternVL2_5-38B
train:
  samples_per_step: 256
engine:
  zero_stage: 3 # under the deepspeed launcher; torchrun picks DDP or FSDP2
