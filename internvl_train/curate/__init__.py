"""Filters, rewrites and makes data before it is trained on. The names exported here are all that a user's step needs.

Start with `run.py`, which shows a curation from top to bottom. `builtin_steps.py` lists the steps and how to add one.
"""

from internvl_train.extras import require_extra

require_extra("curate", "Curation")

from internvl_train.curate.item import Item  # noqa: E402
from internvl_train.curate.models.client import ModelSettings  # noqa: E402
from internvl_train.curate.models.prompted_step import PromptedStep  # noqa: E402
from internvl_train.curate.models.request import Reply, Request  # noqa: E402
from internvl_train.curate.step import Step, examine_where  # noqa: E402
from internvl_train.curate.verdicts import SKIP, Verdict, drop, keep, make, new_sample, review, rewrite  # noqa: E402

__all__ = [
    "SKIP",
    "Item",
    "ModelSettings",
    "PromptedStep",
    "Reply",
    "Request",
    "Step",
    "Verdict",
    "drop",
    "examine_where",
    "keep",
    "make",
    "new_sample",
    "review",
    "rewrite",
]
