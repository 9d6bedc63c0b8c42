"""Each setting declares whether it decides a run's result. A resume compares those that do."""

from enum import Enum, auto
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel

T = TypeVar("T")


class Effect(Enum):
    # It changes the result, so a started run refuses another value. A branch may change it.
    RESULT = auto()
    # It also decides which weights a checkpoint holds or leaves out, so not even a branch may change it.
    WEIGHTS = auto()
    # It changes the result through what it comes to, such as a path's content. `train.identity` compares that.
    INDIRECT = auto()
    # It changes how or where the run is carried out, and not the result.
    NONE = auto()


DecidesResult = Annotated[T, Effect.RESULT]
DecidesWeights = Annotated[T, Effect.WEIGHTS]
DecidesIndirectly = Annotated[T, Effect.INDIRECT]
FreeToChange = Annotated[T, Effect.NONE]


def effect_of(section: type[BaseModel], name: str) -> Effect:
    for note in section.model_fields[name].metadata:
        if isinstance(note, Effect):
            return note
    raise TypeError(
        f"{section.__name__}.{name} must say whether it decides the result. Wrap its type in DecidesResult, "
        "DecidesWeights, DecidesIndirectly or FreeToChange."
    )


def deciding_values(section: BaseModel) -> dict[str, Any]:
    """Return the settings that are compared as they are, in the form that a run stores. An empty list is None."""
    kind = type(section)
    names = {name for name in kind.model_fields if effect_of(kind, name) in (Effect.RESULT, Effect.WEIGHTS)}
    values = section.model_dump(mode="json", include=names)
    return {name: None if value == [] else value for name, value in values.items()}
