"""The settings of one stage, with their types, limits and effects on the result. docs/config.md explains each."""

# pydantic copies a default for each instance, so a list is a safe one.
# ruff: noqa: RUF012

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from internvl_train.config.effects import (
    DecidesIndirectly,
    DecidesResult,
    DecidesWeights,
    FreeToChange,
    RunSection,
)
from internvl_train.config.field_types import (
    PARSE_INTEGER,
    Count,
    Duration,
    Folder,
    FractionBelowOne,
    Interval,
    Name,
    NonNegative,
    Positive,
    PositiveCount,
    Section,
    StepRange,
    as_list,
    as_list_unsplit,
)
from internvl_train.config.source import FrameCount, FrameSampling, Source, TileLimit
from internvl_train.errors import UserError
from internvl_train.tokens import IMAGE_CONTEXT, IMAGE_END, IMAGE_START, TURN_END, TURN_START, VIDEO

LossAverage = Literal["token", "sample", "square"]
# This says what a sample weighs in its step's loss. Under `tile`, that is its number of tiles.
Weighting = LossAverage | Literal["tile"]
ObjectiveName = Literal["supervised", "dpo", "mpo", "distill"]
# `embeddings` are the LLM's input and output matrices. In the config, `llm` includes them.
Part = Literal["vision", "projector", "llm", "embeddings"]
# An empty list becomes None, which is what a stored run that lacks the setting counts as.
Parts = Annotated[list[Part] | None, BeforeValidator(lambda value: as_list(value) or None)]
LoraRank = Annotated[int, Field(gt=0, le=4096), PARSE_INTEGER]
# The validation's figures have such keys in metrics.jsonl.
VALIDATION_KEY_PREFIX = "validation_"
VALIDATION_LOSS = "validation_loss"

_CHAT_MARKUP = (TURN_START, TURN_END, VIDEO, "<image>", "assistant\n", IMAGE_START, IMAGE_END, IMAGE_CONTEXT)


class Phase(Section):
    """One phase of a curriculum, which changes the mix from some point of the run on."""

    # The share of the run that comes before this phase.
    start: FractionBelowOne
    # The factor on the share of each source or category that is named.
    weights: dict[str, Annotated[float, Field(ge=0, le=1e6)]]


def _as_validation_key(name: str) -> str:
    return name if name.startswith(VALIDATION_KEY_PREFIX) else VALIDATION_KEY_PREFIX + name


ValidationKey = Annotated[Name, AfterValidator(_as_validation_key)]


class AdaptiveMix(Section):
    """A mix that follows the validation, and draws more from the categories that score worst."""

    # The mix is decided anew after every so many steps.
    every: Annotated[int, Field(gt=0, le=10**8), PARSE_INTEGER]
    # The key in metrics.jsonl that scores a category. By default it is the first of `train.metrics`, or else the loss.
    by: ValidationKey | None = None
    # A category's share stays within this factor of its configured share, up and down.
    max_factor: Annotated[float, Field(ge=1, le=1000)] = 3.0


class FrameLimits(NamedTuple):
    """The fewest and the most frames to take from a source's videos, and whether their labels show the time."""

    fewest: int
    most: int
    timestamps: bool
    # The frames lie closer together where more moves, and their number follows from that.
    by_motion: bool = False


class ModelConfig(RunSection):
    """The model to start from: a whole one in `path`, or one that is assembled from `vision` and `llm`."""

    path: DecidesIndirectly[Name | None] = None
    vision: DecidesIndirectly[Name | None] = None
    llm: DecidesIndirectly[Name | None] = None
    # The pixels along one side of a tile.
    tile_size: DecidesWeights[Annotated[int, Field(gt=0, le=4096), PARSE_INTEGER] | None] = None
    # None keeps the model's system prompt, and "" means no system prompt.
    system_prompt: DecidesResult[str | None] = None
    new_tokens: DecidesWeights[Annotated[tuple[Name, ...], BeforeValidator(as_list_unsplit)]] = ()

    @field_validator("new_tokens")
    @classmethod
    def _check_and_deduplicate_tokens(cls, tokens: tuple[str, ...]) -> tuple[str, ...]:
        for token in tokens:
            overlaps_markup = any(markup in token or token in markup for markup in _CHAT_MARKUP)
            if token != token.strip() or overlaps_markup:
                raise ValueError(
                    f"`{token}` has a space at one end or overlaps the chat format, and must be spelled otherwise"
                )
        return tuple(dict.fromkeys(tokens))

    @model_validator(mode="after")
    def _check_whole_or_parts(self) -> Self:
        if self.path and (self.vision or self.llm):
            raise ValueError(
                "give either `path`, or `vision` and `llm`, and set the rest to null; `vision` may name a whole model"
            )
        if not self.path and not (self.vision and self.llm):
            raise ValueError("give `path` for a whole model, or both `vision` and `llm` to assemble one")
        return self


