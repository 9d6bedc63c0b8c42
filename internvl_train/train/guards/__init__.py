"""Guards watch over a run: for requests to stop, failures, stalls, memory, wrong kernels and non-finite steps."""

from dataclasses import dataclass

from internvl_train.train.guards.stalls import StallWatch
from internvl_train.train.guards.stopping import StopRequests


@dataclass(frozen=True)
class Guards:
    """These are the two guards that a rank turns to before every pack."""

    stop_requests: StopRequests
    stalls: StallWatch
