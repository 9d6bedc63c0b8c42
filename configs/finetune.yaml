# Fine-tunes a released model on your data: the projector and the LLM train, for one epoch.
#
#   internvl-train train finetune data.sources=labels.csv [model.path=OpenGVLab/InternVL2_5-8B]
#
# data.validation=0.05 holds out a twentieth, and keeps the best checkpoint as best/.
# train.freeze=null trains the ViT too, which helps on images unlike photos and documents.
output_dir: runs/finetune
model:
  path: OpenGVLab/InternVL2_5-1B
data:
  max_tiles: 6
train:
  stage: 2
  freeze: [vision]
  samples_per_step: auto # 96, and fewer for small data
  save_steps: 0.1 # ten times a run, each with a validation if there is data for one
