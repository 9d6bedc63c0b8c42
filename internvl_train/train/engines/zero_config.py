"""This builds the config that DeepSpeed gets: our defaults, then the user's JSON, then what the trainer relies on."""

from typing import Any

import torch

from internvl_train.config.deepspeed import ZERO_PREFIX
from internvl_train.train.engines.layout import EngineLayout

# By default, ZeRO-3 keeps this many parameters gathered, which is all of a small model.
_DEFAULT_LIVE_PARAMETERS = 10**9


def zero_config(layout: EngineLayout, max_grad_norm: float, hidden_size: int) -> dict[str, Any]:
    """Return the `config` for `deepspeed.initialize`."""
    auto_sizes = _auto_sizes(hidden_size)
    # Users report NaNs with overlapped communication.
    settings: dict[str, Any] = {ZERO_PREFIX + "overlap_comm": False}
    if layout.zero_stage == 3:
        settings |= auto_sizes
    if layout.offload and layout.deepspeed.get(ZERO_PREFIX + "offload_optimizer.device") != "cpu":
        settings |= _offload_to_cpu("offload_optimizer")
        if layout.zero_stage == 3:
            settings |= _offload_to_cpu("offload_param")

    for key, value in layout.deepspeed.items():
        if value != "auto":
            settings[key] = value
        elif key in auto_sizes:
            settings[key] = auto_sizes[key]

    settings |= {
        ZERO_PREFIX + "stage": layout.zero_stage,
        # The loop decides how many packs make a step, so DeepSpeed's batch arithmetic is unused.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": max_grad_norm,
        "bf16.enabled": layout.dtype == torch.bfloat16,
        # Without it, ZeRO-2 would update with a gradient that is not finite.
        "bf16.check_grad_overflow": True,
        # Both default to bf16, which loses small gradients in a sum over many packs and ranks.
        "data_types.grad_accum_dtype": "fp32",
        "communication_data_type": "fp32",
        # All engines then use the same AdamW, and there is nothing to compile.
        "zero_force_ds_cpu_optimizer": False,
    }
    return _nested(settings)


def _auto_sizes(hidden_size: int) -> dict[str, int]:
    """Return the buffer sizes that suit a model of this width, by dotted key."""
    layer_parameters = 12 * hidden_size**2  # This is the usual estimate for a transformer's layer.
    live_parameters = min(_DEFAULT_LIVE_PARAMETERS, 2 * layer_parameters)
    return {
        ZERO_PREFIX + "stage3_max_live_parameters": live_parameters,
        ZERO_PREFIX + "stage3_max_reuse_distance": live_parameters,
        # These are what transformers' Trainer makes of `auto`.
        ZERO_PREFIX + "reduce_bucket_size": hidden_size**2,
        ZERO_PREFIX + "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        ZERO_PREFIX + "stage3_param_persistence_threshold": 10 * hidden_size,
    }


def _offload_to_cpu(section: str) -> dict[str, Any]:
    return {f"{ZERO_PREFIX}{section}.device": "cpu", f"{ZERO_PREFIX}{section}.pin_memory": True}


def _nested(settings: dict[str, Any]) -> dict[str, Any]:
    """Turn dotted keys into nested dictionaries."""
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        parent = nested
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[name] = value
    return nested
