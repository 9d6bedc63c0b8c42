"""Every setting of one stage, with its type and limits. `None` means that the recipe decides."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationInfo,
    field_validator,
    model_validator,
)

from internvl_train.config.effects import DecidesIndirectly, DecidesResult, DecidesWeights, FreeToChange, effect_of
from internvl_train.tokens import ADDED_TOKENS, TURN_END, TURN_START, VIDEO

LossAverage = Literal["token", "sample", "square"]
# `embeddings` are the LLM's input and output matrices. In the config, `llm` includes them.
Part = Literal["vision", "projector", "llm", "embeddings"]

_MARKUP = (TURN_START, TURN_END, VIDEO, "<image>", "assistant\n", *ADDED_TOKENS[:3])


def _read_number(value: Any) -> Any:
    """Lets `2e4` be a count. Anything else is left for the field to refuse."""
    if not isinstance(value, str):
        return value
    if value.isdecimal():
        return int(value)
    try:
        number = float(value)
    except ValueError:
        return value
    return int(number) if number.is_integer() else number


def _known_stage(stage: float) -> float:
    if stage not in (1, 1.5, 2):
        raise ValueError("must be 1, 1.5 or 2")
    return stage


def _not_empty(value: Any) -> Any:
    if value == "":
        raise ValueError("must not be empty")
    return value


def seconds_in(duration: str) -> float:
    """Of a text such as `90m`, `23h30m` or `23:30:00`."""
    number = r"(\d+(?:\.\d+)?)"
    match = re.fullmatch(rf"(?:{number}d ?)?(?:{number}h ?)?(?:{number}m ?)?(?:{number}s)?", duration)
    match = match or re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", duration)
    parts = match.groups("0") if match else ()
    if not (seconds := sum(float(part) * unit for part, unit in zip(parts, (86400, 3600, 60, 1), strict=False))):
        raise ValueError("must be a time with its unit, such as 90m, 23h30m or 23:30:00")
    return seconds


def steps_in(span: str) -> range:
    """Of a text such as `501-520`, which includes both ends, or `501`."""
    match = re.fullmatch(r"(\d+)(?: ?- ?(\d+))?", span)
    if not match or not (steps := range(int(match[1]), int(match[2] or match[1]) + 1)):
        raise ValueError("must be a step or a rising range of steps, such as 501-520")
    return steps


def _readable_by(read: Callable[[str], Any]) -> BeforeValidator:
    """Keeps the user's text, so that the resolved config shows it."""

    def check(value: Any) -> str:
        read(str(value))
        return str(value)

    return BeforeValidator(check)


