"""The first rank to fail reports why, and the others leave without burying that under errors of their own."""

import json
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
from dataclasses import asdict, dataclass
from typing import NoReturn, Self

import torch.distributed as dist

from internvl_train.distributed.context import DistributedContext
from internvl_train.distributed.ranks import launched_local_rank, ranks_on_this_node
from internvl_train.errors import INTERRUPTED_STATUS, Stopped, exit_immediately, user_message
from internvl_train.io.progress import print_line

_POLL_SECONDS = 0.5
# Within this time, every rank has seen a failure in the store.
_SECONDS_TO_BE_SEEN = 2 * _POLL_SECONDS
_IS_GONE = (
    "is gone without a word. See its launcher's report: signal 9 usually means that its node ran out of memory. "
    "The same command resumes."
)
# This matches torch's own error texts, because torch has no exception type for a lost peer.
_LOST_PEER = re.compile("Connection (closed|reset) by peer|remote process exited|Broken pipe.*gloo|gloo.*Broken pipe")


@dataclass(frozen=True)
class _Failure:
    """This is one rank's failure, as the other ranks read it from the store."""

    rank: int
    message: str

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, stored: bytes) -> Self:
        return cls(**json.loads(stored))


class FailureReporter:
    """This ends the whole job when one rank fails, with that rank's cause.

    The cause goes through the launcher's store, which answers while a rank is stuck in a collective. Unless the job
    `owns_process`, nothing here ends the process, and each rank raises its own error.
    """

    def __init__(self, distributed: DistributedContext, owns_process: bool) -> None:
        self.owns_process = owns_process
        self._distributed = distributed
        self._job_done = threading.Event()
        # The first thread to take this lock ends the process. It is never released.
        self._exit_lock = threading.Lock()
        self._first_rank_on_node = distributed.rank - launched_local_rank()
        if distributed.world_size > 1 and owns_process:
            # The key is new for each start, as torchrun keeps its store over restarts.
            self._key = distributed.on_main(lambda: f"failure-{uuid.uuid4().hex}")
            self._store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), is_master=False)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap the whole job. An error inside it, on any rank, ends the processes of all ranks."""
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
            except Stopped as request:  # All ranks stop together, so they can part as after a finished job.
                stopped = request
            self._end_watchers(watchers)
        except KeyboardInterrupt:
            cause = "interrupted. The same command goes on from the index and the newest checkpoint."
            self.fail(cause, status=INTERRUPTED_STATUS)
        except Exception as error:
            self._fail_with(error)
        if stopped:
            raise stopped

    def _end_watchers(self, watchers: list[threading.Thread]) -> None:
        self._distributed.barrier()
        self._job_done.set()
        self._distributed.say_goodbye()
        for watcher in watchers:
            watcher.join()
        # Rank 0 may hold the store, and a launcher ends all ranks when one leaves.
        self._distributed.barrier()

    def _fail_with(self, error: Exception) -> NoReturn:
        if _LOST_PEER.search(str(error)):
            time.sleep(_SECONDS_TO_BE_SEEN)  # The rank before the lost one can say which it is.
            self.fail(f"another rank {_IS_GONE}")
        explanation = user_message(error)
        if explanation:
            self.fail(explanation)
        summary = "".join(traceback.format_exception_only(error)).strip()
        self.fail(summary, details="".join(traceback.format_exception(error)))

    def fail(self, cause: str, details: str = "", status: int = 1) -> NoReturn:
        """End the job, from any thread. The cause is printed only if no other rank has failed first."""
        self._exit_lock.acquire()
        if self._distributed.world_size == 1:
            print_line(f"{details}Error: {cause}", sys.stderr)
            exit_immediately(1)
        rank = self._distributed.rank
        failure = _Failure(rank, f"Error on rank {rank} ({socket.gethostname()}): {cause}")
        first_failure = self._publish(failure)
        if first_failure.rank != rank:
            self._exit_after(first_failure)
        print_line(details + failure.message, sys.stderr)
        time.sleep(_SECONDS_TO_BE_SEEN)
        exit_immediately(status)

    def _publish(self, failure: _Failure) -> _Failure:
        """Put the failure in the store unless one is there already, and return the one that came first."""
        try:
            return _Failure.from_json(self._store.compare_set(self._key, "", failure.to_json()))
        except dist.DistError:  # The store may have gone with another rank.
            return failure

    def _watch_next_rank(self) -> None:
        """Report the next rank if its process ends without a word, as when it is killed."""
        try:
            self._distributed.wait_for_goodbye()
        except RuntimeError:
            next_rank = (self._distributed.rank + 1) % self._distributed.world_size
            self.fail(f"rank {next_rank} {_IS_GONE}")

    def _watch_store(self) -> None:
        """End this process when another rank's failure appears in the store."""
        with suppress(dist.DistError):  # Without the store, a collective will fail or stall.
            while not self._job_done.wait(_POLL_SECONDS):
                if self._store.check([self._key]):
                    failure = _Failure.from_json(self._store.get(self._key))
                    self._exit_lock.acquire()
                    self._exit_after(failure)

    def _exit_after(self, failure: _Failure) -> NoReturn:
        """End this process for another rank's failure."""
        failed_on_this_node = 0 <= failure.rank - self._first_rank_on_node < ranks_on_this_node()
        if self._distributed.rank == self._first_rank_on_node and not failed_on_this_node:
            print_line(failure.message, sys.stderr)  # Each node may have a log of its own.
        time.sleep(2 * _SECONDS_TO_BE_SEEN)  # A launcher blames the rank that leaves first.
        exit_immediately(1)
