"""This module makes an adapter or a checkpoint look like the model folder that `export` would write for it."""

from pathlib import Path
from tempfile import TemporaryDirectory

from torch import Tensor

from internvl_train.errors import UserError
from internvl_train.io.paths import local_path
from internvl_train.model.blueprint import Blueprint, read_blueprint
from internvl_train.model.formats.loading import commonest_dtype, memory_map_model, stored_tensors
from internvl_train.model.formats.pretrained import PretrainedFiles, Tensors
from internvl_train.model.formats.run_states import find_state
from internvl_train.model.formats.saving import write_config_files
from internvl_train.model.formats.tensor_names import EMBEDDINGS
from internvl_train.model.formats.trained_weights import TrainedWeights

_being_opened: set[Path] = set()


def open_model_files(name: str) -> PretrainedFiles:
    """Return the files of a model, or of whatever a run has saved."""
    name = find_state(name)
    weights = TrainedWeights.open(local_path(name))
    return TrainedFiles(name, weights) if weights else PretrainedFiles(name)


def read_starting_blueprint(name: str, weights: TrainedWeights, moved_to: str | None = None) -> Blueprint:
    """Return the blueprint of the model that the weights were trained from, and refuse any other weights."""
    advice = "If that has moved, `export` with --base MODEL gives a whole model."
    if weights.folder in _being_opened:
        raise UserError(f"{name}: lies where the model was that it started from. {advice}")
    model = weights.record.model.model_copy(update={"path": moved_to}) if moved_to else weights.starting_model()
    _being_opened.add(weights.folder)
    try:
        blueprint = read_blueprint(model)
    except UserError as error:
        if moved_to:
            raise
        raise UserError(f"{error}\n{name} was trained on that model. {advice}") from None
    finally:
        _being_opened.remove(weights.folder)
    if blueprint.weights_fingerprint() != weights.record.weights_fingerprint:
        raise UserError(
            f"{name}: was trained on other weights than {blueprint.base.name} has, and needs its own. {advice}"
        )
    return blueprint.with_preprocessing(weights.record.own_preprocessing)


class TrainedFiles(PretrainedFiles):
    """The configs and the tokenizer go into a temporary folder. The weights are merged in memory, on demand."""

    def __init__(self, name: str, weights: TrainedWeights) -> None:
        self._weights = weights
        starting_blueprint = read_starting_blueprint(name, weights)
        vlm = memory_map_model(starting_blueprint, weights.record.seed)
        self._starting_tensors = stored_tensors(vlm)
        self._dtype = weights.dtype or commonest_dtype(self._starting_tensors)
        self._temporary_folder = TemporaryDirectory(prefix="internvl-train-")
        write_config_files(
            vlm, self._dtype, starting_blueprint, weights.record.max_tiles, Path(self._temporary_folder.name)
        )
        super().__init__(self._temporary_folder.name)
        self.name = name

    def tensors(self) -> Tensors:
        return {name: self._tensor(name) for name in self._starting_tensors}

    def embeddings_if_downloaded(self) -> Tensor:
        return self._tensor(EMBEDDINGS)

    def fingerprint(self) -> str:
        return self._weights.fingerprint()

    def _tensor(self, name: str) -> Tensor:
        return self._weights.apply_to(name, self._starting_tensors[name]).to(self._dtype)