def as_list(value: Any) -> Any:
    return [] if value is None else [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else [] if value is None else value


_Number = BeforeValidator(_read_number)
Count = Annotated[int, Field(ge=0), _Number]
PositiveCount = Annotated[int, Field(gt=0), _Number]
TileLimit = Annotated[int, Field(gt=0, le=1024), _Number]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Name = Annotated[str, Field(min_length=1)]
Folder = Annotated[Path, BeforeValidator(_not_empty), AfterValidator(Path.expanduser)]
FrameCount = Annotated[int, Field(gt=0, le=1024), _Number]
Duration = Annotated[str, _readable_by(seconds_in)]
OneOrMany = Annotated[
    list[Name],
    Field(min_length=1),
    BeforeValidator(_one_or_many),
    PlainSerializer(lambda values: values[0] if len(values) == 1 else values),
]


# None if empty, as in the runs from before there was such a setting.
Parts = Annotated[list[Part] | None, BeforeValidator(lambda value: as_list(value) or None)]
Rank = Annotated[int, Field(gt=0, le=4096), _Number]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class RunSection(Section):
    """A part of a training config. A field that does not declare its effect on the result fails at import."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        for name in cls.model_fields:
            effect_of(cls, name)


class Source(RunSection):
    """One entry of an InternVL meta file. `None` means that the `data` section or the model decides."""

    # Paths, URLs or patterns of them.
    annotation: DecidesIndirectly[OneOrMany]
    # By default, the folder of the file that a row is in.
    root: DecidesIndirectly[str | None] = None
    data_augment: DecidesResult[bool] = False
    repeat_time: DecidesResult[Annotated[float, Field(gt=0, le=1e6)]] = 1.0
    max_dynamic_patch: DecidesResult[TileLimit | None] = None
    category: DecidesIndirectly[Name | None] = None
    system_prompt: DecidesResult[str | None] = None
    caption_prompt: DecidesResult[str] = "Describe this image."
    min_frames: DecidesIndirectly[FrameCount | None] = None
    max_frames: DecidesIndirectly[FrameCount | None] = None
    frame_timestamps: DecidesIndirectly[bool | None] = None


class Phase(Section):
    """From `start`, a share of the run, the shares of these sources or categories are multiplied."""

    start: Annotated[float, Field(ge=0, lt=1)]
    weights: dict[str, Annotated[float, Field(ge=0, le=1e6)]]


class FrameLimits(NamedTuple):
    """How one source's videos are sampled."""

    fewest: int
    most: int
    timestamps: bool


class ModelConfig(RunSection):
    path: DecidesIndirectly[Name | None] = None
    vision: DecidesIndirectly[Name | None] = None
    llm: DecidesIndirectly[Name | None] = None
    tile_size: DecidesWeights[Annotated[int, Field(gt=0, le=4096), _Number] | None] = None
    system_prompt: DecidesResult[str | None] = None
    new_tokens: DecidesWeights[Annotated[tuple[Name, ...], BeforeValidator(_one_or_many)]] = ()

    @field_validator("new_tokens")
    @classmethod
    def _not_markup(cls, tokens: tuple[str, ...]) -> tuple[str, ...]:
        for token in tokens:
            if token != token.strip() or any(own in token or token in own for own in _MARKUP):
                raise ValueError(
                    f"`{token}` has a space at one end or overlaps the chat format, and must be spelled otherwise"
                )
        return tuple(dict.fromkeys(tokens))

    @model_validator(mode="after")
    def _whole_or_parts(self) -> Self:
        if self.path and (self.vision or self.llm):
            raise ValueError(
                "give either `path`, or `vision` and `llm`, and set the rest to null; `vision` may name a whole model"
            )
        if not self.path and not (self.vision and self.llm):
            raise ValueError("give `path` for a whole model, or both `vision` and `llm` to assemble one")
        return self


class DataConfig(RunSection):
    sources: DecidesIndirectly[dict[str, Source]]
    validation: FreeToChange[dict[str, Source] | None] = None
    max_tiles: DecidesResult[TileLimit] = 12
    pack_tokens: DecidesResult[Annotated[int, Field(gt=1, le=2**24), _Number]] = 16384
    pack_tiles: DecidesResult[Annotated[int, Field(gt=0, le=2**16), _Number]] = 48
    min_frames: DecidesIndirectly[FrameCount] = 8
    max_frames: DecidesIndirectly[FrameCount] = 32
    frame_timestamps: DecidesIndirectly[bool] = False
    balance: DecidesResult[Literal["none", "sqrt"]] = "none"
    curriculum: DecidesIndirectly[list[Phase]] = []
    workers: FreeToChange[Count] = 4
    cache_dir: FreeToChange[Folder | None] = None

    @field_validator("balance", "curriculum", mode="before")
    @classmethod
    def _null_is_off(cls, value: Any, info: ValidationInfo) -> Any:
        return cls.model_fields[str(info.field_name)].default if value is None else value

    def frame_limits_of(self, name: str) -> FrameLimits:
        """`max_frames` wins over a larger `min_frames`."""
        source = self.sources[name]
        most = source.max_frames or self.max_frames
        timestamps = self.frame_timestamps if source.frame_timestamps is None else source.frame_timestamps
        return FrameLimits(min(most, source.min_frames or self.min_frames), most, timestamps)

    def weight_of(self, name: str, phase: Phase) -> float:
        return phase.weights.get(name, phase.weights.get(self.sources[name].category or "", 1.0))

    def max_tiles_of(self, source: str) -> int:
        return self.sources[source].max_dynamic_patch or self.max_tiles


class TrainConfig(RunSection):
    stage: DecidesWeights[Annotated[float, AfterValidator(_known_stage)]] = 2
    learning_rate: DecidesResult[NonNegative | None] = None
    vision_learning_rate: DecidesResult[NonNegative | None] = None
    projector_learning_rate: DecidesResult[NonNegative | None] = None
    llm_learning_rate: DecidesResult[NonNegative | None] = None
    freeze: DecidesWeights[Parts] = None
    unfreeze: DecidesWeights[Parts] = None
    vision_lora_rank: DecidesWeights[Rank | None] = None
    llm_lora_rank: DecidesWeights[Rank | None] = None
    lora_alpha: DecidesWeights[Positive | None] = None
    lora_dropout: DecidesResult[Annotated[float, Field(ge=0, lt=1)] | None] = None
    warmup_steps: DecidesResult[Count | None] = None
    weight_decay: DecidesResult[NonNegative | None] = None
    drop_path: DecidesResult[Annotated[float, Field(ge=0, lt=1)] | None] = None
    max_grad_norm: DecidesResult[Positive] = 1.0
    packs_per_step: DecidesResult[PositiveCount | None] = None
    epochs: DecidesResult[Annotated[float, Field(gt=0, le=1e5)]] = 1.0
    max_steps: DecidesResult[Annotated[int, Field(gt=0, le=10**8), _Number] | None] = None
    loss_average: DecidesResult[LossAverage] = "square"
    save_steps: FreeToChange[PositiveCount] = 500
    keep_checkpoints: FreeToChange[PositiveCount] = 2
    validate_steps: FreeToChange[PositiveCount | None] = None
    time_limit: FreeToChange[Duration | None] = None
    stall_limit: FreeToChange[Duration] = "5m"
    trackers: FreeToChange[Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(as_list)]] = []

    @property
    def lora_ranks(self) -> dict[str, int]:
        return {part: rank for part, rank in (("llm", self.llm_lora_rank), ("vision", self.vision_lora_rank)) if rank}

    @property
    def own_learning_rates(self) -> dict[str, float]:
        rates = {"vision": self.vision_learning_rate, "projector": self.projector_learning_rate}
        rates |= dict.fromkeys(("llm", "embeddings"), self.llm_learning_rate)
        return {part: rate for part, rate in rates.items() if rate is not None}

    @model_validator(mode="after")
    def _one_way_for_each_part(self) -> Self:
        for part in set(self.freeze or ()) & set(self.unfreeze or ()):
            raise ValueError(f"`{part}` is in both `freeze` and `unfreeze`. Remove one")
        for adapted in set(self.unfreeze or ()) & self.lora_ranks.keys():
            raise ValueError(
                f"`{adapted}` is in `unfreeze` and has a LoRA rank. It trains whole or by LoRA: remove one"
            )
        return self


