"""The demo: a small real model learns a drawn task, through the ordinary `train` path."""
