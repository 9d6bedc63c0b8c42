"""Ways to pick rows whose backward pass is faster or more exact than that of `index_select`."""

from typing import Any

import torch
from torch import Tensor


def move_rows(rows: Tensor, sources: Tensor, destinations: Tensor) -> Tensor:
    """Return `rows[sources]`, with zeros where a source is -1. No row may be taken twice.

    `destinations` is the inverse: where each row goes, or -1. With it the backward pass is a gather too, which
    compiled code fuses into its neighbours.
    """
    moved: Tensor = _MoveRows.apply(rows, sources, destinations)
    return moved


def _rows_or_zeros(rows: Tensor, index: Tensor) -> Tensor:
    is_missing = (index < 0).view(-1, *[1] * (rows.ndim - 1))
    # Not in place: torch 2.11 would compile a function that ends so into one whose gradient is zero.
    return rows.index_select(0, index.clamp(min=0)).masked_fill(is_missing, 0)


class _MoveRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sources: Tensor, destinations: Tensor) -> Tensor:
        ctx.save_for_backward(destinations)
        return _rows_or_zeros(rows, sources)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _rows_or_zeros(gradient, ctx.saved_tensors[0]), None, None


def share_rows(rows: Tensor, index: Tensor) -> Tensor:
    """Return `rows[index]`. A row may be taken hundreds of times, so its gradient is summed in fp32."""
    shared: Tensor = _ShareRows.apply(rows, index)
    return shared


class _ShareRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor) -> Tensor:
        ctx.save_for_backward(index)
        ctx.shape = rows.shape
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        total = gradient.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.saved_tensors[0], gradient.float()).to(gradient.dtype), None


def embed(ids: Tensor, table: Tensor, padding_id: int | None, gradient_sum: Tensor) -> Tensor:
    """Return `table[ids]`. The gradient goes straight into those rows of an fp32 sum, and autograd gets none.

    Autograd's would be as large as the table, and nearly all zeros. The padding token's row gets no gradient.
    """
    embeddings: Tensor = _Embed.apply(ids, table, padding_id, gradient_sum)
    return embeddings


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding_id: int | None, gradient_sum: Tensor) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.padding_id = padding_id
        ctx.gradient_sum = gradient_sum
        return table.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        (ids,) = ctx.saved_tensors
        if ctx.padding_id is not None:
            gradient = gradient.masked_fill((ids == ctx.padding_id)[:, None], 0)
        ctx.gradient_sum.index_add_(0, ids, gradient.float())
        return None, None, None, None
