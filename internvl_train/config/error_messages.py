"""Turns pydantic's validation errors into messages that name the key and the fix."""

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel, ValidationError

from internvl_train.config.sections import AdaptiveMix, Config
from internvl_train.config.settings import Key
from internvl_train.errors import UserError
from internvl_train.safe_text import escaped_line, quoted

# What other trainers call our settings, where spelling alone would not find them.
_KEY_SYNONYMS = {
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
    "metric_for_best_model": "train.best_by",
    "early_stopping_patience": "train.early_stopping",
    "patience": "train.early_stopping",
    "val_size": "data.validation",
    "split_dataset_ratio": "data.validation",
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
_AUTO_OR_BOOLEAN_KEYS = {("engine", name) for name in ("activation_checkpointing", "compile", "triton_loss")}
# A message never quotes the value of these, which may hold a secret.
_SECRET_FIELDS = {"url", "key_variable"}
_PROBLEMS_TO_SHOW = 20
_LONGEST_WORD_TO_MATCH = 200


def to_user_error(
    error: ValidationError, origin: Callable[[Key], str], prefix: Key = (), keys: Sequence[str] = ()
) -> UserError:
    """Return a `UserError` with one line for each key that is wrong.

    `origin` says where a key was written, and `prefix` goes before every key. `keys` are the ones to suggest for an
    unknown key. By default, they are those of a training config.
    """
    lines: dict[Key, str] = {}
    for problem in error.errors()[:_PROBLEMS_TO_SHOW]:
        key = prefix + tuple(map(str, problem["loc"]))
        if key[:2] in _AUTO_OR_BOOLEAN_KEYS:
            # pydantic reports each side of a union under a longer key.
            key = key[:2]
        if key[-1:] == ("[key]",):  # This is how pydantic points to a mapping's key.
            key = key[:-1]
        lines[key] = f"{origin(key)}: {escaped_line('.'.join(key)):.200}: {_describe(problem, key, keys)}"
    return UserError("\n".join(lines.values()))


def closest_match(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """Return the choice that is spelled most like the word, unless its similarity, from 0 to 1, is below `cutoff`."""
    matches = difflib.get_close_matches(word[:_LONGEST_WORD_TO_MATCH].lower(), list(choices), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def unknown_key_message(word: str, keys: Sequence[str]) -> str:
    """Return the message for an unknown key: the known key that it resembles, or else all of them."""
    return _suggest_or_list(closest_match(word, keys), keys)


def _describe(problem: Mapping[str, Any], key: Key, known_keys: Sequence[str]) -> str:
    """Return what is wrong with one key. `problem` is an item of `ValidationError.errors()`."""
    kind = problem["type"]
    value = problem["input"]
    quoted_value = quoted(value, 80)
    if key in _AUTO_OR_BOOLEAN_KEYS:
        return f"must be auto, true or false, not {quoted_value}."
    if kind == "extra_forbidden":
        return unknown_key_message(key[-1], known_keys) if known_keys else _unknown_training_key_message(key)
    if kind == "missing":
        return "is missing. Add it."
    if kind == "model_type" and key[-1:] == ("adaptive_mix",):
        return f"must be a mapping such as {{every: 1000}}, not {quoted_value}."
    if kind in ("model_type", "dict_type"):
        return f"must be a mapping of keys to values, not {quoted_value}."

    requirement = problem["msg"].removeprefix("Value error, ").replace("Input should", "must")
    if kind == "literal_error":
        # pydantic gives the choices as one text, such as "'none' or 'sqrt'".
        choices = problem["ctx"]["expected"].split("'")[1::2]
        suggestion = closest_match(str(value), choices)
        hint = f" Did you mean `{suggestion}`?" if suggestion else ""
        return f"{requirement}, not {quoted_value}.{hint}"
    if isinstance(value, dict) or _SECRET_FIELDS.intersection(key):
        return f"{requirement}."
    return f"{requirement}, not {quoted_value}."


def _unknown_training_key_message(key: Key) -> str:
    """Return the message for an unknown key of a training config, with a suggestion from any section."""
    if "curriculum" in key[:-1]:
        return "unknown key. An entry looks like {start: 0.9, weights: {NAME: 5}}."
    if "adaptive_mix" in key[:-1]:
        return unknown_key_message(key[-1], list(AdaptiveMix.model_fields))
    known_keys = _training_keys()
    parts = tuple(key[-1].split("."))
    if len(key) == 1 and len(parts) == 2 and parts in known_keys:
        section, field = parts
        return f"only an override has a dotted key. Here, write it like {section}: {{{field}: VALUE}}."

    siblings = {known[-1]: ".".join(known) for known in known_keys if known[:-1] == key[:-1]}
    # Where two sections have a field of the same name, the key's section wins.
    dotted_by_name = {known[-1]: ".".join(known) for known in known_keys} | _KEY_SYNONYMS | siblings
    name = closest_match(key[-1], dotted_by_name)
    return _suggest_or_list(dotted_by_name[name] if name else None, siblings)


def _suggest_or_list(suggestion: str | None, known_keys: Iterable[str]) -> str:
    if suggestion:
        return f"unknown key. Did you mean `{suggestion}`?"
    return f"unknown key. The keys here are {', '.join(known_keys)}."


def _training_keys() -> list[Key]:
    """Return the keys of a training config's top level and of its sections."""
    keys: list[Key] = [("stages",), ("base",)]
    for name, field in Config.model_fields.items():
        keys.append((name,))
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys += [(name, child) for child in field.annotation.model_fields]
    return keys
