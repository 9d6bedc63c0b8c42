"""The loss of each source, in training and in validation, and where metrics go."""

import json
import os
import sys
from unittest.mock import patch

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForImageTextToText, AutoProcessor

from internvl_train import extras
from internvl_train.errors import UserError
from tests.builders import (
    REFERENCE,
    REFERENCE_ROWS,
    interrupted_copy,
    random_config,
    read_lines,
    read_metrics,
    row,
    run,
    snapshot,
    weights,
    write_config,
    write_source,
    write_truncated_image,
)
from tests.oracle import relative_error, stock_loss

HALVES = {"a": REFERENCE_ROWS[:2], "b/中": REFERENCE_ROWS[2:]}


def halves(folder, **settings):
    return {name: write_source(folder / f"{name[0]}.jsonl", rows, **settings) for name, rows in HALVES.items()}


def stock_losses(model, key, average):
    loaded = AutoModelForImageTextToText.from_pretrained(model), AutoProcessor.from_pretrained(model)
    groups = {key: REFERENCE_ROWS} | {f"{key}/{name}": rows for name, rows in HALVES.items()}
    return {name: stock_loss(*loaded, rows, REFERENCE / "images", average).item() for name, rows in groups.items()}


@pytest.mark.parametrize("average", ["token", "sample", "square"])
def test_each_sources_loss_is_stock_transformers(tmp_path, whole_model, average):
    """Validation ignores repeat factors and augmentation, and comes after the step's update."""
    data = {"pack_tokens": 400, "validation": halves(tmp_path, repeat_time=0.5, data_augment=True)}
    train = {"packs_per_step": 8, "learning_rate": 1e-3, "loss_average": average}
    folder = run(write_config(tmp_path, halves(tmp_path), {"path": str(whole_model)}, data, train))
    expected = stock_losses(whole_model, "loss", average) | stock_losses(folder / "model", "validation_loss", average)
    (line,) = read_metrics(folder)
    assert {key: line[key] for key in line if "loss" in key} == pytest.approx(expected, rel=1e-5)


def test_validation_does_not_change_the_training(tmp_path):
    config, held_out = random_config(tmp_path), f"data.validation={json.dumps(halves(tmp_path))}"
    plain = run(config)
    validated = run(config, f"output_dir={tmp_path / 'validated'}", held_out, "train.validate_steps=2")
    assert relative_error(weights(validated), weights(plain)) == 0
    lines = read_metrics(validated)
    assert [{key: line[key] for key in line if "validation" not in key} for line in lines] == read_metrics(plain)
    assert [line["step"] for line in lines if "validation_loss" in line] == [2, 4, 5]
    # It may be added to a run that has started. Equal numbers also show that drop path is off.
    added = run(config, f"output_dir={interrupted_copy(plain, tmp_path / 'added')}", held_out)
    assert read_metrics(added)[-1] == lines[-1]
    still = read_metrics(run(config, f"output_dir={tmp_path / 'still'}", held_out, "train.learning_rate=0", "seed=3"))
    other = read_metrics(
        run(config, f"output_dir={tmp_path / 'off'}", held_out, "train.learning_rate=0", "train.drop_path=0")
    )
    assert len({line["validation_loss"] for line in still + other}) == 1


def test_bad_validation_rows_are_listed_once_and_a_wrong_root_stops_before_training(tmp_path):
    rows = [*REFERENCE_ROWS, "{", row("?", "x", image=write_truncated_image(tmp_path / "cut.png"))]
    data = {"validation": {"reference": write_source(tmp_path / "held.jsonl", rows)}}
    config = write_config(tmp_path, data=data, train={"max_steps": 3, "validate_steps": 1})
    with pytest.raises(UserError, match=r"(?s)source `validation/reference`.*`root`"):
        run(
            config,
            "data.validation.reference.root=nowhere",
            f"data.validation.reference.annotation={REFERENCE}/samples.jsonl",
        )
    listed = [(skip["source"], skip["row"]) for skip in read_lines(run(config) / "skipped.jsonl")]
    assert listed == [("validation/reference", 6), ("validation/reference", 7)]


def test_tensorboard_has_each_step_once_after_a_resume(tmp_path):
    config = random_config(tmp_path, trackers=["tensorboard"], keep_checkpoints=9)
    folder = run(config, f"output_dir={interrupted_copy(run(config), tmp_path / 'resumed', step=2)}")
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    for key in ("loss", "loss/s", "grad_norm"):
        found = [(event.step, event.value) for event in events.Scalars(key)]
        assert found == [(line["step"], pytest.approx(line[key])) for line in read_metrics(folder)]


def test_wandb_gets_the_metrics_under_one_id(tmp_path, monkeypatch):
    import wandb

    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": tmp_path / "wandb"}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    config = random_config(tmp_path, trackers="wandb")
    monkeypatch.setattr(sys, "argv", ["internvl-train", "data.sources=http://me:Zx9SECRET@127.0.0.1/rows.jsonl"])
    try:
        with patch.object(wandb.Run, "log", autospec=True, side_effect=wandb.Run.log) as log:
            folder = run(config, f"output_dir={interrupted_copy(run(config), tmp_path / 'resumed')}")
    finally:
        wandb.teardown()
    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert {file.name for file in files} == {f"run-{json.loads((folder / 'run.json').read_text())['id']}.wandb"}
    assert repr(read_metrics(folder)[-1]["loss/s"]).encode() in files[-1].read_bytes()
    # W&B would ignore step 5 the second time, if it came as `step=`.
    assert [(call.args[1]["step"], call.kwargs["step"]) for call in log.call_args_list[-2:]] == [(5, None)] * 2
    assert [path for path, content in snapshot(folder).items() if b"Zx9SECRET" in content] == []


def test_a_tracker_that_is_not_installed_is_refused_before_indexing(tmp_path, monkeypatch):
    monkeypatch.setattr(extras, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"train\.trackers needs .* pip install 'internvl-train\[wandb\]'"):
        run(random_config(tmp_path, trackers="wandb"))
    assert not (tmp_path / "cache").exists()
