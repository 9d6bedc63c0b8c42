"""Checks the settings that belong to one objective, and fills in the defaults that depend on it."""

from collections.abc import Callable

from internvl_train.config.recipe import TrainedParts
from internvl_train.config.sections import Config, TrainConfig
from internvl_train.config.settings import Key
from internvl_train.errors import UserError


def settle_objective(config: Config, origin_of: Callable[[Key], str]) -> TrainConfig:
    """Return the `train` section with its objective's defaults. Refuse what the objective cannot do."""
    train = config.train
    if train.objective == "distill":
        _check_distillation(config, origin_of)
    if train.learns_from_pairs and not (train.packs_per_step or train.samples_per_step):
        return train.model_copy(update={"samples_per_step": "auto"})
    return train


def _check_distillation(config: Config, origin_of: Callable[[Key], str]) -> None:
    train = config.train
    if not train.teacher:
        raise UserError(
            f"{origin_of(('train', 'objective'))}: train.objective: `distill` needs a ViT to learn from. "
            "Set train.teacher to one, or to a model that holds it."
        )
    trained = TrainedParts.of(config)
    if "vision" not in {*trained.whole, *trained.ranks}:
        raise UserError(
            f"{origin_of(('train', 'freeze'))}: train.freeze: `distill` trains only the ViT, so this leaves nothing "
            "to train. Set train.freeze=null."
        )
    needs_llm = {
        "llm_lora_rank": "llm" in trained.ranks,
        "unfreeze": set(train.unfreeze or ()) - {"vision"},
        "metrics": train.metrics,
    }
    for name, is_set in needs_llm.items():
        if is_set:
            raise UserError(
                f"{origin_of(('train', name))}: train.{name}: `distill` runs only the ViT. Set it in other stages."
            )
