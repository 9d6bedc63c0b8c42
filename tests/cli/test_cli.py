import json
import shutil
import sys

import pytest
from typer.testing import CliRunner

from internvl_train.cli.commands import app
from internvl_train.demo import run as demo
from tests.builders import REFERENCE, REFERENCE_SOURCE, read_lines, write_config
from tests.launching import launch, needs_deepspeed, started


def test_plan_needs_no_weights_and_prints_only_json(tmp_path):
    model = shutil.copytree(REFERENCE / "model", tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    config = write_config(tmp_path, model={"path": str(model)})
    figures = json.loads(launch("alone", "plan", config, "train.epochs=2", "--json").stdout)
    assert [figures[key] for key in ("steps", "packs", "samples", "tokens", "tiles", "skipped")] == [
        2,
        2,
        10,
        1608,
        38,
        0,
    ]
    assert figures["sources"]["reference"]["samples"] == 10


def test_plan_says_what_would_surprise_and_keeps_names_as_text(tmp_path):
    config = write_config(tmp_path, {"[red]a[/b]": REFERENCE_SOURCE})
    output = CliRunner().invoke(app, ["plan", str(config), "--world-size", "8"], catch_exceptions=False).stdout
    assert "[red]a[/b]" in output
    assert "small for the recipe's 512 packs" in output
    assert "7 of 8 ranks wait" in output


def test_a_mistake_ends_without_a_traceback(tmp_path):
    result = launch(
        "alone", "train", write_config(tmp_path, {"s": REFERENCE_SOURCE | {"root": "nowhere"}}), check=False
    )
    assert result.returncode == 1
    assert "samples.jsonl" in result.stderr
    assert "Traceback" not in result.stderr


@needs_deepspeed
def test_deepspeed_runs_without_its_launcher_and_progress_is_plain_lines(tmp_path):
    output = launch("alone", "train", write_config(tmp_path), "engine.backend=deepspeed").stdout
    loss = read_lines(tmp_path / "run" / "metrics.jsonl")[0]["loss"]
    assert "1 x cpu with deepspeed" in output
    assert f"1/1  loss {loss:.4f}" in output
    assert "tokens/s" in output
    assert "\x1b" not in output


def test_the_demo_runs_its_three_stages_on_tiny_parts(tmp_path, parts, monkeypatch, capsys):
    monkeypatch.setattr(demo, "TRAINING_PICTURES", 30)
    monkeypatch.setattr(demo, "HELD_OUT_PICTURES", 6)
    overrides = [f"model.{key}={value}" for key, value in parts.items()]
    overrides += ["train.max_steps=2", "train.warmup_steps=0", f"data.cache_dir={tmp_path / 'cache'}"]
    load_stages = demo.load_stages
    monkeypatch.setattr(demo, "load_stages", lambda config: load_stages(config, overrides))
    folder = tmp_path / 'a "demo" $folder'
    demo.run_demo(folder)
    assert "Held-out accuracy on 6 pictures" in capsys.readouterr().out
    for stage in ("stage1", "stage1.5", "stage2"):
        first = read_lines(folder / stage / "metrics.jsonl")[0]
        assert first["tiles"] >= first["samples"] > 1
        assert (folder / stage / "model" / "config.json").exists()


@pytest.mark.parametrize(("arguments", "status"), [(["configs"], 0), (["configs", "none"], 1), (["nonsense"], 2)])
def test_a_rank_that_has_finished_does_not_wait_for_pythons_shutdown(arguments, status):
    program = """
import os
from internvl_train.cli import main
class Late:
    def __del__(self, write=os.write):
        write(1, b"shutting down")
late = Late()
main()
"""
    with started(sys.executable, "-c", program, *arguments, WORLD_SIZE=2) as job:
        result = job.result(check=False)
    assert (result.returncode, "shutting down" in result.stdout) == (status, status != 0)
