"""This is the AdamW that every engine uses: its parameter groups, its state, and the clipped update."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from internvl_train.config.recipe import ADAM_BETAS, ADAM_EPSILON
from internvl_train.model.weight_map import WeightMap

MOMENTS = ("exp_avg", "exp_avg_sq")
# torch's `clip_grad_norm_` adds the same to the norm.
_CLIP_EPSILON = 1e-6
_CPU_NORM_CHUNK = 2**20


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def build_optimizer(masters: Mapping[str, Tensor], weight_map: WeightMap, weight_decay: float) -> torch.optim.AdamW:
    """Return AdamW with a group for each part of the model and weight decay. The loop sets the learning rates."""
    members: dict[tuple[str, float], list[Tensor]] = {}
    for name, master in masters.items():
        part = weight_map.part_of(name)
        decay = weight_decay if master.ndim > 1 else 0.0  # Vectors (biases, norms, layer scales) do not decay.
        members.setdefault((part, decay), []).append(master)
    groups = [{"params": tensors, "part": part, "weight_decay": decay} for (part, decay), tensors in members.items()]
    return torch.optim.AdamW(groups, lr=0.0, betas=ADAM_BETAS, eps=ADAM_EPSILON, fused=True)


def create_adam_state(optimizer: torch.optim.Optimizer, masters: Iterable[Tensor]) -> None:
    """Allocate the moments. AdamW would wait for its first step, but a resume and the memory trial need them sooner."""
    for master in masters:
        moments = {kind: torch.zeros_like(master) for kind in MOMENTS}
        optimizer.state[master] = {"step": torch.zeros((), dtype=torch.float32, device=master.device), **moments}


def master_and_moments(optimizer: torch.optim.Optimizer, master: Tensor) -> dict[str, Tensor]:
    """Return a master weight and its moments, without copying, under the names that checkpoints store."""
    return {"weights": master.detach()} | {kind: optimizer.state[master][kind] for kind in MOMENTS}


def set_update_count(optimizer: torch.optim.Optimizer, count: int) -> None:
    """Set how many updates Adam has made, which decides its bias correction."""
    for state in optimizer.state.values():
        state["step"].fill_(count)


def set_learning_rate(
    optimizer: torch.optim.Optimizer, learning_rate: float, by_part: Mapping[str, float] | None = None
) -> None:
    """Set the learning rate of all groups. A part of the model that `by_part` names gets that rate instead."""
    by_part = by_part or {}
    for group in optimizer.param_groups:
        group["lr"] = by_part.get(group["part"], learning_rate)


def gradient_norm(gradients: list[Tensor]) -> Tensor:  # [], fp64
    """Return the 2-norm of all these tensors together."""
    if gradients[0].device.type != "cpu":
        return nn.utils.get_total_norm(gradients).double()
    # On a CPU, torch's fp32 norm of 100M elements is 1% too low.
    chunks = (chunk for gradient in gradients for chunk in gradient.flatten().split(_CPU_NORM_CHUNK))
    sums_of_squares = torch.stack([chunk.square().sum() for chunk in chunks])
    return sums_of_squares.double().sum().sqrt()


def clip_and_update(optimizer: torch.optim.Optimizer, unscaled_norm: float, rescale: float, max_norm: float) -> float:
    """Update with the gradient times `rescale`, clipped to `max_norm`. Return its norm before clipping.

    `unscaled_norm` is that of the gradient over all ranks. If it is not finite, nothing is updated. Either way, the
    engine must clear the gradients afterwards.
    """
    grad_norm = unscaled_norm * rescale
    if math.isfinite(grad_norm):
        clip_factor = min(1, max_norm / (grad_norm + _CLIP_EPSILON))
        factor = rescale * clip_factor
        device = optimizer.param_groups[0]["params"][0].device
        # Fused AdamW divides each gradient by this as it reads it, which saves a pass over them all.
        vars(optimizer)["grad_scale"] = None if factor == 1 else torch.full((), 1 / factor, device=device)
        optimizer.step()
    return grad_norm
