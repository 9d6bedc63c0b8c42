"""Reads and writes models: the transformers layout, the original one, plain ViTs, and tokenizers."""
