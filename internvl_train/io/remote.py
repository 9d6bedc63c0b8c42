"""Makes requests to remote stores, and retries them. Only here are a URL's login and signature sent anywhere."""

import errno
import os
import time
from collections.abc import Callable
from functools import lru_cache
from http import HTTPStatus
from typing import Any, TypeVar

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs

from internvl_train.errors import UserError
from internvl_train.extras import require_extra
from internvl_train.io.location import Location
from internvl_train.io.urls import is_http

T = TypeVar("T")

# The pause before each new try of a request that failed.
RETRY_SECONDS = (1, 4, 15)
# An HTTP request fails once its server has been silent for this long. It may take any time while it moves.
SILENCE_SECONDS = 60
_EXTRA_BY_PROTOCOL = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}

_has_client = False


def has_client() -> bool:
    """Return whether this process has used a store's client, whose threads and connections do not survive a fork."""
    return _has_client


def request(url: str, action: Callable[[AbstractFileSystem, str], T]) -> T:
    """Return `action(fs, path)` for a remote URL, and try again if it fails.

    A missing file raises `FileNotFoundError`. Any other lasting failure is no fault of a row, so it stops the run.
    """
    location = Location(url)
    pauses = list(RETRY_SECONDS)
    while True:
        try:
            fs, path = _locate(location)
            return action(fs, path)
        except UserError:
            raise
        except (ImportError, ValueError) as error:
            problem = _describe(error, location)
            raise UserError(f"{location}: {problem}. Check the URL, and install what fsspec needs for it.") from None
        except Exception as error:  # Each store's client raises different errors.
            # Over HTTP, fsspec also reports a server that is down as a missing file. The cause tells them apart.
            cause = (error.__cause__ or error) if is_http(location.rpartition("::")[2]) else error
            if isinstance(cause, FileNotFoundError) or getattr(cause, "status", None) == HTTPStatus.NOT_FOUND:
                raise FileNotFoundError(errno.ENOENT, "No such file", str(location)) from None
            if not pauses:
                raise UserError(
                    f"{location}: cannot be read ({_describe(cause, location)}). "
                    "Check the connection and the credentials, and run the same command again."
                ) from None
            time.sleep(pauses.pop(0))


def _describe(error: BaseException, location: Location) -> str:
    """Return a client's error as text. It may quote the URL, or a part of it, in any encoding."""
    text = str(getattr(error, "message", None) or error)
    if location.has_secrets and any(mark in text for mark in "?@=#"):
        return type(error).__name__
    return f"{type(error).__name__}: {text}"


def _locate(location: Location) -> tuple[AbstractFileSystem, str]:
    """Return a URL's file system and its path there. fsspec keeps one file system for each process."""
    url = location.reveal()
    if url.startswith("zip://"):
        path, _, archive = url.removeprefix("zip://").partition("::")
        return _open_zip(archive, os.getpid()), path
    return _file_system_of(url)


def _file_system_of(url: str) -> tuple[AbstractFileSystem, str]:
    global _has_client
    protocol, is_on_server, _ = url.rpartition("::")[2].partition("://")
    _has_client = _has_client or bool(is_on_server)
    options: dict[str, Any] = {}
    if protocol in _EXTRA_BY_PROTOCOL:
        require_extra(_EXTRA_BY_PROTOCOL[protocol], Location(url))
        # A remembered listing would give a notebook's next call a file's old size and version.
        options[protocol] = {"use_listings_cache": False}
    if protocol in ("http", "https"):
        from aiohttp import ClientTimeout

        timeout = ClientTimeout(total=None, sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
        options[protocol] = {"client_kwargs": {"timeout": timeout}}
    fs, path = url_to_fs(url, **options)
    return fs, path


@lru_cache(maxsize=64)
def _open_zip(archive: str, process_id: int) -> AbstractFileSystem:
    """Return a zip's file system. It is cached, because fsspec would read the whole directory again for each file.

    `process_id` is only part of the cache's key, so that a forked worker opens the zip anew.
    """
    fs, _ = _file_system_of(f"zip://::{archive}")
    return fs
