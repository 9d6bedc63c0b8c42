"""Asked to stop, all ranks save the same step and leave, and the same command goes on."""

import os
import signal
import sys
import time
from unittest.mock import patch

import pytest

from internvl_train.errors import Stopped
from internvl_train.model.formats.checkpoints import saved_steps
from tests.builders import (
    REFERENCE_SOURCE,
    assert_close_metrics,
    assert_same_run,
    random_config,
    read_metrics,
    run,
    write_config,
)
from tests.faulty import fault, planted
from tests.launching import ENGINES, launch_runs, needs_deepspeed, started_runs


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    config = random_config(tmp_path_factory.mktemp("alone"), repeats=9, max_steps=9, packs_per_step=6, save_steps=99)
    return config, run(config)


def assert_stopped_and_resumes(folder, alone, output, reason):
    (step,) = saved_steps(folder)
    assert 1 <= step == len(read_metrics(folder)) < 9
    assert f"stopped by {reason}; step {step} is saved" in output
    assert not (folder / "STOP").exists()
    assert_close_metrics(run(alone[0], f"output_dir={folder}"), alone[1], 1e-5)
    return step


@pytest.mark.parametrize(
    ("action", "reason", "status"),
    [
        ("SIGTERM", "SIGTERM", 143),
        ("SIGINT", "SIGINT", 130),
        ("SIGUSR1", "SIGUSR1", 0),
        ("SIGHUP", "SIGHUP", 129),
        ("stop file", "the stop file", 0),
    ],
)
def test_a_request_in_the_middle_of_a_step_saves_the_step_before(tmp_path, alone, capsys, action, reason, status):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    handler = signal.getsignal(signal.SIGINT)
    with planted([fault(action, 3, slot=2)]), pytest.raises(Stopped) as stop:
        run(alone[0], f"output_dir={tmp_path}")
    assert stop.value.status == status
    assert assert_stopped_and_resumes(tmp_path, alone, capsys.readouterr().out, reason) == 2
    assert_same_run(tmp_path, alone[1])
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_run_saves_although_nobody_reads_its_output_any_more(tmp_path, alone):
    def print_into_a_closed_pipe(*_, **__):
        raise BrokenPipeError

    with patch("builtins.print", print_into_a_closed_pipe), planted([fault("SIGINT", 3)]), pytest.raises(Stopped):
        run(alone[0], f"output_dir={tmp_path}")
    assert saved_steps(tmp_path) == [2]


def test_every_start_gets_a_step_further_however_short_the_time_limit(tmp_path, alone):
    for step in (1, 2):
        with pytest.raises(Stopped, match="the time limit"):
            run(alone[0], f"output_dir={tmp_path}", "train.time_limit=0.001s")
        assert saved_steps(tmp_path)[-1] == step


def test_a_request_in_a_stages_last_pack_holds_for_the_next_stage(tmp_path):
    config = write_config(tmp_path, stages=[{"name": "a"}, {"name": "b"}])
    with planted([fault("SIGTERM", 1, run="a")]), pytest.raises(Stopped):
        run(config)
    assert [path.parent.name for path in tmp_path.glob("run/*/model")] == ["a"]
    with planted([fault("SIGTERM", 1, run="b")]):
        assert (run(config) / "model").exists()


@pytest.mark.parametrize("steps", [1, 2])
def test_a_stop_during_validation_loses_no_metrics(tmp_path, steps):
    data = {"pack_tokens": 260, "validation": {"v": REFERENCE_SOURCE}}
    config = write_config(tmp_path, data=data, train={"max_steps": steps, "validate_steps": 1})
    with planted([fault("SIGTERM", 1, validation=True)]), pytest.raises(Stopped):
        run(config)
    assert "validation_loss" not in read_metrics(tmp_path / "run")[0]
    assert_same_run(run(config), run(config, f"output_dir={tmp_path / 'expected'}"))


@pytest.mark.parametrize(
    ("engine", "action", "override", "reason"),
    [
        ("fsdp", "SIGTERM", "seed=0", "SIGTERM"),
        pytest.param("zero3", "stop file", "seed=0", "the stop file", marks=needs_deepspeed),
        ("ddp", "nothing", "train.time_limit=1s", "the time limit"),
    ],
)
def test_a_request_that_one_rank_gets_stops_all(tmp_path, alone, engine, action, override, reason):
    runs = [[alone[0], f"output_dir={tmp_path}", *ENGINES[engine], override]]
    result = launch_runs("forked", runs, [fault(action, 3, slot=1)], check=False)
    assert (result.returncode == 0) == (action != "SIGTERM")
    assert "Error on rank" not in result.stderr
    assert_stopped_and_resumes(tmp_path, alone, result.stdout, reason)


@pytest.mark.skipif(sys.platform != "linux", reason="workers inherit the planted faults only where they are forked")
@pytest.mark.parametrize(
    ("launcher", "send", "number", "reason"),
    [
        ("alone", os.killpg, signal.SIGINT, "SIGINT"),
        ("torchrun", os.kill, signal.SIGTERM, "SIGTERM"),
        ("torchrun", os.kill, signal.SIGKILL, "the end of the launcher"),
        pytest.param("deepspeed", os.killpg, signal.SIGINT, "SIGINT", marks=needs_deepspeed),
        pytest.param("deepspeed", os.kill, signal.SIGTERM, "the end of the launcher", marks=needs_deepspeed),
    ],
)
def test_a_signal_to_the_job(tmp_path, alone, launcher, send, number, reason):
    """A terminal sends Ctrl-C to the whole process group, loader workers included."""
    with started_runs(launcher, [[alone[0], f"output_dir={tmp_path}", "data.workers=1"]], [fault("wait", 4)]) as job:
        job.wait_for(tmp_path / "waiting")
        send(job.process.pid, number)
        time.sleep(2)  # For the launcher to pass it on.
        (tmp_path / "waiting").unlink()
        result = job.result(check=False)
    assert "internvl_train/train" not in result.stderr
    assert_stopped_and_resumes(tmp_path, alone, result.stdout, reason)
