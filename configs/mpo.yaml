# Mixed preference optimization (MPO) of a released model on your pairs, for one epoch.
#
#   internvl-train train mpo data.sources=pairs/meta.json [model.path=runs/finetune/model]
#
# Every part trains at 1e-6, as in InternVL 2.5. `internvl-train pairs` makes such data, and train.objective=dpo is DPO.
output_dir: runs/mpo
model:
  path: OpenGVLab/InternVL2_5-1B
data:
  max_tiles: 12
  pack_tokens: 8192
train:
  objective: mpo
