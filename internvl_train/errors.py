"""The ways to end that are not bugs."""

import errno
import os
import signal
import sys
from contextlib import suppress
from enum import StrEnum, auto
from typing import NoReturn

from internvl_train.wording import shortened

# Windows lacks the last two.
STOP_SIGNALS = [signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]


class UserError(Exception):
    """A mistake that the user can fix. The message names the file, row or key, and the fix."""


class RowFault(StrEnum):
    """The kind of a `BadSample`. When a source loses too many rows, the commonest kind chooses the advice."""

    MISSING_FILE = auto()
    FORBIDDEN_FILE = auto()
    DAMAGED_FILE = auto()
    NOT_DOWNLOADED = auto()
    INVALID_JSON = auto()
    UNKNOWN_FORMAT = auto()
    # The whole file seems to be one object, with the rows in a list under its only key.
    WRAPPED_ROWS = auto()
    CAPTION_WITHOUT_IMAGE = auto()
    UNPAIRED_TAR_MEMBER = auto()
    TOO_LARGE_FOR_A_PACK = auto()
    CHANGED = auto()
    OTHER = auto()


class BadSample(Exception):
    """One row cannot be used. The message is the reason that goes into `skipped.jsonl`."""

    def __init__(self, reason: str, kind: RowFault = RowFault.OTHER) -> None:
        super().__init__(reason, kind)
        self.reason = shortened(reason, 600)
        self.kind = kind

    def __str__(self) -> str:
        return self.reason


class DamagedFile(Exception):
    """No more of a file can be read. Whoever knows the user's name for the file makes a `UserError` of it."""


class Stopped(Exception):
    """The run was asked to stop, and all ranks have."""

    def __init__(self, reason: str, status: int) -> None:
        super().__init__(reason)
        self.status = status


def explain(error: BaseException) -> str | None:
    """The message for a failure that needs no traceback."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.filename is not None:
        return f"{error.filename}: {error.strerror}. Check the path, its permissions and the free space."
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{error.strerror}. Make room where the output and the cache go, and run the same command again."
    return None


def exit_immediately(status: int) -> NoReturn:
    """Without Python's cleanup, which would wait for ranks, threads and workers that may never answer."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)
