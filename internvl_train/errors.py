"""The exceptions that are not bugs: a user's mistake, a bad row, a damaged file and a requested stop."""

import errno
import os
import signal
import sys
from contextlib import suppress
from enum import StrEnum, auto
from typing import NoReturn

from internvl_train.safe_text import escaped, escaped_line, without_secrets
from internvl_train.wording import shortened

# These signals ask a run to save and stop. Windows lacks the last two.
STOP_SIGNALS = [signal.Signals[name] for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP") if hasattr(signal, name)]

# Shells give this exit status to a command that Ctrl-C ended.
INTERRUPTED_STATUS = 130

_MAX_REASON_LENGTH = 600
_MAX_MESSAGE_LENGTH = 8000
_OUT_OF_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class UserError(Exception):
    """A mistake that the user can fix. The message names the file, row or key, and the fix."""

    def __init__(self, message: str) -> None:
        # It may quote a user's file or a library's error.
        super().__init__(shortened(escaped(without_secrets(message)), _MAX_MESSAGE_LENGTH))


class MissingFile(UserError):
    """A file that the settings name is not there."""


class RowFault(StrEnum):
    """The kind of a `BadSample`. When a source loses too many rows, the commonest kind chooses the advice."""

    MISSING_FILE = auto()
    FORBIDDEN_FILE = auto()
    DAMAGED_FILE = auto()
    # The row names its image or video by a URL, which is not fetched.
    NOT_DOWNLOADED = auto()
    INVALID_JSON = auto()
    UNKNOWN_FORMAT = auto()
    NO_QUESTION = auto()
    # A field that may change what is learned is not read. One such row stops its source.
    UNREAD_FIELD = auto()
    # img2dataset says that it could not fetch the image.
    FAILED_DOWNLOAD = auto()
    OTHER_SPLIT = auto()
    # A row of a table, or a file of a folder, has no counterpart for something: a cell no column, an image no caption.
    MISMATCHED = auto()
    # The whole file seems to be one object, with the rows in a list under its only key.
    WRAPPED_ROWS = auto()
    CAPTION_WITHOUT_IMAGE = auto()
    UNPAIRED_TAR_MEMBER = auto()
    TOO_LARGE_FOR_A_PACK = auto()
    # The row's image or video has changed since it was indexed.
    CHANGED = auto()
    REFUSED_BY_SERVER = auto()
    # A pair's two answers are the same, or it is marked as a tie.
    NO_PREFERENCE = auto()
    # The stage learns from pairs, and the row has one answer.
    NOT_A_PAIR = auto()
    # The stage distils a ViT, and the row has only text.
    NO_PICTURE = auto()
    OTHER = auto()


# These rows were never meant to train, so a source may have any number of them.
EXCUSED_FAULTS = (RowFault.FAILED_DOWNLOAD, RowFault.OTHER_SPLIT, RowFault.NO_PREFERENCE, RowFault.NO_PICTURE)
# These are about a file that a row names, and may pass while the row stays as it is.
FILE_FAULTS = (RowFault.MISSING_FILE, RowFault.FORBIDDEN_FILE, RowFault.DAMAGED_FILE)


class BadSample(Exception):
    """One row cannot be used. The message is the reason that goes into `skipped.jsonl`."""

    def __init__(self, reason: str, kind: RowFault = RowFault.OTHER) -> None:
        self.reason = shortened(escaped_line(without_secrets(reason)), _MAX_REASON_LENGTH)
        super().__init__(self.reason, kind)
        self.kind = kind

    def __str__(self) -> str:
        return self.reason


class DamagedFile(Exception):
    """The rest of a file cannot be read. A caller that knows the user's name for it turns this into a `UserError`."""


class Stopped(Exception):
    """The run was asked to stop, and all ranks have stopped. `status` is the exit status for the process."""

    def __init__(self, reason: str, status: int) -> None:
        super().__init__(reason)
        self.status = status


def user_message(error: BaseException) -> str | None:
    """Return the message for a failure that needs no traceback, or None for any other."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError) and error.filename is not None:
        name = shortened(escaped_line(str(error.filename)), _MAX_REASON_LENGTH)
        return f"{name}: {error.strerror}. Check the path, its permissions and the free space."
    if isinstance(error, OSError) and error.errno in _OUT_OF_SPACE:
        return f"{error.strerror}. Make room where the output and the cache go, and run the same command again."
    return None


def exit_immediately(status: int) -> NoReturn:
    """Exit without Python's cleanup, which would wait for ranks, threads and workers that may never answer."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(status)
