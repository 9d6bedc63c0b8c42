"""Counts the bytes of the tensors that are alive. With fake tensors it can trace what this machine could not hold."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """Only tensors that are made inside its `with` block count."""

    def __init__(self) -> None:
        super().__init__()
        self.now = 0
        self.peak = 0

    def _release(self, size: int) -> None:
        self.now -= size

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        result = function(*arguments, **options or {})
        if made := _storages(result):
            given = _storages((arguments, options))
            for key in made.keys() - given.keys():
                self.now += made[key].nbytes()
                weakref.finalize(made[key], self._release, made[key].nbytes())
            self.peak = max(self.peak, self.now)
        return result


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return {id(storage): storage for storage in storages}
