"""The model: transformers' InternVL, loaded or assembled from parts, with a packed forward pass."""
