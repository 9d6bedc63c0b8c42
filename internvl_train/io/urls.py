"""Works on the locations of data as text: local paths, fsspec URLs, and patterns of either.

A URL may be a chain of links, such as `zip://a.png::s3://bucket/images.zip` for a file inside a remote zip.
"""

import glob
import math
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote

from braceexpand import braceexpand

from internvl_train.errors import UserError

MAX_FILES = 1_000_000
# A link's path runs from its `://` to the next link, or to the end.
_LINK_PATH = re.compile(r"(?<=://)(.*?)(?=::|$)")
_CREDENTIALS_OR_QUERY = re.compile(r"(?<=://)[^/@]*:[^/@]*@|\?.*")


def is_remote(url: str) -> bool:
    return "://" in url


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def absolute(url: str, base: Path) -> str:
    """Return a local path resolved from the folder `base`. A remote URL stays as it is."""
    url = url.removeprefix("file://")
    return url if is_remote(url) else str(base / Path(url).expanduser())


def redacted(url: str) -> str:
    """Return the URL without its password and its query, which may hold a signature, for messages and reports."""
    return _CREDENTIALS_OR_QUERY.sub("", url) if is_remote(url) else url


def _path_of(url: str) -> str:
    """Return a URL's path. In a chain, that is the path of the first link that has one."""
    _, path, _ = _LINK_PATH.split(url, maxsplit=1)
    return path


def with_path(url: str, path: str) -> str:
    """Return the URL with another path. In a chain, it replaces the path of the first link that has one."""
    protocol, _, later_links = _LINK_PATH.split(url, maxsplit=1)
    return protocol + path + later_links


def parent(url: str) -> str:
    """Return the folder that holds a file. An HTTP URL loses its query."""
    if not is_remote(url):
        return str(Path(url).parent)
    if is_http(url):
        url = url.partition("?")[0]
    return with_path(url, _path_of(url).rpartition("/")[0])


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
    if "{" not in pattern or (not is_remote(pattern) and Path(pattern).exists()):
        return iter([pattern])
    if _count_expansions(pattern) > MAX_FILES:
        raise UserError(f"{where}: {redacted(pattern)} names over {MAX_FILES:,} files. Check its braces.")
    try:
        return braceexpand(pattern, escape=False)
    except ValueError:
        raise UserError(
            f"{where}: {redacted(pattern)} has an unclosed brace. Write it like {{000..099}}.tar."
        ) from None


def _count_expansions(pattern: str) -> int:
    """Estimate how many names a pattern's braces stand for, without expanding them."""
    range_lengths = [abs(int(last) - int(first)) + 1 for first, last in re.findall(r"\{(\d+)\.\.(\d+)", pattern)]
    choice_counts = [group.count(",") + 1 for group in re.findall(r"\{[^{}]*", pattern)]
    return math.prod(range_lengths + choice_counts)


def local_matches(pattern: str) -> Iterator[str]:
    """Return the local paths that match. Only `*` and `**` are special, because real names hold brackets."""
    escaped = "*".join(glob.escape(piece) for piece in pattern.split("*"))
    return glob.iglob(escaped, recursive=True)  # noqa: PTH207
