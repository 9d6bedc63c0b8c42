"""Writes sources as WebDataset shards. Images and videos are copied as they are, not encoded again."""

import json
import re
import tarfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from io import BytesIO
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from internvl_train.config import Source
from internvl_train.config.meta import PATHS_FROM_META
from internvl_train.data.media.files import VIDEO_OR_GIF_SUFFIXES, MediaFile, Video
from internvl_train.data.media.images import image_suffix
from internvl_train.data.media.video import measure_videos, still_frames
from internvl_train.data.sources.containers.record import MAX_ROW_BYTES, MIB
from internvl_train.data.sources.reading import read_source
from internvl_train.data.sources.rows.writing import to_json, to_row
from internvl_train.data.sources.sample import Sample
from internvl_train.data.sources.skipped import SKIPPED_FILE, SkippedRow
from internvl_train.errors import BadSample, UserError
from internvl_train.io.atomic import append_json_lines, atomic_folder, is_occupied, remove_drafts
from internvl_train.io.cache import cache_folder
from internvl_train.io.paths import local_path
from internvl_train.io.progress import print_line
from internvl_train.io.storage import read_range, size_of
from internvl_train.wording import counted

# A shard ends with the sample that takes it to this size.
SHARD_BYTES = 10**9
# This leaves room for the tar's own headers.
_MAX_MEDIA_BYTES = MAX_ROW_BYTES * 9 // 10
_MAX_STEM_LENGTH = 60


class _Written(NamedTuple):
    samples: int
    shards: int


def write_shards(sources: dict[str, Source], output: Path, samples_per_shard: int, cache_dir: Path | None) -> None:
    """Write a folder of shards for each source, and a meta file for them. `output` appears whole or not at all."""
    output = local_path(output).absolute()
    if is_occupied(output):
        raise UserError(f"{output}: already exists, and would be overwritten. Name a new folder.")
    remove_drafts(output.parent, output.name)

    meta: dict[str, Any] = {}
    skipped: list[SkippedRow] = []
    with atomic_folder(output) as draft:
        for name, source in sources.items():
            folder = _new_folder_for(name, draft)
            samples = read_source(
                "Sharding", name, source, cache_folder(cache_dir), lambda _, row: tar_members_of(row.sample), skipped
            )
            written = _write_source(samples, folder, samples_per_shard)
            meta[name] = {
                "annotation": f"{folder.name}/{shard_pattern(written.shards)}",
                PATHS_FROM_META: True,
                **source.settings_of_a_copy(),
            }
            print_line(f"{name}: {counted(written.samples, 'sample')} in {counted(written.shards, 'shard')}")
        (draft / "meta.json").write_text(json.dumps(meta, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        append_json_lines(draft / SKIPPED_FILE, map(asdict, skipped))

    if skipped:
        print_line(f"Unusable rows: {len(skipped):,}, listed in {output / SKIPPED_FILE}")
    print_line(f"Train on them with data.sources={output / 'meta.json'}")


def file_stem_for(source_name: str) -> str:
    """Return a name for a source's file or folder that every file system takes."""
    return re.sub(r"[^\w-]+", "_", source_name)[:_MAX_STEM_LENGTH] or "_"


def unique_file_stems(source_names: Sequence[str]) -> dict[str, str]:
    """Return a file name without a suffix for each source. They differ even on a file system that ignores case."""
    stem_by_source = {}
    taken_stems: set[str] = set()
    for name in source_names:
        stem = file_stem_for(name)
        if stem.lower() in taken_stems:
            stem += f".{len(taken_stems)}"
        taken_stems.add(stem.lower())
        stem_by_source[name] = stem
    return stem_by_source


def shard_name(number: int) -> str:
    return f"{number:06}.tar"


def shard_pattern(shards: int) -> str:
    """Return what a meta file's `annotation` calls that many shards."""
    return f"{{000000..{shards - 1:06}}}.tar" if shards > 1 else shard_name(0)


def add_members(archive: tarfile.TarFile, members: Mapping[str, bytes]) -> None:
    """Append one sample's files, by name. They get no time or owner, so the same samples give the same bytes."""
    for name, content in members.items():
        header = tarfile.TarInfo(name)
        header.size = len(content)
        archive.addfile(header, BytesIO(content))


def _new_folder_for(source_name: str, parent: Path) -> Path:
    """Make a folder that is named after the source. Two sources may have one stem, and the later gets a number."""
    stem = file_stem_for(source_name)
    folder = parent / stem
    number = 0
    while folder.exists():
        number += 1
        folder = parent / f"{stem}{number}"
    folder.mkdir()
    return folder


def _write_source(samples: Iterator[dict[str, bytes]], folder: Path, samples_per_shard: int) -> _Written:
    """Write the samples, each given as its files by extension, into numbered shards."""
    written = 0
    shards = 0
    # Both loops take from the one iterator, so a shard is opened only when there is a sample for it.
    for first_of_shard in samples:
        with tarfile.open(folder / shard_name(shards), "w") as archive:
            shard_bytes = 0
            for members in chain([first_of_shard], islice(samples, samples_per_shard - 1)):
                add_members(archive, {f"{written:09}.{suffix}": members[suffix] for suffix in sorted(members)})
                written += 1
                shard_bytes += sum(map(len, members.values()))
                if shard_bytes >= SHARD_BYTES:
                    break
        shards += 1
    return _Written(written, shards)


def tar_members_of(sample: Sample) -> dict[str, bytes]:
    """Return the files that store a sample in a tar, by their extensions.

    The row is `json`. A single image or video is `jpg` or the like, and several are `0.jpg`, `1.png` and so on.
    """
    # This refuses what is not a video, so that a row cannot have just any file copied.
    measure_videos(sample.videos)
    stills = {video: still_frames(video) for video in sample.videos}
    has_one_file = len(sample.media) == 1 and not any(stills.values())
    members: dict[str, bytes] = {}
    bytes_left = _MAX_MEDIA_BYTES

    def add_file(file: MediaFile, suffix: str) -> str:
        """Copy the file into `members`, and return what the row calls it."""
        nonlocal bytes_left
        content = file.content
        if content is None:
            # One byte more than fits is enough to tell that a file is too large.
            content = read_range(file.name, 0, min(size_of(file.name), bytes_left + 1))
        bytes_left -= len(content)
        if bytes_left < 0:
            raise BadSample(
                f"the row's files are over {_MAX_MEDIA_BYTES // MIB} MiB, too much for one sample of a shard"
            )
        extension = suffix if has_one_file else f"{len(members)}.{suffix}"
        members[extension] = content
        return extension

    def add_image(file: MediaFile) -> str:
        return add_file(file, image_suffix(file))

    def add_video(video: Video) -> str | list[str]:
        if stills[video]:
            return [add_image(frame) for frame in stills[video]]
        return add_file(video.files[0], _video_suffix(video.files[0]))

    fields = to_row(sample, add_image, add_video)
    members["json"] = to_json(fields)
    return members


def _video_suffix(file: MediaFile) -> str:
    """Return a suffix, without a dot, by which a tar's reader knows the file for a video."""
    suffix = PurePosixPath(file.name).suffix.lower()
    return suffix.removeprefix(".") if suffix in VIDEO_OR_GIF_SUFFIXES else "mp4"
