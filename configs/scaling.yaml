# Progressive scaling: the 8B recipe, whose stage 1.5 ViT then serves the 1B, 2B and 4B models.
#
#   internvl-train train scaling data.sources=pretraining.json 'stages.*stage2.data.sources=finetuning.json'
#
# Each other LLM gets a new projector in stage 1, and skips stage 1.5.
base: internvl2_5-8b
output_dir: runs/scaling
stages:
  - {name: 1b-stage1, after: stage1.5, model: {llm: Qwen/Qwen2.5-0.5B-Instruct}, train: {stage: 1, weight_decay: 0.01}}
  - {name: 1b-stage2, train: {stage: 2, max_steps: 22000, weight_decay: 0.01}}
  - {name: 2b-stage1, after: stage1.5, model: {llm: internlm/internlm2_5-1_8b-chat}, train: {stage: 1, weight_decay: 0.01}}
  - {name: 2b-stage2, train: {stage: 2, max_steps: 22000, weight_decay: 0.01}}
  - {name: 4b-stage1, after: stage1.5, model: {llm: Qwen/Qwen2.5-3B-Instruct}, train: {stage: 1, weight_decay: 0.01}}
  - {name: 4b-stage2, train: {stage: 2, max_steps: 11000, weight_decay: 0.01}}
