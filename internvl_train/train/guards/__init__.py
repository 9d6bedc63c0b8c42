"""Guards watch over a run: for requests to stop, failures, stalls, memory, wrong kernels and non-finite steps."""

from dataclasses import dataclass

from internvl_train.train.guards.failures import FailureReporter
from internvl_train.train.guards.stalls import StallWatch
from internvl_train.train.guards.stopping import StopRequests


@dataclass(frozen=True)
class Guards:
    """These are the guards that watch a whole stage."""

    stop_requests: StopRequests
    stalls: StallWatch
    failures: FailureReporter
