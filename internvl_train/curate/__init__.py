"""Filters and rewrites data before it is trained on. The names here are what a step of your own needs."""

from internvl_train.curate.item import Item
from internvl_train.curate.step import SKIP, Step, Verdict, drop, keep, review, rewrite

__all__ = ["SKIP", "Item", "Step", "Verdict", "drop", "keep", "review", "rewrite"]