class DataConfig(RunSection):
    """The sources, and how they are tiled, mixed, packed and loaded."""

    sources: DecidesIndirectly[dict[str, Source]]
    # Sources may change during a run. A share is taken out of `sources`, and so may not.
    validation: DecidesIndirectly[dict[str, Source] | float | None] = None
    # The limit for all of a sample's images together, without thumbnails.
    max_tiles: DecidesResult[TileLimit] = 12
    # Neighbouring tiles share this much of their side.
    tile_overlap: DecidesResult[Annotated[float, Field(ge=0, le=0.5)]] = 0
    # The most tokens and tiles that a pack holds.
    pack_tokens: DecidesResult[Annotated[int, Field(gt=1, le=2**24), PARSE_INTEGER]] = 16384
    pack_tiles: DecidesResult[Annotated[int, Field(gt=0, le=2**16), PARSE_INTEGER]] = 48
    min_frames: DecidesIndirectly[FrameCount] = 8
    max_frames: DecidesIndirectly[FrameCount] = 32
    frame_timestamps: DecidesIndirectly[bool] = False
    frame_sampling: DecidesIndirectly[FrameSampling] = "uniform"
    # `sqrt` evens out the mix of large and small sources.
    balance: DecidesResult[Literal["none", "sqrt"]] = "none"
    curriculum: DecidesIndirectly[list[Phase]] = []
    adaptive_mix: DecidesResult[AdaptiveMix | None] = None
    # The loader processes of each rank.
    workers: FreeToChange[Count] = 4
    cache_dir: FreeToChange[Folder | None] = None

    @field_validator("balance", "curriculum", mode="before")
    @classmethod
    def _null_means_default(cls, value: Any, info: ValidationInfo) -> Any:
        return cls.model_fields[str(info.field_name)].default if value is None else value

    @property
    def held_out_share(self) -> float | None:
        return self.validation if isinstance(self.validation, float) else None

    def frame_limits_of(self, name: str) -> FrameLimits:
        """Return a source's frame limits. `max_frames` wins over a larger `min_frames`."""
        source = self.sources[name]
        max_frames = source.max_frames or self.max_frames
        min_frames = min(max_frames, source.min_frames or self.min_frames)
        timestamps = self.frame_timestamps if source.frame_timestamps is None else source.frame_timestamps
        by_motion = (source.frame_sampling or self.frame_sampling) == "motion"
        # Without their times, unevenly spaced frames would misstate how fast things happen.
        return FrameLimits(min_frames, max_frames, timestamps or by_motion, by_motion)

    def sources_as_indexed(self) -> dict[str, Source]:
        """Return the sources, each with those of this section's settings that its index depends on."""
        sources = {}
        for name, source in self.sources.items():
            limits = self.frame_limits_of(name)
            update = {"frame_sampling": "motion", "min_frames": limits.fewest}
            sources[name] = source.model_copy(update=update) if limits.by_motion else source
        return sources

    def weight_of(self, name: str, phase: Phase) -> float:
        """Return a source's weight in a phase: by its name, or else by its category, or else 1."""
        category_weight = phase.weights.get(self.sources[name].category or "", 1.0)
        return phase.weights.get(name, category_weight)

    def category_of(self, name: str) -> str:
        """Return the category under which an adaptive mix weighs a source. One without any is its own."""
        return self.sources[name].category or name

    def validation_categories(self) -> dict[str, str]:
        """Return each validation source's category: its own, or else that of its namesake in training."""
        sources = self.validation if isinstance(self.validation, dict) else self.sources
        return {
            name: source.category or (self.category_of(name) if name in self.sources else name)
            for name, source in sources.items()
        }

    def max_tiles_of(self, source: str) -> int:
        return self.sources[source].max_dynamic_patch or self.max_tiles


def _check_stage(stage: float) -> float:
    if stage not in (1, 1.5, 2):
        raise ValueError("must be 1, 1.5 or 2")
    return stage


