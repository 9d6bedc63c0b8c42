"""This prepares the model that a config's objective needs, and builds that objective around it."""

from transformers import PreTrainedModel

from internvl_train.config import Config
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.formats.preprocessing import Preprocessing
from internvl_train.model.packed import ChooseRecomputed, RecomputedBlocks
from internvl_train.model.prepare import TeacherVit, prepare_distillation, prepare_model
from internvl_train.train.objectives import Objective
from internvl_train.train.objectives.distillation import DistillationObjective
from internvl_train.train.objectives.preference import TERM_WEIGHTS, PreferenceObjective
from internvl_train.train.objectives.supervised import SupervisedObjective


def build_objective(
    vlm: PreTrainedModel,
    preprocessing: Preprocessing,
    teacher: TeacherVit | None,
    config: Config,
    kernels: Kernels,
    choose_recomputed: ChooseRecomputed = lambda _: RecomputedBlocks(),
) -> Objective:
    """Take `vlm` apart, and return the objective. Only a stage that distils has a `teacher`."""
    train = config.train
    if train.objective == "distill":
        assert teacher
        return DistillationObjective(
            prepare_distillation(vlm, preprocessing, teacher, config, kernels, choose_recomputed)
        )
    model = prepare_model(vlm, preprocessing, config, kernels, choose_recomputed)
    if train.learns_from_pairs:
        return PreferenceObjective(model, TERM_WEIGHTS[train.objective], train.beta)
    return SupervisedObjective(model, train.loss_average)
