# The demo's config. Copy it, point `sources` at your own meta file, and run: internvl-train train COPY.yaml
output_dir: $output_dir
model:
  vision: facebook/dinov2-small
  llm: HuggingFaceTB/SmolLM2-135M-Instruct
  tile_size: 84 # 9 tokens a tile, to suit a CPU; InternVL uses 448
data:
  sources: $sources
  max_tiles: 2
  pack_tokens: 256
  pack_tiles: 12
  workers: 1
train:
  packs_per_step: 1
stages:
  - name: stage1 # the projector learns to show the LLM what the ViT sees
    train: {stage: 1, max_steps: 80, learning_rate: 1e-3}
  - name: stage1.5 # the ViT joins in
    train: {stage: 1.5, max_steps: 10}
  - name: stage2 # everything trains
    train: {stage: 2, max_steps: 10, learning_rate: 1e-5}
