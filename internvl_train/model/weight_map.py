"""Files hold transformers' tensors. In memory some of them are joined or padded, and this says where each one lies.

Tensors are joined and padded by whole rows. So each stored tensor is one stretch of one flattened parameter.
"""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from internvl_train.model.formats.renaming import part_of

Shapes = dict[str, tuple[int, ...]]


def stored_shapes(model: nn.Module) -> Shapes:
    """Return what a saved model holds: every parameter and persistent buffer, a tied one once."""
    distinct = dict(model.named_parameters()) | dict(model.named_buffers())
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name in distinct}


def tensor_named(model: nn.Module, name: str) -> Tensor:
    tensor: Tensor = attrgetter(name)(model)
    return tensor


def join_rows(tensors: Sequence[nn.Parameter], row_multiple: int = 1) -> nn.Parameter:
    """Return a parameter for these, one below the other. It has its values once `WeightMap.load` gives them."""
    first = tensors[0]
    rows = math.ceil(sum(map(len, tensors)) / row_multiple) * row_multiple
    if rows == len(first):
        return first
    without_memory = first.new_zeros(()).expand(rows, *first.shape[1:])
    joined = nn.Parameter(without_memory, first.requires_grad)
    vars(joined)["joined_from"] = tensors
    return joined


class Piece(NamedTuple):
    """A stored tensor, and its stretch of a flattened parameter."""

    name: str
    start: int
    stop: int


class WeightMap:
    """Make it from transformers' model, and `attach` the model that is then built from that one's parameters."""

    def __init__(self, vlm: nn.Module) -> None:
        self.shapes = stored_shapes(vlm)
        # A tied tensor is listed under both of its names.
        self.trained_names = [name for name, one in vlm.named_parameters(remove_duplicate=False) if one.requires_grad]
        self._sources: dict[str, Tensor] = dict(vlm.named_parameters()) | dict(vlm.named_buffers())
        first_names = {id(tensor): name for name, tensor in self._sources.items()}
        # A file holds a tied tensor under the first of its names.
        self._first_names = {name: first_names[id(one)] for name, one in vlm.named_parameters(remove_duplicate=False)}
        # By a parameter's name in memory.
        self.pieces: dict[str, list[Piece]] = {}
        # By a stored name: the name in memory of the parameter that holds it.
        self._holders: dict[str, tuple[str, Piece]] = {}

    def attach(self, model: nn.Module) -> None:
        stored_names = {id(tensor): name for name, tensor in self._sources.items()}
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            start = 0
            for source in vars(tensor).pop("joined_from", [tensor]):
                if id(source) in stored_names:  # Some buffers are our own.
                    piece = Piece(stored_names[id(source)], start, start + source.numel())
                    self.pieces.setdefault(name, []).append(piece)
                    self._holders[piece.name] = name, piece
                    start = piece.stop
        assert self.shapes.keys() <= self._holders.keys(), f"No block holds {self.shapes.keys() - self._holders.keys()}"
        # Only the data is kept: an engine replaces a parameter's, or the whole parameter, before it loads it.
        self._sources = {name: tensor.data for name, tensor in self._sources.items()}

    def part_of(self, name: str) -> str:
        return part_of(self.pieces[name][0].name)

    def load(self, name: str, start: int, into: Tensor, dtype: torch.dtype) -> None:
        """Fill the flat tensor `into` with the parameter from `start` on, rounded to `dtype`. Only that much is read.

        Each parameter can be loaded once, as its source is then let go.
        """
        stop = start + len(into)
        for piece in self.pieces[name]:
            source = self._sources.pop(piece.name).flatten()
            low, high = max(start, piece.start), min(stop, piece.stop)
            if low < high:
                into[low - start : high - start].copy_(source[low - piece.start : high - piece.start].to(dtype))
        into[max(0, self.pieces[name][-1].stop - start) :].zero_()

    def stored_tensor(self, stored_name: str, gather: Callable[[str], Tensor]) -> Tensor:
        """`gather` returns a whole parameter or buffer, given its name in memory."""
        name, piece = self._holders[self._first_names.get(stored_name, stored_name)]
        return gather(name).detach().flatten()[piece.start : piece.stop].view(self.shapes[piece.name])
