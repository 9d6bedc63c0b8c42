"""Runs that earlier versions stored must go on. Never write these folders again: add one for each new format."""

import shutil
from pathlib import Path

import pytest

from tests.builders import REFERENCE, REFERENCE_SOURCE, read_metrics, row, run, write_config, write_source
from tests.data.writers import write_parquet, write_tar
from tests.pairs import PAIRS
from tests.train.test_golden_curves import assert_golden, golden_config

STORED = Path(__file__).with_name("stored")


def stored_config(folder):
    image = (REFERENCE / "images" / "b.png").read_bytes()
    others = [
        {"texts": ["Stripes " * 40, None, "条纹 " * 30], "images": [None, "a.png", None]},
        row("<video>", "Three pictures.") | {"video": ["a.png", "b.png", "c.png"], "fps": 2},
    ]
    sources = {
        "reference": REFERENCE_SOURCE,
        "others": write_source(folder / "others.jsonl", others, frame_timestamps=True),
        "tar": {"annotation": write_tar(folder / "0.tar", {"0.png": image, "0.txt": b"From a tar."})},
        "parquet": {"annotation": write_parquet(folder / "0.parquet", [{"jpg": image, "caption": "From a table."}])},
    }
    train = {"stage": 1, "max_steps": 6, "save_steps": 2, "packs_per_step": 3, "learning_rate": 1e-2}
    return write_config(folder, sources, data={"pack_tokens": 300}, train=train)


@pytest.mark.parametrize("name", ["format-2", "format-3"])
@pytest.mark.parametrize("as_a_branch", [False, True])
def test_a_stored_run_goes_on_to_the_same_losses(tmp_path, name, as_a_branch, capsys):
    """Each folder has the checkpoint of step 2, and the metrics of the whole run. Two ZeRO-2 ranks wrote the first."""
    if as_a_branch:
        folder = run(stored_config(tmp_path), f"branch.checkpoint={STORED / name / 'checkpoints' / 'step-2'}")
    else:
        shutil.copytree(STORED / name, tmp_path / "run")
        folder = run(stored_config(tmp_path))
    assert ("Branching from" if as_a_branch else "Resuming after step 2") in capsys.readouterr().out
    for line, stored in zip(read_metrics(folder), read_metrics(STORED / name)[2 * as_a_branch :], strict=True):
        assert {key: line[key] for key in stored} == pytest.approx(stored, rel=1e-3)


@pytest.mark.parametrize(("name", "case"), [("stage-2", "stage 2"), ("lora", "lora")])
def test_a_run_that_4b2fbb9_stored_goes_on_along_the_golden_curve(tmp_path, name, case, capsys):
    """Two ranks wrote the checkpoint of step 4: under FSDP2 for stage 2, and under ZeRO-3 for LoRA."""
    shutil.copytree(STORED / "4b2fbb9" / name, tmp_path / "run")
    folder = run(golden_config(tmp_path, "qwen2_vit300m", case))
    assert "Resuming after step 4" in capsys.readouterr().out
    assert_golden(folder, "qwen2_vit300m", case)


def preference_config(folder):
    sources = {
        name: write_source(folder / f"{name}.jsonl", rows) for name, rows in (("a", PAIRS[:2]), ("b", PAIRS[2:]))
    }
    data = {"pack_tokens": 300, "validation": sources, "adaptive_mix": {"every": 2}}
    train = {"objective": "mpo", "stage": 1, "max_steps": 6, "save_steps": 3, "packs_per_step": 2, "best_by": None}
    return write_config(folder, sources, data=data, train=train | {"learning_rate": 3e-2})


def test_a_stored_mpo_run_with_an_adaptive_mix_goes_on_to_the_same_figures(tmp_path, capsys):
    """It has the checkpoint of step 3, in format 3, the decisions and the reference so far, and all the metrics."""
    shutil.copytree(STORED / "mpo", tmp_path / "run")
    folder = run(preference_config(tmp_path))
    printed = capsys.readouterr().out
    assert "Resuming after step 3" in printed
    assert "to validate on" not in printed
    for line, stored in zip(read_metrics(folder), read_metrics(STORED / "mpo"), strict=True):
        stored = {key: value for key, value in stored.items() if "accuracy" not in key}
        assert {key: line[key] for key in stored} == pytest.approx(stored, rel=1e-3, abs=1e-5)
