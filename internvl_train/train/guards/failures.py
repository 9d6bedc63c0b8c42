"""The first rank to fail reports why, and the others leave without burying that under errors of their own."""

import os
import re
import socket
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch.distributed as dist

from internvl_train.distributed.context import DistributedContext
from internvl_train.distributed.ranks import ranks_on_this_node
from internvl_train.errors import Stopped, exit_immediately, explain
from internvl_train.io.progress import print_line

_SECONDS_BETWEEN_LOOKS = 0.5
_GONE = (
    "is gone without a word. See its launcher's report: signal 9 usually means that its node ran out of memory. "
    "The same command resumes."
)
_LOST_PEER = re.compile("Connection (closed|reset) by peer|remote process exited|Broken pipe.*gloo|gloo.*Broken pipe")


class Failures:
    """The cause goes through the launcher's store, which answers while a rank is stuck in a collective."""

    def __init__(self, distributed: DistributedContext, owns_process: bool) -> None:
        """Unless the job `owns_process`, nothing here ends the process, and each rank raises its own error."""
        self.owns_process = owns_process
        self._distributed, self._done, self._leaving = distributed, threading.Event(), threading.Lock()
        self._first_on_node = distributed.rank - int(os.environ.get("LOCAL_RANK", 0))
        if distributed.world_size > 1 and owns_process:
            # torchrun keeps its store over restarts.
            self._key = distributed.on_main(lambda: f"failure-{uuid.uuid4().hex}")
            self._store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)

    @contextmanager
    def shared(self) -> Iterator[None]:
        if self._distributed.world_size == 1 or not self.owns_process:
            yield
            return
        watchers = [threading.Thread(target=watch, daemon=True) for watch in (self._watch_store, self._watch_next_rank)]
        for watcher in watchers:
            watcher.start()
        stopped = None
        try:
            try:
                yield
            except Stopped as request:
                stopped = request
            self._distributed.wait_for_all()
            self._done.set()
            self._distributed.say_goodbye()
            for watcher in watchers:
                watcher.join()
            # Rank 0 may hold the store, and a launcher ends all ranks when one leaves.
            self._distributed.wait_for_all()
        except KeyboardInterrupt:
            self.fail("interrupted. The same command goes on from the index and the newest checkpoint.", status=130)
        except Exception as error:
            self._fail_with(error)
        if stopped:
            raise stopped

    def _fail_with(self, error: Exception) -> NoReturn:
        if _LOST_PEER.search(str(error)):
            time.sleep(2 * _SECONDS_BETWEEN_LOOKS)  # The rank before the lost one can say which it is.
            self.fail(f"another rank {_GONE}")
        if message := explain(error):
            self.fail(message)
        summary = "".join(traceback.format_exception_only(error)).strip()
        self.fail(summary, "".join(traceback.format_exception(error)))

    def fail(self, cause: str, details: str = "", status: int = 1) -> NoReturn:
        """Ends the job, from any thread."""
        self._leaving.acquire()
        if self._distributed.world_size == 1:
            print_line(f"{details}Error: {cause}", sys.stderr)
            exit_immediately(1)
        own = first = f"Error on rank {self._distributed.rank} ({socket.gethostname()}): {cause}"
        with suppress(dist.DistError):  # The store may have gone with another rank.
            first = self._store.compare_set(self._key, "", own.encode(errors="backslashreplace")).decode()  # type: ignore[arg-type]
        if not first.startswith(f"Error on rank {self._distributed.rank} "):
            self._follow(first)
        print_line(details + own, sys.stderr)
        time.sleep(2 * _SECONDS_BETWEEN_LOOKS)  # For the others to read it.
        exit_immediately(status)

    def _watch_next_rank(self) -> None:
        try:
            self._distributed.wait_for_goodbye()
        except RuntimeError:
            self.fail(f"rank {(self._distributed.rank + 1) % self._distributed.world_size} {_GONE}")

    def _watch_store(self) -> None:
        with suppress(dist.DistError):  # Without the store, a collective will fail or stall.
            while not self._done.wait(_SECONDS_BETWEEN_LOOKS):
                if self._store.check([self._key]):
                    cause = self._store.get(self._key).decode()
                    self._leaving.acquire()
                    self._follow(cause)

    def _follow(self, cause: str) -> NoReturn:
        culprit = int(cause.split()[3])
        on_this_node = 0 <= culprit - self._first_on_node < ranks_on_this_node()
        if self._distributed.rank == self._first_on_node and not on_this_node:
            print_line(cause, sys.stderr)  # Each node may have a log of its own.
        time.sleep(4 * _SECONDS_BETWEEN_LOOKS)  # A launcher blames the rank that leaves first.
        exit_immediately(1)
