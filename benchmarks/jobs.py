"""Training jobs on CPU ranks, with the tests' tiny model and samples."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

REFERENCE = Path(__file__).absolute().parents[1] / "tests" / "reference" / "qwen2_vit300m"


def write_config(folder: Path, repeats: int, **sections: Any) -> Path:
    source = {"annotation": str(REFERENCE / "samples.jsonl"), "root": str(REFERENCE / "images")}
    data = {"sources": {"tiny": source | {"repeat_time": repeats, "data_augment": True}}, "max_tiles": 6}
    data |= {"pack_tokens": 260, "workers": 1, "cache_dir": str(folder / "cache")}
    config = {"output_dir": str(folder / "run"), "model": {"path": str(REFERENCE / "model")}, "data": data} | sections
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


def start(config: Path, ranks: int, *overrides: str) -> subprocess.Popen[bytes]:
    """Its output goes to log.txt beside the config."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", str(probe.getsockname()[1])]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *address] if ranks > 1 else []
    command = [sys.executable, *launcher, "-m", "internvl_train", "train", str(config), *overrides]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    with config.with_name("log.txt").open("w") as log:
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


def finish(job: subprocess.Popen[bytes], config: Path) -> None:
    if job.wait(timeout=3600):
        sys.exit(config.with_name("log.txt").read_text())


def kill(job: subprocess.Popen[bytes]) -> None:
    """SIGKILL for the launcher, its ranks and their workers, as when a node loses power."""
    processes = [*psutil.Process(job.pid).children(recursive=True), psutil.Process(job.pid)]
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    job.wait()


def our_program(with_onednn: bool) -> list[str]:
    """Return what follows `python` to run our command line, with our matrix products or with stock's."""
    if with_onednn:
        return ["-m", "internvl_train"]
    return [
        "-c",
        "import runpy; from internvl_kernels import products; products.PREFERS_ONEDNN = False; "
        "runpy.run_module('internvl_train', run_name='__main__')",
    ]
