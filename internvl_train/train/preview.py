"""What `train` would do, worked out without weights and without touching the output folder."""

import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from internvl_train.config import Stage
from internvl_train.data.plan import Plan, write_plan
from internvl_train.model.blueprint import describe
from internvl_train.train.planning import measure_sources, remarks, resolve

TOTALS = ("steps", "packs", "samples", "tokens", "tiles", "skipped")


def preview(stages: list[Stage], world_size: int) -> dict[str, Any]:
    """Sums over the stages, with each stage's own figures under `stages`."""
    previews = [_preview_stage(stage, world_size) for stage in stages]
    sources: dict[str, Counter[str]] = {}
    for stage in previews:
        for name, figures in stage["sources"].items():
            sources.setdefault(name, Counter()).update(figures)
    return {key: sum(stage[key] for stage in previews) for key in TOTALS} | {"sources": sources, "stages": previews}


def _preview_stage(stage: Stage, world_size: int) -> dict[str, Any]:
    blueprint, data = describe(stage.stand_in), stage.config.data
    fitted = measure_sources(stage.config, blueprint)
    with tempfile.TemporaryDirectory() as folder:
        write_plan(Path(folder), fitted, stage.config)
        plan = Plan(Path(folder))
        samples, tokens, tiles = (
            np.bincount(plan.entries["source"], weights, len(fitted)).astype(np.int64).tolist()
            for weights in (None, plan.entries["tokens"], plan.entries["tiles"])
        )
    sources = {
        source.name: {"samples": samples[number], "tokens": tokens[number], "tiles": tiles[number]}
        | {"skipped": len(source.skipped), "shrunk": source.shrunk, "cut": source.cut}
        for number, source in enumerate(fitted)
    }
    return {
        "name": stage.name,
        "steps": plan.steps,
        "packs": plan.packs,
        "samples": sum(samples),
        "tokens": sum(tokens),
        "tiles": sum(tiles),
        "skipped": sum(len(source.skipped) for source in fitted),
        "token_fill": sum(tokens) / (plan.packs * data.pack_tokens),
        "tile_fill": sum(tiles) / (plan.packs * data.pack_tiles),
        "sources": sources,
        "train": resolve(stage.config, blueprint, plan).train.model_dump(),
        "remarks": remarks(stage.config, plan, world_size) + [str(skip) for one in fitted for skip in one.skipped[:3]],
    }
