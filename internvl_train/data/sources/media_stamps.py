"""Tells cheaply whether any of the local images and videos that some rows name has changed, come or gone."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from stat import S_ISDIR

from internvl_train.data.sources.sample import Sample
from internvl_train.io.urls import is_remote


def local_media_paths(sample: Sample | None) -> list[str]:
    """Return the paths of the local files that the sample names. A row that could not be parsed has no sample."""
    files = sample.files if sample else []
    return [file.name for file in files if file.content is None and not is_remote(file.name)]


def media_stamp(paths: Iterable[str]) -> str:
    """Return a hash of the size, time and mode of each file, and of each frame in a folder. Files may be missing."""
    digest = hashlib.sha256()
    for path in paths:
        with suppress(OSError, ValueError):
            statuses = [os.stat(path)]  # noqa: PTH116 (A `Path` would take twice as long.)
            if S_ISDIR(statuses[0].st_mode):
                statuses += [frame.stat() for frame in sorted(Path(path).iterdir())]
            for status in statuses:
                digest.update(f"{status.st_size} {status.st_mtime_ns} {status.st_mode},".encode())
        digest.update(b"\n")
    return digest.hexdigest()
