"""Makes rows of a folder's images and videos: with the caption beside each, or else with its folder as its class."""

import json
import os
import re
from collections.abc import Collection, Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from internvl_train.data.sources.containers.converted import ConvertedRow
from internvl_train.data.sources.containers.record import MAX_JSON_BYTES, MIB
from internvl_train.data.sources.conversions.tables import TableSettings
from internvl_train.data.sources.folder_listing import Listing, list_folder_tree, shared_prefix
from internvl_train.data.sources.rows.attachments import IMAGE_KEYS, VIDEO_KEYS
from internvl_train.errors import DamagedFile
from internvl_train.io.storage import refuse_if_disk_fault
from internvl_train.io.urls import natural_order
from internvl_train.wording import some_of

# YOLO keeps a picture's boxes in a text file beside it: a class, and then numbers from 0 to 1.
_YOLO_LINE = re.compile(r"\d+( +[01]?\.\d+| +[01]){4,} *(\n|$)")
_NO_CLASSES = {"images", "imgs", "jpegimages", "masks", "labels", "annotations"}


def convert(folder: str, settings: TableSettings, notes: list[str]) -> Iterator[ConvertedRow]:
    listing = list_folder_tree(folder)
    media = sorted(listing.media, key=natural_order)
    if not settings.needs_answers:
        return ({"file_name": name} for name in media)
    if listing.captions or listing.row_files:
        return (_captioned_row(folder, name, listing, settings.encoding) for name in media)
    return _labelled_rows(media, notes)


def _captioned_row(folder: str, name: str, listing: Listing, encoding: str | None) -> ConvertedRow:
    """Return the row that `NAME.json` and `NAME.txt` give, as they would in a tar."""
    if name not in listing.captions and name not in listing.row_files:
        return f"{name} has no caption beside it"
    row: Any = {}
    try:
        if name in listing.row_files:
            row = json.loads(_read_text(f"{folder}/{listing.row_files[name]}", encoding))
        if name in listing.captions and isinstance(row, dict):
            row["caption"] = _read_text(f"{folder}/{listing.captions[name]}", encoding)
    except (OSError, ValueError, RecursionError) as error:
        refuse_if_disk_fault(error, folder)
        return f"the text beside {name} cannot be read: {error}"
    if not isinstance(row, dict):
        return f"{listing.row_files[name]} is not a JSON object"
    if _YOLO_LINE.match(str(row.get("caption"))):
        raise DamagedFile(f"the text beside {name} holds YOLO's boxes, and no caption. Export them in COCO's format")
    # The row's own name for its picture starts at its own folder, and not at the source's.
    for key in (*IMAGE_KEYS, *VIDEO_KEYS):
        if isinstance(row.get(key), str) and Path(row[key]).name == Path(name).name:
            del row[key]
    return row | {"file_name": name}


def _read_text(path: str, encoding: str | None) -> str:
    with open(path, "rb") as file:  # noqa: PTH123 (a `Path` takes longer to make than a caption to read)
        if os.fstat(file.fileno()).st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is over {MAX_JSON_BYTES // MIB} MiB")
        content = file.read()
    return content.decode(encoding or json.detect_encoding(content))


def has_answers(listing: Listing) -> bool:
    """Return whether a folder says anything about its images: in files of rows, in captions, or by their classes."""
    has_texts = listing.data_files or listing.captions or listing.row_files
    return bool(has_texts) or not listing.media or _are_classes(_files_by_folder(listing.media).keys() - {""})


def _files_by_folder(media: list[str]) -> dict[str, list[str]]:
    """Group the files by the first folder in their path that not all share. Those without one are under ""."""
    shared_length = len(shared_prefix(media))
    files_by_class: dict[str, list[str]] = {}
    for name in media:
        label, slash, _ = name[shared_length:].partition("/")
        files_by_class.setdefault(label if slash else "", []).append(name)
    return files_by_class


def _are_classes(folders: Collection[str]) -> bool:
    return len(folders) > 1 and _NO_CLASSES.isdisjoint(map(str.lower, folders))


def _labelled_rows(media: list[str], notes: list[str]) -> Iterator[ConvertedRow]:
    """Yield each file with its folder as its label. The classes take turns."""
    files_by_class = _files_by_folder(media)
    unlabelled = files_by_class.pop("", [])
    if not _are_classes(files_by_class):
        raise DamagedFile(
            "no answers were found for its images. Put a caption in NAME.txt right beside each, or add a "
            "metadata.csv with `file_name`, `question` and `answer`, or sort them into a folder for each class"
        )
    notes.append(f"the answers are the names of {len(files_by_class):,} folders: {some_of(list(files_by_class))}")
    rows_by_class = [[{"file_name": name, "label": label} for name in names] for label, names in files_by_class.items()]
    yield from filter(None, chain.from_iterable(zip_longest(*rows_by_class)))
    yield from (f"{name} is in no class's folder" for name in unlabelled)
