"""Lists and reads files, local or behind an fsspec URL. Requests to a remote store are retried."""

import errno
import hashlib
import io
import os
import shutil
import time
from collections.abc import Callable
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from fsspec import AbstractFileSystem
from fsspec.compression import compr as openers_by_compression
from fsspec.core import url_to_fs

from internvl_train.errors import UserError
from internvl_train.extras import require_extra
from internvl_train.io.urls import expand_braces, is_http, is_remote, local_matches, natural_order, redacted, with_path

T = TypeVar("T")

# The pause before each new try of a request that failed.
RETRY_SECONDS = (1, 4, 15)
_BLOCK_BYTES = 4 * 2**20
# What the stores that fsspec reaches call a file's version.
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "CRC", "Last-Modified", "LastModified", "last_modified", "mtime")
_EXTRA_BY_PROTOCOL = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_COMPRESSION_BY_SUFFIX = {".gz": "gzip", ".tgz": "gzip", ".bz2": "bz2", ".xz": "xz"}
_DISK_FAULTS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def find_files(patterns: list[str], where: str) -> list[str]:
    """Return the files that the patterns name, each pattern's in natural order. `where` names the setting.

    A name without `*` is returned without checking that it exists.
    """
    files = []
    for pattern_with_braces in patterns:
        for pattern in expand_braces(pattern_with_braces, where):
            matches = _glob(pattern) if "*" in pattern else [pattern]
            if not matches:
                raise UserError(f"{where}: no file matches {redacted(pattern)}. Correct the pattern.")
            files += sorted(matches, key=natural_order)
    return files


def _glob(pattern: str) -> list[str]:
    if not is_remote(pattern):
        return [match for match in local_matches(pattern) if Path(match).is_file()]
    paths = _request(pattern, lambda fs, path: fs.glob(path))
    return _as_urls(paths, pattern)


def list_folder(url: str) -> list[str] | None:
    """Return what the folder holds, or None if `url` is not a folder."""
    if not is_remote(url):
        return [str(path) for path in Path(url).iterdir()] if Path(url).is_dir() else None
    if is_http(url) and Path(url).suffix:  # To fsspec, whatever an HTTP server answers is a folder.
        return None
    paths = _request(url, lambda fs, path: fs.ls(path, detail=False) if fs.isdir(path) else None)
    return None if paths is None else _as_urls(paths, url)


def _as_urls(paths: list[str], listed_url: str) -> list[str]:
    """Return URLs for the paths of a listing. Only over HTTP does fsspec list whole URLs."""
    if is_http(listed_url):
        return paths
    return [with_path(listed_url, path) for path in paths]


def size_of(url: str) -> int:
    """Return a file's size in bytes, or 0 if its store does not say."""
    if not is_remote(url):
        return Path(url).stat().st_size
    return int(_request(url, lambda fs, path: fs.size(path)) or 0)


def read_range(url: str, start: int, stop: int) -> bytes:
    """Return a file's bytes from `start` up to, but not including, `stop`."""
    if not is_remote(url):
        with Path(url).open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def fetch(fs: AbstractFileSystem, path: str) -> bytes:
        try:
            return bytes(fs.cat_file(path, start=start, end=stop))
        except Exception:
            if fs.size(path) == 0:  # Stores refuse any range of an empty file.
                return b""
            raise

    content = _request(url, fetch)
    # A plain HTTP server ignores the range, and sends the whole file.
    return content[start:stop] if len(content) > stop - start else content


def open_file(url: str, block_bytes: int = _BLOCK_BYTES) -> BinaryIO:
    """Open a file for reading and seeking. `block_bytes` is how much of a remote file one request fetches."""
    return io.BufferedReader(_RemoteFile(url), block_bytes) if is_remote(url) else Path(url).open("rb")


class _RemoteFile(io.RawIOBase):
    """A seekable file over `read_range`. fsspec's file objects would not retry, and fail on a server without ranges."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._size = size_of(url)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._size, self._position + len(buffer))
        content = read_range(self._url, self._position, stop) if stop > self._position else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def has_random_access(url: str) -> bool:
    """Return whether a part of the file can be read without reading all that comes before it."""
    is_chained = is_remote(url) and "::" in url
    if _compression_of(url) or is_chained:
        return False

    def serves_ranges(fs: AbstractFileSystem, path: str) -> bool:
        with fs.open(path, block_size=1) as file:
            try:
                file.seek(1)
                file.read(1)
            except ValueError:
                return False
        return True

    return not is_http(url) or _request(url, serves_ranges)


def _compression_of(url: str) -> str | None:
    first_link = redacted(url).partition("::")[0]
    return _COMPRESSION_BY_SUFFIX.get(Path(first_link).suffix.lower())


def unpacked_name(url: str) -> str:
    """Return a file's name in lower case, without its folder and without a suffix such as `.gz`."""
    name = Path(redacted(url).partition("::")[0].lower())
    return name.stem if _compression_of(url) else name.name


