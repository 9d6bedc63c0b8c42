"""When one rank fails, it reports why, all ranks save the last finished step, and the job ends.

The other ranks may be stuck in a collective by then. So each has a thread that watches for a failure, saves, and ends
the process without burying the cause under errors of its own.
"""

import re
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch.distributed as dist

from internvl_train.distributed.context import DistributedContext
from internvl_train.distributed.ranks import launched_local_rank, ranks_on_this_node
from internvl_train.errors import INTERRUPTED_STATUS, Stopped, exit_immediately, user_message
from internvl_train.io.progress import print_line
from internvl_train.safe_text import without_secrets
from internvl_train.train.guards.failure_board import Failure, FailureBoard
from internvl_train.train.state import TrainingState

_POLL_SECONDS = 0.5
# Within this time, every rank has seen a failure in the store.
_SECONDS_TO_BE_SEEN = 2 * _POLL_SECONDS
# The disk or the GPU may be what has failed, and the job must end all the same.
_SECONDS_TO_SAVE = 900
_IS_GONE = (
    "is gone without a word. See its launcher's report: signal 9 usually means that its node ran out of memory. "
    "The same command resumes."
)
# This matches torch's own error texts, because torch has no exception type for a lost peer.
_LOST_PEER = re.compile("Connection (closed|reset) by peer|remote process exited|Broken pipe.*gloo|gloo.*Broken pipe")


