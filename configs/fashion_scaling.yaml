# Progressive scaling on two CPU cores: a ViT trained beside SmolLM2-135M goes on to SmolLM2-360M.
#
#   python examples/fashion_mnist.py data/fashion
#   internvl-train train fashion_scaling
#   internvl-train eval runs/fashion_scaling/360m-stage2/model data/fashion/test.json
base: fashion_mnist
output_dir: runs/fashion_scaling
stages:
  - {name: stage1.5, train: {max_steps: 12, packs_per_step: 4, projector_learning_rate: 1e-4, learning_rate: 5e-6}}
  - name: 360m-stage1
    after: stage1.5
    model: {llm: HuggingFaceTB/SmolLM2-360M-Instruct}
    train: {stage: 1, max_steps: 110, learning_rate: 2e-4, warmup_steps: 5} # at 1e-3, this LLM learns far more slowly
  - name: 360m-stage2
    train: {stage: 2, max_steps: 2, packs_per_step: 4, learning_rate: 3e-7}
