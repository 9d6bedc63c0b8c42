"""The command line as a process: its exit status and output, and the demo."""

import sys

import pytest

from internvl_train import api
from internvl_train.config import load_stages
from internvl_train.demo import run as demo
from tests.builders import REFERENCE_SOURCE, read_lines, write_config
from tests.launching import launch, needs_deepspeed, started


def test_a_mistake_ends_without_a_traceback(tmp_path):
    config = write_config(tmp_path, {"s": REFERENCE_SOURCE | {"root": "nowhere"}})
    result = launch("alone", "train", config, check=False)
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
    monkeypatch.setattr(demo, "TRAINING_IMAGES", 30)
    monkeypatch.setattr(demo, "HELD_OUT_IMAGES", 6)
    overrides = [f"model.{key}={value}" for key, value in parts.items()]
    overrides += ["train.max_steps=2", "train.warmup_steps=0", f"data.cache_dir={tmp_path / 'cache'}"]
    for module in (demo, api):
        monkeypatch.setattr(module, "load_stages", lambda config, _=None: load_stages(config, overrides))
    folder = tmp_path / 'a "demo" $folder'
    demo.run_demo(folder)
    assert "Held-out accuracy on 6 pictures" in capsys.readouterr().out
    for stage in ("stage1", "stage1.5", "stage2"):
        first_step = read_lines(folder / stage / "metrics.jsonl")[0]
        assert first_step["tiles"] >= first_step["samples"] > 1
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
    assert result.returncode == status
    assert ("shutting down" in result.stdout) == (status != 0)
