"""Decides what a local folder holds as data: some files of rows, or else its images and videos themselves."""

import hashlib
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from internvl_train.config.source import HELD_OUT_SPLIT
from internvl_train.data.sources.folder_listing import Listing, list_folder_tree, shared_prefix
from internvl_train.data.sources.rows.splits import purpose_of, split_word_in
from internvl_train.errors import UserError
from internvl_train.io.urls import natural_order
from internvl_train.wording import counted, some_of

# A hub data set names its files like `NAME-00000-of-00004.parquet`, whatever its splits are called.
_HUB_SHARD = re.compile(r"(?P<split>\w+)-\d{5}-of-\d{5}.*\.parquet")
# Files of one of these kinds are the data, whatever else lies beside them: img2dataset lists its tars in Parquet.
_PACKED_KINDS = ("tar", "tgz", "parquet", "arrow")
# COCO's other files repeat a part of its boxes, or have no annotations.
_NOT_FOR_TRAINING = re.compile(r"(.*/)?(person_keypoints|image_info)_[\w-]+\.json")


class FolderData(NamedTuple):
    """This is what is read of a folder."""

    # These are files of rows, or else one folder of images, whose path then ends in a slash.
    paths: list[str]
    # For a folder of images, this changes whenever a row of it would.
    version: str | None
    # These say what was left out.
    notes: list[str]


def find_data(folder: str, split: str | None, pictures_alone: bool = False) -> FolderData:
    """Return what to read of the folder. Of one with splits, that is `split`, or by default the training split."""
    folder = _current_snapshot(folder.rstrip("/"))
    listing = list_folder_tree(folder)
    notes: list[str] = []
    if candidates := _files_of_rows(folder, listing):
        names_by_split: dict[str | None, list[str]] = {}
        for name in candidates:
            names_by_split.setdefault(_split_of_file(folder, name), []).append(name)
        chosen_split = _choose_split(folder, names_by_split, split, notes)
        names = _nearest_files(folder, names_by_split[chosen_split], listing)
        if len(names) > 1 and listing.data_files[names[0]] not in _PACKED_KINDS:
            notes.append(f"all of {some_of(sorted(names))} are read")
        _note_unread(listing.data_files.keys() - names, notes)
        if pictures_alone and listing.media:
            notes.append(
                f"of its {counted(len(listing.media), 'picture')}, only those in {some_of(sorted(names))} are read. "
                "To take them all, move the files of rows out of the folder"
            )
        return FolderData([f"{folder}/{name}" for name in sorted(names, key=natural_order)], None, notes)
    if not listing.media:
        raise UserError(f"{folder}: holds no images and no file of rows, such as CSV, JSONL or Parquet. Name another.")

    prefix = shared_prefix(listing.media)
    loose_files = [name for name in listing.media if "/" not in name[len(prefix) :]]
    subfolders = {name[len(prefix) :].partition("/")[0] for name in set(listing.media).difference(loose_files)}
    # Beside `bus` and `car`, `train` is a class.
    if len(set(filter(None, map(purpose_of, subfolders)))) > 1:
        _note_unread(loose_files, notes)
        inner = find_data(f"{folder}/{prefix}{_choose_split(folder, subfolders, split, notes)}", None, pictures_alone)
        return inner._replace(notes=notes + inner.notes)
    _note_unread([*listing.data_files, *listing.other_files], notes)
    return FolderData([f"{folder}/"], _version_of(folder, listing), notes)


def _current_snapshot(folder: str) -> str:
    """Return the folder of the revision that was last downloaded, if this is a data set in the hub's cache."""
    reference = Path(folder, "refs", "main")
    if reference.is_file() and Path(folder, "snapshots").is_dir():
        return f"{folder}/snapshots/{Path(reference.read_text().strip()).name}"
    return folder


def _files_of_rows(folder: str, listing: Listing) -> list[str]:
    """Return the files that may hold the folder's rows, or none if its images are the rows."""
    files = {name: kind for name, kind in listing.data_files.items() if not _NOT_FOR_TRAINING.fullmatch(name)}
    metadata = [name for name in files if name.rpartition("/")[2].lower().startswith("metadata.")]
    if metadata and listing.media:
        return metadata
    if listing.captions:
        tables = [name for name, kind in files.items() if kind not in _PACKED_KINDS]
        if tables:
            raise UserError(
                f"{folder}: has both captions beside its images and {some_of(sorted(tables))}. Name that file as the "
                "source, or move it out of the folder to train on the captions."
            )
        return []
    for packed_kind in _PACKED_KINDS:
        if packed := [name for name, kind in files.items() if kind == packed_kind]:
            return packed
    return list(files)


def _nearest_files(folder: str, names: list[str], listing: Listing) -> list[str]:
    """Return those of the files that are in the fewest subfolders. They must be of one kind."""
    if listing.data_files[names[0]] in _PACKED_KINDS or all("metadata." in name.lower() for name in names):
        nearest = names
    else:
        least_depth = min(name.count("/") for name in names)
        nearest = [name for name in names if name.count("/") == least_depth]
    if len({listing.data_files[name] for name in nearest}) > 1:
        raise UserError(f"{folder}: holds {some_of(sorted(nearest))}, which may repeat one another. Name one of them.")
    return nearest


def _split_of_file(folder: str, name: str) -> str | None:
    *parents, base_name = name.split("/")
    shard = _HUB_SHARD.fullmatch(base_name)
    if shard and shard["split"] not in ("data", "part", "shard"):
        return shard["split"]
    if parents and Path(folder, "dataset_dict.json").exists():
        return parents[0]
    return split_word_in(name)


def _choose_split(folder: str, found: Collection[str | None], wanted: str | None, notes: list[str]) -> str | None:
    """Return one of the splits that were found. None stands for the files that belong to no split."""
    # Of `test` and `testmini`, the shorter name is the usual one.
    named = sorted(filter(None, found), key=lambda split: (len(split), split))
    is_default = wanted in (None, HELD_OUT_SPLIT)
    if not named or (is_default and len(found) == 1):
        return next(iter(found))
    purposes = {None: ["train"], HELD_OUT_SPLIT: ["validation", "test"]}.get(wanted, [wanted])
    candidates: list[str | None] = [split for split in named if split == wanted]
    candidates += [split for purpose in purposes for split in named if purpose_of(split) == purpose]
    if wanted is None and None in found:
        candidates.append(None)
    if not candidates:
        raise UserError(f"{folder}: has the splits {some_of(sorted(named))}. Set the source's `split` to one of them.")
    chosen = candidates[0]
    if others := sorted(split for split in named if split != chosen):
        about_chosen = f"the split `{chosen}` is read, and not" if chosen else "what is named as a split is not read:"
        notes.append(f"{about_chosen} {some_of(others)}")
    return chosen


def _note_unread(names: Iterable[str], notes: list[str]) -> None:
    if unread := sorted(names):
        notes.append(f"it has {counted(len(unread), 'other file')}, not read: {some_of(unread)}")


def _version_of(folder: str, listing: Listing) -> str:
    digest = hashlib.sha256(os.fsencode("\0".join([folder, *sorted(listing.media)])))
    for name in sorted([*listing.captions.values(), *listing.row_files.values()]):
        status = os.stat(f"{folder}/{name}")  # noqa: PTH116 (a `Path` would take longer to make than this call)
        digest.update(os.fsencode(f"\0{name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"))
    return digest.hexdigest()
