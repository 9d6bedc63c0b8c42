"""A checkpoint's folder, and what its manifest says."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from internvl_train.errors import DamagedFile, UserError

CHECKPOINTS = "checkpoints"
MANIFEST = "checkpoint.json"
CHECKPOINT_FORMAT = 2


@dataclass(frozen=True)
class Manifest:
    step: int
    # Adam's own count: the steps that were not skipped.
    updates: int
    # Of the run that wrote it. A branch compares its own with it.
    identity: dict[str, Any]
    # Each one's SHA-256, by name.
    files: dict[str, str]
    # For each trained parameter: its `shape`, and the `pieces` of it when flat, as [file number, start, stop].
    tensors: dict[str, dict[str, Any]]
    format: int = CHECKPOINT_FORMAT


def shard_file(rank: int) -> str:
    return f"shard-{rank:05}.safetensors"


def checkpoint_path(run_folder: Path, step: int) -> Path:
    return run_folder / CHECKPOINTS / f"step-{step}"


def saved_steps(run_folder: Path) -> list[int]:
    numbers = (path.name.removeprefix("step-") for path in (run_folder / CHECKPOINTS).glob("step-*"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def file_checksum(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def content_checksum(fields: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = vars(manifest)
    (folder / MANIFEST).write_text(json.dumps(fields | {"checksum": content_checksum(fields)}))


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        raise DamagedFile(f"{MANIFEST} is missing") from None
    except ValueError:
        raise DamagedFile(f"{MANIFEST} is not JSON") from None
    if isinstance(fields, dict) and isinstance(fields.get("format"), int) and fields["format"] > CHECKPOINT_FORMAT:
        raise UserError(
            f"{folder / MANIFEST}: has format {fields['format']}, and this version reads up to {CHECKPOINT_FORMAT}. "
            "Upgrade internvl-train."
        )
    if not isinstance(fields, dict) or fields.pop("checksum", None) != content_checksum(fields):
        raise DamagedFile(f"{MANIFEST} does not match its checksum")
    return Manifest(**fields)
