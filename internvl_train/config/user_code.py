"""Imports a class or a function of the user's, which a config or an option names as `MODULE:NAME`."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from internvl_train.errors import UserError


def import_named(word: str, config_folder: Path, where: str) -> Any:
    """Return the object, or None if its module lacks it. `where` names the setting, for messages.

    The module is installed, or lies beside the config or in the working directory.
    """
    module_name, _, name = word.partition(":")
    # These come last, so that a file beside the config cannot stand in for a library. Workers inherit the list.
    folders = [str(config_folder.absolute()), str(Path.cwd())]
    sys.path += [folder for folder in folders if folder not in sys.path]
    try:
        return getattr(import_module(module_name), name, None)
    except (ModuleNotFoundError, ValueError, TypeError) as error:
        raise UserError(f"{where}: `{word}`: {error}. Install it, or put it beside the config.") from None
