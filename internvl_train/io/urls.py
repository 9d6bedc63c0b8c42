"""Where data is: a local path or an fsspec URL, or a pattern of them. Both are plain strings."""

import glob
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.parse import quote, unquote

from braceexpand import braceexpand

from internvl_train.errors import UserError

MAX_FILES = 1_000_000
_PATH = r"(?<=://)(.*?)(?=::|$)"


def is_remote(url: str) -> bool:
    return "://" in url


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def absolute(url: str, base: Path) -> str:
    url = url.removeprefix("file://")
    return url if is_remote(url) else str(base / Path(url).expanduser())


def redacted(url: str) -> str:
    """Without a password or a signature, for messages and reports."""
    return re.sub(r"(?<=://)[^/@]*:[^/@]*@|\?.*", "", url) if is_remote(url) else url


def with_path(url: str, change: Callable[[str], str]) -> str:
    """Changes a URL's path. In a chain such as `zip://a.png::s3://b/c.zip`, that is the first link's which has one."""
    start, path, rest = re.split(_PATH, url, maxsplit=1)
    return start + change(path) + rest


def parent(url: str) -> str:
    if not is_remote(url):
        return str(Path(url).parent)
    return with_path(url.partition("?")[0] if is_http(url) else url, lambda path: path.rpartition("/")[0])


def join(folder: str, name: str) -> str:
    if not is_remote(folder):
        return name if name.startswith("/") else f"{folder}/{name}"
    name = name.removeprefix("./").lstrip("/")
    return with_path(folder, lambda path: f"{path.rstrip('/')}/{quote(name) if is_http(folder) else name}")


def relative(folder: str, url: str) -> str:
    """The name that `join` makes that of."""
    if not is_remote(folder):
        return url.removeprefix(folder + "/")
    outer, inner = (re.split(_PATH, one, maxsplit=1)[1] for one in (folder, url))
    name = inner.removeprefix(outer.rstrip("/") + "/")
    return unquote(name) if is_http(folder) else name


def natural_order(name: str) -> list[int | str]:
    """A sort key that puts `2.jpg` before `10.jpg`."""
    return [int(part) if number % 2 else part for number, part in enumerate(re.split(r"(\d+)", name))]


def expand_braces(pattern: str, where: str) -> Iterator[str]:
    if "{" not in pattern or (not is_remote(pattern) and Path(pattern).exists()):
        return iter([pattern])
    ranges = [abs(int(last) - int(first)) + 1 for first, last in re.findall(r"\{(\d+)\.\.(\d+)", pattern)]
    choices = [group.count(",") + 1 for group in re.findall(r"\{[^{}]*", pattern)]
    if math.prod(ranges + choices) > MAX_FILES:
        raise UserError(f"{where}: {redacted(pattern)} names over {MAX_FILES:,} files. Check its braces.")
    try:
        return braceexpand(pattern, escape=False)
    except ValueError:
        raise UserError(
            f"{where}: {redacted(pattern)} has an unclosed brace. Write it like {{000..099}}.tar."
        ) from None


def local_matches(pattern: str) -> Iterator[str]:
    """Only `*` and `**` are special, as real names hold brackets."""
    return glob.iglob("*".join(map(glob.escape, pattern.split("*"))), recursive=True)  # noqa: PTH207
