"""The config that DeepSpeed gets."""

from typing import Any

import torch

from internvl_train.config.deepspeed import ZERO
from internvl_train.train.engines import EngineLayout


def zero_config(layout: EngineLayout, max_grad_norm: float, hidden_size: int) -> dict[str, Any]:
    two_layers = min(10**9, 24 * hidden_size**2)
    sizes = {
        # By default ZeRO-3 keeps a billion parameters gathered, which is all of a small model.
        ZERO + "stage3_max_live_parameters": two_layers,
        ZERO + "stage3_max_reuse_distance": two_layers,
        # These are what transformers' Trainer makes of `auto`.
        ZERO + "reduce_bucket_size": hidden_size**2,
        ZERO + "stage3_prefetch_bucket_size": int(0.9 * hidden_size**2),
        ZERO + "stage3_param_persistence_threshold": 10 * hidden_size,
    }
    # Users report NaNs with overlapped communication.
    settings: dict[str, Any] = {ZERO + "overlap_comm": False} | (sizes if layout.zero_stage == 3 else {})
    if layout.offload and layout.deepspeed.get(ZERO + "offload_optimizer.device") != "cpu":
        for part in ("offload_optimizer", "offload_param") if layout.zero_stage == 3 else ("offload_optimizer",):
            settings |= {f"{ZERO}{part}.device": "cpu", f"{ZERO}{part}.pin_memory": True}
    for key, value in layout.deepspeed.items():
        if value != "auto" or key in sizes:
            settings[key] = sizes[key] if value == "auto" else value
    settings |= {
        ZERO + "stage": layout.zero_stage,
        # The loop decides how many packs make a step, so DeepSpeed's batch arithmetic is unused.
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": max_grad_norm,
        "bf16.enabled": layout.dtype == torch.bfloat16,
        # Without it, ZeRO-2 would update with a gradient that is not finite.
        "bf16.check_grad_overflow": True,
        # Both default to bf16, which loses small gradients in a sum over many packs and ranks.
        "data_types.grad_accum_dtype": "fp32",
        "communication_data_type": "fp32",
        # One AdamW for all engines, and nothing to compile.
        "zero_force_ds_cpu_optimizer": False,
    }
    nested: dict[str, Any] = {}
    for key, value in settings.items():
        *sections, name = key.split(".")
        parent = nested
        for section in sections:
            parent = parent.setdefault(section, {})
        parent[name] = value
    return nested
