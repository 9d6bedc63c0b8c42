"""Takes sources through the index and the planner to a pack reader, and looks into the packs that it gives."""

import tempfile
from functools import cache
from pathlib import Path

import torch

from internvl_train.config import Source, load_stages
from internvl_train.data.index.tokenizing import UNSUPERVISED
from internvl_train.data.loader.reader import PackOrder
from internvl_train.data.loader.workers import slots_of
from internvl_train.data.plan.plan import Plan
from internvl_train.data.plan.planner import write_plan
from internvl_train.data.sources.containers import Row
from internvl_train.data.sources.rows import parse_row
from internvl_train.model.blueprint import read_blueprint
from internvl_train.train.planning import flop_cost_of, measure_sources, pack_reader
from tests.builders import EXPECTED, write_config

_read_blueprint_once = cache(read_blueprint)


def parse(fields, members=None, root="/root", **settings):
    """Return the sample that a row with these fields becomes."""
    return parse_row(Row(fields, members or {}), Source(annotation="rows", **settings), root)


def prepare_all(folder, sources, *overrides, **sections):
    """Index and plan the sources in the folder. Return their entry tables, and a reader of the plan."""
    config = load_stages(write_config(folder, sources, **sections), overrides)[0].config
    blueprint = _read_blueprint_once(config.model)
    tables = measure_sources(config, blueprint)
    plan_folder = Path(tempfile.mkdtemp(dir=folder))
    write_plan(plan_folder, tables, config, flop_cost_of(config, blueprint))
    return tables, pack_reader(Plan(plan_folder), tables, config, blueprint)


def prepare(folder, source, *overrides, **sections):
    """Do the same for a single source, which is named `s`."""
    (table,), reader = prepare_all(folder, {"s": source}, *overrides, **sections)
    return table, reader


def unpack(pack):
    """Return each sample's ids and labels, in upstream's form."""
    labels = torch.full_like(pack.input_ids, UNSUPERVISED)
    labels[pack.predicting_positions + 1] = pack.targets
    pairs = zip(pack.input_ids.split(pack.lengths), labels.split(pack.lengths), strict=True)
    return [(ids.tolist(), labels.tolist()) for ids, labels in pairs]


def all_packs(reader):
    """Load every pack of the plan, and check that no sample fails to load."""
    plan = reader.plan
    packs = [reader[step, slot][0] for step in range(1, plan.steps + 1) for slot in range(plan.packs_in(step))]
    assert not [skip for pack in packs for skip in pack.skipped]
    return packs


def contents(reader):
    """Return all that the model gets in the run."""
    return [(unpack(pack), pack.tiles.numpy().tobytes()) for pack in all_packs(reader)]


def assert_upstreams(reader):
    """Check that the first pack holds the reference samples as upstream InternVL prepares them."""
    pack = reader[1, 0][0]
    assert sorted(unpack(pack)) == sorted((sample["input_ids"], sample["labels"]) for sample in EXPECTED["samples"])
    assert pack.position_ids.tolist() == [position for length in pack.lengths for position in range(length)]
    assert pack.tiles.dtype == torch.uint8
    assert len(pack.tiles) == sum(sample["tiles"] for sample in EXPECTED["samples"][:4])


def orders_of(reader, steps, rank=0, world_size=1):
    return [PackOrder(step, slot) for step in steps for slot in slots_of(reader.plan, step, rank, world_size)]
