"""The ranks that share each pack under sequence parallelism, and what they send one another.

`data/loader/pack_shares.py` divides a pack among them, and `model/blocks/shared_attention.py` attends across them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class SequenceGroup:
    """This is a run of neighbouring ranks. All of them must make the same calls in the same order."""

    size: int = 1
    # This rank's place in the group.
    member: int = 0
    # The first is for tensors on the device, and the second for objects on the host. Without them, as in a trace of
    # the memory, nothing is sent, and what arrives has only the right shape.
    device_group: Any = None
    host_group: Any = None

    def all_to_all(
        self, rows: Tensor, sent: Sequence[int] | None = None, received: Sequence[int] | None = None
    ) -> Tensor:
        """Send the next `sent[n]` rows to member n, and return the `received[n]` rows from each, end to end.

        Without counts, all members get equally many. The backward pass sends the gradients the opposite way.
        """
        exchanged: Tensor = _AllToAll.apply(rows, sent and list(sent), received and list(received), self.device_group)
        return exchanged

    def join(self, own: Tensor, counts: Sequence[int]) -> Tensor:
        """Return all members' values end to end, given how many each has. Only this rank's have a gradient.

        So if every member computes the same loss of them, their gradients add up to that loss's, once.
        """
        before = sum(counts[: self.member])
        after = sum(counts[self.member + 1 :])
        copies = own.detach().repeat(self.size)
        everyones = self.all_to_all(copies, [len(own)] * self.size, counts)
        return torch.cat([everyones[:before], own, everyones[len(everyones) - after :]])

    def scatter(self, values: Sequence[T] | None, sender: int) -> T:
        """Return this member's one of the `values`, which only the member `sender` has."""
        received: list[Any] = [None]
        dist.scatter_object_list(received, values, group=self.host_group, group_src=sender)
        own: T = received[0]
        return own


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int] | None, received: list[int] | None, group: Any) -> Tensor:
        ctx.way_back = (received, sent, group)
        return _exchange(rows, sent, received, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange(gradient, *ctx.way_back), None, None, None


def _exchange(rows: Tensor, sent: list[int] | None, received: list[int] | None, group: Any) -> Tensor:
    arrived = rows.new_empty(sum(received) if received else len(rows), *rows.shape[1:])
    if group is not None:
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
    return arrived
