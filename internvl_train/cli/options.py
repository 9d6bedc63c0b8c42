"""What several commands share."""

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
