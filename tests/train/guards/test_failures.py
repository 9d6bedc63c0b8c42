"""A failure that leaves the weights sound saves the last finished step, and the same command then goes on."""

import errno
import multiprocessing
import os
import sys
import threading
from unittest.mock import patch

import numpy as np
import pytest
from PIL import Image

from internvl_train import api
from internvl_train.errors import UserError
from internvl_train.model.formats import checkpoints
from internvl_train.model.formats.checkpoints import saved_steps
from internvl_train.train.engines.ddp import DdpEngine
from tests.builders import (
    REFERENCE_SOURCE,
    assert_same_run,
    interrupted_copy,
    random_config,
    read_lines,
    read_metrics,
    row,
    run,
    snapshot,
    write_config,
    write_source,
)
from tests.faulty import fault
from tests.launching import ENGINES, launch_runs, started_runs


def write_images(folder, seed):
    folder.mkdir(exist_ok=True)
    rng = np.random.default_rng(seed)
    for number in range(40):
        Image.fromarray(rng.integers(256, size=(56, 56, 3), dtype=np.uint8)).save(folder / f"{number}.png")


def image_config(folder):
    write_images(folder / "images", seed=0)
    rows = [row("?", f"red {number:03}", image=f"images/{number}.png") for number in range(40)]
    source = write_source(folder / "rows.jsonl", rows, folder)
    train = {"packs_per_step": 1, "max_steps": 10, "stage": 1}
    return write_config(folder, {"s": source}, data={"pack_tiles": 2}, train=train)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(image_config(tmp_path_factory.mktemp("unbroken")))


def train_with_harm(config, harm, *overrides):
    api.train(config, overrides, on_step=lambda report: report.step == 3 and harm())


def edit_rows(folder):
    (folder / "rows.jsonl").write_text((folder / "rows.jsonl").read_text().replace("red", "tan"))


def kill_the_workers(folder):
    for worker in multiprocessing.active_children():
        worker.kill()


@pytest.mark.parametrize(
    ("harm", "workers", "message"),
    [
        (lambda folder: (folder / "rows.jsonl").rename(folder / "away"), 0, r"rows\.jsonl: has gone"),
        (lambda folder: (folder / "rows.jsonl").rename(folder / "away"), 2, r"rows\.jsonl: has gone"),
        (lambda folder: (folder / "images").rename(folder / "away"), 0, "the folder .*images has gone"),
        (lambda folder: [path.unlink() for path in folder.glob("images/*")], 1, "40 of 40 rows"),
        (lambda folder: write_images(folder / "images", seed=1), 0, "has changed since it was indexed"),
        (edit_rows, 0, r"rows\.jsonl: has changed"),
        (kill_the_workers, 1, "worker has died"),
    ],
)
def test_lost_or_changed_data_saves_and_stops_and_costs_no_step(tmp_path, unbroken, harm, workers, message):
    config = image_config(tmp_path)
    with pytest.raises(UserError, match=message):
        train_with_harm(config, lambda: harm(tmp_path), f"data.workers={workers}")
    assert saved_steps(tmp_path / "run") == [len(read_metrics(tmp_path / "run"))]
    assert not multiprocessing.active_children()
    assert_same_run(run(image_config(tmp_path)), unbroken)
    assert read_lines(tmp_path / "run" / "skipped.jsonl") == []


def test_an_error_in_the_callers_code_saves_too(tmp_path, capsys):
    with pytest.raises(ZeroDivisionError):
        train_with_harm(image_config(tmp_path), lambda: 1 / 0)
    assert saved_steps(tmp_path / "run") == [3]
    assert "Step 3 is saved" in capsys.readouterr().err


def test_a_failure_within_an_update_saves_nothing(tmp_path):
    with patch.object(DdpEngine, "step", autospec=True, side_effect=DdpEngine.step) as step:

        def break_the_update():
            step.side_effect = ZeroDivisionError

        with pytest.raises(ZeroDivisionError):
            train_with_harm(image_config(tmp_path), break_the_update)
    assert saved_steps(tmp_path / "run") == []


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    return random_config(tmp_path_factory.mktemp("config"), repeats=3, packs_per_step=4, save_steps=99)


@pytest.mark.parametrize("engine", ENGINES)
def test_one_ranks_failure_saves_on_all_while_the_other_is_stuck_in_a_collective(tmp_path, config, engine):
    runs = [[config, f"output_dir={tmp_path / 'run'}", *ENGINES[engine]]]
    unbroken = [config, f"output_dir={tmp_path / 'unbroken'}", *ENGINES[engine]]
    result = launch_runs("forked", [unbroken, *runs], [fault("raise", 3, slot=1, run="run")], check=False)
    assert result.returncode == 1
    assert "Step 2 is saved" in result.stderr
    assert saved_steps(tmp_path / "run") == [2]
    launch_runs("forked", runs)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_a_checkpoint_that_fails_on_one_rank_leaves_none_waiting(tmp_path, config):
    runs = [[config, f"output_dir={tmp_path / 'run'}", "train.save_steps=2"]]
    result = launch_runs("forked", runs, [fault("raise while saving", 2, slot=1, run="run")], check=False)
    assert result.returncode == 1
    assert "step-2: could not be written (MemoryError())" in result.stderr


def test_a_program_that_calls_the_api_on_two_ranks_saves_too(tmp_path, config):
    runs = [[config, f"output_dir={tmp_path}", *ENGINES["fsdp"]]]
    result = launch_runs("forked", runs, [fault("raise", 3, slot=1), fault("call the api", 0)], check=False)
    assert result.returncode == 1
    assert "Error on rank" not in result.stderr
    assert saved_steps(tmp_path) == [2]


@pytest.mark.skipif(sys.platform != "linux", reason="workers inherit the planted faults only where they are forked")
def test_a_worker_that_hangs_is_outlived_by_a_checkpoint_and_by_no_process(tmp_path, config):
    runs = [[config, f"output_dir={tmp_path}", "data.workers=1", "train.stall_limit=2s"]]
    with started_runs("alone", runs, [fault("hang", 3)]) as job:
        assert job.result(check=False).returncode == 1  # It waits for every process that holds the job's output.
    assert saved_steps(tmp_path) == [2]


def test_a_finished_run_leaves_no_thread_and_forks_nothing_once_it_trains(tmp_path):
    data = {"workers": 1, "validation": {"v": REFERENCE_SOURCE}}
    config = write_config(tmp_path, data=data, train={"max_steps": 3, "save_steps": 1})
    threads_before = set(threading.enumerate())
    workers_by_step = []
    with patch.object(os, "fork", wraps=os.fork) as fork:
        api.train(config, on_step=lambda _: workers_by_step.append(set(multiprocessing.active_children())))
    assert fork.call_count <= len(workers_by_step[0]) == 2
    assert workers_by_step == workers_by_step[:1] * 3
    assert all("validation_loss" in line for line in read_metrics(tmp_path / "run"))
    assert not multiprocessing.active_children()
    assert set(threading.enumerate()) <= threads_before


def test_a_read_error_is_no_damage(tmp_path):
    config = random_config(tmp_path)
    folder = interrupted_copy(run(config), tmp_path / "resumed", step=5)
    before = snapshot(folder / "checkpoints")
    with (
        patch.object(checkpoints, "file_checksum", side_effect=OSError(errno.EIO, "Input/output error")),
        pytest.raises(UserError, match=r"step-5/shard-00000.safetensors: Input/output error"),
    ):
        run(config, f"output_dir={folder}")
    assert snapshot(folder / "checkpoints") == before
