"""The configs that come with the package, and a config's `base`."""

from pathlib import Path

from internvl_train.config.problems import nearest
from internvl_train.errors import UserError

_PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package, and a checkout beside it.
FOLDER = _PACKAGE / "recipes" if (_PACKAGE / "recipes").is_dir() else _PACKAGE.parent / "configs"


def shipped_configs() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.yaml"), key=lambda path: (len(path.stem), path.stem))}


def find_config(name: Path, start: Path = Path()) -> Path:
    """A file, or else a shipped config. Whatever else has a suffix or a folder is left to be missing as a file."""
    path, shipped = start / name.expanduser(), shipped_configs()
    if not path.is_file() and str(name).lower() in shipped:
        return shipped[str(name).lower()]
    if not path.exists() and len(name.parts) == 1 and name.suffix.lower() not in (".yaml", ".yml", ".json"):
        raise UserError(
            f"{name}: is neither a file nor a shipped config. Did you mean `{nearest(str(name), shipped, cutoff=0)}`?"
        )
    return path


def summary_of(path: Path) -> str:
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
