"""The table of built-in steps, by the word that a config calls each of them.

To add one, write a subclass of `Step` in a new file, give it a line below, and describe it in docs/steps.md.
"""

from collections.abc import Callable
from typing import Any

from internvl_train.curate.concepts.balance import ConceptBalance, schedule_concept_balance
from internvl_train.curate.duplicates.phases import schedule_duplicates
from internvl_train.curate.duplicates.step import Duplicates
from internvl_train.curate.models.judges import Quality, Repetition
from internvl_train.curate.models.scorers import Classifier, Perplexity, Similarity
from internvl_train.curate.rules.images import Blank, Blurred, Tiny
from internvl_train.curate.rules.loops import Loops
from internvl_train.curate.rules.markup import Boxes, Latex
from internvl_train.curate.rules.refusals import Refusals
from internvl_train.curate.rules.text import Encoding, Length, SpecialCharacters, Zeros
from internvl_train.curate.runner.phase import StepPhase
from internvl_train.curate.runner.scheduler import PhaseScheduler
from internvl_train.curate.step import Step
from internvl_train.curate.synthesis.face_blur import FaceBlur
from internvl_train.curate.synthesis.instructions import Instructions
from internvl_train.curate.synthesis.like_questions import schedule_instructions
from internvl_train.curate.synthesis.ocr import Ocr
from internvl_train.curate.synthesis.recaption import Recaption
from internvl_train.curate.synthesis.shots import Shots
from internvl_train.curate.synthesis.templates import Templates, schedule_templates
from internvl_train.curate.synthesis.translate import Translate
from internvl_train.curate.synthesis.video_captions import VideoCaptions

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

# The others run only when a config lists them. None of these makes a sample.
FILTERS: dict[str, type[Step]] = DEFAULT_STEPS | {
    "special_characters": SpecialCharacters,
    "blurred": Blurred,
    "similarity": Similarity,
    "perplexity": Perplexity,
    "classifier": Classifier,
    "quality": Quality,
    "repetition": Repetition,
    "concept_balance": ConceptBalance,
}

BUILTIN_STEPS: dict[str, type[Step]] = FILTERS | {
    "recaption": Recaption,
    "translate": Translate,
    "ocr": Ocr,
    "instructions": Instructions,
    "templates": Templates,
    "face_blur": FaceBlur,
    "shots": Shots,
    "video_captions": VideoCaptions,
}

# These steps must look at all samples before they can judge one. Each function runs its step's phases.
SCHEDULES: dict[type[Step], Callable[[Any, StepPhase, PhaseScheduler], None]] = {
    Duplicates: schedule_duplicates,
    ConceptBalance: schedule_concept_balance,
    Instructions: schedule_instructions,
    Templates: schedule_templates,
}
