"""Works on the locations of data as text: local paths, fsspec URLs, and patterns of either.

A URL may be a chain of links, such as `zip://a.png::s3://bucket/images.zip` for a file inside a remote zip.
A URL that is made from a `Location` keeps its secrets.
"""

import glob
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote

from braceexpand import braceexpand

from internvl_train.errors import UserError
from internvl_train.io.location import Location
from internvl_train.io.paths import local_path

MAX_FILES = 1_000_000
_MAX_BRACES = 100
_MAX_RANGE_DIGITS = 100
# A link's path runs from its `://` to the next link, or to the end.
_LINK_PATH = re.compile(r"(?<=://)(.*?)(?=::|$)")


def is_remote(url: str) -> bool:
    return "://" in url


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def absolute(url: str, base: Path) -> str:
    """Return a local path resolved from the folder `base`. A remote URL stays as it is."""
    if url.startswith("file://"):
        url = url.removeprefix("file://")
    return url if is_remote(url) else str(base / local_path(url))


def _path_of(url: str) -> str:
    """Return a URL's path. In a chain, that is the path of the first link that has one."""
    _, path, _ = _LINK_PATH.split(Location(url), maxsplit=1)
    return path


def with_path(url: str, path: str, keep_query: bool = True) -> Location:
    """Return the URL with another path. In a chain, it replaces the path of the first link that has one."""
    location = Location(url)
    protocol, _, later_links = _LINK_PATH.split(location, maxsplit=1)
    return location.on_same_server(protocol + path + later_links, keep_query)


def parent(url: str) -> str:
    """Return the folder that holds a file. An HTTP URL loses its query, as a signature is for one file."""
    if not is_remote(url):
        return str(Path(url).parent)
    return with_path(url, _path_of(url).rpartition("/")[0], keep_query=not is_http(url))


def join(folder: str, name: str) -> str:
    """Return the path or URL of a file in a folder. An absolute `name` replaces the folder only if that is local."""
    if not is_remote(folder):
        return name if name.startswith("/") else f"{folder}/{name}"
    name = name.removeprefix("./").lstrip("/")
    if is_http(folder):
        name = quote(name)
    return with_path(folder, f"{_path_of(folder).rstrip('/')}/{name}")


def relative(folder: str, url: str) -> str:
    """Return a file's name within a folder. This undoes `join`."""
    if not is_remote(folder):
        return url.removeprefix(folder + "/")
    name = _path_of(url).removeprefix(_path_of(folder).rstrip("/") + "/")
    return unquote(name) if is_http(folder) else name


def natural_order(name: str) -> list[int | str]:
    """Return a sort key that puts `2.jpg` before `10.jpg`."""
    pieces = re.split(r"(\d+)", name)  # Text and numbers alternate, and text comes first.
    return [int(piece) if position % 2 == 1 else piece for position, piece in enumerate(pieces)]


def expand_braces(pattern: str, where: str) -> Iterator[str]:
    """Expand `{000..099}` and `{a,b}` as a shell does, unless a local file has that very name.

    `where` names the setting, for messages.
    """
    # The braces may be in the query, as in `get?shard={1..9}`.
    text = Location(pattern).reveal()
    if "{" not in text or (not is_remote(pattern) and os.path.exists(pattern)):  # noqa: PTH110
        return iter([pattern])
    if text.count("{") > _MAX_BRACES or _count_expansions(text) > MAX_FILES:
        raise UserError(f"{where}: {pattern:.300} names over {MAX_FILES:,} files. Check its braces.")
    try:
        return map(Location, braceexpand(text, escape=False))
    except ValueError:
        raise UserError(f"{where}: {pattern:.300} has an unclosed brace. Write it like {{000..099}}.tar.") from None


def _count_expansions(pattern: str) -> int:
    """Estimate how many names a pattern's braces stand for, without expanding them."""
    counts = [group.count(",") + 1 for group in re.findall(r"\{[^{}]*", pattern)]
    for first, last in re.findall(r"\{(-?\d+)\.\.(-?\d+)", pattern):
        is_absurd = len(first + last) > _MAX_RANGE_DIGITS
        counts.append(MAX_FILES + 1 if is_absurd else abs(int(last) - int(first)) + 1)
    for first, last in re.findall(r"\{([A-Za-z])\.\.([A-Za-z])", pattern):
        counts.append(abs(ord(last) - ord(first)) + 1)
    return math.prod(counts)


def local_matches(pattern: str) -> Iterator[str]:
    """Return the local paths that match. Only `*` and `**` are special, because real names hold brackets."""
    escaped = "*".join(glob.escape(piece) for piece in pattern.split("*"))
    return glob.iglob(escaped, recursive=True)  # noqa: PTH207
