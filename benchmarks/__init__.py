"""Measurements of speed and memory. docs/results.md has their results."""

from internvl_train.process_setup import use_expandable_gpu_memory

# The commands do this too. The baselines get it as well.
use_expandable_gpu_memory()
