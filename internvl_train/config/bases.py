"""Reads a config's settings, together with those that it inherits through `base`."""

import re
from pathlib import Path
from typing import Any

from internvl_train.config.documents import Document
from internvl_train.config.settings import MODEL_LLM, MODEL_PATH, MODEL_VISION, ScopedSettings, Setting, flatten
from internvl_train.config.shipped import find_config
from internvl_train.errors import UserError

_STAGE_EXAMPLE = "{name: warmup, train: {stage: 1}}"
_STAGE_NAME = re.compile(r"\w[\w .+-]*")


def read_with_bases(document: Document, visited_files: tuple[Path | None, ...] = ()) -> ScopedSettings:
    """Return the document's settings after those of its `base`, and of that one's in turn."""
    content = document.read()
    base = content.pop("base", None)
    by_stage = _read_stages(content.pop("stages", None), document)
    settings = ScopedSettings(flatten(content, str(document), document.folder), by_stage)
    if base is None:
        return settings

    file = document.file.resolve() if document.file else None
    if not isinstance(base, str) or file in visited_files:
        raise UserError(f"{document}: base: must name one other config, which does not lead back to this one.")
    base_document = Document(find_config(Path(base), document.folder))
    return _inherit(read_with_bases(base_document, (*visited_files, file)), settings)


def _inherit(base: ScopedSettings, derived: ScopedSettings) -> ScopedSettings:
    """Put the derived config's settings after the base's, so that they win. Stages are matched by name."""
    replaced_keys = _replaced_model_keys(derived.shared)
    shared = [setting for setting in base.shared if setting.key not in replaced_keys] + derived.shared

    # Naming all of the base's stages sets their order. Otherwise new stages come after them.
    names_all_stages = derived.by_stage.keys() >= base.by_stage.keys()
    stage_names = list(derived.by_stage if names_all_stages else base.by_stage | derived.by_stage)
    by_stage = {name: base.by_stage.get(name, []) + derived.by_stage.get(name, []) for name in stage_names}
    return ScopedSettings(shared, by_stage)


def _replaced_model_keys(settings: list[Setting]) -> set[tuple[str, str]]:
    """Return the keys to drop from the base: a whole model replaces its parts, and parts replace its whole model."""
    named_keys = {setting.key for setting in settings if setting.names_starting_model}
    if named_keys == {MODEL_PATH}:
        return {MODEL_VISION, MODEL_LLM}
    if named_keys and MODEL_PATH not in named_keys:
        return {MODEL_PATH}
    return set()


def _read_stages(items: Any, document: Document) -> dict[str, list[Setting]]:
    """Return the settings of each item of the `stages` list, by the stage's name."""
    if not isinstance(items, list | None):
        raise UserError(f"{document}: stages: must be a list of entries like {_STAGE_EXAMPLE}.")
    by_stage: dict[str, list[Setting]] = {}
    for number, item in enumerate(items or [], start=1):
        if not isinstance(item, dict) or item.get("name") is None:
            raise UserError(f"{document}: stages, entry {number}: needs a `name`, like {_STAGE_EXAMPLE}.")
        name = str(item["name"])
        # Some file systems ignore case.
        is_taken = name.lower() in map(str.lower, by_stage)
        if is_taken or not _STAGE_NAME.fullmatch(name):
            raise UserError(
                f"{document}: stages, entry {number}: `{name}` names the stage's folder, so it must be unique "
                "and made of letters, digits, spaces and `_.+-`."
            )
        content = {key: value for key, value in item.items() if key != "name"}
        by_stage[name] = flatten(content, f"{document}, stage {name}", document.folder)
    return by_stage
