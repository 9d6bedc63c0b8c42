"""The LLM's two matrices with a row for each token: the input embeddings, and the output head."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from internvl_kernels.gather import embed
from internvl_kernels.head_log_probs import head_log_probs
from internvl_kernels.head_loss import CrossEntropy, torch_cross_entropy, weighted_head_loss
from internvl_kernels.products import product
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.blocks.linear import gradient_sum_of
from internvl_train.model.weight_map import join_rows

# InternVL's vocabularies are not multiples of 8, which would keep cuBLAS off its fastest kernels.
ROW_MULTIPLE = 64


class TokenEmbedding(nn.Module):
    """Looks up token ids. Under DDP, its gradient goes straight into the rows of the fp32 sum."""

    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.weight = embedding.weight
        self.padding_id = embedding.padding_idx

    def forward(self, ids: Tensor) -> Tensor:
        gradient_sum = gradient_sum_of(self.weight)
        if gradient_sum is None:
            return F.embedding(ids, self.weight, self.padding_id)
        return embed(ids, self.weight, self.padding_id, gradient_sum)


class Head(nn.Module):
    """The output head, fused with the loss. Its rows are padded with zeros, which the loss masks and no file stores."""

    def __init__(self, weight: nn.Parameter, kernels: Kernels) -> None:
        super().__init__()
        self.kernels = kernels
        self.vocabulary = len(weight)
        # How many positions' logits exist at one time. By default, the vocabulary's size decides.
        self.chunk_size: int | None = None
        self.weight = join_rows([weight], ROW_MULTIPLE)

    def forward(
        self, hidden: Tensor, targets: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Return the weighted sum of the targets' cross-entropies, and its terms without a gradient.

        Without weights, return each target's log-probability. Without targets, return the logits, for generation.
        These are one method, as ZeRO-3 gathers the weight only for a call of `forward`.
        """
        if targets is None:
            return product(hidden, self.weight)[:, : self.vocabulary]
        cross_entropy: CrossEntropy = torch_cross_entropy
        if self.kernels.triton_loss:
            from internvl_kernels.cross_entropy import triton_cross_entropy as cross_entropy
        options: dict[str, Any] = {
            "vocabulary": self.vocabulary,
            "chunk_size": self.chunk_size,
            "cross_entropy": cross_entropy,
            "gradient_sum": gradient_sum_of(self.weight),
            "native": self.kernels.native,
        }
        if weights is None:
            return head_log_probs(hidden, self.weight, targets, **options)
        return weighted_head_loss(hidden, self.weight, targets, weights, **options)
