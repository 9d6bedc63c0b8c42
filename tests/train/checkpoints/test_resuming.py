"""Running the same command again: after a kill, on other ranks, with damage, or with other settings."""

import json
import shutil
from unittest.mock import patch

import pytest
import torch

from internvl_train.data.loader.reader import PackReader
from internvl_train.errors import UserError
from internvl_train.io import locks
from tests.builders import (
    REFERENCE_ROWS,
    assert_close_metrics,
    assert_same_run,
    interrupted_copy,
    random_config,
    read_metrics,
    run,
    snapshot,
    weights,
    write_source,
)
from tests.faulty import fault
from tests.launching import ENGINES, OFFLOADED, launch_runs, on_each, started_runs
from tests.oracle import checkpoint_state, relative_error


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The config of five random steps, and its finished run with every checkpoint."""
    config = random_config(tmp_path_factory.mktemp("alone"), repeats=3, keep_checkpoints=9)
    return config, run(config)


@pytest.fixture(scope="module")
def on_ranks(tmp_path_factory, alone):
    """The same on each engine: undisturbed, and resumed from one process's step 2."""
    (config, finished), folder = alone, tmp_path_factory.mktemp("ranks")
    for name in ENGINES | OFFLOADED:
        interrupted_copy(finished, folder / "from one" / name, step=2)
    runs = on_each(config, folder / "whole", ENGINES) + on_each(config, folder / "from one", ENGINES | OFFLOADED)
    runs += on_each(config, folder / "bf16", ENGINES, "engine.precision=bf16")
    assert launch_runs("forked", runs).stdout.count("Resuming after step 2") == len(ENGINES | OFFLOADED)
    return folder


def test_a_resumed_run_ends_with_the_same_bits_and_loads_no_earlier_pack(tmp_path, alone, capsys):
    config, finished = alone
    with patch.object(PackReader, "__getitem__", autospec=True, side_effect=PackReader.__getitem__) as read:
        resumed = run(config, f"output_dir={interrupted_copy(finished, tmp_path / 'moved', step=3)}")
    assert "Resuming after step 3" in capsys.readouterr().out
    assert {call.args[1][0] for call in read.call_args_list} == {4, 5}
    assert_same_run(resumed, finished)


def test_what_may_change(tmp_path, alone):
    config, finished = alone
    changes = ["data.workers=1", "train.save_steps=4", "train.keep_checkpoints=1", "train.time_limit=9h"]
    changes += ["train.stall_limit=1h", "engine.activation_checkpointing=true", f"data.cache_dir={tmp_path / 'cache'}"]
    resumed = run(config, f"output_dir={interrupted_copy(finished, tmp_path / 'run', step=2)}", *changes)
    assert_same_run(resumed, finished)
    assert [path.name for path in (resumed / "checkpoints").iterdir()] == ["step-5"]


