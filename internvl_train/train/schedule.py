"""The learning rate warms up linearly, and then follows a cosine to zero."""

import math


def learning_rate_at(step: int, total_steps: int, warmup_steps: int, peak: float) -> float:
    """Return the rate of a step, which counts from 1. Neither the first step nor the last has a rate of 0."""
    if step <= warmup_steps:
        return peak * step / warmup_steps
    progress = (step - 1 - warmup_steps) / (total_steps - warmup_steps)
    return peak * (1 + math.cos(math.pi * progress)) / 2
