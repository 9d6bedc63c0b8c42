"""An adapter and a checkpoint hold only what their stage trained, and a record of the model that it started from."""

import hashlib
import json
import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from internvl_train.config import ModelConfig, TrainConfig
from internvl_train.config.documents import read_mapping
from internvl_train.errors import DamagedFile, UserError
from internvl_train.model.formats.checkpoints import (
    MANIFEST,
    RECORD_FILE,
    Manifest,
    check_file,
    file_checksum,
    read_manifest,
    shard_file,
    tensor_key,
)
from internvl_train.model.formats.preprocessing import OwnPreprocessing
from internvl_train.model.formats.pretrained import Tensors, read_tensors
from internvl_train.model.formats.tensor_names import part_of
from internvl_train.model.lora import ADAPTER_WEIGHTS_FILE, PEFT_PREFIX, adapter_scales, merge

RECORD_FORMAT = 1
MODEL_KEYS = ("path", "vision", "llm")
# A run's identity has the fingerprint of its starting weights under this key.
WEIGHTS_KEY = "the model's weights"


class StartRecord(BaseModel):
    """This is the content of `RECORD_FILE`."""

    format: int = RECORD_FORMAT
    # Its folders are absolute. The seed drew an assembled model's projector.
    model: ModelConfig
    seed: int
    weights_fingerprint: str
    max_tiles: int
    # This is LoRA's alpha / rank, by part.
    scales: dict[str, float]
    # The earliest adapters lack these two: the precision that the stage computed in, and where the stage was.
    dtype: Literal["float32", "bfloat16"] | None = None
    stage_folder: Path | None = None
    own_preprocessing: OwnPreprocessing = OwnPreprocessing()


@dataclass(frozen=True)
class TrainedWeights:
    """This is an adapter's folder or a checkpoint. Its tensors are read on first use."""

    folder: Path
    record: StartRecord
    # An adapter has none.
    manifest: Manifest | None

    @classmethod
    def open(cls, folder: Path) -> Self | None:
        """Return the trained weights in the folder, or None if it is neither an adapter of ours nor a checkpoint."""
        manifest = None
        if (folder / MANIFEST).is_file() or (folder / shard_file(0)).is_file():
            try:
                manifest = read_manifest(folder)
            except DamagedFile as damage:
                raise _damaged_error(folder, damage) from None
        if (folder / RECORD_FILE).is_file():
            return cls(folder.resolve(), _read_record(folder / RECORD_FILE), manifest)
        return cls(folder.resolve(), _record_from_run(folder, manifest), manifest) if manifest else None

    @property
    def dtype(self) -> torch.dtype | None:
        return getattr(torch, self.record.dtype) if self.record.dtype else None

    def starting_model(self) -> ModelConfig:
        """Return the recorded model. One that is gone is looked for where it would be if it moved with the run."""
        model = self.record.model
        stage_folder = self.folder.parents[1] if self.manifest and self.folder.parents[1:] else self.folder.parent
        moved = {}
        for key in MODEL_KEYS:
            recorded = Path(getattr(model, key) or "")
            if self.record.stage_folder and recorded.is_absolute() and not recorded.exists():
                candidate = (stage_folder / os.path.relpath(recorded, self.record.stage_folder)).resolve()
                if candidate.exists():
                    moved[key] = str(candidate)
        return model.model_copy(update=moved)

    def fingerprint(self) -> str:
        checksums = self.manifest.files if self.manifest else file_checksum(self.folder / ADAPTER_WEIGHTS_FILE)
        return hashlib.sha256(json.dumps([self.record.weights_fingerprint, checksums]).encode()).hexdigest()

    def apply_to(self, name: str, base_tensor: Tensor) -> Tensor:
        """Return the starting model's tensor as training left it: merged with its adapter, replaced, or unchanged."""
        module_prefix = name.removesuffix("weight")
        lora_a = self._trained_tensor(module_prefix + "lora_A.weight")
        lora_b = self._trained_tensor(module_prefix + "lora_B.weight")
        if lora_a is not None and lora_b is not None:
            return merge(base_tensor, lora_a, lora_b, self.record.scales[part_of(name)])
        trained = self._trained_tensor(name)
        return base_tensor if trained is None else trained

    def _trained_tensor(self, name: str) -> Tensor | None:
        """Return the tensor that peft's file would have under this name, if it trained."""
        if self.manifest is None:
            return self._files[0].get(PEFT_PREFIX + name)
        name = name.replace(".lora_A.", ".lora_A.default.").replace(".lora_B.", ".lora_B.default.")
        stored = self.manifest.tensors.get(name)
        if stored is None:
            return None
        pieces_in_order = sorted(stored["pieces"], key=lambda piece: piece[1])
        pieces = [self._files[rank][tensor_key("weights", name)].flatten() for rank, _, _ in pieces_in_order]
        return torch.cat(pieces).view(stored["shape"])

    @cached_property
    def _files(self) -> list[Tensors]:
        """Return the tensors of the adapter's file, or of each rank's file, memory-mapped."""
        if self.manifest is None:
            return [read_tensors(self.folder / ADAPTER_WEIGHTS_FILE)]
        files = []
        for rank in range(len(self.manifest.files)):
            file = self.folder / shard_file(rank)
            try:
                check_file(file, self.manifest.files[file.name])
            except DamagedFile as damage:
                raise _damaged_error(self.folder, damage) from None
            files.append(read_tensors(file))
        return files


def _damaged_error(folder: Path, damage: DamagedFile) -> UserError:
    return UserError(f"{folder}: is damaged, or its run has just pruned it: {damage}. Name another checkpoint.")


def _read_record(file: Path) -> StartRecord:
    content = read_mapping(file)
    if content.get("format") != RECORD_FORMAT:
        raise UserError(f"{file}: has format {content.get('format')}. Upgrade internvl-train.")
    try:
        return StartRecord.model_validate(content)
    except ValidationError:
        raise UserError(f"{file}: is not as the run wrote it. Restore it from a copy.") from None


def _record_from_run(folder: Path, manifest: Manifest) -> StartRecord:
    """Return the record that an early checkpoint lacks, from its run's identity and config."""
    config_file = folder.resolve().parent.parent / "config.yaml"
    if not config_file.is_file():
        raise UserError(f"{folder}: does not say which model it started from. Put it back into its run's folder.")
    identity = manifest.identity
    written_model = read_mapping(config_file).get("model") or {}
    model: dict[str, Any] = {key: identity.get(f"model.{key}") for key in ModelConfig.model_fields}
    lora = {key: identity.get(f"train.{key}") for key in ("llm_lora_rank", "vision_lora_rank", "lora_alpha")}
    source_limits = {limit for key, limit in identity.items() if key.endswith(".max_dynamic_patch")}
    return StartRecord(
        model=ModelConfig.model_validate(model | {key: written_model.get(key) for key in MODEL_KEYS}),
        seed=identity["seed"],
        weights_fingerprint=identity[WEIGHTS_KEY],
        max_tiles=max(limit or identity["data.max_tiles"] for limit in source_limits),
        scales=adapter_scales(TrainConfig.model_validate(lora)),
        dtype="float32" if identity["engine.precision"] == "fp32" else "bfloat16",
    )
