"""An objective turns a model and a pack into a loss. It knows nothing of ranks, sharding or clipping."""

from torch import nn

from internvl_train.model.packed import PackedModel


class Objective(nn.Module):
    """An objective is the one module that an engine wraps, and it runs the model inside its `forward`.

    A call of the model from outside it would skip FSDP2's and ZeRO's hooks.
    """

    model: PackedModel
