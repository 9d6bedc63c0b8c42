"""Lists a local folder's files at any depth, and sorts them by what they are."""

import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from internvl_train.data.media.files import MEDIA_SUFFIXES
from internvl_train.errors import UserError

MAX_FOLDER_FILES = 10_000_000
_CAPTION_SUFFIXES = (".txt", ".caption")
_DATA_FILE = re.compile(r".*\.(?P<kind>parquet|arrow|tar|tgz|jsonl|json|csv|tsv|xlsx|xlsm|xls|ods)(\.gz|\.bz2|\.xz)?")
# These describe a data set, or are a program's by-products.
_NOT_DATA = re.compile(
    r"(dataset_infos?|dataset_dict|state|meta|config|.*_stats)\.json|(skipped|metrics)\.jsonl|cache-\w+\.arrow"
    r"|(readme|licen[sc]e|citation)\b.*|thumbs\.db|desktop\.ini|.*\.(md|py|ya?ml|sh|ipynb|html|lock)"
)
# Hidden files, macOS's copies, and the lock of a workbook that is open start with these.
_HIDDEN_PREFIXES = (".", "__MACOSX", "__pycache__", "~$")
# A folder with one of these is a run or a curation, which may well be written beside its data.
_OUR_OUTPUTS = ("run.json", "curation.json")


class Listing(NamedTuple):
    """A listing has paths relative to its folder."""

    media: list[str]
    # These two have the `.txt` and the `.json` file of the same name as an image or a video, by that file's path.
    captions: dict[str, str]
    row_files: dict[str, str]
    # This has the kind of each file of rows, such as "csv".
    data_files: dict[str, str]
    other_files: list[str]


def list_folder_tree(folder: str) -> Listing:
    media = []
    others = {}
    for count, name in enumerate(_walk(folder), 1):
        if count > MAX_FOLDER_FILES:
            raise UserError(f"{folder}: holds over {MAX_FOLDER_FILES:,} files. Name its files of rows instead.")
        lower_name = name.lower()
        if lower_name.endswith(MEDIA_SUFFIXES):
            media.append(name)
        else:
            stem, dot, suffix = name.rpartition(".")
            others[stem + dot + suffix.lower()] = name
    captions = _files_beside(media, others, _CAPTION_SUFFIXES)
    row_files = _files_beside(media, others, (".json",))

    data_files = {}
    other_files = []
    for name in set(others.values()).difference(captions.values(), row_files.values()):
        base_name = name.rpartition("/")[2].lower()
        if _NOT_DATA.fullmatch(base_name):
            continue
        if match := _DATA_FILE.fullmatch(base_name):
            data_files[name] = match["kind"]
        else:
            other_files.append(name)
    return Listing(media, captions, row_files, data_files, other_files)


def shared_prefix(names: list[str]) -> str:
    """Return the folder that holds all of these paths, with a slash at its end, or else an empty text."""
    folder = os.path.commonpath(list({name.rpartition("/")[0] for name in names}))
    return f"{folder}/" if folder else ""


def _files_beside(media: list[str], others: dict[str, str], suffixes: tuple[str, ...]) -> dict[str, str]:
    """Return `a.txt`, or else `a.jpg.txt`, for each `a.jpg` that has one. `others` has suffixes in lower case."""
    found = {}
    for suffix in reversed(suffixes if others else ()):
        for name in media:
            if beside := others.get(name.rpartition(".")[0] + suffix) or others.get(name + suffix):
                found[name] = beside
    return found


def _walk(folder: str) -> Iterator[str]:
    """Yield the relative path of each file. Links are followed, except those that lead back to where they are."""

    def raise_error(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=raise_error, followlinks=True):
        prefix = "" if parent == folder else parent[len(folder) :].lstrip("/") + "/"
        is_loop = bool(prefix) and os.path.islink(parent) and _contains(parent, os.path.dirname(parent))  # noqa: PTH114, PTH120
        if is_loop or (prefix and any(name in files for name in _OUR_OUTPUTS)):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(_HIDDEN_PREFIXES)]
        yield from (prefix + name for name in files if not name.startswith(_HIDDEN_PREFIXES))


def _contains(folder: str, other: str) -> bool:
    return f"{os.path.realpath(other)}/".startswith(f"{os.path.realpath(folder)}/")
