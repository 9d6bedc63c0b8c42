"""Keeps a list of the files that we wrote into a user's folder, so that we replace those alone, and only unchanged."""

import json
from collections.abc import Iterable, Iterator
from fnmatch import fnmatch
from pathlib import Path

from internvl_train.errors import UserError
from internvl_train.io.seals import FileRecord, read_checked, write_checked

_LIST_FILE = ".written"
# File managers leave these in any folder that someone looks at.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini", "._*")


class OwnedFiles:
    """The files that we wrote under one folder. A `name` is that of a file or a subfolder directly in it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        stored = read_checked(folder / _LIST_FILE)
        self.has_list = stored is not None
        # While a file is being replaced, it has two records.
        self._records: dict[str, list[FileRecord]] = {
            path: list(map(FileRecord._make, records)) for path, records in json.loads(stored or "{}").items()
        }

    def first_foreign(self, names: Iterable[str], read_whole: bool = True) -> Path | None:
        """Return a file under these names that is not ours, or that has been edited since, if there is one."""
        files = files_under(self._folder, names)
        return next((file for file in files if not self._records_matching(file, read_whole)), None)

    def refuse_foreign(self, names: Iterable[str], read_whole: bool = True) -> None:
        if file := self.first_foreign(names, read_whole):
            raise not_ours_error(file)

    def add(self, origin: Path, files: Iterable[Path]) -> None:
        """List files as ours, before they move from the folder `origin` into this one."""
        for file in files:
            path = file.relative_to(origin).as_posix()
            self._records[path] = [*self._records_matching(self._folder / path, read_whole=False), FileRecord.of(file)]
        write_checked(self._folder / _LIST_FILE, json.dumps(self._records).encode())

    def _records_matching(self, file: Path, read_whole: bool) -> list[FileRecord]:
        records = self._records.get(file.relative_to(self._folder).as_posix(), [])
        return [record for record in records if record.matches(file, read_whole)][-1:]


def files_under(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """Yield each of these that is a file or a link, and all the files and links in each that is a folder."""
    for name in names:
        top = folder / name
        for path in sorted(top.rglob("*")) if top.is_dir() else [top]:
            if (path.is_file() or path.is_symlink()) and not _matches_any(path.name, _LITTER):
                yield path


def first_unexpected(folder: Path, patterns: Iterable[str]) -> Path | None:
    """Return a file, at any depth in a folder of ours, whose name is none of those that we give."""
    files = files_under(folder.parent, [folder.name])
    return next((file for file in files if not _matches_any(file.name, patterns)), None)


def not_ours_error(file: Path) -> UserError:
    return UserError(
        f"{file}: is not as this program wrote it, and would be replaced. Move it away, or set another output_dir."
    )


def _matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch(name, pattern) for pattern in patterns)
