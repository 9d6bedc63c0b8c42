"""Reads the user's DeepSpeed JSON. It may tune memory and communication, but not contradict the run's config."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from internvl_train.config.documents import read_mapping
from internvl_train.config.recipe import ADAM_BETAS, ADAM_EPSILON
from internvl_train.config.sections import Config
from internvl_train.errors import UserError

ZERO_PREFIX = "zero_optimization."
# These numbers and flags are passed on to DeepSpeed.
# Other keys could change the gradient, or move state to where checkpoints do not look.
_TUNING_KEYS = {
    "steps_per_print",
    "wall_clock_breakdown",
    ZERO_PREFIX + "allgather_bucket_size",
    ZERO_PREFIX + "allgather_partitions",
    ZERO_PREFIX + "contiguous_gradients",
    ZERO_PREFIX + "overlap_comm",
    ZERO_PREFIX + "reduce_bucket_size",
    ZERO_PREFIX + "reduce_scatter",
    ZERO_PREFIX + "stage3_max_live_parameters",
    ZERO_PREFIX + "stage3_max_reuse_distance",
    ZERO_PREFIX + "stage3_param_persistence_threshold",
    ZERO_PREFIX + "stage3_prefetch_bucket_size",
    ZERO_PREFIX + "sub_group_size",
    ZERO_PREFIX + "offload_optimizer.pin_memory",
    ZERO_PREFIX + "offload_param.pin_memory",
}
# These are passed on too, if they have one of the listed values.
_CHOICES = {
    ZERO_PREFIX + "stage": (0, 1, 2, 3),
    ZERO_PREFIX + "offload_optimizer.device": ("cpu", "none"),
    ZERO_PREFIX + "offload_param.device": ("cpu", "none"),
}
# These are about fp16, DeepSpeed's optimizers and its checkpoints, none of which are used.
_IGNORED_PREFIXES = (
    "fp16.",
    "optimizer.params.torch_adam",
    "zero_allow_untested_optimizer",
    "zero_force_ds_cpu_optimizer",
    ZERO_PREFIX + "stage3_gather_16bit_weights_on_model_save",
    # This one is only about speed, and reorders the weights without telling the tables that checkpoints rely on.
    ZERO_PREFIX + "round_robin_gradients",
)
# DeepSpeed takes these with or without `stage3_` in front.
_SHORT_NAMES = (
    "gather_16bit_weights_on_model_save",
    "max_live_parameters",
    "max_reuse_distance",
    "param_persistence_threshold",
    "prefetch_bucket_size",
)
_USUAL_NAMES = {ZERO_PREFIX + name: f"{ZERO_PREFIX}stage3_{name}" for name in _SHORT_NAMES}
_USUAL_NAMES["bfloat16.enabled"] = "bf16.enabled"
# A feature that we do not support may be written out as false or null, or with the number that switches it off.
_OFF_VALUES = {
    "gradient_predivide_factor": 1,
    ZERO_PREFIX + "mics_shard_size": -1,
    ZERO_PREFIX + "offload_optimizer.ratio": 1,
    ZERO_PREFIX + "zero_hpz_partition_size": 1,
}
_NOTE = re.compile(r"[_#/$]|(comments?|notes?|description)$")


class _Constraint(NamedTuple):
    """What the run's config demands of one DeepSpeed key."""

    # The values that agree with the run, besides "auto".
    allowed: list[Any]
    # What decides the value, as the message says it.
    reason: str


def read_deepspeed_config(config: Config) -> dict[str, Any]:
    """Check the file, and return the settings to pass on to DeepSpeed by dotted key. A value may still be `auto`."""
    path = config.engine.deepspeed_config
    if not path:
        return {}
    if path.suffix.lower() != ".json":
        raise UserError(f"engine.deepspeed_config: {path} is not a .json file. Name DeepSpeed's JSON config.")
    constraints = _constraints_of(config)
    passed_on: dict[str, Any] = {}
    problems = []
    for written_key, value in _dotted_items(read_mapping(path)):
        key = _USUAL_NAMES.get(written_key, written_key)
        problem = _find_problem(key, value, constraints.get(key))
        if not problem and passed_on.get(key, value) != value:
            problem = f"{key} is also given without `stage3_`, with another value. Remove one."
        if problem:
            problems.append(f"{path}: {problem}")
        elif key in _TUNING_KEYS or key in _CHOICES:
            passed_on[key] = value
    if problems:
        raise UserError("\n".join(problems))
    return passed_on