def test_a_run_killed_after_its_last_checkpoint_only_saves_the_model(tmp_path, alone):
    config, finished = alone
    shutil.copytree(finished, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    assert_same_run(run(config, f"output_dir={tmp_path / 'run'}"), finished)


def test_each_engine_ends_with_the_same_bits_after_sigkill(tmp_path, alone, on_ranks):
    """Each launch resumes one run and dies in the next: in a step, or while a checkpoint is half written."""
    runs = on_each(alone[0], tmp_path, ENGINES)
    for number, name in enumerate(ENGINES):
        death = (
            fault("die while saving", 3, slot=1, run=name) if number % 2 else fault("SIGKILL", 4, number % 3, run=name)
        )
        result = launch_runs("forked", runs, [death], check=False)
        assert result.returncode != 0
        assert not (tmp_path / name / "model").exists()
        assert result.stdout.count("Resuming after step") == (number > 0)
        assert "internvl_train/train" not in result.stderr
    # In bf16, the weights that the model computes with must be made anew from the masters.
    for name in ENGINES:
        interrupted_copy(on_ranks / "bf16" / name, tmp_path / "bf16" / name, step=2)
    launch_runs("forked", runs + on_each(alone[0], tmp_path / "bf16", ENGINES, "engine.precision=bf16"))
    for name in ENGINES:
        for folder, expected in ((tmp_path, on_ranks / "whole"), (tmp_path / "bf16", on_ranks / "bf16")):
            assert_same_run(folder / name, expected / name)
            found, masters = (checkpoint_state(one / name, 5, "weights") for one in (folder, expected))
            torch.testing.assert_close(found, masters, rtol=0, atol=0)


@pytest.mark.parametrize("engine", ENGINES | OFFLOADED)
def test_a_run_moves_between_one_process_and_two_ranks(tmp_path, alone, on_ranks, engine):
    config, finished = alone
    there = on_ranks / "from one" / engine
    back = run(config, f"output_dir={interrupted_copy(there, tmp_path / 'back', step=3)}")
    for folder in (there, back):
        assert_close_metrics(folder, finished, 1e-5)
        assert relative_error(weights(folder), weights(finished)) < 1e-4


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[-5] ^= 1
    file.write_bytes(content)


def raise_the_step(file):
    file.write_text(file.read_text().replace('"step": 4', '"step": 5'))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("shard-00001.safetensors", flip_a_bit),
        ("shard-00000.safetensors", lambda file: file.write_bytes(file.read_bytes()[:100])),
        ("shard-00001.safetensors", lambda file: file.unlink()),
        ("checkpoint.json", lambda file: file.unlink()),
        ("checkpoint.json", lambda file: file.write_bytes(bytes(99))),
        ("checkpoint.json", raise_the_step),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(tmp_path, alone, on_ranks, capsys, name, damage):
    folder = interrupted_copy(on_ranks / "whole" / "fsdp", tmp_path / "run")
    damage(folder / "checkpoints" / "step-4" / name)
    run(alone[0], f"output_dir={folder}")
    output = capsys.readouterr().out
    assert f"step-4 is damaged: {name}" in output
    assert "Resuming after step 3" in output
    assert len(list(folder.glob("checkpoints/damaged-step-4-*"))) == 1
    assert_close_metrics(folder, alone[1], 1e-5)


def test_with_no_whole_checkpoint_or_a_newer_format_nothing_is_touched(tmp_path, alone):
    folder = interrupted_copy(alone[1], tmp_path / "run", step=1)
    flip_a_bit(folder / "checkpoints" / "step-1" / "shard-00000.safetensors")
    with pytest.raises(UserError, match=r"(?s)Every checkpoint.*step-1: shard-00000"):
        run(alone[0], f"output_dir={folder}")
    (folder / "checkpoints" / "step-1" / "checkpoint.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UserError, match="has format 99"):
        run(alone[0], f"output_dir={folder}")
    assert [path.name for path in (folder / "checkpoints").iterdir()] == ["step-1"]
    assert (folder / "metrics.jsonl").read_bytes() == (alone[1] / "metrics.jsonl").read_bytes()[:-20]


def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, alone):
    resource = pytest.importorskip("resource")
    config, finished = alone
    folder = interrupted_copy(finished, tmp_path / "run", step=1)
    before, limits = snapshot(folder / "checkpoints" / "step-1"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))  # Writes then fail half-way, as on a full disk.
    try:
        with pytest.raises(UserError, match=r"step-2: could not be written.*Make room"):
            run(config, f"output_dir={folder}", "train.keep_checkpoints=1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(folder / "checkpoints") == before
    assert_same_run(run(config, f"output_dir={folder}"), finished)


def test_a_change_to_a_started_run_is_refused_by_name(tmp_path, alone):
    config, finished = alone
    folder = interrupted_copy(finished, tmp_path / "run")
    before = snapshot(folder)
    edited = write_source(tmp_path / "edited.jsonl", REFERENCE_ROWS[1:])["annotation"]
    for override, (message, can_branch) in {
        "train.learning_rate=2e-3": ("train.learning_rate: was 0.001, is 0.002", True),
        "train.max_steps=9": ("train.max_steps: was 5, is 9", True),
        "data.pack_tokens=300": ("data.pack_tokens", True),
        "engine.precision=bf16": ("engine.precision: was 'fp32', is 'bf16'", True),
        f"data.sources.s.annotation={edited}": ("data.sources.s.content", True),
        f"branch.checkpoint={finished}/checkpoints/step-1": ("branch.checkpoint: was None", True),
        "train.stage=1": ("train.stage", False),
        f"model.path={finished / 'model'}": ("the model's weights", False),
    }.items():
        with pytest.raises(UserError, match=message) as refusal:
            run(config, f"output_dir={folder}", override)
        assert (f"branch.checkpoint={folder}/checkpoints/step-4" in str(refusal.value)) == can_branch
    assert snapshot(folder) == before


def test_a_second_job_in_the_same_folder_is_refused(tmp_path, alone, monkeypatch):
    config, finished = alone
    monkeypatch.setattr(locks, "SECONDS_TO_WAIT", 0)
    with started_runs("alone", [[config, f"output_dir={tmp_path}"]], [fault("wait", 3)]) as job:
        job.wait_for(tmp_path / "waiting")
        with pytest.raises(UserError, match="another job is training there"):
            run(config, f"output_dir={tmp_path}")
        (tmp_path / "waiting").unlink()
        job.result()
    assert read_metrics(tmp_path) == read_metrics(finished)
