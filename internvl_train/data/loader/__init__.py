"""Turns the plan into packs of tensors, during training.

In `workers`, the `reader` fetches a pack's samples, `rendering` makes token ids and tiles of each, and `pack` lays
them end to end.
"""
