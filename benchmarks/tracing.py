"""Counts the bytes of the tensors that are alive. With fake tensors it can trace what this machine could not hold."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class _LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = self._alive = 0

    def _release(self, size: int) -> None:
        self._alive -= size

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        given = _storages((arguments, options))
        for key, storage in _storages(result).items():
            if key not in given:
                self._alive += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self._alive)
        return result


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return {id(storage): storage for storage in storages}


def peak_bytes(work: Callable[[], object]) -> int:
    """Of the tensors that `work` makes."""
    with _LiveBytes() as counter:
        work()
    return counter.peak
