"""The user's own DeepSpeed JSON. It tunes memory and communication, and may not contradict the run's config."""

import json
from collections.abc import Iterator
from typing import Any

from internvl_train.config.documents import read_mapping
from internvl_train.config.recipe import ADAM_BETAS, ADAM_EPSILON
from internvl_train.config.schema import Config
from internvl_train.errors import UserError

ZERO = "zero_optimization."
# Passed on to DeepSpeed. Others could change the gradient, or move state to where checkpoints do not look.
_TUNING = {
    ZERO + key
    for key in """
    allgather_bucket_size allgather_partitions contiguous_gradients overlap_comm reduce_bucket_size reduce_scatter
    stage3_max_live_parameters stage3_max_reuse_distance stage3_param_persistence_threshold
    stage3_prefetch_bucket_size sub_group_size offload_optimizer.pin_memory offload_param.pin_memory
    """.split()  # noqa: SIM905
} | {"steps_per_print", "wall_clock_breakdown"}
_CHOICES = {
    ZERO + "stage": (1, 2, 3),
    ZERO + "offload_optimizer.device": ("cpu", "none"),
    ZERO + "offload_param.device": ("cpu", "none"),
}
# About fp16, DeepSpeed's own optimizers and its own checkpoints, none of which are used.
_WITHOUT_EFFECT = (
    "fp16.",
    "optimizer.params.torch_adam",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    ZERO + "stage3_gather_16bit_weights_on_model_save",
    # Only about speed, and it reorders the weights without telling the tables that checkpoints rely on.
    ZERO + "round_robin_gradients",
)


def read_deepspeed_config(config: Config) -> dict[str, Any]:
    """What to pass on, by dotted key. A value may still be `auto`."""
    if not (path := config.engine.deepspeed_config):
        return {}
    if path.suffix.lower() != ".json":
        raise UserError(f"engine.deepspeed_config: {path} is not a .json file. Name DeepSpeed's JSON config.")
    ours, passed, problems = _decided_by(config), {}, []
    for key, value in _flattened(read_mapping(path)):
        if key in ours and value not in ("auto", *ours[key][0]):
            problems.append(f'{key} is {json.dumps(value)}, but {ours[key][1]}. Set it to "auto".')
        elif key in _CHOICES and value not in ("auto", *_CHOICES[key]):
            problems.append(f"{key} is {json.dumps(value)}. Set it to one of {json.dumps(_CHOICES[key])}.")
        elif key in _TUNING and not (value == "auto" or (isinstance(value, int | float) and value >= 0)):
            problems.append(f'{key} is {json.dumps(value)}. Set it to a number, true, false or "auto".')
        elif key in _TUNING or key in _CHOICES:
            passed[key] = value
        elif key == "scheduler":
            problems.append("scheduler: the run has its own, set by train.warmup_steps. Remove the key.")
        elif key not in ours and not key.startswith(_WITHOUT_EFFECT):
            problems.append(f"{key} is not supported. Remove it.")
    if problems:
        raise UserError("\n".join(f"{path}: {problem}" for problem in problems))
    return passed


def _decided_by(config: Config) -> dict[str, tuple[list[Any], str]]:
    """For each key, the values that agree with the run, and what decides it."""
    train, engine = config.train, config.engine
    batch, adam = "train.packs_per_step sets the batch", "the optimizer is the recipe's AdamW"
    decided: dict[str, tuple[list[Any], str]] = {
        "train_batch_size": ([train.packs_per_step], batch),
        "train_micro_batch_size_per_gpu": ([1], batch),
        "gradient_accumulation_steps": ([], batch),
        "gradient_clipping": ([train.max_grad_norm], "train.max_grad_norm sets it"),
        "fp16.enabled": ([False], "training is in bf16 or fp32"),
        "bf16.enabled": ([engine.precision != "fp32"], "engine.precision sets it"),
        "communication_data_type": (["fp32"], "gradients are summed in fp32"),
        "data_types.grad_accum_dtype": (["fp32"], "gradients are summed in fp32"),
        "optimizer.type": (["AdamW", "adamw"], adam),
        "optimizer.params.betas": ([list(ADAM_BETAS)], adam),
        "optimizer.params.eps": ([ADAM_EPSILON], adam),
        "optimizer.params.lr": ([train.learning_rate], "train.learning_rate sets it"),
        "optimizer.params.weight_decay": ([train.weight_decay], "train.weight_decay sets it"),
    }
    if engine.zero_stage != "auto":
        decided[ZERO + "stage"] = ([engine.zero_stage], f"engine.zero_stage is {engine.zero_stage}")
    if engine.offload:
        decided[ZERO + "offload_optimizer.device"] = (["cpu"], "engine.offload is on")
    return decided


def _flattened(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in mapping.items():
        if isinstance(value, dict) and key != "scheduler":
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
