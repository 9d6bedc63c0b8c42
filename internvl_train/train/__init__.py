"""Training: stages, the loop, engines, checkpoints and metrics."""
