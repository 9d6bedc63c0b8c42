"""Computes the key that a step's verdicts are stored under."""

import hashlib
import inspect
from pathlib import Path

from internvl_train.curate.builtin_steps import BUILTIN_STEPS
from internvl_train.curate.step import Step
from internvl_train.io.cache import cache_key


def step_key(step: Step) -> str:
    """Return a key that changes with the step's code, the settings that it examines by, and its outside inputs."""
    return cache_key(_code_version(type(step)), step.as_json(without=step.SETTINGS_OUTSIDE_KEY), step.inputs())


def _code_version(step_class: type[Step]) -> list[object]:
    """Return what identifies a step's code. Built-in steps declare a version, so editing their files discards nothing.

    A user's step counts by the bytes of its file, together with the version of any built-in step that it extends.
    """
    version: list[object] = [
        (word, builtin.VERSION) for word, builtin in BUILTIN_STEPS.items() if issubclass(step_class, builtin)
    ]
    if step_class not in BUILTIN_STEPS.values():
        code = Path(inspect.getfile(step_class)).read_bytes()
        version += [step_class.__qualname__, hashlib.sha256(code).hexdigest()]
    return version
