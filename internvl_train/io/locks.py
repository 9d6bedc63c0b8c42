"""Keeps a second job out of a folder that one is working in."""

import errno
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from internvl_train.errors import UserError

# A job that was just told to stop may still be saving.
SECONDS_TO_WAIT = 30


@contextmanager
def lock_folder(folder: Path, problem: str) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        deadline = time.monotonic() + SECONDS_TO_WAIT
        while _is_taken(file):
            if time.monotonic() > deadline:
                raise UserError(f"{folder}: {problem}, or set another output_dir.")
            time.sleep(0.5)
        yield


def _is_taken(file: IO[str]) -> bool:
    """Takes it otherwise. This kind of lock ends with its process, even if loader workers live on."""
    if sys.platform == "win32":
        return False
    import fcntl

    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno in (errno.EACCES, errno.EAGAIN)  # Some cluster file systems have no locks.
    return False
