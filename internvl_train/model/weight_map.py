"""A weight map says where each of transformers' tensors lies among the parameters of our blocks.

Files hold transformers' tensors, under their "stored" names. Our blocks join some of them (queries, keys and values,
say) and pad others (the head), always by whole rows. So each stored tensor is one range of one flattened parameter.
"""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from internvl_train.model.formats.tensor_names import part_of

Shapes = dict[str, tuple[int, ...]]

# `join_rows` leaves the tensors that it joined in this attribute of the new parameter, for `WeightMap.attach`.
_JOINED_FROM = "joined_from"


def stored_shapes(model: nn.Module) -> Shapes:
    """Return the shapes of what a saved model holds: every parameter and persistent buffer, a tied one once."""
    distinct = _distinct_tensors(model)
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if name in distinct}


def _distinct_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers. A tied one has only the first of its names, as it does in a file."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def tensor_named(model: nn.Module, name: str) -> Tensor:
    """Return the parameter or buffer with this dotted name."""
    tensor: Tensor = attrgetter(name)(model)
    return tensor


def join_rows(tensors: Sequence[nn.Parameter], row_multiple: int = 1) -> nn.Parameter:
    """Return one parameter for these tensors, concatenated by rows and padded to a multiple of `row_multiple` rows.

    It takes no memory, and has no values, until `WeightMap.load` fills it.
    """
    first = tensors[0]
    unpadded_rows = sum(len(tensor) for tensor in tensors)
    rows = math.ceil(unpadded_rows / row_multiple) * row_multiple
    if rows == len(first):
        return first
    placeholder = first.new_zeros(()).expand(rows, *first.shape[1:])
    joined = nn.Parameter(placeholder, first.requires_grad)
    vars(joined)[_JOINED_FROM] = tensors
    return joined


class Piece(NamedTuple):
    """A piece is a stored tensor's name, and the range of a flattened parameter that holds that tensor."""

    name: str
    start: int
    stop: int


class WeightMap:
    """This loads our blocks' parameters from stored tensors, and gives the stored tensors back for saving.

    Make it from transformers' model, build our model from that one's parameters, and then `attach` ours.
    """

    def __init__(self, vlm: nn.Module) -> None:
        self.shapes = stored_shapes(vlm)
        # A tied tensor is listed under both of its names.
        all_parameters = dict(vlm.named_parameters(remove_duplicate=False))
        self.trained_names = [name for name, parameter in all_parameters.items() if parameter.requires_grad]
        # These are the stored tensors that are still to be loaded.
        self._unloaded = _distinct_tensors(vlm)
        # This leads from any name of a tied tensor to the one that a file holds it under.
        names_by_id = self._stored_names_by_id()
        self._stored_names = {name: names_by_id[id(parameter)] for name, parameter in all_parameters.items()}

        # `attach` fills these two. The first is keyed by our parameters' names, and the second by stored names.
        self.pieces: dict[str, list[Piece]] = {}
        self._locations: dict[str, tuple[str, Piece]] = {}
        # These stored tensors are in no parameter of ours. They stay in their files until the model is saved.
        self.left_out: dict[str, Tensor] = {}

    def _stored_names_by_id(self) -> dict[int, str]:
        return {id(tensor): name for name, tensor in self._unloaded.items()}

    def attach(self, model: nn.Module, left_out_prefixes: tuple[str, ...] = ()) -> None:
        """Find out which stored tensors each parameter and buffer of our model consists of."""
        names_by_id = self._stored_names_by_id()
        for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
            start = 0
            for stored in vars(tensor).pop(_JOINED_FROM, [tensor]):
                if id(stored) not in names_by_id:  # Our blocks add some buffers that no file holds.
                    continue
                piece = Piece(names_by_id[id(stored)], start, start + stored.numel())
                self.pieces.setdefault(name, []).append(piece)
                self._locations[piece.name] = (name, piece)
                start = piece.stop
        self.left_out = {name: self._unloaded[name].data for name in self.shapes if name.startswith(left_out_prefixes)}
        unplaced = self.shapes.keys() - self._locations.keys() - self.left_out.keys()
        assert not unplaced, f"No block holds {unplaced}"
        # Only the data is kept, as an engine replaces a parameter's data, or the parameter, before it loads it.
        self._unloaded = {name: tensor.data for name, tensor in self._unloaded.items()}

    def part_of(self, name: str) -> str:
        """Return the part (`vision`, `projector`, `llm` or `embeddings`) that one of our parameters belongs to."""
        return part_of(self.pieces[name][0].name)

    def load(self, name: str, start: int, into: Tensor, dtype: torch.dtype) -> None:
        """Fill the flat tensor `into` with the parameter from `start` on, rounded to `dtype`. Only that much is read.

        Each parameter can be loaded once, as its stored tensors are then released.
        """
        stop = start + len(into)
        for piece in self.pieces[name]:
            stored = self._unloaded.pop(piece.name).flatten()
            overlap_start = max(start, piece.start)
            overlap_stop = min(stop, piece.stop)
            if overlap_start < overlap_stop:
                values = stored[overlap_start - piece.start : overlap_stop - piece.start]
                into[overlap_start - start : overlap_stop - start].copy_(values.to(dtype))
        padding_start = max(0, self.pieces[name][-1].stop - start)
        into[padding_start:].zero_()

    def stored_tensor(self, stored_name: str, gather: Callable[[str], Tensor]) -> Tensor:
        """Return the current value of a stored tensor, cut out of the parameter that holds it.

        `gather` returns an unsharded parameter or buffer, given its name in our model.
        """
        stored_name = self._stored_names.get(stored_name, stored_name)
        name, piece = self._locations[stored_name]
        flat = gather(name).detach().flatten()
        return flat[piece.start : piece.stop].view(self.shapes[piece.name])