def _find_problem(key: str, value: Any, constraint: _Constraint | None) -> str | None:
    """Return what is wrong with one setting of the file, if anything is."""
    if key == "scheduler" and value:
        return "scheduler: the run has its own, set by train.warmup_steps. Remove the key."
    is_supported = constraint is not None or key in _TUNING_KEYS or key in _CHOICES
    is_off = (
        (value is False and not key.startswith("optimizer.")) or value in (None, {}) or value == _OFF_VALUES.get(key)
    )
    if not is_supported and not is_off and not key.startswith(_IGNORED_PREFIXES):
        return f"{key} is not supported. Remove it."
    if value == "auto":
        return None
    if constraint and value not in constraint.allowed:
        return f'{key} is {json.dumps(value)}, but {constraint.reason}. Set it to "auto".'
    if key in _CHOICES and value not in _CHOICES[key]:
        return f"{key} is {json.dumps(value)}. Set it to one of {json.dumps(_CHOICES[key])}."
    if key in _TUNING_KEYS and not (isinstance(value, int | float) and value >= 0):
        return f'{key} is {json.dumps(value)}. Set it to a number, true, false or "auto".'
    return None


def _constraints_of(config: Config) -> dict[str, _Constraint]:
    """Return a constraint for each DeepSpeed key whose value the run's config decides."""
    train = config.train
    engine = config.engine
    batch_reason = "train.packs_per_step sets the batch"
    optimizer_reason = "the optimizer is the recipe's AdamW"
    constraints = {
        "train_batch_size": _Constraint([train.packs_per_step], batch_reason),
        "train_micro_batch_size_per_gpu": _Constraint([1], batch_reason),
        "gradient_accumulation_steps": _Constraint([], batch_reason),
        "gradient_clipping": _Constraint([train.max_grad_norm], "train.max_grad_norm sets it"),
        "fp16.enabled": _Constraint([False], "training is in bf16 or fp32"),
        "bf16.enabled": _Constraint([engine.precision != "fp32"], "engine.precision sets it"),
        "communication_data_type": _Constraint(["fp32"], "gradients are summed in fp32"),
        "data_types.grad_accum_dtype": _Constraint(["fp32"], "gradients are summed in fp32"),
        "optimizer.type": _Constraint(["AdamW", "adamw"], optimizer_reason),
        "optimizer.params.betas": _Constraint([list(ADAM_BETAS)], optimizer_reason),
        "optimizer.params.eps": _Constraint([ADAM_EPSILON], optimizer_reason),
        "optimizer.params.lr": _Constraint([train.learning_rate], "train.learning_rate sets it"),
        "optimizer.params.weight_decay": _Constraint([train.weight_decay], "train.weight_decay sets it"),
    }
    if engine.zero_stage != "auto":
        constraints[ZERO_PREFIX + "stage"] = _Constraint(
            [engine.zero_stage], f"engine.zero_stage is {engine.zero_stage}"
        )
    elif engine.offload:
        constraints[ZERO_PREFIX + "stage"] = _Constraint([1, 2, 3], "engine.offload needs sharding")
    if engine.offload:
        constraints[ZERO_PREFIX + "offload_optimizer.device"] = _Constraint(["cpu"], "engine.offload is on")
    return constraints


def _dotted_items(mapping: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value under its dotted key. Notes are left out, and so are the options of a feature that is off.

    `scheduler` stays whole, so that it is refused in one line.
    """
    for switch, off in (("enabled", False), ("device", "none")):
        if prefix and mapping.get(switch) == off:
            mapping = {switch: off}
    for key, value in mapping.items():
        if _NOTE.match(key):
            continue
        if isinstance(value, dict) and key != "scheduler":
            yield from _dotted_items(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
