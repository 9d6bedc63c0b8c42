"""Filters and rewrites data before it is trained on. The names exported here are all that a user's step needs.

Start with `run.py`, which shows a curation from top to bottom. `builtin_steps.py` lists the steps and how to add one.
"""

from internvl_train.extras import require_extra

require_extra("curate", "Curation")

from internvl_train.curate.item import Item  # noqa: E402
from internvl_train.curate.step import SKIP, Step, Verdict, drop, keep, review, rewrite  # noqa: E402

__all__ = ["SKIP", "Item", "Step", "Verdict", "drop", "keep", "review", "rewrite"]