class TrainConfig(RunSection):
    """What trains, how and for how long. The recipe fills in optimizer settings and a batch size that are `None`."""

    # The stage of the InternVL 2.5 recipe, which chooses what trains and the defaults.
    stage: DecidesWeights[Annotated[float, AfterValidator(_check_stage)]] = 2
    # A branch may not change it, as DPO's reference would then be the origin's starting model, and not the checkpoint.
    objective: DecidesWeights[ObjectiveName] = "supervised"
    # Under `dpo` and `mpo`, an answer's reward is this times its log-probability over the reference's.
    beta: DecidesResult[Positive] = 0.1
    # Under `distill`, this is the ViT to learn from, or a model that holds it.
    teacher: DecidesIndirectly[Name | None] = None
    learning_rate: DecidesResult[NonNegative | None] = None
    vision_learning_rate: DecidesResult[NonNegative | None] = None
    projector_learning_rate: DecidesResult[NonNegative | None] = None
    llm_learning_rate: DecidesResult[NonNegative | None] = None
    freeze: DecidesWeights[Parts] = None
    unfreeze: DecidesWeights[Parts] = None
    vision_lora_rank: DecidesWeights[LoraRank | None] = None
    llm_lora_rank: DecidesWeights[LoraRank | None] = None
    lora_alpha: DecidesWeights[Positive | None] = None
    lora_dropout: DecidesResult[FractionBelowOne | None] = None
    warmup_steps: DecidesResult[Count | None] = None
    weight_decay: DecidesResult[NonNegative | None] = None
    drop_path: DecidesResult[FractionBelowOne | None] = None
    max_grad_norm: DecidesResult[Positive] = 1.0
    # The batch size, counted over all ranks.
    packs_per_step: DecidesResult[PositiveCount | None] = None
    # Unless `packs_per_step` is set, this chooses both the number of packs and their size. `auto` suits a fine-tune.
    samples_per_step: DecidesResult[
        Annotated[Annotated[int, Field(gt=0, le=2**24)] | Literal["auto"], PARSE_INTEGER] | None
    ] = None
    epochs: DecidesResult[Annotated[float, Field(gt=0, le=1e5)]] = 1.0
    # If it is set, `epochs` is ignored.
    max_steps: DecidesResult[Annotated[int, Field(gt=0, le=10**8), PARSE_INTEGER] | None] = None
    loss_average: DecidesResult[LossAverage] = "square"
    save_steps: FreeToChange[Interval] = 500
    keep_checkpoints: FreeToChange[PositiveCount] = 2
    validate_steps: FreeToChange[Interval | None] = None
    # Each validation generates answers to at most `metric_samples` samples, and scores them by these.
    metrics: FreeToChange[Annotated[list[Name], BeforeValidator(as_list)]] = []
    metric_samples: FreeToChange[PositiveCount] = 1000
    # The key in metrics.jsonl that picks the best checkpoint.
    best_by: FreeToChange[ValidationKey | None] = VALIDATION_LOSS
    # The run ends after this many validations in a row that do not beat the best.
    early_stopping: FreeToChange[PositiveCount | None] = None
    # Whether a LoRA stage writes `model/` beside `adapter/`.
    merge_lora: FreeToChange[bool] = True
    time_limit: FreeToChange[Duration | None] = None
    # How long a pack may take before it counts as a stall.
    stall_limit: FreeToChange[Duration] = "5m"
    trackers: FreeToChange[Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(as_list)]] = []

    @property
    def learns_from_pairs(self) -> bool:
        return self.objective in ("dpo", "mpo")

    @property
    def weighting(self) -> Weighting:
        if self.learns_from_pairs:
            return "sample"
        return "tile" if self.objective == "distill" else self.loss_average

    @property
    def lora_ranks(self) -> dict[str, int]:
        """Return the LoRA rank of each part that has one."""
        ranks = {"llm": self.llm_lora_rank, "vision": self.vision_lora_rank}
        return {part: rank for part, rank in ranks.items() if rank}

    @property
    def part_learning_rates(self) -> dict[str, float]:
        """Return the peak learning rate of each part that does not use the common one."""
        rates = {
            "vision": self.vision_learning_rate,
            "projector": self.projector_learning_rate,
            "llm": self.llm_learning_rate,
            "embeddings": self.llm_learning_rate,
        }
        return {part: rate for part, rate in rates.items() if rate is not None}

    @model_validator(mode="after")
    def _check_unfrozen_parts(self) -> Self:
        for part in self.unfreeze or ():
            if part in (self.freeze or ()):
                raise ValueError(f"`{part}` is in both `freeze` and `unfreeze`. Remove one")
        for part in self.unfreeze or ():
            if part in self.lora_ranks:
                raise ValueError(
                    f"`{part}` is in `unfreeze` and has a LoRA rank. It trains whole or by LoRA: remove one"
                )
        return self