def copy_unpacked(url: str, target: BinaryIO) -> None:
    """Copy a whole file into `target`, and decompress it if its suffix says that it is compressed."""
    open_unpacked = openers_by_compression[_compression_of(url)]

    def copy(file: BinaryIO) -> None:
        # An earlier try may have written a part.
        target.seek(0)
        target.truncate()
        with file:
            shutil.copyfileobj(open_unpacked(file, mode="rb"), target, _BLOCK_BYTES)

    if is_remote(url):
        _request(url, lambda fs, path: copy(_open_stream(fs, path)))
        return
    try:
        copy(Path(url).open("rb"))  # noqa: SIM115
    except Exception as error:  # Each compression raises different errors.
        raise UserError(
            f"{url}: cannot be unpacked into the cache ({error}). Check the file and the free space."
        ) from None


def version_of(url: str, read_whole: bool) -> str:
    """Return a text that changes whenever the file does.

    For a local file, that is its size and times, or with `read_whole` its SHA-256, which is the same for a copy.
    For a remote file, it is the version that the store keeps, or its SHA-256 if the store keeps none.
    """

    def digest(file: Any) -> str:
        with file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    if is_remote(url):
        info = _request(url, lambda fs, path: fs.info(path))
        versions = [str(info[key]) for key in _VERSION_KEYS if info.get(key)]
        if versions:
            return f"{url} {info['size']} {versions}"
        return _request(url, lambda fs, path: digest(_open_stream(fs, path)))
    if read_whole:
        return digest(Path(url).open("rb"))
    stat = Path(url).stat()
    return f"{url} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def refuse_if_disk_fault(error: Exception, name: str) -> None:
    """Stop the run if the disk or the system failed. That says nothing about the file, so no row is skipped for it."""
    if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
        raise UserError(
            f"{name}: {error.strerror}. Check the disk or the mount, and run the same command again."
        ) from None


def _request(url: str, action: Callable[[AbstractFileSystem, str], T]) -> T:
    """Return `action(fs, path)` for a remote URL, and try again if it fails.

    A missing file raises `FileNotFoundError`. Any other lasting failure is no fault of a row, so it stops the run.
    """
    pauses = list(RETRY_SECONDS)
    while True:
        try:
            fs, path = _locate(url)
            return action(fs, path)
        except UserError:
            raise
        except (ImportError, ValueError) as error:
            raise UserError(f"{redacted(url)}: {error}. Check the URL, and install what fsspec needs for it.") from None
        except Exception as error:  # Each store's client raises different errors.
            # Over HTTP, fsspec also reports a server that is down as a missing file. The cause tells them apart.
            cause = (error.__cause__ or error) if is_http(url) else error
            if isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == HTTPStatus.NOT_FOUND:
                raise FileNotFoundError(errno.ENOENT, "No such file", redacted(url)) from None
            if not pauses:
                problem = getattr(cause, "message", None) or cause
                raise UserError(
                    f"{redacted(url)}: cannot be read ({type(cause).__name__}: {problem}). "
                    "Check the connection and the credentials, and run the same command again."
                ) from None
            time.sleep(pauses.pop(0))


def _locate(url: str) -> tuple[AbstractFileSystem, str]:
    """Return a URL's file system and its path there.

    It is looked up each time, since a file system does not survive the fork into a loader worker.
    """
    if url.startswith("zip://"):
        path, _, archive = url.removeprefix("zip://").partition("::")
        return _open_zip(archive, os.getpid()), path
    last_link = url.rpartition("::")[2]
    protocol = last_link.partition("://")[0]
    if protocol in _EXTRA_BY_PROTOCOL:
        require_extra(_EXTRA_BY_PROTOCOL[protocol], redacted(url))
    fs, path = url_to_fs(url)
    return fs, path


@lru_cache(maxsize=64)
def _open_zip(archive: str, process_id: int) -> AbstractFileSystem:
    """Return a zip's file system. It is cached, because fsspec would read the whole directory again for each file.

    `process_id` is only part of the cache's key, so that a forked worker opens the zip anew.
    """
    fs, _ = url_to_fs(f"zip://::{archive}")
    return fs


def _open_stream(fs: AbstractFileSystem, path: str) -> Any:
    """Open a file for reading once from start to end. Over HTTP, a block size of 0 does that without ranges."""
    return fs.open(path, block_size=0) if is_http(path) else fs.open(path)
