"""AdamW and its learning-rate schedule."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from internvl_train.config.recipe import ADAM_BETAS, ADAM_EPSILON, Optimization
from internvl_train.model.weight_map import WeightMap

MOMENTS = ("exp_avg", "exp_avg_sq")


def trained_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def build_optimizer(masters: Mapping[str, Tensor], weights: WeightMap, weight_decay: float) -> torch.optim.AdamW:
    """Vectors (biases, norms, layer scales) do not decay. The loop sets the learning rate of each step."""
    kinds: dict[tuple[str, float], list[Tensor]] = {}
    for name, master in masters.items():
        kinds.setdefault((weights.part_of(name), weight_decay if master.ndim > 1 else 0.0), []).append(master)
    groups = [{"params": tensors, "part": part, "weight_decay": decay} for (part, decay), tensors in kinds.items()]
    return torch.optim.AdamW(groups, lr=0.0, betas=ADAM_BETAS, eps=ADAM_EPSILON, fused=True)


def create_state(optimizer: torch.optim.Optimizer, weights: Iterable[Tensor]) -> None:
    """AdamW would wait for its first step, but a checkpoint and the memory trial need the state before that."""
    for tensor in weights:
        moments = {kind: torch.zeros_like(tensor) for kind in MOMENTS}
        optimizer.state[tensor] = {"step": torch.zeros((), dtype=torch.float32, device=tensor.device), **moments}


def state_of(optimizer: torch.optim.Optimizer, weights: Tensor) -> dict[str, Tensor]:
    return {"weights": weights.detach()} | {kind: optimizer.state[weights][kind] for kind in MOMENTS}


def set_update_count(optimizer: torch.optim.Optimizer, count: int) -> None:
    for state in optimizer.state.values():
        state["step"].fill_(count)


def gradient_norm(gradients: list[Tensor]) -> Tensor:
    if gradients[0].device.type != "cpu":
        return nn.utils.get_total_norm(gradients).double()
    # On a CPU, torch's fp32 norm of 100M elements is 1% too low.
    parts = (part for gradient in gradients for part in gradient.flatten().split(2**20))
    return torch.stack([part.square().sum() for part in parts]).double().sum().sqrt()


def clip_and_update(optimizer: torch.optim.Optimizer, norm: float, rescale: float, max_norm: float) -> float:
    """Do `Engine.step`, given the gradient's norm over all ranks. The engine must clear the gradients afterwards."""
    norm *= rescale
    if math.isfinite(norm):
        factor = rescale * min(1, max_norm / (norm + 1e-6))
        device = optimizer.param_groups[0]["params"][0].device
        # Fused AdamW divides each gradient by this as it reads it, which saves a pass over them all.
        vars(optimizer)["grad_scale"] = None if factor == 1 else torch.full((), 1 / factor, device=device)
        optimizer.step()
    return norm


def set_learning_rate(optimizer: torch.optim.Optimizer, learning_rate: float, **by_part: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = by_part.get(group["part"], learning_rate)


def learning_rate_at(step: int, steps: int, settings: Optimization) -> float:
    """Linear warm-up, then a cosine to zero. Neither the first step nor the last has a rate of 0."""
    if step <= settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    progress = (step - 1 - settings.warmup_steps) / (steps - settings.warmup_steps)
    return settings.learning_rate * (1 + math.cos(math.pi * progress)) / 2
