"""The modules that train. Each is built from transformers' module of the same role, and takes over its weights."""
