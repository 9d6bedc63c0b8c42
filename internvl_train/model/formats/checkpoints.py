"""This defines a checkpoint on disk: a folder `checkpoints/step-N`, with one file for each rank and a manifest."""

import hashlib
import json
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from internvl_train.errors import DamagedFile, UserError
from internvl_train.io.atomic import remove_folder
from internvl_train.io.owned_files import first_unexpected

CHECKPOINTS = "checkpoints"
MANIFEST = "checkpoint.json"
# Format 2 lacks `objective_state`.
CHECKPOINT_FORMAT = 3
# In a checkpoint and in an adapter's folder, this file names the model that the run started from.
RECORD_FILE = "internvl_train.json"
# In a stage's folder, this is a link to the best checkpoint.
BEST = "best"


@dataclass(frozen=True)
class Manifest:
    """The manifest says what a checkpoint's files hold. Its fields' names are the keys of checkpoint.json."""

    step: int
    # This is Adam's own count: the steps that were not skipped.
    updates: int
    # This is the identity of the run that wrote it. A branch compares its own with it.
    identity: dict[str, Any]
    # Each file has its SHA-256 here, by name.
    files: dict[str, str]
    # Each trained tensor has its `shape` here, and the `pieces` of it when flat, as [file's rank, start, stop].
    tensors: dict[str, dict[str, Any]]
    format: int = CHECKPOINT_FORMAT
    # This is what the objective keeps from step to step, such as BCO's running mean.
    objective_state: dict[str, float] = field(default_factory=dict)

    def stored_fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "objective_state" or value}


def shard_file(rank: int) -> str:
    return f"shard-{rank:05}.safetensors"


def tensor_key(kind: str, name: str) -> str:
    """Return the key in a shard file of one tensor's master `weights`, or of one of its moments."""
    return f"{kind}/{name}"


def checkpoint_path(run_folder: Path, step: int) -> Path:
    return run_folder / CHECKPOINTS / f"step-{step}"


def branch_override(run_folder: Path, step: int) -> str:
    """Return the override that branches from this step's checkpoint, quoted for a shell."""
    return shlex.quote(f"branch.checkpoint={checkpoint_path(run_folder, step)}")


def saved_steps(run_folder: Path) -> list[int]:
    """Return the steps that have a checkpoint, oldest first."""
    try:
        # `glob` would take a folder that fails to be read for an empty one, and the run would start over.
        names = [path.name for path in (run_folder / CHECKPOINTS).iterdir()]
    except FileNotFoundError:
        return []
    return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"step-(\d+)", name)))


def linked_step(folder: Path) -> int | None:
    """Return the step that the stage's `best` leads to, if that is a link of ours."""
    link = folder / BEST
    match = re.fullmatch(r"checkpoints/step-(\d+)", link.readlink().as_posix()) if link.is_symlink() else None
    return int(match[1]) if match else None


def remove_checkpoint(run_folder: Path, step: int) -> Path | None:
    """Remove a checkpoint, unless someone has put a file into it. Return that file."""
    folder = checkpoint_path(run_folder, step)
    foreign_file = first_unexpected(folder, (MANIFEST, RECORD_FILE, "shard-?????.safetensors"))
    if foreign_file is None:
        remove_folder(folder)
    return foreign_file


def file_checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def check_file(file: Path, expected_checksum: str) -> None:
    """Raise `DamagedFile` unless the file is as it was written."""
    try:
        checksum = file_checksum(file)
    except FileNotFoundError:
        raise DamagedFile(f"{file.name} is missing") from None
    except OSError as error:
        raise unreadable_error(file, error) from None
    if checksum != expected_checksum:
        raise DamagedFile(f"{file.name} does not match its checksum")


def manifest_checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = manifest.stored_fields()
    (folder / MANIFEST).write_text(json.dumps(fields | {"checksum": manifest_checksum(fields)}))


def unreadable_error(file: Path, error: OSError) -> UserError:
    """Return the error for a file that cannot be read. That may pass, so it is no damage, and nothing is touched."""
    return UserError(
        f"{file}: {error.strerror}. Check the disk and the permissions, and run the same command again. "
        f"If the file is lost, move {file.parent.name} away, and the checkpoint before it is used."
    )


def read_manifest(folder: Path) -> Manifest:
    """Return a checkpoint's manifest. Raise `DamagedFile` if it is missing, or is not as it was written."""
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        raise DamagedFile(f"{MANIFEST} is missing") from None
    except OSError as error:
        raise unreadable_error(folder / MANIFEST, error) from None
    except (ValueError, RecursionError):
        raise DamagedFile(f"{MANIFEST} is not JSON") from None
    if isinstance(fields, dict):
        stored_format = fields.get("format")
        if isinstance(stored_format, int) and stored_format > CHECKPOINT_FORMAT:
            raise UserError(
                f"{folder / MANIFEST}: has format {stored_format}, and this version reads up to {CHECKPOINT_FORMAT}. "
                "Upgrade internvl-train."
            )
        stored_checksum = fields.pop("checksum", None)
        if stored_checksum == manifest_checksum(fields):
            return Manifest(**fields)
    raise DamagedFile(f"{MANIFEST} does not match its checksum")
