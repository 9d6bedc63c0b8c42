"""All ranks must reduce their gradients in the same order, but gradients do not arrive in the same order.

A block that runs compiled on one rank, and uncompiled for a blank pass on another, gives them in different orders.
"""

from collections.abc import Callable, Iterable


class FixedOrder:
    """This holds back each parameter's work until that of all parameters with a higher index has been done."""

    def __init__(self, indices: Iterable[int]) -> None:
        # The highest goes first, because the backward pass meets the model's last parameter first.
        self._indices = sorted(indices)
        self._waiting = list(self._indices)
        self._arrived: dict[int, Callable[[], None]] = {}

    def arrive(self, index: int, work: Callable[[], None]) -> None:
        """Take one parameter's work, and do all work whose turn has come."""
        self._arrived[index] = work
        while self._waiting and self._waiting[-1] in self._arrived:
            next_work = self._arrived.pop(self._waiting.pop())
            next_work()

    def finish(self, if_missing: Callable[[int], None] | None = None) -> None:
        """Do what still waits behind a parameter that got no gradient, and start afresh for the next pass.

        For each such parameter, `if_missing` is called in its turn.
        """
        for index in reversed(self._waiting):
            if index in self._arrived:
                work = self._arrived.pop(index)
                work()
            elif if_missing:
                if_missing(index)
        self._waiting = list(self._indices)