class EngineConfig(RunSection):
    backend: FreeToChange[Literal["auto", "ddp", "fsdp", "deepspeed"]] = "auto"
    zero_stage: FreeToChange[Annotated[Literal["auto", 1, 2, 3], _Number]] = "auto"
    shard_group_size: FreeToChange[PositiveCount | None] = None
    offload: FreeToChange[bool] = False
    deepspeed_config: FreeToChange[Folder | None] = None
    precision: DecidesIndirectly[Literal["auto", "bf16", "fp32", "fp8"]] = "auto"
    activation_checkpointing: FreeToChange[bool | Literal["auto"]] = "auto"
    recompute_vision_layers: FreeToChange[Count | None] = None
    recompute_llm_layers: FreeToChange[Count | None] = None
    compile: FreeToChange[bool | Literal["auto"]] = "auto"
    triton_loss: FreeToChange[bool | Literal["auto"]] = "auto"

    @property
    def implied_backend(self) -> str:
        """A setting that only one engine has also chooses that engine."""
        if self.backend == "auto" and (self.deepspeed_config or self.zero_stage in (2, 3)):
            return "deepspeed"
        return "fsdp" if self.backend == "auto" and self.shard_group_size else self.backend

    @model_validator(mode="after")
    def _of_one_engine(self) -> Self:
        backend = self.implied_backend
        if self.shard_group_size and backend != "fsdp":
            raise ValueError(f"`shard_group_size` is for fsdp, and the engine is {backend}. Set it to null")
        if self.deepspeed_config and backend != "deepspeed":
            raise ValueError(f"`deepspeed_config` is for deepspeed, and the engine is {backend}. Set it to null")
        if self.offload and backend == "ddp":
            raise ValueError("ddp cannot `offload`. Set `backend` to fsdp or deepspeed")
        return self


class BranchConfig(RunSection):
    checkpoint: DecidesIndirectly[Folder | None] = None
    skip_steps: DecidesResult[Annotated[list[Annotated[str, _readable_by(steps_in)]], BeforeValidator(as_list)]] = []

    @model_validator(mode="after")
    def _skips_from_a_checkpoint(self) -> Self:
        if self.skip_steps and not self.checkpoint:
            raise ValueError("`skip_steps` needs a `checkpoint` from before those steps")
        return self


class Config(RunSection):
    output_dir: FreeToChange[Folder]
    seed: DecidesResult[Annotated[int, Field(ge=0, lt=2**63), _Number]] = 0
    model: DecidesIndirectly[ModelConfig]
    data: DecidesIndirectly[DataConfig]
    train: DecidesIndirectly[TrainConfig] = TrainConfig()
    engine: DecidesIndirectly[EngineConfig] = EngineConfig()
    branch: DecidesIndirectly[BranchConfig] = BranchConfig()
