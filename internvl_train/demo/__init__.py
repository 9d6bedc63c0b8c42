"""The demo: a small real model learns to name coloured shapes, through the ordinary `train` and `evaluate`."""
