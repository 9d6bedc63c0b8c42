"""Starts the `train` command on ranks that are forked from this process, which spares each start its imports."""

import gc
import os
import signal
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import psutil

from internvl_train.cli import main
from internvl_train.process_setup import importing_libraries


class ForkedRank(BaseException):
    """Unwinds a new rank's stack, so that it runs the command from the top, and ends as any Python program does."""

    def __init__(self, prepare: Callable[[], None]) -> None:
        self.prepare = prepare

    def run(self) -> None:
        self.prepare()
        main()


def import_trainer(uses_deepspeed: bool) -> None:
    os.environ.update(OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu")
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # DeepSpeed compiles with ninja.
    with importing_libraries():
        for module in ("internvl_train.train.job", "internvl_train.train.engines.fsdp", "torch._inductor.compile_fx"):
            import_module(module)
        if uses_deepspeed:
            import_module("deepspeed.comm.torch").build_shm_op()
    gc.freeze()


class ForkedJob:
    """One start of the command. Unlike a launcher, this ends no rank when another fails, so each must end itself."""

    def __init__(self, arguments: list[str], world_size: int, log: Path, prepare: Callable[[], None]) -> None:
        """`prepare` is called in each new process."""
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = str(probe.getsockname()[1])
        log.write_text("")
        sys.stdout.flush()
        self.ranks: list[int] = []
        self.statuses: dict[int, int] = {}
        for rank in range(world_size):
            process_id = os.fork()
            if process_id == 0:
                os.setsid()  # The session is how a rank's workers are found once it has gone.
                for stream in (sys.stdout, sys.stderr):
                    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream.fileno())
                os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
                os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
                sys.argv = ["internvl-train", "train", *arguments]
                raise ForkedRank(prepare)
            self.ranks.append(process_id)

    def has_ended(self) -> bool:
        for process_id in set(self.ranks) - set(self.statuses):
            ended, status = os.waitpid(process_id, os.WNOHANG)
            if ended:
                self.statuses[process_id] = os.waitstatus_to_exitcode(status)
        return len(self.statuses) == len(self.ranks)

    def processes(self) -> list[psutil.Process]:
        """Return the ranks that are running, and all that they have started."""
        found = []
        for process in psutil.process_iter():
            with suppress(ProcessLookupError, psutil.NoSuchProcess):
                is_ours = process.pid in self.ranks or os.getsid(process.pid) in self.ranks
                if is_ours and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def kill(self) -> None:
        """Send SIGKILL to every process, as when a node loses power."""
        for process_id in self.ranks:
            with suppress(ProcessLookupError):
                os.killpg(process_id, signal.SIGKILL)


def wait_until(has_come: Callable[[], bool], seconds: float, pause: float = 0.02) -> bool:
    deadline = time.monotonic() + seconds
    while not has_come():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
    return True
