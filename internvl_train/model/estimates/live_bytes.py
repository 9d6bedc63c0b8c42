"""This module counts the bytes of live tensors. With fake tensors, it can follow a pass that no memory would hold."""

import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """This context manager tracks the `current` and `peak` bytes of the tensors that are made inside its block."""

    def __init__(self) -> None:
        super().__init__()
        self.current = 0
        self.peak = 0

    def _release(self, size: int) -> None:
        self.current -= size

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        output_storages = _storages_by_id(result)
        if not output_storages:
            return result
        # A view or an in-place operation returns the storage of an input, which takes no new memory.
        input_storages = _storages_by_id((args, kwargs))
        for storage_id in output_storages.keys() - input_storages.keys():
            storage = output_storages[storage_id]
            self.current += storage.nbytes()
            weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self.current)
        return result


def _storages_by_id(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return {id(storage): storage for storage in storages}
