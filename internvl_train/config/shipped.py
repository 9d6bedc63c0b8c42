"""Finds the configs that come with the package, which a user names without a path."""

from pathlib import Path

from internvl_train.config.error_messages import closest_match
from internvl_train.errors import UserError
from internvl_train.io.paths import local_path
from internvl_train.io.urls import natural_order

_PACKAGE = Path(__file__).parents[1]
# A wheel has the configs inside the package, and a checkout has them beside it.
_FOLDER = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


def shipped_configs() -> dict[str, Path]:
    """Return the shipped configs by name. They are in natural order, with `8b` before `26b`."""
    paths = sorted(_FOLDER.glob("*.yaml"), key=lambda path: natural_order(path.stem))
    return {path.stem: path for path in paths}


def find_config(name: Path, start: Path = Path()) -> Path:
    """Return the file of that name in the folder `start`, or else the shipped config of that name.

    A name with a folder or a config's suffix is returned even if it is missing, for the reader to report.
    """
    path = start / local_path(name)
    shipped = shipped_configs()
    if not path.is_file() and str(name).lower() in shipped:
        return shipped[str(name).lower()]
    is_bare_name = len(name.parts) == 1 and name.suffix.lower() not in _CONFIG_SUFFIXES
    if is_bare_name and not path.exists():
        suggestion = closest_match(str(name), shipped, cutoff=0)
        raise UserError(f"{name}: is neither a file nor a shipped config. Did you mean `{suggestion}`?")
    return path


def config_summary(path: Path) -> str:
    """Return the comment on a config's first line, which says what the config is for."""
    first_line = path.read_text(encoding="utf-8").partition("\n")[0]
    return first_line.removeprefix("# ")
