"""An objective turns a model and a pack into a loss. It knows nothing of ranks, sharding or clipping."""

from typing import Any

from torch import nn

from internvl_train.data.loader.pack import Pack
from internvl_train.model.kv_cache import GenerationPass
from internvl_train.model.packed import PackedModel


class Objective(nn.Module):
    """An objective is the one module that an engine wraps, and it runs the model inside its `forward`.

    A call of the model from outside it would skip FSDP2's and ZeRO's hooks.
    """

    model: PackedModel

    def forward(self, inputs: Pack | GenerationPass) -> Any:
        """Return a pack's loss, or the next tokens' logits when the validation generates answers."""
        if isinstance(inputs, GenerationPass):
            return self.model.next_token_logits(inputs)
        return self.loss(inputs)

    def loss(self, pack: Pack) -> Any:
        raise NotImplementedError
