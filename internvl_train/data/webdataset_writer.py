"""Writes sources as WebDataset shards. Images and videos are copied as they are, not encoded again."""

import json
import re
import tarfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from io import BytesIO
from itertools import chain, count, islice
from pathlib import Path, PurePosixPath
from typing import Any

from internvl_train.config import Source
from internvl_train.config.meta import BESIDE_META
from internvl_train.data.media.images import image_suffix
from internvl_train.data.media.video import measure_videos, still_frames
from internvl_train.data.sources.containers.record import MAX_ROW_BYTES
from internvl_train.data.sources.reading import read_source
from internvl_train.data.sources.rows.attachments import VIDEO_SUFFIXES
from internvl_train.data.sources.rows.writing import to_json, to_row
from internvl_train.data.sources.sample import File, Video
from internvl_train.data.sources.scanning import ParsedRow
from internvl_train.data.sources.skipped import SKIPPED, SkippedRow
from internvl_train.errors import BadSample, UserError
from internvl_train.io.atomic import append_lines, atomic_folder, remove_drafts
from internvl_train.io.cache import cache_folder
from internvl_train.io.storage import read_range, size_of
from internvl_train.wording import counted

SHARD_BYTES = 10**9
# Leaves room for the tar's own headers.
_MAX_MEDIA_BYTES = MAX_ROW_BYTES * 9 // 10


def write_shards(sources: dict[str, Source], output: Path, samples_per_shard: int, cache_dir: Path | None) -> None:
    output = output.expanduser().absolute()
    if output.exists() and (output.is_file() or any(output.iterdir())):
        raise UserError(f"{output}: already exists, and would be overwritten. Name a new folder.")
    remove_drafts(output.parent, output.name)
    meta, skipped = {}, list[SkippedRow]()
    with atomic_folder(output) as draft:
        for name, source in sources.items():
            folder = _new_folder_for(name, draft)
            samples = read_source(
                "Sharding", name, source, cache_folder(cache_dir), lambda _, row: members_of(row), skipped
            )
            written, shards = _write_source(samples, folder, samples_per_shard)
            settings = source.model_dump(exclude={"annotation", "root", "caption_prompt"}, exclude_defaults=True)
            meta[name] = {"annotation": f"{folder.name}/{shard_pattern(shards)}", BESIDE_META: True, **settings}
            print(f"{name}: {counted(written, 'sample')} in {counted(shards, 'shard')}", flush=True)
        (draft / "meta.json").write_text(json.dumps(meta, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        append_lines(draft / SKIPPED, map(asdict, skipped))
    if skipped:
        print(f"Unusable rows: {len(skipped):,}, listed in {output / SKIPPED}")
    print(f"Train on them with data.sources={output / 'meta.json'}")


def file_stem_for(source_name: str) -> str:
    """Return a name for a source's file or folder that every file system takes."""
    return re.sub(r"[^\w-]+", "_", source_name)[:60] or "_"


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
    stem = file_stem_for(source_name)
    candidates = (parent / f"{stem}{number or ''}" for number in count())
    folder = next(path for path in candidates if not path.exists())
    folder.mkdir()
    return folder


def _write_source(samples: Iterator[dict[str, bytes]], folder: Path, samples_per_shard: int) -> tuple[int, int]:
    """Return how many samples and how many shards were written."""
    written = 0
    shards = 0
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
    return written, shards


def members_of(read: ParsedRow) -> dict[str, bytes]:
    """A sample's files by their extensions: `json`, and `jpg` or the like for one file, `0.jpg`, `1.png` for more."""
    members: dict[str, bytes] = {}
    measure_videos(read.sample.videos)  # Refuses what is not a video, so that a row cannot have just any file copied.
    frames = {video: still_frames(video) for video in read.sample.videos}
    is_single = len(read.sample.media) == 1 and not any(frames.values())
    room = _MAX_MEDIA_BYTES

    def add(file: File, suffix: str) -> str:
        nonlocal room
        name = suffix if is_single else f"{len(members)}.{suffix}"
        members[name] = (
            read_range(file.name, 0, min(size_of(file.name), room + 1)) if file.content is None else file.content
        )
        room -= len(members[name])
        if room < 0:
            raise BadSample(
                f"the row's files are over {_MAX_MEDIA_BYTES >> 20} MiB, too much for one sample of a shard"
            )
        return name

    def add_image(file: File) -> str:
        return add(file, image_suffix(file))

    def add_video(video: Video) -> Any:
        suffix = PurePosixPath(video.files[0].name).suffix.lower()
        known = suffix in (*VIDEO_SUFFIXES, ".gif")
        return list(map(add_image, frames[video])) or add(video.files[0], suffix[1:] if known else "mp4")

    row = to_row(read.sample, read.fields, add_image, add_video)
    return members | {"json": to_json(row)}
