# The demo's config. Copy it, point `sources` at your own meta file, and run: internvl-train train COPY.yaml
output_dir: $output_dir
model:
  vision: facebook/dinov2-small
  llm: HuggingFaceTB/SmolLM2-135M-Instruct
  tile_size: 56 # 4 tokens a tile, to suit a CPU; InternVL uses 448
data:
  sources: $sources
  max_tiles: 2
  pack_tokens: 128
  pack_tiles: 12
  workers: 1
train:
  packs_per_step: 1
  drop_path: 0 # the recipe's 0.1 only adds noise to a run this short
stages:
  - name: stage1 # the projector learns to show the LLM what the ViT sees
    train: {stage: 1, max_steps: 110, learning_rate: 1e-3}
  - name: stage1.5 # the ViT joins in
    train: {stage: 1.5, max_steps: 8, learning_rate: 1e-6}
  - name: stage2 # everything trains
    train: {stage: 2, max_steps: 8, learning_rate: 1e-6}
