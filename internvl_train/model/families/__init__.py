"""A model family says how a picture becomes tokens, and which blocks run it. Nothing else tells families apart."""

from internvl_train.model.families.family import Family, Vit, VitShape
from internvl_train.model.families.internvl import InternVL
from internvl_train.model.families.qwen import Qwen3VL, Qwen25VL

INTERNVL = InternVL()
_OTHERS: dict[str, Family] = {"qwen2_5_vl": Qwen25VL(), "qwen3_vl": Qwen3VL()}


def family_of(model_type: str) -> Family:
    """Return the family of a config's `model_type`. InternVL's takes all the rest, and refuses what it cannot read."""
    return _OTHERS.get(model_type, INTERNVL)


__all__ = ["INTERNVL", "Family", "Vit", "VitShape", "family_of"]
