"""The scripts in launch/, `accelerate launch`, and two nodes on the loopback."""

import signal
import sys
from contextlib import ExitStack

import pytest

from internvl_train.model.formats.checkpoints import saved_steps
from tests.builders import assert_close_metrics, interrupted_copy, random_config, run
from tests.faulty import fault
from tests.launching import free_port, needs_deepspeed, started, started_runs

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the scripts are for clusters")


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    config = random_config(tmp_path_factory.mktemp("alone"), repeats=3, keep_checkpoints=9)
    return config, run(config)


def on_two_nodes(script, *arguments, **variables):
    variables |= {"NODES": 2, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    with ExitStack() as stack:
        jobs = [stack.enter_context(started(script, *arguments, NODE_RANK=node, **variables)) for node in (0, 1)]
        return "".join(job.result().stdout for job in jobs)


@pytest.mark.parametrize("launcher", ["torchrun", pytest.param("deepspeed", marks=needs_deepspeed)])
def test_two_nodes_train_and_resume(tmp_path, alone, launcher):
    (tmp_path / "hostfile").write_text("127.0.0.1 slots=1\nlocalhost slots=1\n")
    variables = {"RANKS_PER_NODE": 1} if launcher == "torchrun" else {"HOSTFILE": tmp_path / "hostfile"}
    engine = "engine.backend=fsdp" if launcher == "torchrun" else "engine.zero_stage=3"
    command = [f"launch/{launcher}.sh", alone[0], f"output_dir={tmp_path / 'run'}", engine]
    assert "stopped by the time limit" in on_two_nodes(*command, "train.time_limit=1s", **variables)
    output = on_two_nodes(*command, **variables)
    assert "on 2 x cpu" in output
    assert "Resuming after step 1" in output
    assert_close_metrics(tmp_path / "run", alone[1], 1e-5)


@pytest.mark.parametrize(("action", "cause"), [("raise", "ZeroDivisionError: planted"), ("SIGKILL", "rank 1 is gone")])
def test_a_failure_on_one_node_ends_the_other_with_the_cause(tmp_path, alone, action, cause):
    torchrun = ["torchrun", "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    runs, faults = [[alone[0], f"output_dir={tmp_path}"]], [fault(action, 3, slot=1)]
    with (
        started_runs([*torchrun, "--node-rank", 0, "-m"], runs, faults) as healthy,
        started_runs([*torchrun, "--node-rank", 1, "-m"], runs, faults) as failing,
    ):
        result = healthy.result(check=False)
        assert result.returncode != 0 != failing.result(check=False).returncode
    assert cause in result.stderr
    assert "internvl_train/train" not in result.stderr
    assert saved_steps(tmp_path)[0] == 1


def test_accelerate_launch(tmp_path, alone):
    """Its FSDP option makes transformers leave weights blank on all ranks but one, unless that is undone."""
    folder = interrupted_copy(alone[1], tmp_path / "run", step=0)
    options = ["--use_fsdp", "--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    command = ["accelerate", "launch", *options, "-m", "internvl_train", "train", alone[0], f"output_dir={folder}"]
    with started(*command, HF_HOME=tmp_path) as job:
        assert "2 x cpu with fsdp" in job.result().stdout
    assert_close_metrics(folder, alone[1], 1e-5)


SLURM = {
    "scontrol": 'if [[ $1 == show ]]; then echo 127.0.0.1; else echo "$@" > "$STATE/request"; fi',
    "scancel": 'kill -s "${1#--signal=}" $(cat "$STATE/tasks")',
    "srun": """shift; : > "$STATE/tasks"
for task in 0 1; do SLURM_PROCID=$task SLURM_LOCALID=$task "$@" & echo $! >> "$STATE/tasks"; done
for task in $(cat "$STATE/tasks"); do wait $task || exit; done""",
}


def slurm_job(folder, stand_ins):
    for name, body in stand_ins.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (folder / name).chmod(0o755)
    variables = {"SLURM_JOB_ID": 7, "SLURM_JOB_NODELIST": "n", "SLURM_NTASKS": 2, "SLURM_NNODES": 1, "STATE": folder}
    return ["bash", "-c", 'PATH=$STATE:$PATH exec launch/slurm.sh "$@"', "job"], variables


def test_the_slurm_script_saves_and_requeues_when_time_runs_out(tmp_path, alone):
    """Against stand-ins for Slurm's three commands."""
    script, variables = slurm_job(tmp_path, SLURM)
    script.append(alone[0])
    with started(
        *script, f"output_dir={tmp_path / 'long'}", "train.max_steps=500", MASTER_PORT=free_port(), **variables
    ) as job:
        job.wait_for(tmp_path / "long" / "checkpoints" / "step-1")
        job.process.send_signal(signal.SIGUSR1)
        assert "stopped by SIGUSR1" in job.result().stdout
    assert (tmp_path / "request").read_text() == "requeue 7\n"
    (tmp_path / "request").unlink()
    with started(*script, f"output_dir={alone[1]}", MASTER_PORT=free_port(), **variables) as job:
        assert "already finished" in job.result().stdout
    assert not (tmp_path / "request").exists()


def test_the_slurm_script_hands_its_cpus_to_srun(tmp_path):
    script, variables = slurm_job(tmp_path, SLURM | {"srun": "echo $SRUN_CPUS_PER_TASK"})
    with started(*script, SLURM_CPUS_PER_TASK=6, **variables) as job:
        assert job.result().stdout == "6\n"


@pytest.mark.parametrize(("status", "requeued"), [(1, False), (138, True)])
def test_the_slurm_script_does_not_requeue_a_job_that_fails_to_save(tmp_path, status, requeued):
    """138 is from ranks that the signal ended while they were still indexing."""
    srun = f'trap \'exit {status}\' USR1; echo $$ > "$STATE/tasks"; touch "$STATE/ready"; while sleep 0.1; do :; done'
    script, variables = slurm_job(tmp_path, SLURM | {"srun": srun})
    with started(*script, **variables) as job:
        job.wait_for(tmp_path / "ready")
        job.process.send_signal(signal.SIGUSR1)
        assert (job.result(check=False).returncode == 0) == (tmp_path / "request").exists() == requeued
