"""Each setting declares whether it decides a run's result. A resume compares those that do."""

from enum import Enum, auto
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel

from internvl_train.config.field_types import Section

T = TypeVar("T")


class Effect(Enum):
    """What a setting does to a run's result, and so whether a resume or a branch may change it."""

    # It changes the result, so a started run refuses another value. A branch may change it.
    RESULT = auto()
    # It also decides which weights a checkpoint holds or leaves out, so not even a branch may change it.
    WEIGHTS = auto()
    # It changes the result through what it resolves to, such as a path's content. `train.identity` compares that.
    INDIRECT = auto()
    # It changes how or where the run is carried out, and not the result.
    NONE = auto()


# Each field of a training config wraps its type in one of these.
DecidesResult = Annotated[T, Effect.RESULT]
DecidesWeights = Annotated[T, Effect.WEIGHTS]
DecidesIndirectly = Annotated[T, Effect.INDIRECT]
FreeToChange = Annotated[T, Effect.NONE]


def effect_of(section: type[BaseModel], name: str) -> Effect:
    """Return the effect that a field declares."""
    for annotation in section.model_fields[name].metadata:
        if isinstance(annotation, Effect):
            return annotation
    raise TypeError(
        f"{section.__name__}.{name} must say whether it decides the result. Wrap its type in DecidesResult, "
        "DecidesWeights, DecidesIndirectly or FreeToChange."
    )


def deciding_values(section: BaseModel) -> dict[str, Any]:
    """Return the settings that are compared as they are, in the form that a run stores. An empty collection is None."""
    section_type = type(section)
    deciding_effects = (Effect.RESULT, Effect.WEIGHTS)
    names = {name for name in section_type.model_fields if effect_of(section_type, name) in deciding_effects}
    values = section.model_dump(mode="json", include=names)
    return {name: None if value in ([], {}) else value for name, value in values.items()}


class RunSection(Section):
    """A part of a training config. A field that does not declare its effect on the result fails at import."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        super().__pydantic_init_subclass__(**options)
        for name in cls.model_fields:
            effect_of(cls, name)
