"""The command line as a process: its exit status and output, and the demo."""

import sys

import pytest

from internvl_train import api
from internvl_train.config import load_stages
from internvl_train.demo import run as demo
from tests.builders import REFERENCE_SOURCE, read_lines, write_config
from tests.launching import launch, needs_deepspeed, program, started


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


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_finished_rank_has_ended_the_threads_of_its_groups_when_python_shuts_down(tmp_path):
    """One that freed a tensor then would abort the process."""
    (tmp_path / "rank.py").write_text("""
import atexit
from pathlib import Path
from internvl_train.cli import main
atexit.register(lambda: print("threads:", [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]))
main()
""")
    with started(*program("torchrun")[:-1], tmp_path / "rank.py", "train", write_config(tmp_path)) as job:
        printed = job.result().stdout
    assert printed.count("threads:") == 2
    assert "gloo" not in printed
