"""Takes sources as far as the loader, and opens what it gives."""

import tempfile
from functools import cache
from pathlib import Path

import torch

from internvl_train.config import Source, load_stages
from internvl_train.data.plan.plan import Plan
from internvl_train.data.plan.planner import write_plan
from internvl_train.data.sources.containers import Row
from internvl_train.data.sources.rows import parse_row
from internvl_train.model.blueprint import read_blueprint
from internvl_train.train.planning import cost_of, measure_sources, pack_reader
from tests.builders import EXPECTED, write_config

_describe = cache(read_blueprint)


def parse(fields, members=None, root="/root", **settings):
    return parse_row(Row(fields, members or {}), Source(annotation="rows", **settings), root)


def prepare_all(folder, sources, *overrides, **sections):
    config = load_stages(write_config(folder, sources, **sections), overrides)[0].config
    blueprint = _describe(config.model)
    fitted = measure_sources(config, blueprint)
    plan_folder = Path(tempfile.mkdtemp(dir=folder))
    write_plan(plan_folder, fitted, config, cost_of(config, blueprint))
    return fitted, pack_reader(Plan(plan_folder), fitted, config, blueprint)


def prepare(folder, source, *overrides, **sections):
    (fitted,), reader = prepare_all(folder, {"s": source}, *overrides, **sections)
    return fitted, reader


def unpack(pack):
    """Each sample's ids and labels, in upstream's form."""
    labels = torch.full_like(pack.input_ids, -100)
    labels[pack.predicting_positions + 1] = pack.targets
    pairs = zip(pack.input_ids.split(pack.lengths), labels.split(pack.lengths), strict=True)
    return [(ids.tolist(), labels.tolist()) for ids, labels in pairs]


def all_packs(reader):
    plan = reader.plan
    packs = [reader[step, slot][0] for step in range(1, plan.steps + 1) for slot in range(plan.packs_in(step))]
    assert not [skip for pack in packs for skip in pack.skipped]
    return packs


def contents(reader):
    """All that the model gets in the run."""
    return [(unpack(pack), pack.tiles.numpy().tobytes()) for pack in all_packs(reader)]


def assert_upstreams(reader):
    pack = reader[1, 0][0]
    assert sorted(unpack(pack)) == sorted((sample["input_ids"], sample["labels"]) for sample in EXPECTED["samples"])
    assert pack.position_ids.tolist() == [at for length in pack.lengths for at in range(length)]
    assert pack.tiles.dtype == torch.uint8
    assert len(pack.tiles) == sum(sample["tiles"] for sample in EXPECTED["samples"][:4])
