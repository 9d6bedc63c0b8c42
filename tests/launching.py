"""Runs the command line: in this process, or in new ones, alone or on CPU ranks."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from internvl_train.cli.commands import app

ROOT = Path(__file__).parents[1]
TIMEOUT_SECONDS = 420  # DeepSpeed compiles an operator on first use

HAS_DEEPSPEED = sys.platform == "linux" and bool(shutil.which("c++") and find_spec("deepspeed"))
needs_deepspeed = pytest.mark.skipif(not HAS_DEEPSPEED, reason="DeepSpeed on a CPU needs Linux and a C++ compiler")
LAUNCHERS = ["torchrun", pytest.param("deepspeed", marks=needs_deepspeed)]
ENGINES = {"ddp": ["engine.backend=ddp"], "fsdp": ["engine.backend=fsdp"]} | {
    f"zero{stage}": ["engine.backend=deepspeed", f"engine.zero_stage={stage}"] for stage in (1, 2, 3) if HAS_DEEPSPEED
}
OFFLOADED = {f"{name}-offload": [*ENGINES[name], "engine.offload=true"] for name in ENGINES if name != "ddp"}


def command(*arguments, typed=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), typed, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def program(launcher, ranks=2):
    """What goes before a module's name."""
    address = ["--master_addr", "127.0.0.1", "--master_port", free_port()]
    return {
        "alone": [sys.executable, "-m"],
        "torchrun": ["torchrun", "--nproc-per-node", ranks, *address, "-m"],
        "deepspeed": ["deepspeed", "--num_gpus", ranks, *address, "--module"],
    }[launcher]


def cpu_environment():
    environment = os.environ | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Each rank would compile the package again.
    environment |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return environment | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})


class Job:
    def __init__(self, arguments, variables):
        self.process = subprocess.Popen(
            list(map(str, arguments)),
            env=cpu_environment() | {key: str(value) for key, value in variables.items()},
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def wait_for(self, path):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not path.exists():
            assert self.process.poll() is None, self.process.communicate()
            assert time.monotonic() < deadline
            time.sleep(0.05)

    def result(self, check=True):
        """Waits for every process that holds the job's output, so also for ranks that outlive their launcher."""
        output, errors = self.process.communicate(timeout=TIMEOUT_SECONDS)
        assert not check or self.process.returncode == 0, output + errors
        return subprocess.CompletedProcess(self.process.args, self.process.returncode, output, errors)


@contextmanager
def started(*arguments, **variables):
    job = Job(arguments, variables)
    try:
        yield job
    finally:
        if job.process.poll() is None:
            for process in [*psutil.Process(job.process.pid).children(recursive=True), job.process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def launch(launcher, *arguments, check=True):
    with started(*program(launcher), "internvl_train", *arguments) as job:
        return job.result(check)


@contextmanager
def started_runs(launcher, runs, faults=(), ranks=2, **variables):
    """Several runs in one launch, as a launch takes ten seconds. Each is a config and its overrides."""
    with tempfile.TemporaryDirectory() as folder:
        orders = Path(folder) / "orders.json"
        orders.write_text(json.dumps({"runs": runs, "faults": faults}, default=str))
        prefix = program(launcher, ranks) if isinstance(launcher, str) else launcher
        with started(*prefix, "tests.faulty", orders, **variables) as job:
            yield job


def on_each(config, folder, variants, *overrides):
    return [[config, *settings, *overrides, f"output_dir={folder / name}"] for name, settings in variants.items()]


def launch_runs(launcher, runs, faults=(), ranks=2, check=True):
    """The launcher `forked` starts the ranks from `rank_server`, which is much quicker."""
    if launcher == "forked":
        return _launch_forked(runs, faults, ranks, check)
    with started_runs(launcher, runs, faults, ranks) as job:
        return job.result(check)


@cache
def _rank_server():
    """It ends with this process, whose end closes its input."""
    arguments = [sys.executable, "-m", "tests.rank_server"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(arguments, env=cpu_environment(), cwd=ROOT, text=True, **pipes)


def _launch_forked(runs, faults, ranks, check):
    with tempfile.TemporaryDirectory() as folder:
        orders, output, errors = (Path(folder, name) for name in ("orders.json", "stdout", "stderr"))
        orders.write_text(json.dumps({"runs": runs, "faults": faults}, default=str))
        output.touch()
        errors.touch()
        job = {"folder": folder, "orders": str(orders), "ranks": ranks, "port": free_port()}
        print(json.dumps(job), file=_rank_server().stdin, flush=True)
        status = int(_rank_server().stdout.readline())
        result = subprocess.CompletedProcess(job, status, output.read_text(), errors.read_text())
    assert not check or status == 0, result.stdout + result.stderr
    return result
