# Names the product in a Fashion-MNIST photo, after three stages on two CPU cores.
#
#   python examples/fashion_mnist.py data/fashion
#   internvl-train train configs/fashion_mnist.yaml
#   internvl-train eval runs/fashion_mnist/stage2/model data/fashion/test.json
output_dir: runs/fashion_mnist
model:
  vision: facebook/dinov2-small
  llm: HuggingFaceTB/SmolLM2-135M-Instruct
  tile_size: 112
data:
  sources: data/fashion/train.json
  max_tiles: 1
  pack_tokens: 512
  pack_tiles: 8 # one tile a sample, so 8 samples a pack
  workers: 1
train:
  packs_per_step: 1
  drop_path: 0 # the recipe's 0.1 only adds noise to a run this short
stages:
  - name: stage1
    train: {stage: 1, max_steps: 100, learning_rate: 1e-3, warmup_steps: 5}
  # The recipe's rates suit steps of thousands of samples. With 32, they would undo stage 1.
  - name: stage1.5
    train: {stage: 1.5, max_steps: 3, packs_per_step: 4, learning_rate: 5e-7}
  - name: stage2
    train: {stage: 2, max_steps: 3, packs_per_step: 4, learning_rate: 3e-7}
