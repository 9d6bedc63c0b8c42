"""This package works out a model's sizes, FLOPs and memory without its weights."""
