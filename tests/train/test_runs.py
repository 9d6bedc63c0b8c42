"""A run's folder: stages, running the same command again, and what is never overwritten."""

import json
import shutil

import pytest
import torch
import yaml
from PIL import Image

from internvl_train.config import load_stages
from internvl_train.errors import UserError
from internvl_train.report.plan_summary import summarise_run
from tests.builders import (
    REFERENCE,
    REFERENCE_SOURCE,
    interrupted_copy,
    random_config,
    read_lines,
    read_metrics,
    row,
    run,
    save_llm,
    snapshot,
    weights,
    write_config,
    write_source,
    write_truncated_image,
)
from tests.launching import launch


def test_stages_chain_and_the_plan_tells_the_truth(tmp_path, parts):
    sources = {
        "a": REFERENCE_SOURCE | {"repeat_time": 2.4},
        "b": write_source(tmp_path / "b.jsonl", [row("?", "x"), "{"]),
    }
    other = {"llm": save_llm(tmp_path / "other", "qwen3", "pieces", hidden_size=40)}
    stages = [
        {"name": "warmup", "train": {"stage": 1}, "model": {"system_prompt": "Look closely."}},
        {"name": "vit", "train": {"stage": 1.5, "epochs": 2}},
        {"name": "other", "train": {"stage": 1}, "model": other},
        {"name": "tune", "train": {"stage": 2, "max_steps": 2}},
    ]
    config = write_config(tmp_path, sources, parts, {"pack_tokens": 400}, {"packs_per_step": 2}, stages=stages)
    planned = summarise_run(load_stages(config), world_size=1)
    assert not (tmp_path / "run").exists()
    folder = run(config).parent

    for stage in planned.stages:
        lines = read_metrics(folder / stage.name)
        assert [line["step"] for line in lines] == list(range(1, stage.steps + 1))
        for key in ("packs", "samples", "tokens", "tiles"):
            assert sum(line[key] for line in lines) == getattr(stage, key)
        assert yaml.safe_load((folder / stage.name / "config.yaml").read_text())["train"] == stage.train
        assert [(skip["source"], skip["row"]) for skip in read_lines(folder / stage.name / "skipped.jsonl")] == [
            ("b", 2)
        ]
    assert {name: source.samples for name, source in planned.stages[0].sources.items()} == {"a": 12, "b": 1}
    warmup, vit, swapped = (weights(folder / name) for name in ("warmup", "vit", "other"))
    vision = [name for name in vit if "vision_tower" in name]
    assert all(torch.equal(vit[name], swapped[name]) for name in vision)
    assert not all(torch.equal(vit[name], warmup[name]) for name in vision)


def test_a_finished_run_is_left_alone_also_when_started_from_its_own_config(tmp_path, capsys):
    config = write_config(tmp_path, train={"drop_path": None})
    before = snapshot(run(config))
    for again in (config, tmp_path / "run" / "config.yaml"):
        capsys.readouterr()
        assert snapshot(run(again)) == before
        assert "already finished" in capsys.readouterr().out


def test_drop_path_and_the_seed_reach_the_run(tmp_path):
    variants = [{}, {"drop_path": 0}]
    losses = [
        read_metrics(run(random_config(tmp_path / str(n), **change)))[0]["loss"] for n, change in enumerate(variants)
    ]
    losses.append(read_metrics(run(random_config(tmp_path / "seed"), "seed=1"))[0]["loss"])
    assert len(set(losses)) == 3


def test_a_newer_run_format_is_refused(tmp_path):
    config = write_config(tmp_path)
    (run(config) / "run.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="has format 99"):
        run(config)


@pytest.mark.parametrize("name", ["config.yaml", "model/config.json", "metrics.jsonl"])
def test_files_that_no_run_wrote_are_not_overwritten(tmp_path, name):
    own = tmp_path / "run" / name
    own.parent.mkdir(parents=True)
    own.write_text("mine")
    with pytest.raises(UserError, match="not from a run"):
        run(write_config(tmp_path))
    assert snapshot(tmp_path / "run") == {own: b"mine"}


def test_a_fault_in_a_later_stages_data_stops_before_the_first(tmp_path):
    later = {"name": "b", "data": {"sources": {"s": REFERENCE_SOURCE | {"root": "nowhere"}}}}
    with pytest.raises(UserError, match="`root`"):
        run(write_config(tmp_path, stages=[{"name": "a"}, later]))
    assert not (tmp_path / "run").exists()


def test_too_many_failures_while_loading_stop_the_run(tmp_path):
    rows = [row("?", "x", image=write_truncated_image(tmp_path / "cut.png"))] * 12
    with pytest.raises(UserError, match=r"(?s)over 1%.*truncated"):
        run(write_config(tmp_path, {"s": write_source(tmp_path / "rows.jsonl", rows)}))
    assert not (tmp_path / "run" / "model").exists()


def test_a_run_that_trains_on_nothing_fails_each_time(tmp_path):
    rows = [row("?", "x", image=write_truncated_image(tmp_path / "cut.png"))] * 3
    source = write_source(tmp_path / "rows.jsonl", rows)
    config = write_config(tmp_path, {"s": source}, train={"max_steps": 3, "save_steps": 1})
    for _ in range(2):
        with pytest.raises(UserError, match=r"(?s)nothing was trained.*truncated"):
            run(config)
    assert not (tmp_path / "run" / "model").exists()


def test_a_refusal_on_rank_0_ends_every_rank_with_its_message(tmp_path):
    result = launch(
        "torchrun", "train", write_config(tmp_path, {"s": REFERENCE_SOURCE | {"root": "nowhere"}}), check=False
    )
    assert result.returncode != 0
    assert "Check the source's `root`" in result.stderr
    assert "internvl_train/train" not in result.stderr


@pytest.mark.parametrize(("settings", "message"), [({"repeat_time": 0.008}, "over 1%"), ({}, "of its .* in step 1 ")])
def test_a_large_source_that_no_longer_loads_stops_the_run_soon(tmp_path, settings, message):
    rows = [row("?", "x", image=write_truncated_image(tmp_path / "cut.png"))] * 5000
    source = write_source(tmp_path / "rows.jsonl", rows, **settings)
    with pytest.raises(UserError, match=message):
        run(write_config(tmp_path, {"s": source}, train={"packs_per_step": 1 if settings else 3}))
    assert len(read_lines(tmp_path / "run" / "skipped.jsonl")) < 20


def test_a_run_resumes_on_moved_images_and_without_one_but_not_on_others(tmp_path):
    config = random_config(tmp_path)
    finished, images = run(config), shutil.copytree(REFERENCE / "images", tmp_path / "images")

    def resume(name):
        return run(config, f"output_dir={interrupted_copy(finished, tmp_path / name)}", f"data.sources.s.root={images}")

    assert read_metrics(resume("moved")) == read_metrics(finished)
    (images / "b.png").unlink()
    assert "b.png" in (resume("gone") / "skipped.jsonl").read_text()
    Image.open(images / "a.png").rotate(180).save(images / "a.png")
    with pytest.raises(UserError, match=r"samples\.jsonl, row \d, has changed"):
        resume("other")
