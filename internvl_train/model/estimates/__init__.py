"""A model's sizes, FLOPs and memory, worked out without its weights."""
