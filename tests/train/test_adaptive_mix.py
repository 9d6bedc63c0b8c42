"""A mix that adapts: its factors, its plan, and its stored decisions. test_preference.py runs one on every engine."""

import re
import shutil
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest

from internvl_train import api
from internvl_train.config import load_stages
from internvl_train.data.plan.stretches import open_plan, stored_decisions
from internvl_train.errors import UserError
from internvl_train.report.plan_summary import list_step
from internvl_train.train.adaptive_mix import MixAdapter, mix_factors
from tests.builders import (
    assert_close_metrics,
    assert_same_run,
    interrupted_copy,
    read_metrics,
    row,
    run,
    write_config,
    write_source,
)
from tests.launching import command, launch_runs
from tests.report.parsed_page import ParsedPage

SIZES = {"easy": 150, "hard": 30, "unscored": 60}


@pytest.mark.parametrize("seed", range(20))
def test_factors_follow_the_weaknesses_within_their_bounds_and_keep_the_total(seed):
    rng = np.random.default_rng(seed)
    count = rng.integers(1, 8)
    shares = rng.lognormal(0, 2, count)
    weaknesses = rng.lognormal(0, 1.5, count) * (rng.random(count) < 0.8)
    bound = rng.choice([1, 1.5, 3, 100])
    factors = np.array(list(mix_factors(dict(enumerate(shares)), dict(enumerate(weaknesses)), bound).values()))
    assert shares @ factors == pytest.approx(shares.sum())
    assert ((factors >= 1 / bound) & (factors <= bound)).all()
    assert (np.diff(factors[weaknesses.argsort()]) >= 0).all()
    is_free = (factors > 1.001 / bound) & (factors < 0.999 * bound) & (weaknesses > 0)
    ratios = factors[is_free] / weaknesses[is_free]
    assert ratios == pytest.approx(np.roll(ratios, 1))


def config_in(folder):
    """`easy` always has one answer, and `hard` has random ones. A step is 10 samples, as all are equally long."""
    rng = np.random.default_rng(0)

    def source(name, size, file):
        rows = [
            row("?", "".join(rng.choice(list("0123456789"), 6)) if name == "hard" else "111111") for _ in range(size)
        ]
        return write_source(folder / f"{file}.jsonl", rows, system_prompt="", category=name)

    sources = {name: source(name, size, name) for name, size in SIZES.items()}
    validation = {f"{name} probes": source(name, 4, f"{name}-probes") for name in ("easy", "hard")}
    data = {"validation": validation, "adaptive_mix": {"every": 5}, "pack_tokens": 150}
    train = {"max_steps": 14, "packs_per_step": 2, "learning_rate": 2e-2, "save_steps": 1, "keep_checkpoints": 20}
    return write_config(folder, sources, data=data, train=train | {"validate_steps": 100})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run(config_in(tmp_path_factory.mktemp("adaptive")))


def draws(folder, steps):
    plan = open_plan(folder / "plan")
    return [(plan.sources[entry["source"]], int(entry["row"])) for step in steps for entry in plan.step_entries(step)]


def test_each_stretch_draws_by_the_validation_before_it(finished):
    lines = read_metrics(finished)
    assert [line["step"] for line in lines] == list(range(1, 15))
    decisions = dict(stored_decisions(finished / "plan"))
    assert list(decisions) == [1, 6, 11]
    for first_step in (6, 11):
        losses = {name: lines[first_step - 2][f"validation_loss/{name} probes"] for name in ("easy", "hard")}
        scale = (SIZES["easy"] + SIZES["hard"]) / sum(SIZES[name] * losses[name] for name in losses)
        hard = min(3, scale * losses["hard"])
        easy = (SIZES["easy"] + SIZES["hard"] * (1 - hard)) / SIZES["easy"]
        assert decisions[first_step].factors == pytest.approx({"easy": easy, "hard": hard})
        drawn = Counter(name for name, _ in draws(finished, range(first_step, min(first_step + 5, 15))))
        factors = {"easy": easy, "hard": hard, "unscored": 1}
        expected = {name: drawn.total() * factors[name] * size / sum(SIZES.values()) for name, size in SIZES.items()}
        assert drawn == pytest.approx(expected, abs=1.5)
    assert hard > 1.3
    assert [line["samples"] for line in lines] == [len(draws(finished, [step])) for step in range(1, 15)]


def test_a_source_repeats_nothing_across_stretches_before_it_has_given_all(finished):
    for name, size in SIZES.items():
        rows = [number for source, number in draws(finished, range(1, 15)) if source == name]
        assert len(set(rows)) == min(size, len(rows))


@pytest.mark.parametrize("step", [4, 5, 7])
def test_a_resume_before_a_decision_comes_to_the_same(tmp_path, finished, step):
    folder = interrupted_copy(finished, tmp_path / "run", step)
    for first_step in (6, 11):
        if first_step > step:
            shutil.rmtree(folder / "plan" / f"from-step-{first_step}")
    assert_same_run(run(finished.parent / "config.in.yaml", f"output_dir={folder}"), finished)


