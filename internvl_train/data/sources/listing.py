"""Lists the files that a source names, and finds each one's folder in the cache."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from internvl_train.config import Source
from internvl_train.config.source import PictureSource
from internvl_train.data.sources.containers import (
    TABLE_SUFFIXES,
)
from internvl_train.data.sources.conversions.tables import TableSettings
from internvl_train.data.sources.files import DISTRUSTED, SourceFile
from internvl_train.data.sources.folders import find_data
from internvl_train.data.sources.rows.fields import name_of
from internvl_train.data.sources.rows.formats import known_keys
from internvl_train.distributed.workers import map_in_threads
from internvl_train.errors import UserError
from internvl_train.io.atomic import remove_folder
from internvl_train.io.cache import announce_disk_cost, cache_key, mark_as_used
from internvl_train.io.seals import SEAL_SUFFIX, is_seal_intact
from internvl_train.io.storage import (
    find_files,
    has_random_access,
    size_of,
    unpacked_name,
    version_of,
)
from internvl_train.io.urls import is_remote

# A local source up to this size is identified by all its bytes. A larger one would take too long to read at each start.
READ_WHOLE_BYTES = 256 * 2**20


def list_files(name: str, source: Source, cache: Path) -> list[SourceFile]:
    """Expand the source's `annotation`, and give each file a cache folder that changes when the file does."""
    error_prefix = f"source `{name}`"
    pictures_alone = isinstance(source, PictureSource)
    urls = []
    folder_versions = {}
    folder_notes = []
    try:
        for url in find_files(source.annotation, error_prefix):
            if not is_remote(url) and (Path(url).is_char_device() or Path(url).is_fifo()):
                raise UserError(
                    f"{error_prefix}: {url} is a device or a pipe, which cannot be read twice. Save it as a file."
                )
            if is_remote(url) or not Path(url).is_dir():
                urls.append(url)
                continue
            data = find_data(url, source.split, pictures_alone)
            urls += data.paths
            folder_notes += [f"{url}: {note}" for note in data.notes]
            if data.version:
                folder_versions[data.paths[0]] = data.version
        sizes = map_in_threads(size_of, urls)
    except FileNotFoundError as error:
        raise UserError(f"{error_prefix}: no file at {error.filename}. Correct its `annotation`.") from None
    read_whole = sum(sizes) <= READ_WHOLE_BYTES
    users_names = {name_of(key) for keys in source.columns.values() for key in keys}
    table = TableSettings(tuple(sorted(known_keys() | users_names)), source.sheet, source.encoding, not pictures_alone)

    def describe(index: int) -> SourceFile:
        url = urls[index]
        suffix = Path(unpacked_name(url)).suffix
        # An Arrow file is mapped into memory.
        needs_copy = not has_random_access(url) or (is_remote(url) and suffix == ".arrow")
        is_local_file = not is_remote(url) and url not in folder_versions
        stamp = version_of(url, read_whole=False) if is_local_file else None
        version = folder_versions.get(url) or version_of(url, read_whole)
        digest = version if is_local_file and read_whole else None
        is_table = url in folder_versions or suffix in TABLE_SUFFIXES
        folder = cache / "files" / cache_key(version, needs_copy, suffix, table if is_table else None)
        _remove_if_damaged(folder, read_whole)
        return SourceFile(url, sizes[index], folder, needs_copy, table, tuple(folder_notes), stamp, digest)

    return map_in_threads(describe, range(len(urls)))


def _remove_if_damaged(folder: Path, read_whole: bool) -> None:
    """Remove a file's folder from the cache if a copy in it is damaged, and else mark it as used."""
    with suppress(FileNotFoundError):  # It is new, or another rank has just removed it.
        paths = list(folder.iterdir())
        seals = [path for path in paths if path.name.endswith(SEAL_SUFFIX)]
        if folder / DISTRUSTED in paths or not all(is_seal_intact(seal, read_whole) for seal in seals):
            remove_folder(folder)
        else:
            mark_as_used(folder)


def announce_copies(files: Sequence[SourceFile], cache: Path) -> None:
    """Print how much disk space the copies that are still to be made will take, and raise if there is too little."""
    to_copy = [file for file in files if file.needs_copy and not file.has_cached_layout]
    description = f"Files that cannot be read by range ({len(to_copy):,}) are copied, unpacked,"
    announce_disk_cost(description, "at least", sum(file.size for file in to_copy), cache)
