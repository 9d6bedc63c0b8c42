"""What several commands share."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from internvl_train.config import ModelConfig
from internvl_train.errors import UserError

Model = Annotated[str, Argument(metavar="MODEL", help="A model's folder or hub name.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]
CacheDir = Annotated[Path | None, Option(help="Where compressed files are unpacked. Default: the user's cache folder.")]


def whole_model(name: str) -> ModelConfig:
    if not name:
        raise UserError("MODEL is empty. Name a model's folder or its hub name.")
    return ModelConfig(path=name)


@contextmanager
def importing() -> Iterator[None]:
    """Searching torch's and transformers' objects for garbage takes a third of a start, and finds none."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def hide_library_bars() -> None:
    """Those for loading and saving weights would fill a log, once for each rank."""
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
