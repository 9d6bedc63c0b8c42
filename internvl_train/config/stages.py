"""The stages of a run, chained so that each starts from the model that an earlier one saves."""

from dataclasses import dataclass, replace
from pathlib import Path

from internvl_train.config.documents import Document
from internvl_train.config.merging import merge_settings
from internvl_train.config.sections import Config, ModelConfig, TrainConfig
from internvl_train.config.settings import (
    MODEL_LLM,
    MODEL_PATH,
    MODEL_VISION,
    STARTING_MODEL_KEYS,
    ScopedSettings,
    Setting,
    last_setting,
)
from internvl_train.errors import UserError
from internvl_train.io.paths import local_path

_AFTER = ("after",)
_OBJECTIVES_BY_SETTING = {"beta": ("dpo", "mpo"), "teacher": ("distill",), "loss_average": ("supervised",)}


@dataclass(frozen=True)
class Stage:
    """One stage of a run, with its settings merged and validated."""

    name: str
    config: Config
    # A model with this stage's tokenizer and shapes that exists before the earlier stages have run.
    # With it, every stage's data can be indexed and planned up front.
    planning_model: ModelConfig
    # A config that was given as a mapping has no file.
    config_file: Path | None
    # The top-level `output_dir`, which holds all of the run's stages.
    run_dir: Path
    # These were given with the config file, as a command line writes them.
    overrides: tuple[str, ...] = ()

    @property
    def planning_teacher(self) -> str | None:
        """Return `train.teacher`, unless it is what an earlier stage of this run has yet to write."""
        teacher = self.config.train.teacher
        path = local_path(teacher or "").resolve()
        return None if path.is_relative_to(self.run_dir.resolve()) and not path.exists() else teacher


def single_stage(document: Document, settings: list[Setting]) -> Stage:
    """Return the only stage of a config without `stages`. It writes straight into `output_dir`."""
    config = merge_settings(settings, document)
    train = config.train
    name = f"stage {train.stage:g}" if train.objective == "supervised" else train.objective
    return Stage(name, config, config.model, document.file, config.output_dir)


def chain_stages(document: Document, from_file: ScopedSettings, from_overrides: ScopedSettings) -> list[Stage]:
    """Return the stages of a config that lists them. Each writes into `output_dir/NAME`."""
    stages: list[Stage] = []
    for position, name in enumerate(from_file.by_stage):
        stage_settings = from_file.by_stage[name] + from_overrides.by_stage[name]
        _refuse_run_wide_keys(stage_settings)
        previous = _previous_stage(stages, stage_settings)

        # The order is from the weakest to the strongest.
        settings = [
            *_shared_with_stage(from_file.shared, previous),
            *from_file.by_stage[name],
            *_shared_with_stage(from_overrides.shared, previous),
            *from_overrides.by_stage[name],
        ]
        if previous:
            settings.append(_starting_model_setting(previous, stage_settings, document))
        config = merge_settings([setting for setting in settings if setting.key != _AFTER], document, name)

        # Two stages over the same data should not walk through it in the same order.
        seed = config.seed if last_setting(stage_settings, ("seed",)) else config.seed + position
        run_dir = config.output_dir
        config = config.model_copy(update={"output_dir": run_dir / name, "seed": seed})
        planning_model = _stand_in_model(config.model, previous.planning_model) if previous else config.model
        stages.append(Stage(name, config, planning_model, document.file, run_dir))
    return stages


def without_unused_settings(stages: list[Stage]) -> list[Stage]:
    """Take each objective's settings out of the stages that have another, so that one can be set for a whole run.

    Refuse one that no stage uses, as its author may have forgotten `train.objective`.
    """
    used_objectives = {stage.config.train.objective for stage in stages}
    result = []
    for stage in stages:
        train = stage.config.train
        for name, objectives in _OBJECTIVES_BY_SETTING.items():
            default = TrainConfig.model_fields[name].default
            if train.objective in objectives or getattr(train, name) == default:
                continue
            if used_objectives.isdisjoint(objectives):
                raise UserError(
                    f"train.{name}: is for train.objective {' or '.join(objectives)}, which no stage has. "
                    "Set that objective, or remove it."
                )
            train = train.model_copy(update={name: default})
        result.append(replace(stage, config=stage.config.model_copy(update={"train": train})))
    return result


def select_stages(stages: list[Stage], name: str | None) -> list[Stage]:
    """Return the stage of that name, where `2` stands for `stage2`. Without a name, return them all."""
    if name is None:
        return list(stages)
    selected = [stage for stage in stages if name in (stage.name, stage.name.removeprefix("stage").strip())]
    if not selected:
        raise UserError(f"--stage: there is no `{name}`. The stages are {', '.join(stage.name for stage in stages)}.")
    return selected


def _refuse_run_wide_keys(stage_settings: list[Setting]) -> None:
    for setting in stage_settings:
        if setting.key == ("output_dir",):
            raise UserError(f"{setting.origin}: output_dir: a stage writes to output_dir/NAME. Remove the key.")
        if setting.is_under(("branch",)):
            raise UserError(f"{setting.origin}: branch: its checkpoint says which stage it is of. Set it for all.")


def _previous_stage(earlier_stages: list[Stage], stage_settings: list[Setting]) -> Stage | None:
    """Return the stage whose model this one starts from: the one that `after` names, or else the one before it."""
    after = last_setting(stage_settings, _AFTER)
    if after is None or after.value is None:
        return earlier_stages[-1] if earlier_stages else None
    for stage in earlier_stages:
        if stage.name == str(after.value):
            return stage
    earlier_names = ", ".join(stage.name for stage in earlier_stages) or "there is none"
    raise UserError(f"{after.origin}: after: `{after.value}` is not an earlier stage ({earlier_names}). Correct it.")


def _shared_with_stage(shared: list[Setting], previous: Stage | None) -> list[Setting]:
    """Return the shared settings that apply to a stage. Only the first stage starts from the model that they name."""
    if previous is None:
        return shared
    return [setting for setting in shared if setting.key not in STARTING_MODEL_KEYS]


def _starting_model_setting(previous: Stage, stage_settings: list[Setting], document: Document) -> Setting:
    """Return the setting that starts a stage from the previous one's model, or with a new `llm`, from its ViT."""
    named_models = [setting for setting in stage_settings if setting.names_starting_model]
    for setting in reversed(named_models):
        if setting.key != MODEL_LLM:
            raise UserError(
                f"{setting.origin}: {setting.dotted_key}: a later stage starts from the one before it "
                "and may only name another `llm`. Remove the key, or start a run of its own."
            )
    key = MODEL_VISION if named_models else MODEL_PATH
    return Setting(key, str(previous.config.result_folder), str(document))


def _stand_in_model(model: ModelConfig, previous_stand_in: ModelConfig) -> ModelConfig:
    """Return `model` with the previous stage's output, which does not exist yet, replaced by what that is made from."""
    tile_size = model.tile_size or previous_stand_in.tile_size
    if model.llm:
        vision = previous_stand_in.path or previous_stand_in.vision
        return model.model_copy(update={"vision": vision, "tile_size": tile_size})
    system_prompt = previous_stand_in.system_prompt if model.system_prompt is None else model.system_prompt
    new_tokens = tuple(dict.fromkeys(previous_stand_in.new_tokens + model.new_tokens))
    return previous_stand_in.model_copy(
        update={"tile_size": tile_size, "system_prompt": system_prompt, "new_tokens": new_tokens}
    )
