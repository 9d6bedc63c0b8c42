# Progressive scaling on two CPU cores: a ViT trained beside SmolLM2-135M goes on to SmolLM2-360M.
#
#   python examples/fashion_mnist.py data/scrambled --scramble
#   internvl-train train fashion_scaling
#   internvl-train report runs/fashion_scaling
#
# The photos' pixels are shuffled, so DINOv2 starts out weak on them. The last two stages are the control.
output_dir: runs/fashion_scaling
model:
  vision: facebook/dinov2-small
  llm: HuggingFaceTB/SmolLM2-135M-Instruct
  tile_size: 56
data:
  sources: data/scrambled/train.json
  validation: {test: {annotation: data/scrambled/test.jsonl, root: data/scrambled/test, max_samples: 200}}
  max_tiles: 1
  pack_tiles: 16 # one tile a sample, so 16 samples a pack
  workers: 0
train:
  packs_per_step: 1
  warmup_steps: 5
  drop_path: 0
  metrics: exact_match
  validate_steps: 25
  best_by: null
engine:
  precision: bf16
stages:
  - name: stage1
    train: {stage: 1, max_steps: 100, learning_rate: 1e-3, validate_steps: 100}
  - name: stage1.5
    train: {stage: 1.5, max_steps: 200, learning_rate: 2e-5, projector_learning_rate: 3e-4, validate_steps: 200}
  # The larger LLM takes that ViT, and trains only a projector. At 1e-3, it learns far more slowly.
  - name: 360m-stage1
    model: {llm: HuggingFaceTB/SmolLM2-360M-Instruct}
    train: {stage: 1, max_steps: 150, learning_rate: 2e-4}
  # Here it takes DINOv2 as it came, and has to train the ViT itself.
  - name: control-stage1
    after: stage1
    model: {llm: HuggingFaceTB/SmolLM2-360M-Instruct}
    train: {stage: 1, max_steps: 100, learning_rate: 2e-4, validate_steps: 50}
  - name: control-stage1.5
    train: {stage: 1.5, max_steps: 200, learning_rate: 2e-5, projector_learning_rate: 2e-4}
