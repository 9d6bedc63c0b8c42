"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from internvl_train.api_arguments import MAX_WORLD_SIZE

ConfigFile = Annotated[Path, Argument(metavar="CONFIG", help="A YAML config, or the name of a shipped one.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.max_steps=10.")]
Model = Annotated[
    str, Argument(metavar="MODEL", help="A model's folder or hub name, or a run, stage, checkpoint or adapter.")
]
WorldSize = Annotated[int, Option(min=1, max=MAX_WORLD_SIZE, help="The number of ranks that will train.")]
StageName = Annotated[str | None, Option(metavar="NAME", help="Only this one of the config's stages.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]
CacheDir = Annotated[Path | None, Option(help="Where indexes and copies are kept. Default: the user's cache folder.")]
