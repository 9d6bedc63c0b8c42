"""Lists and reads files, local or behind an fsspec URL. `remote.py` makes the requests."""

import errno
import hashlib
import io
import os
import shutil
from pathlib import Path
from typing import Any, BinaryIO

from fsspec import AbstractFileSystem
from fsspec.compression import compr as openers_by_compression

from internvl_train.errors import UserError
from internvl_train.io.location import Location
from internvl_train.io.remote import request
from internvl_train.io.urls import expand_braces, is_http, is_remote, local_matches, natural_order, with_path

_BLOCK_BYTES = 4 * 2**20
# What the stores that fsspec reaches call a file's version.
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "CRC", "Last-Modified", "LastModified", "last_modified", "mtime")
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
                raise UserError(f"{where}: no file matches {pattern}. Correct the pattern.")
            files += sorted(matches, key=natural_order)
    return files


def _glob(pattern: str) -> list[str]:
    if not is_remote(pattern):
        return [match for match in local_matches(pattern) if Path(match).is_file()]
    paths = request(pattern, lambda fs, path: fs.glob(path))
    return _as_urls(paths, pattern)


def list_folder(url: str) -> list[str] | None:
    """Return what the folder holds, or None if `url` is not a folder."""
    if not is_remote(url):
        return [str(path) for path in Path(url).iterdir()] if Path(url).is_dir() else None
    if is_http(url) and Path(url).suffix:  # To fsspec, whatever an HTTP server answers is a folder.
        return None
    paths = request(url, lambda fs, path: fs.ls(path, detail=False) if fs.isdir(path) else None)
    return None if paths is None else _as_urls(paths, url)


def _as_urls(paths: list[str], listed_url: str) -> list[str]:
    """Return URLs for the paths of a listing. Only over HTTP does fsspec list whole URLs."""
    if is_http(listed_url):
        listed = Location(listed_url)
        server = listed[: listed.find("/", len("https://"))] + "/"
        urls = map(Location, paths)
        # A listing may link to other servers, which must not get this one's login.
        return [listed.on_same_server(url) if url.startswith(server) and not url.has_secrets else url for url in urls]
    return [with_path(listed_url, path) for path in paths]


def size_of(url: str) -> int:
    """Return a file's size in bytes, or 0 if its store does not say."""
    if not is_remote(url):
        return Path(url).stat().st_size
    return int(request(url, lambda fs, path: fs.size(path)) or 0)


def read_range(url: str, start: int, stop: int, exact: bool = False) -> bytes:
    """Return a file's bytes from `start` up to, but not including, `stop`.

    With `exact`, the file is known to have them all, so a server that sends fewer has failed.
    """
    if not is_remote(url):
        with open(url, "rb") as file:  # noqa: PTH123 (This runs for each row, and a `Path` takes as long as the read.)
            file.seek(start)
            return file.read(stop - start)

    def fetch(fs: AbstractFileSystem, path: str) -> bytes:
        # fsspec's own `cat_file` opens the file, which would read 5 MiB ahead.
        has_own_cat_file = getattr(fs.cat_file, "__func__", None) is not AbstractFileSystem.cat_file
        options = {} if has_own_cat_file else {"cache_type": "none"}
        try:
            content = bytes(fs.cat_file(path, start=start, end=stop, **options))
        except Exception:
            if fs.size(path) == 0:  # Stores refuse any range of an empty file.
                return b""
            raise
        if len(content) > stop - start:  # A plain HTTP server ignores the range, and sends the whole file.
            content = content[start:stop]
        if exact and len(content) != stop - start:
            raise OSError(f"the server sent {len(content):,} of {stop - start:,} bytes")
        return content

    return request(url, fetch)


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
        content = read_range(self._url, self._position, stop, exact=True) if stop > self._position else b""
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

    return not is_http(url) or request(url, serves_ranges)


def _compression_of(url: str) -> str | None:
    first_link = url.partition("::")[0]
    return _COMPRESSION_BY_SUFFIX.get(Path(first_link).suffix.lower())


def unpacked_name(url: str) -> str:
    """Return a file's name in lower case, without its folder and without a suffix such as `.gz`."""
    name = Path(url.partition("::")[0].lower())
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

    def download(fs: AbstractFileSystem, path: str) -> None:
        copy(_open_stream(fs, path))
        # A server may send an error's text as if it were the file. Compressed files have checksums of their own.
        if not _compression_of(url) and (size := fs.size(path)) and size != target.tell():
            raise OSError(f"the server sent {target.tell():,} of {size:,} bytes")

    if is_remote(url):
        request(url, download)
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
        info = request(url, lambda fs, path: fs.info(path))
        versions = [str(info[key]) for key in _VERSION_KEYS if info.get(key)]
        if versions:
            return f"{Location(url).cache_identity()} {info['size']} {versions}"
        return request(url, lambda fs, path: digest(_open_stream(fs, path)))
    if read_whole:
        return digest(Path(url).open("rb"))
    stat = os.stat(url)  # noqa: PTH116
    return f"{url} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"


def refuse_if_disk_fault(error: Exception, name: str) -> None:
    """Stop the run if the disk or the system failed. That says nothing about the file, so no row is skipped for it."""
    if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
        raise UserError(
            f"{name}: {error.strerror}. Check the disk or the mount, and run the same command again."
        ) from None


def _open_stream(fs: AbstractFileSystem, path: str) -> Any:
    """Open a file for reading once from start to end. Over HTTP, a block size of 0 does that without ranges."""
    # A stream may return fewer bytes than it is asked for, which gzip takes for damage. The buffer waits for them.
    return io.BufferedReader(fs.open(path, block_size=0)) if is_http(path) else fs.open(path)