def test_a_stored_decision_is_never_made_again_at_any_world_size(tmp_path, finished):
    config = finished.parent / "config.in.yaml"
    alone = interrupted_copy(finished, tmp_path / "alone", 4)
    with patch.object(MixAdapter, "_decide", side_effect=AssertionError):
        assert_same_run(run(config, f"output_dir={alone}"), finished)
    on_ranks = interrupted_copy(finished, tmp_path / "ranks", 4)
    launch_runs("forked", [[config, f"output_dir={on_ranks}"]])
    assert list(stored_decisions(on_ranks / "plan")) == list(stored_decisions(finished / "plan"))
    assert_close_metrics(on_ranks, finished, 1e-3)


def test_a_branch_takes_over_the_decisions_before_its_start(tmp_path, finished):
    start = f"branch.checkpoint={finished}/checkpoints/step-7"
    branch = run(finished.parent / "config.in.yaml", f"output_dir={tmp_path}", start)
    assert read_metrics(branch) == read_metrics(finished)[7:]


def test_a_metric_decides_in_place_of_the_loss_and_epochs_keep_their_steps(tmp_path):
    config = config_in(tmp_path)
    overrides = ["train.metrics=exact_match", "train.max_steps=null", "data.adaptive_mix.every=12"]
    folder = run(config, *overrides)
    (fixed,) = api.plan(config, [*overrides[:2], "data.adaptive_mix=null"]).stages
    assert len(read_metrics(folder)) == fixed.steps
    decision = dict(stored_decisions(folder / "plan"))[13]
    assert decision.scores == {"easy": 1, "hard": 0}
    assert decision.factors == pytest.approx({"easy": 0.6, "hard": 3})


def test_report_shows_the_factors_and_plan_lists_only_what_is_decided(tmp_path, finished):
    config = finished.parent / "config.in.yaml"
    command("report", config, "--output", tmp_path / "page.html")
    page = ParsedPage(tmp_path / "page.html")
    assert "Each category's factor by step" in page.images()
    for _, decision in stored_decisions(finished / "plan"):
        assert f"{decision.factors.get('hard', 1):.2f}" in map(str.strip, page.texts["td"])
    assert any(re.search("keep their share: .?unscored", remark) for remark in api.plan(config).stages[0].remarks)
    listed = list_step(load_stages(config), 5, 1).samples
    assert [(sample.source, sample.row) for sample in listed] == draws(finished, [5])
    with pytest.raises(UserError, match="decides the steps after 5"):
        command("plan", config, "--step", 6)


@pytest.mark.parametrize(("source", "share"), [("hard", "12.5%"), ("easy", "62.5%"), ("unscored", None)])
def test_plan_notes_an_unusual_share_of_ocr(tmp_path, source, share):
    overrides = [f"data.sources.{source}.category=Document-OCR", "data.adaptive_mix=null", "train.max_steps=null"]
    remarks = api.plan(config_in(tmp_path), overrides).stages[0].remarks
    assert [remark.split()[3] for remark in remarks if "OCR" in remark] == ([share] if share else [])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.validation=null", "needs data.validation"),
        ("data.sources.hard.category=other", "needs two categories that both train and validate"),
        ("data.adaptive_mix.max_facter=2", "Did you mean `max_factor`"),
        ("data.adaptive_mix.by=anls", "validation_anls"),
    ],
)
def test_mistakes(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        run(config_in(tmp_path), override)


def test_a_branch_decides_by_its_own_settings_and_says_if_its_past_differs(tmp_path, finished, capsys):
    config = finished.parent / "config.in.yaml"
    start = f"branch.checkpoint={finished}/checkpoints/step-10"
    bounded = run(config, f"output_dir={tmp_path / 'bounded'}", start, "data.adaptive_mix.max_factor=1")
    decisions, origins = (dict(stored_decisions(folder / "plan")) for folder in (bounded, finished))
    assert decisions == origins | {11: ({"easy": 1, "hard": 1}, origins[11].scores)}
    assert "may repeat or miss" not in capsys.readouterr().out
    run(config, f"output_dir={tmp_path / 'fixed'}", start, "data.adaptive_mix=null")
    assert "may repeat or miss" in capsys.readouterr().out


def test_a_metric_in_percent_leaves_the_mix_alone_and_says_so(tmp_path, capsys):
    (tmp_path / "scores_for_a_mix.py").write_text("def percent(answer, truth):\n    return 50\n")
    folder = run(config_in(tmp_path), "train.metrics=scores_for_a_mix:percent", "train.max_steps=6")
    assert "The mix cannot adapt at step 6" in capsys.readouterr().out
    assert [decision.factors for _, decision in stored_decisions(folder / "plan")] == [{}, {}]
