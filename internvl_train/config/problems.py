"""Turns pydantic's findings into lines that name the key and the fix."""

import difflib
from collections.abc import Callable, Iterable, Sequence

from pydantic import BaseModel, ValidationError

from internvl_train.config.schema import Config
from internvl_train.errors import UserError

Key = tuple[str, ...]

# What other trainers call our settings, where spelling alone would not find them.
OTHER_NAMES = {
    "lr": "train.learning_rate",
    "batch_size": "train.packs_per_step",
    "gradient_accumulation_steps": "train.packs_per_step",
    "num_train_epochs": "train.epochs",
    "max_dynamic_patch": "data.max_tiles",
    "min_num_frame": "data.min_frames",
    "max_num_frame": "data.max_frames",
    "use_data_resampling": "data.balance",
    "max_seq_length": "data.pack_tokens",
    "meta_path": "data.sources",
    "model_name_or_path": "model.path",
    "save_total_limit": "train.keep_checkpoints",
    "eval_steps": "train.validate_steps",
    "report_to": "train.trackers",
    "freeze_backbone": "train.freeze",
    "freeze_llm": "train.freeze",
    "freeze_mlp": "train.freeze",
    "use_llm_lora": "train.llm_lora_rank",
    "use_backbone_lora": "train.vision_lora_rank",
    "deepspeed": "engine.deepspeed_config",
    "resume_from_checkpoint": "branch.checkpoint",
}
_AUTO_OR_BOOLEAN = {("engine", name) for name in ("activation_checkpointing", "compile", "triton_loss")}
_MAY_HOLD_A_SECRET = {"url", "key_variable"}


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(word.lower(), list(choices), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def _settings() -> list[Key]:
    keys: list[Key] = [("stages",), ("base",)]
    for name, field in Config.model_fields.items():
        keys.append((name,))
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys += [(name, child) for child in field.annotation.model_fields]
    return keys


def _unknown_key(key: Key) -> str:
    word = key[-1]
    if "curriculum" in key[:-1]:
        return "unknown key. An entry looks like {start: 0.9, weights: {NAME: 5}}."
    siblings = {known[-1]: ".".join(known) for known in _settings() if known[:-1] == key[:-1]}
    everywhere = {known[-1]: ".".join(known) for known in _settings()} | OTHER_NAMES | siblings
    if match := nearest(word, everywhere):
        return f"unknown key. Did you mean `{everywhere[match]}`?"
    return f"unknown key. The keys here are {', '.join(siblings)}."


def unknown_among(word: str, keys: Sequence[str]) -> str:
    match = nearest(word, keys)
    return f"unknown key. Did you mean `{match}`?" if match else f"unknown key. The keys here are {', '.join(keys)}."


def refusal(
    error: ValidationError, origin: Callable[[Key], str], prefix: Key = (), keys: Sequence[str] = ()
) -> UserError:
    """`origin` says where a key was written. `keys` are the known ones, unless they are those of a training config."""
    lines: dict[Key, str] = {}
    for problem in error.errors():
        key = prefix + tuple(map(str, problem["loc"]))
        message = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
        given = f"{problem['input']!r:.80}"
        if key[:2] in _AUTO_OR_BOOLEAN:  # pydantic reports each side of a union under its own key
            key, message = key[:2], f"must be auto, true or false, not {given}."
        elif problem["type"] == "extra_forbidden":
            message = unknown_among(key[-1], keys) if keys else _unknown_key(key)
        elif problem["type"] == "missing":
            message = "is missing. Add it."
        elif problem["type"] in ("model_type", "dict_type"):
            message = f"must be a mapping of keys to values, not {given}."
        elif problem["type"] == "literal_error":
            match = nearest(str(problem["input"]), problem["ctx"]["expected"].split("'")[1::2])
            message += f", not {given}." + (f" Did you mean `{match}`?" if match else "")
        else:
            message += "." if isinstance(problem["input"], dict) or set(key) & _MAY_HOLD_A_SECRET else f", not {given}."
        lines[key] = f"{origin(key)}: {'.'.join(key)}: {message}"
    return UserError("\n".join(lines.values()))
