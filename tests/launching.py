"""Runs the command line: in this process, or in new ones, alone or on two CPU ranks."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from internvl_train.cli.commands import app

TIMEOUT_SECONDS = 420  # DeepSpeed compiles an operator on first use

needs_deepspeed = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("c++"), reason="DeepSpeed on a CPU needs Linux and a C++ compiler"
)
LAUNCHERS = ["torchrun", pytest.param("deepspeed", marks=needs_deepspeed)]


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def launch(launcher, *arguments, check=True):
    scripts = Path(sys.executable).parent
    address = ["--master_addr", "127.0.0.1", "--master_port", _free_port()]
    program = {
        "alone": [sys.executable, "-m"],
        "torchrun": [scripts / "torchrun", "--nproc-per-node", "2", *address, "-m"],
        "deepspeed": [scripts / "deepspeed", "--num_gpus", "2", *address, "--module"],
    }[launcher]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    process = subprocess.Popen(
        [*program, "internvl_train", *map(str, arguments)],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGTERM)
        raise
    assert not check or process.returncode == 0, output + errors
    return subprocess.CompletedProcess(program, process.returncode, output, errors)
