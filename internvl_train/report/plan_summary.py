"""What `train` would do, worked out without weights and without touching the output folder."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from internvl_train.config import Stage
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.plan.plan import Plan
from internvl_train.data.plan.planner import write_plan
from internvl_train.data.sources.skipped import EXAMPLES
from internvl_train.errors import UserError
from internvl_train.io.cache import cache_folder
from internvl_train.model.blueprint import Blueprint, read_blueprint
from internvl_train.report.memory_advice import memory_advice
from internvl_train.train.planning import (
    cost_of,
    measure_sources,
    measure_validation,
    refuse_overlong,
    remarks,
    resolve,
)

Figures = dict[str, Any]

TOTALS = ("steps", "packs", "samples", "tokens", "tiles", "skipped")
_SUMS = ("samples", "tokens", "tiles", "supervised", "weight", "skipped", "shrunk", "cut")
_SHARES = {"sample_share": "samples", "token_share": "tokens", "loss_share": "weight"}


@dataclass(frozen=True)
class PlannedStage:
    stage: Stage
    blueprint: Blueprint
    sources: list[EntryTable]
    held_out: list[EntryTable]
    plan: Plan


@contextmanager
def planned(stage: Stage) -> Iterator[PlannedStage]:
    blueprint = read_blueprint(stage.stand_in)
    sources, held_out = measure_sources(stage.config, blueprint), measure_validation(stage.config, blueprint)
    # In the cache, since the system's temporary folder may be memory.
    with tempfile.TemporaryDirectory(
        dir=cache_folder(stage.config.data.cache_dir), ignore_cleanup_errors=True
    ) as folder:
        write_plan(Path(folder), sources, stage.config, cost_of(stage.config, blueprint))
        refuse_overlong(Plan(Path(folder)), stage.config, blueprint)
        yield PlannedStage(stage, blueprint, sources, held_out, Plan(Path(folder)))


def preview(stages: list[Stage], world_size: int, gpu_gigabytes: float = 80) -> Figures:
    """Sums over the stages, with each stage's own figures under `stages`."""
    previews: list[Figures] = []
    for stage in stages:
        with planned(stage) as one:
            pack = one.plan.largest(stage.config.data)
            sample = one.plan.largest_sample(stage.config.data)
            memory = memory_advice(stage.config, one.blueprint.config, pack, sample, world_size, gpu_gigabytes)
            previews.append(summarise(one, world_size) | {"memory": memory})
    sources = _grouped(item for stage in previews for item in stage["sources"].items())
    return {key: sum(stage[key] for stage in previews) for key in TOTALS} | {"sources": sources, "stages": previews}


def _grouped(named: Iterable[tuple[str, Figures]]) -> dict[str, Figures]:
    """The sums for each name, and its shares of the whole."""
    groups: dict[str, Figures] = {}
    for name, figures in named:
        groups[name] = {key: groups.get(name, {}).get(key, 0) + figures[key] for key in _SUMS}
    for share, key in _SHARES.items():
        whole = sum(group[key] for group in groups.values())
        for group in groups.values():
            group[share] = group[key] / whole
    return groups


def summarise(one: PlannedStage, world_size: int) -> Figures:
    plan, config = one.plan, one.stage.config
    sources = _grouped(
        (source.name, source.counts | {key: totals[number] for key, totals in plan.totals.items()})
        for number, source in enumerate(one.sources)
    )
    for source in one.sources:
        passes = sources[source.name]["samples"] / source.counts["entries"]
        sources[source.name] |= {"category": source.index.source.category, "passes": passes}
    has_categories = any(source["category"] for source in sources.values())
    sums = {key: sum(source[key] for source in sources.values()) for key in ("samples", "tokens", "tiles", "skipped")}
    return {
        "name": one.stage.name,
        "steps": plan.steps,
        "packs": plan.packs,
        **sums,
        "token_fill": sums["tokens"] / (plan.packs * config.data.pack_tokens),
        "tile_fill": sums["tiles"] / (plan.packs * config.data.pack_tiles),
        "world_size": world_size,
        "idle_share": plan.idle_share(world_size),
        "busy_share": plan.busy_share(world_size, cost_of(config, one.blueprint)),
        "sources": sources,
        "categories": _grouped(
            (source["category"] or "(none)", source) for source in sources.values() if has_categories
        ),
        "validation_samples": sum(source.counts["entries"] for source in one.held_out),
        "train": resolve(config, one.blueprint, plan).train.model_dump(),
        "remarks": remarks(config, one.blueprint, plan, world_size),
        "skipped_examples": [str(skip) for source in one.sources for skip in islice(source.skipped(), EXAMPLES)],
    }


def preview_step(stages: list[Stage], step: int, world_size: int) -> Figures:
    """The samples of that step in each stage that is long enough."""
    samples, longest = [], 0
    for stage in stages:
        with planned(stage) as one:
            longest = max(longest, one.plan.steps)
            for slot in range(one.plan.packs_in(step) if step <= one.plan.steps else 0):
                for entry in one.plan.pack_entries(step, slot):
                    index = one.sources[entry["source"]].index
                    file, row = index.locate(int(entry["row"]))
                    place = {"stage": stage.name, "pack": slot + 1, "rank": slot % world_size}
                    sizes = {key: int(entry[key]) for key in ("tokens", "tiles", "supervised")}
                    frames = int(entry["videos"]) * int(entry["frames"])
                    samples.append(place | {"source": index.name, "file": file, "row": row, **sizes, "frames": frames})
    if not samples:
        raise UserError(f"--step: there is no step {step:,}. The last one is {longest:,}.")
    return {"step": step, "samples": samples}