class FailureReporter:
    """This saves and ends the whole job when one rank fails, with that rank's cause.

    Unless the job `owns_process`, nothing here ends the process: the ranks save, and each raises its own error.
    """

    def __init__(self, distributed: DistributedContext, owns_process: bool) -> None:
        self.owns_process = owns_process
        self._distributed = distributed
        self._board = FailureBoard(distributed)
        # One process alone can simply raise its error.
        self._ends_ranks = owns_process and distributed.world_size > 1
        self._job_done = threading.Event()
        # The first thread to take this lock ends the process. It is never released.
        self._exit_lock = threading.Lock()
        self._rescue_lock = threading.Lock()
        self._state: TrainingState | None = None
        self._first_rank_on_node = distributed.rank - launched_local_rank()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Wrap the whole job, and watch for the failures of other ranks."""
        if self._distributed.world_size == 1:
            yield
            return
        store_watcher = threading.Thread(target=self._watch_store, daemon=True)
        store_watcher.start()
        try:
            if self._ends_ranks:
                with self._ending_all_ranks():
                    yield
            else:
                yield
        finally:
            self._job_done.set()
            store_watcher.join()
            if self._ends_ranks:  # Rank 0 may hold the store, and a launcher ends all ranks when one leaves.
                self._distributed.barrier()

    @contextmanager
    def _ending_all_ranks(self) -> Iterator[None]:
        """End the processes of all ranks if an error is raised inside, or if the next rank's process goes."""
        rank_watcher = threading.Thread(target=self._watch_next_rank, daemon=True)
        rank_watcher.start()
        stopped = None
        try:
            try:
                yield
            except Stopped as request:  # All ranks stop together, so they can part as after a finished job.
                stopped = request
            self._distributed.barrier()
            self._distributed.say_goodbye()
            rank_watcher.join()
        except KeyboardInterrupt:
            cause = "interrupted. The same command goes on from the index and the newest checkpoint."
            self.fail(cause, status=INTERRUPTED_STATUS, may_save=False)
        except Exception as error:
            self._fail_with(error)
        if stopped:
            raise stopped

    @contextmanager
    def saving_on_failure(self, state: TrainingState) -> Iterator[None]:
        """Wrap the training loop. A failure inside it, on any rank, saves the state before the engine is closed."""
        self._state = state
        try:
            yield
        except Stopped:
            raise
        except Exception as error:
            if self._ends_ranks:
                self._fail_with(error)
            self._rescue(self._board.publish(Failure(self._distributed.rank, "", state.sound_step())))
            raise
        finally:
            self._state = None

    def _fail_with(self, error: Exception) -> NoReturn:
        if isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)):
            time.sleep(_SECONDS_TO_BE_SEEN)  # The rank before the lost one can say which it is.
            self.fail(f"another rank {_IS_GONE}", may_save=False)
        explanation = user_message(error)
        if explanation:
            self.fail(explanation)
        summary = "".join(traceback.format_exception_only(error)).strip()
        self.fail(without_secrets(summary), details=without_secrets("".join(traceback.format_exception(error))))

    def fail(self, cause: str, details: str = "", status: int = 1, may_save: bool = True) -> NoReturn:
        """Save and end the job, from any thread. The cause is printed only if no other rank has failed first."""
        if not may_save:
            self._board.veto_saving()
        self._take_charge_of_exit()
        rank = self._distributed.rank
        heading = f"Error on rank {rank} ({socket.gethostname()})" if self._ends_ranks else "Error"
        state = self._state
        failure = Failure(rank, f"{heading}: {cause}", state.sound_step() if state and may_save else None)
        first_failure = self._board.publish(failure)
        if first_failure.rank != rank:
            self._exit_after(first_failure)
        print_line(details + failure.message, sys.stderr)
        is_saved = self._rescue(failure)
        if self._ends_ranks and not is_saved:
            time.sleep(_SECONDS_TO_BE_SEEN)
        exit_immediately(status)

    def _take_charge_of_exit(self) -> None:
        self._exit_lock.acquire()
        deadline = threading.Timer(_SECONDS_TO_SAVE, exit_immediately, [1])
        deadline.daemon = True
        deadline.start()

    def _rescue(self, failure: Failure) -> bool:
        """Save the step that the failed rank names, together with all ranks. Return whether that has worked."""
        with self._rescue_lock:
            state = self._state
            self._state = None  # The watcher and the main thread may both get here, and a rank has one vote.
            step = failure.step_to_save
            if not (step and state):
                self._board.veto_saving()
                return False
            try:
                is_saved = state.rescue(step, self._board.all_agree_to_save)
                outcome = (
                    "is saved, and the same command resumes from it."
                    if is_saved
                    else "is not saved, as some rank lacks it."
                )
            except Exception as error:
                is_saved = False
                outcome = f"is not saved: {user_message(error) or repr(error)}"
            if failure.rank == self._distributed.rank:
                print_line(f"The run has failed. Step {step:,} {outcome}", sys.stderr)
            return is_saved

    def _watch_next_rank(self) -> None:
        """Report the next rank if its process ends without a word, as when it is killed."""
        try:
            self._distributed.wait_for_goodbye()
        except RuntimeError:
            next_rank = (self._distributed.rank + 1) % self._distributed.world_size
            self.fail(f"rank {next_rank} {_IS_GONE}", may_save=False)

    def _watch_store(self) -> None:
        """Save when a failure appears in the store, and end this process if the job owns it."""
        failure = None
        with suppress(dist.DistError):  # Without the store, a collective will fail or stall.
            while not failure and not self._job_done.wait(_POLL_SECONDS):
                failure = self._board.read()
        if failure and self._ends_ranks:
            self._take_charge_of_exit()
            self._exit_after(failure)
        elif failure:
            self._rescue(failure)

    def _exit_after(self, failure: Failure) -> NoReturn:
        """Save, and end this process, for another rank's failure."""
        failed_on_this_node = 0 <= failure.rank - self._first_rank_on_node < ranks_on_this_node()
        if self._distributed.rank == self._first_rank_on_node and not failed_on_this_node:
            print_line(failure.message, sys.stderr)  # Each node may have a log of its own.
        is_saved = self._rescue(failure)
        # A launcher blames the rank that leaves first.
        time.sleep(_POLL_SECONDS if is_saved else 2 * _SECONDS_TO_BE_SEEN)
        exit_immediately(1)
