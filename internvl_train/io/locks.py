"""Keeps a second job out of a folder that another job is working in."""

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
_SECONDS_BETWEEN_TRIES = 0.5


@contextmanager
def lock_folder(folder: Path, problem: str, other_way: str = "set another output_dir") -> Iterator[None]:
    """Hold the folder's lock. If another process keeps it for too long, raise a `UserError` that says `problem`."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        deadline = time.monotonic() + SECONDS_TO_WAIT
        while not _try_lock(file):
            if time.monotonic() > deadline:
                raise UserError(f"{folder}: {problem}, or {other_way}.")
            time.sleep(_SECONDS_BETWEEN_TRIES)
        yield


def _try_lock(file: IO[str]) -> bool:
    """Lock the file where locks exist, and return False only if another process holds it."""
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        # This kind of lock ends with its process, even if loader workers live on.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems have no locks, and fail with another error.
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
