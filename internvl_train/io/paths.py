"""Checks the local paths that users give."""

import os
import re
from pathlib import Path

from internvl_train.errors import UserError
from internvl_train.safe_text import quoted

# `Path` makes one slash of a URL's two. A single letter is a drive.
_PROTOCOL = re.compile(r"[a-z][a-z0-9]+:/")
_SHOWN_LENGTH = 200


def local_path(value: str | os.PathLike[str], where: str = "") -> Path:
    """Return the path with `~` expanded. Refuse what cannot be a local path, such as a URL, naming `where`."""
    try:
        return checked_path(value)
    except ValueError as error:
        raise UserError(f"{where}{quoted(os.fspath(value), _SHOWN_LENGTH)}: {error}.") from None


def checked_path(value: str | os.PathLike[str]) -> Path:
    """Do the same for a validator, which raises `ValueError`."""
    text = os.fspath(value)
    if _PROTOCOL.match(text):
        raise ValueError("must be a local path, as only data can be at a URL, which starts with `PROTOCOL://`")
    try:
        is_valid = b"\0" not in os.fsencode(text)
        path = Path(text).expanduser()
    except UnicodeEncodeError:
        is_valid = False
    except RuntimeError:
        raise ValueError("must name a user after `~`, or start with `~/` or `./`") from None
    if not is_valid:
        raise ValueError("must hold only characters that a path can have")
    return path
