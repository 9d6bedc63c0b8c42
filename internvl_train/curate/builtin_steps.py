"""The table of built-in steps, by the word that a config calls each of them.

To add one, write a subclass of `Step` in a new file, give it a line below, and describe it in docs/steps.md.
"""

from internvl_train.curate.duplicates.step import Duplicates
from internvl_train.curate.models.judges import Quality, Repetition
from internvl_train.curate.models.scorers import Classifier, Perplexity, Similarity
from internvl_train.curate.rules.images import Blank, Blurred, Tiny
from internvl_train.curate.rules.loops import Loops
from internvl_train.curate.rules.markup import Boxes, Latex
from internvl_train.curate.rules.refusals import Refusals
from internvl_train.curate.rules.text import Encoding, Length, SpecialCharacters, Zeros
from internvl_train.curate.step import Step
from internvl_train.curate.synthesis.recaption import Recaption

# `defaults` in a config stands for these, in this order. None of them needs a model.
DEFAULT_STEPS: dict[str, type[Step]] = {
    "length": Length,
    "encoding": Encoding,
    "zeros": Zeros,
    "loops": Loops,
    "refusals": Refusals,
    "latex": Latex,
    "boxes": Boxes,
    "tiny": Tiny,
    "blank": Blank,
    "duplicates": Duplicates,
}

# These run only when a config lists them.
OPTIONAL_STEPS: dict[str, type[Step]] = {
    "special_characters": SpecialCharacters,
    "blurred": Blurred,
    "similarity": Similarity,
    "perplexity": Perplexity,
    "classifier": Classifier,
    "quality": Quality,
    "repetition": Repetition,
    "recaption": Recaption,
}

BUILTIN_STEPS = DEFAULT_STEPS | OPTIONAL_STEPS
