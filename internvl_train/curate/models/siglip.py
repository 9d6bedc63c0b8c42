"""The default model for the similarity of a picture and its caption, and what holds only for that model."""

import re
from typing import Any

SIGLIP = "google/siglip-base-patch16-224"

_NON_LATIN_LETTER = re.compile(r"[^\W\x00-\u024f]")
_MAX_NON_LATIN_SHARE = 0.25


def with_default_threshold(settings: Any, model_key: str, siglip_threshold: float) -> Any:
    """Fill in `at_least` in a step's raw settings. That is possible only if `model_key` names the default model."""
    if not isinstance(settings, dict) or settings.get("at_least") is not None:
        return settings
    if settings.get(model_key, SIGLIP) != SIGLIP:
        raise ValueError("needs `at_least`, since each model has its own scale. With -1, the review page shows it")
    return settings | {"at_least": siglip_threshold}


def can_read(model_name: str, caption: str) -> bool:
    """Return whether the model can judge the caption. The default knows only English, and calls the rest a mismatch."""
    return model_name != SIGLIP or len(_NON_LATIN_LETTER.findall(caption)) < _MAX_NON_LATIN_SHARE * len(caption)
