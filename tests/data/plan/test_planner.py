"""Tests whole plans: their mix, their curriculum and their length."""

import numpy as np
import pytest

from internvl_train.data.plan import planner
from tests.builders import row, write_source
from tests.data.preparing import prepare_all

CURRICULUM = [{"start": 0, "weights": {"gold": 0}}, {"start": 0.8, "weights": {"web": 0, "b": 0.5, "gold": 3}}]


@pytest.fixture
def sources(tmp_path):
    rng = np.random.default_rng(0)

    def source(name, size, **settings):
        rows = [row("?", "x" * rng.integers(1, 60)) for _ in range(size)]
        return write_source(tmp_path / f"{name}.jsonl", rows, system_prompt="", **settings)

    return {"a": source("a", 1200, category="web"), "b": source("b", 600, category="web"), "gold": source("gold", 200)}


def plan_of(folder, sources, *overrides, **data):
    _, reader = prepare_all(folder, sources, "train.packs_per_step=4", *overrides, data={"pack_tokens": 300} | data)
    return reader.plan


def shares(entries):
    """Return each source's share of the entries."""
    return np.bincount(entries["source"], minlength=3) / len(entries)


def test_every_stretch_of_a_run_holds_the_mix(tmp_path, sources):
    plan = plan_of(tmp_path, sources, "train.epochs=2", "data.sources.gold.repeat_time=3")
    assert plan.totals["samples"] == [2400, 1200, 1200]
    for stretch in np.array_split(plan.entries, 20):
        assert shares(stretch) == pytest.approx([0.5, 0.25, 0.25], abs=0.04)


def test_square_root_balancing(tmp_path, sources):
    roots = np.sqrt([1200, 600, 200])
    plan = plan_of(tmp_path, sources, balance="sqrt")
    assert plan.totals["samples"] == pytest.approx(2000 * roots / roots.sum(), abs=1)


@pytest.mark.parametrize("epochs", [1, 2.5])
def test_a_curriculum_changes_the_mix_and_keeps_the_runs_size(tmp_path, sources, epochs):
    plan = plan_of(tmp_path, sources, f"train.epochs={epochs}", curriculum=CURRICULUM)
    early, late = np.split(plan.entries, [int(1600 * epochs)])
    assert len(late) == 400 * epochs
    assert shares(early) == pytest.approx([2 / 3, 1 / 3, 0], abs=0.003)
    assert shares(late) == pytest.approx([0, 1 / 3, 2 / 3], abs=0.003)
    short_steps = [step for step in range(1, plan.steps + 1) if plan.packs_in(step) < 4]
    assert len(short_steps) <= np.ceil(epochs)


@pytest.mark.parametrize("steps", [10, 50, 300])
def test_under_max_steps_a_phase_starts_at_its_step(tmp_path, sources, steps):
    plan = plan_of(tmp_path, sources, f"train.max_steps={steps}", curriculum=CURRICULUM)
    assert plan.steps == steps
    last_early_step = steps * 8 // 10
    assert shares(plan.entries_of_steps(1, last_early_step))[plan.sources.index("gold")] == 0
    assert shares(plan.entries_of_steps(last_early_step + 1, steps))[plan.sources.index("a")] == 0


@pytest.mark.parametrize("length", ["epochs=1", "max_steps=60"])
def test_a_source_repeats_nothing_across_phases_before_it_has_given_all(tmp_path, sources, length):
    phases = [{"start": start, "weights": {"gold": 1 + start}} for start in (0.2, 0.4, 0.6, 0.8)]
    entries = plan_of(tmp_path, sources, f"train.{length}", curriculum=phases).entries
    rows = entries["row"][entries["source"] == 0].tolist()
    assert len(set(rows)) == len(rows) > 600


@pytest.mark.parametrize("length", ["epochs=1.5", "max_steps=30"])
@pytest.mark.slow
def test_workers_write_the_same_plan(tmp_path, sources, monkeypatch, length):
    monkeypatch.setattr(planner, "SAMPLES_PER_SEGMENT", 150)
    plans = []
    for cores in (1, 3):
        monkeypatch.setattr(planner, "available_cores", lambda cores=cores: cores)
        plan = plan_of(tmp_path, sources, f"train.{length}")
        plans.append([plan.pack_entries(*plan.step_and_slot_of(pack)).tolist() for pack in range(plan.packs)])
    assert plans[0] == plans[1]
    assert sum(map(len, plans[0])) == sum(plan.totals["samples"])


def test_a_phases_end_under_max_steps_passes_no_sample_over(tmp_path, sources):
    phases = [{"start": start, "weights": {}} for start in (0.1, 0.2, 0.3)]
    plan = plan_of(tmp_path, {"a": sources["a"]}, "train.max_steps=80", curriculum=phases)
    assert sorted(plan.entries["row"][:1200]) == list(range(1, 1201))
    assert [plan.packs_in(step) for step in (8, 16, 24)] == [4, 4, 4]
