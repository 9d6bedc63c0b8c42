"""Ranks must reduce their gradients in one order, and gradients do not arrive in one.

A block that runs compiled on one rank, and uncompiled for a blank pass on another, gives them in different orders.
"""

from collections.abc import Callable, Iterable
from functools import partial


class FixedOrder:
    """Holds back work until all the work before it has been done. Parameters are known by their numbers."""

    def __init__(self, numbers: Iterable[int]) -> None:
        # The backward pass meets the model's last parameter first.
        self._numbers = sorted(numbers)
        self._waiting = list(self._numbers)
        self._arrived: dict[int, Callable[[], None]] = {}

    def arrive(self, number: int, work: Callable[[], None]) -> None:
        self._arrived[number] = work
        while self._waiting and self._waiting[-1] in self._arrived:
            self._arrived.pop(self._waiting.pop())()

    def finish(self, if_missing: Callable[[int], None] = lambda _: None) -> None:
        """Do what still waits behind a parameter that got no gradient, and start afresh for the next pass."""
        for number in reversed(self._waiting):
            self._arrived.pop(number, partial(if_missing, number))()
        self._waiting = list(self._numbers)
