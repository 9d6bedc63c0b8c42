"""Checks the types and limits of the arguments that Python programs pass to the functions in `api.py`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import NoneType
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError

from internvl_train.config.error_messages import to_user_error
from internvl_train.config.field_types import Name, PositiveCount, Section, ServerUrl

MAX_WORLD_SIZE = 2**16


def _must_be(description: str, *classes: type) -> AfterValidator:
    """Return a type check with one plain message. For a union, pydantic would report on each of its types."""

    def check(value: object) -> object:
        if not isinstance(value, classes):
            raise ValueError(f"must be {description}")
        return value

    return AfterValidator(check)


def _check_overrides(overrides: object) -> object:
    is_list_of_texts = isinstance(overrides, Sequence) and all(isinstance(text, str) for text in overrides)
    if not (overrides is None or isinstance(overrides, Mapping) or is_list_of_texts):
        raise ValueError("must be a dict, or a list of KEY=VALUE")
    return overrides


def _path_as_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_OptionalPath = Annotated[Any, _must_be("a path", str, os.PathLike, NoneType)]
_PathOrDict = Annotated[Any, _must_be("a path or a dict", str, os.PathLike, Mapping)]


class _Arguments(Section):
    """The types and limits of the functions' arguments. The command line's options have the same limits.

    Each function passes only its own arguments, so the defaults here mean nothing.
    """

    config: _PathOrDict = None
    sources: _PathOrDict = None
    overrides: Annotated[Any, AfterValidator(_check_overrides)] = None
    on_step: Callable[..., object] | None = None
    metrics: Annotated[Any, _must_be("a list of names and functions", Iterable)] = ()
    model: Annotated[Name, BeforeValidator(_path_as_text)] = ""
    output: _OptionalPath = None
    output_dir: Annotated[Any, _must_be("a path", str, os.PathLike)] = ""
    cache_dir: _OptionalPath = None
    base: _OptionalPath = None
    code_from: _OptionalPath = None
    stage: str | None = None
    seed: int = 0
    world_size: Annotated[PositiveCount, Field(le=MAX_WORLD_SIZE)] = 1
    gpu_memory: Annotated[float, Field(ge=1e-6, le=1e6)] = 80
    votes: Annotated[int, Field(ge=1, le=1024)] = 1
    samples: Annotated[int, Field(ge=2, le=1024)] = 2
    pairs_per_row: PositiveCount = 1
    method: Literal["auto", "correctness", "completion"] = "auto"
    threshold: Annotated[float, Field(allow_inf_nan=False)] = 0
    temperature: Annotated[float, Field(ge=0.01, le=100)] = 1
    batch_size: Annotated[PositiveCount, Field(le=2**16)] = 1
    limit: PositiveCount | None = None
    prompt: Name | None = None
    url: ServerUrl | None = None
    max_new_tokens: PositiveCount | None = None
    layout: Literal["transformers", "original"] = "transformers"
    part: Literal["all", "vision", "projector"] = "all"
    precision: Literal["bf16", "fp16", "fp32"] | None = None


def check_arguments(function: str, **arguments: Any) -> None:
    """Raise a `UserError` with a line for each wrong argument, which starts with the function's name."""
    try:
        _Arguments.model_validate(arguments, strict=True)
    except ValidationError as error:
        raise to_user_error(error, lambda _: function) from None
