"""Lists and reads files, local or behind an fsspec URL."""

import errno
import hashlib
import io
import os
import shutil
import time
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from fsspec.compression import compr
from fsspec.core import url_to_fs

from internvl_train.errors import UserError
from internvl_train.extras import require_extra
from internvl_train.io.urls import expand_braces, is_http, is_remote, local_matches, natural_order, redacted, with_path

T = TypeVar("T")

RETRY_SECONDS = (1, 4, 15)
# What the stores that fsspec reaches call a file's version.
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "CRC", "Last-Modified", "LastModified", "last_modified", "mtime")
_EXTRA_BY_PROTOCOL = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
_COMPRESSIONS = {".gz": "gzip", ".tgz": "gzip", ".bz2": "bz2", ".xz": "xz"}
_DISK_FAULTS = (errno.EIO, errno.ESTALE, errno.ENOTCONN, errno.ETIMEDOUT, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def _locate(url: str) -> tuple[Any, str]:
    """Looked up each time, since a file system does not survive the fork into a loader worker."""
    if url.startswith("zip://"):
        path, _, archive = url.removeprefix("zip://").partition("::")
        return _zip(archive, os.getpid()), path
    if extra := _EXTRA_BY_PROTOCOL.get(url.rpartition("::")[2].partition("://")[0]):
        require_extra(extra, redacted(url))
    system, path = url_to_fs(url)
    return system, path


@lru_cache(64)
def _zip(archive: str, process: int) -> Any:
    """fsspec would read the zip's whole directory again for each file."""
    return url_to_fs(f"zip://::{archive}")[0]


def _remote(url: str, action: Callable[[Any, str], T]) -> T:
    """A missing file raises FileNotFoundError. Any other lasting failure is not a row's, and stops the run."""
    for pause in (*RETRY_SECONDS, None):
        try:
            return action(*_locate(url))
        except UserError:
            raise
        except (ImportError, ValueError) as error:
            raise UserError(f"{redacted(url)}: {error}. Check the URL, and install what fsspec needs for it.") from None
        except Exception as error:  # Each store's client has errors of its own.
            # Over HTTP, fsspec also reports a server that is down as a missing file.
            cause = (error.__cause__ or error) if is_http(url) else error
            if isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == 404:
                raise FileNotFoundError(2, "No such file", redacted(url)) from None
            if pause is None:
                problem = getattr(cause, "message", None) or cause
                raise UserError(
                    f"{redacted(url)}: cannot be read ({type(cause).__name__}: {problem}). "
                    "Check the connection and the credentials, and run the same command again."
                ) from None
            time.sleep(pause)
    raise AssertionError


def find_files(patterns: list[str], where: str) -> list[str]:
    files = []
    for pattern in (one for written in patterns for one in expand_braces(written, where)):
        if "*" not in pattern:
            matches = [pattern]
        elif is_remote(pattern):
            matches = _remote_urls(pattern, _remote(pattern, lambda system, path: system.glob(path)))
        else:
            matches = [match for match in local_matches(pattern) if Path(match).is_file()]
        if not matches:
            raise UserError(f"{where}: no file matches {redacted(pattern)}. Correct the pattern.")
        files += sorted(matches, key=natural_order)
    return files


def _remote_urls(like: str, paths: list[str]) -> list[str]:
    return [path if is_http(like) else with_path(like, lambda _, path=path: path) for path in paths]  # type: ignore[misc]


def list_folder(url: str) -> list[str] | None:
    """What the folder holds, or None if `url` is not a folder."""
    if not is_remote(url):
        return [str(path) for path in Path(url).iterdir()] if Path(url).is_dir() else None
    if is_http(url) and Path(url).suffix:  # To fsspec, whatever an HTTP server answers is a folder.
        return None
    paths = _remote(url, lambda system, path: system.ls(path, detail=False) if system.isdir(path) else None)
    return None if paths is None else _remote_urls(url, paths)


def size_of(url: str) -> int:
    return (
        int(_remote(url, lambda system, path: system.size(path)) or 0) if is_remote(url) else Path(url).stat().st_size
    )


def read_range(url: str, start: int, stop: int) -> bytes:
    if not is_remote(url):
        with Path(url).open("rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def fetch(system: Any, path: str) -> bytes:
        try:
            return bytes(system.cat_file(path, start=start, end=stop))
        except Exception:
            if system.size(path) == 0:  # Stores refuse any range of an empty file.
                return b""
            raise

    content = _remote(url, fetch)
    # A plain HTTP server ignores the range.
    return content[start:stop] if len(content) > stop - start else content


class _RemoteFile(io.RawIOBase):
    """fsspec's own file objects would not retry, and fail on a server without ranges."""

    def __init__(self, url: str) -> None:
        self._url, self._size, self._position = url, size_of(url), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        stop = min(self._size, self._position + len(buffer))
        content = read_range(self._url, self._position, stop) if stop > self._position else b""
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


def open_file(url: str, block_bytes: int = 2**22) -> BinaryIO:
    """`block_bytes` is how much of a remote file one request fetches."""
    return io.BufferedReader(_RemoteFile(url), block_bytes) if is_remote(url) else Path(url).open("rb")


def _compression(url: str) -> str | None:
    return _COMPRESSIONS.get(Path(redacted(url).partition("::")[0]).suffix.lower())


def has_random_access(url: str) -> bool:
    if _compression(url) or (is_remote(url) and "::" in url):
        return False

    def serves_ranges(system: Any, path: str) -> bool:
        with system.open(path, block_size=1) as file:
            try:
                file.seek(1)
                file.read(1)
            except ValueError:
                return False
        return True

    return not is_http(url) or _remote(url, serves_ranges)


def _stream(system: Any, path: str) -> Any:
    return system.open(path, block_size=0) if is_http(path) else system.open(path)


def copy_unpacked(url: str, target: BinaryIO) -> None:
    unpack = compr[_compression(url)]

    def copy(file: BinaryIO) -> None:
        target.seek(0)
        target.truncate()
        with file:
            shutil.copyfileobj(unpack(file, mode="rb"), target, 2**22)

    if is_remote(url):
        _remote(url, lambda system, path: copy(_stream(system, path)))
        return
    try:
        copy(Path(url).open("rb"))  # noqa: SIM115
    except Exception as error:  # Each compression has errors of its own.
        raise UserError(
            f"{url}: cannot be unpacked into the cache ({error}). Check the file and the free space."
        ) from None


def version_of(url: str, read_whole: bool) -> str:
    """Changes whenever the file does. Read whole, it is the same for a copy."""

    def digest(file: Any) -> str:
        with file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    if is_remote(url):
        details = _remote(url, lambda system, path: system.info(path))
        if marks := [str(details[key]) for key in _VERSION_KEYS if details.get(key)]:
            return f"{url} {details['size']} {marks}"
        return _remote(url, lambda system, path: digest(_stream(system, path)))
    if read_whole:
        return digest(Path(url).open("rb"))
    status = Path(url).stat()
    return f"{url} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def refuse_if_disk_fault(error: Exception, name: str) -> None:
    """Such a failure says nothing about the file, so its row must not be skipped for it."""
    if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
        raise UserError(
            f"{name}: {error.strerror}. Check the disk or the mount, and run the same command again."
        ) from None
