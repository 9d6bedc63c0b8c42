"""The records that `plan` returns. `plan --json` prints their fields, under these names and in this order."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class MixTotals:
    """How much of the mix comes from one source, or from one category of sources."""

    samples: int
    tokens: int
    tiles: int
    # The tokens that have a loss, and the sum of their weights in it.
    supervised: int
    weight: float
    # Rows that are unusable, that got fewer tiles or frames to fit a pack, and that lost turns or were split.
    skipped: int
    shrunk: int
    cut: int
    # Shares of the whole mix, from 0 to 1.
    sample_share: float
    token_share: float
    loss_share: float


@dataclass(frozen=True)
class SourceTotals(MixTotals):
    """How much of one stage comes from one source."""

    category: str | None
    # How often the stage sees each of the source's samples, on average.
    passes: float


@dataclass(frozen=True)
class MemoryEstimate:
    """The most that one GPU would hold under one engine, and how it would run a full pack."""

    engine: str
    bytes: int
    # The part of `bytes` that is weights, gradients and optimizer state.
    state_bytes: int
    # Whether even the largest sample fits.
    fits: bool
    # A phrase such as "in about 2 passes, recomputing no layers".
    runs: str
    # None if no memory is left for activations.
    passes: int | None
    # What the largest sample recomputes, as a phrase and as counts.
    recomputes: str
    recompute_vision_layers: int
    recompute_llm_layers: int


@dataclass(frozen=True)
class FittingSettings(MemoryEstimate):
    """The estimate under other settings, with which the stage fits."""

    # Overrides to paste into a command line.
    settings: str


@dataclass(frozen=True)
class MemoryAdvice(MemoryEstimate):
    """The estimate under the config's settings, with other settings that fit."""

    gpu_bytes: int
    # The part of `gpu_bytes` that tensors can use.
    usable_bytes: int
    settings_that_fit: list[FittingSettings]


@dataclass(frozen=True)
class StageSummary:
    """The figures of one stage's plan, which do not depend on the size of a GPU."""

    name: str
    steps: int
    packs: int
    samples: int
    tokens: int
    tiles: int
    skipped: int
    # The shares of `data.pack_tokens` and `data.pack_tiles` that the mean pack uses.
    token_fill: float
    tile_fill: float
    # This says what `tiles` counts: `tile`, or at native resolution `vision token`.
    tile_noun: str
    world_size: int
    # The share of the ranks' turns in which they have no pack.
    idle_share: float
    # The mean rank's work in a step, over the busiest rank's.
    busy_share: float
    sources: dict[str, SourceTotals]
    # Empty unless a source has a category.
    categories: dict[str, MixTotals]
    validation_samples: int
    # The config's `train` section, with the recipe's choices filled in.
    train: dict[str, Any]
    remarks: list[str]
    skipped_examples: list[str]


@dataclass(frozen=True)
class StagePlan(StageSummary):
    """The figures of one stage's plan, and the memory that it needs."""

    memory: MemoryAdvice


@dataclass(frozen=True)
class PlanResult:
    """What `train` would do. The counts and `sources` are sums over the stages."""

    steps: int
    packs: int
    samples: int
    tokens: int
    tiles: int
    skipped: int
    sources: dict[str, MixTotals]
    stages: list[StagePlan]


@dataclass(frozen=True)
class StepSample:
    """One sample of a step: who runs it, where it comes from, and how large it is."""

    stage: str
    # Packs and rows count from 1, and ranks from 0.
    pack: int
    rank: int
    source: str
    file: str
    row: int
    tokens: int
    tiles: int
    supervised: int
    frames: int


@dataclass(frozen=True)
class StepListing:
    """The samples of one step, in each stage that is long enough to have it."""

    step: int
    samples: list[StepSample]