class EngineConfig(RunSection):
    """How the packs are run: sharding, precision, recomputation and kernels. None of it changes what is in a pack."""

    backend: FreeToChange[Literal["auto", "ddp", "fsdp", "deepspeed"]] = "auto"
    zero_stage: FreeToChange[Annotated[Literal["auto", 1, 2, 3], PARSE_INTEGER]] = "auto"
    # The number of ranks that share one copy of the model under FSDP2.
    shard_group_size: FreeToChange[PositiveCount | None] = None
    # Whether sharded state is kept in host memory.
    offload: FreeToChange[bool] = False
    deepspeed_config: FreeToChange[Folder | None] = None
    # The number of neighbouring ranks that share each pack.
    sequence_parallel: FreeToChange[Annotated[PositiveCount, Field(le=1024)]] = 1
    precision: DecidesIndirectly[Literal["auto", "bf16", "fp32", "fp8"]] = "auto"
    activation_checkpointing: FreeToChange[bool | Literal["auto"]] = "auto"
    # These two win over `activation_checkpointing`.
    recompute_vision_layers: FreeToChange[Count | None] = None
    recompute_llm_layers: FreeToChange[Count | None] = None
    compile: FreeToChange[bool | Literal["auto"]] = "auto"
    triton_loss: FreeToChange[bool | Literal["auto"]] = "auto"
    # The most disk space that a frozen ViT's outputs may take, to spare later epochs the ViT.
    vit_cache_gib: FreeToChange[Annotated[float, Field(ge=0, le=1e6)]] = 50

    def packs_at_once(self, world_size: int) -> int:
        """Return how many packs so many ranks run side by side, or refuse ranks that do not make whole groups."""
        if world_size % self.sequence_parallel:
            raise UserError(
                f"engine.sequence_parallel: {self.sequence_parallel} does not divide the number of ranks, "
                f"{world_size}. Change either; `plan` and `report` take the ranks as --world-size."
            )
        return world_size // self.sequence_parallel

    @property
    def implied_backend(self) -> str:
        """Return `backend`, or for `auto` the engine that another setting calls for, if any does."""
        if self.backend != "auto":
            return self.backend
        if self.deepspeed_config or self.zero_stage in (2, 3):
            return "deepspeed"
        if self.shard_group_size:
            return "fsdp"
        return "auto"

    @model_validator(mode="after")
    def _check_settings_suit_backend(self) -> Self:
        backend = self.implied_backend
        if self.shard_group_size and backend != "fsdp":
            raise ValueError(f"`shard_group_size` is for fsdp, and the engine is {backend}. Set it to null")
        if self.deepspeed_config and backend != "deepspeed":
            raise ValueError(f"`deepspeed_config` is for deepspeed, and the engine is {backend}. Set it to null")
        if self.offload and backend == "ddp":
            raise ValueError("ddp cannot `offload`. Set `backend` to fsdp or deepspeed")
        return self


class BranchConfig(RunSection):
    """Another run's checkpoint to continue from, and the steps after it to leave out."""

    checkpoint: DecidesIndirectly[Folder | None] = None
    skip_steps: DecidesResult[Annotated[list[StepRange], BeforeValidator(as_list)]] = []

    @model_validator(mode="after")
    def _check_skips_have_checkpoint(self) -> Self:
        if self.skip_steps and not self.checkpoint:
            raise ValueError("`skip_steps` needs a `checkpoint` from before those steps")
        return self


class Config(RunSection):
    """All the settings of one stage."""

    output_dir: FreeToChange[Folder]
    seed: DecidesResult[Annotated[int, Field(ge=0, lt=2**63), PARSE_INTEGER]] = 0
    model: DecidesIndirectly[ModelConfig]
    data: DecidesIndirectly[DataConfig]
    train: DecidesIndirectly[TrainConfig] = TrainConfig()
    engine: DecidesIndirectly[EngineConfig] = EngineConfig()
    branch: DecidesIndirectly[BranchConfig] = BranchConfig()

    @property
    def result_folder(self) -> Path:
        """Return the folder that the stage writes last, and that the next stage starts from."""
        writes_only_adapter = self.train.lora_ranks and not self.train.merge_lora
        return self.output_dir / ("adapter" if writes_only_adapter else "model")
