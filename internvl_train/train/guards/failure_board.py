"""Ranks learn of a failure through the launcher's store, which answers while they are stuck in a collective."""

import json
import time
import uuid
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from internvl_train.distributed.context import DistributedContext
from internvl_train.train.state import SECONDS_FOR_AN_UPDATE

_SECONDS_BETWEEN_COUNTS = 0.05
# A rank may wait once for its own update to end, and once for the next.
_SECONDS_TO_VOTE = 2 * SECONDS_FOR_AN_UPDATE + 5


class Failure(NamedTuple):
    """This is one rank's failure, as the other ranks read it."""

    rank: int
    message: str
    # That rank has sound weights of this step, which all ranks are to save.
    step_to_save: int | None


class FailureBoard:
    """This holds the job's first failure, and the ranks' votes on saving after it. One rank alone needs no store."""

    def __init__(self, distributed: DistributedContext) -> None:
        self._world_size = distributed.world_size
        self._store: dist.Store | None = None
        if distributed.world_size > 1:
            # The prefix is new for each start, as torchrun keeps its store over restarts.
            prefix = distributed.on_main(lambda: uuid.uuid4().hex)
            self._store = dist.PrefixStore(prefix, distributed.connect_to_store())

    def publish(self, failure: Failure) -> Failure:
        """Post the failure unless one is there already, and return the one that came first."""
        if self._store:
            with suppress(dist.DistError):  # The store may have gone with another rank.
                return Failure._make(json.loads(self._store.compare_set("failure", "", json.dumps(failure))))
        return failure

    def read(self) -> Failure | None:
        """Return the first failure, if there has been one. Raise `DistError` if the store has gone."""
        if self._store and self._store.check(["failure"]):
            return Failure._make(json.loads(self._store.get("failure")))
        return None

    def veto_saving(self) -> None:
        if self._store:
            with suppress(dist.DistError):
                self._store.set("veto", "")

    def all_agree_to_save(self, agrees: bool) -> bool:
        """Cast this rank's vote, and wait for all the others' or for a veto."""
        if self._store is None:
            return agrees
        deadline = time.monotonic() + _SECONDS_TO_VOTE
        with suppress(dist.DistError):
            self._store.add("votes", int(agrees))
            while agrees and time.monotonic() < deadline and not self._store.check(["veto"]):
                if self._store.add("votes", 0) == self._world_size:
                    return True
                time.sleep(_SECONDS_BETWEEN_COUNTS)
        self.veto_saving()
        return False
