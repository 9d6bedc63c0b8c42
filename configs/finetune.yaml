# Fine-tunes a released model on your data: the projector and the LLM train, for one epoch.
#
#   internvl-train train finetune data.sources=meta.json [model.path=OpenGVLab/InternVL2_5-8B]
#
# train.freeze=null trains the ViT too, which helps on images unlike photos and documents.
output_dir: runs/finetune
model:
  path: OpenGVLab/InternVL2_5-1B
data:
  max_tiles: 6
train:
  stage: 2
  freeze: [vision]
