"""A step, and what it can say of a sample."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from internvl_train.config.schema import Name, Section, as_list
from internvl_train.curate.item import Item

Action = Literal["keep", "skip", "drop", "review", "rewrite", "unreadable"]
Names = Annotated[tuple[Name, ...], BeforeValidator(as_list)]
Share = Annotated[float, Field(ge=0, le=1)]

# The names under which the funnel counts rows that cannot be read, and those that a person dropped.
READ, REVIEW = "read", "review"


class Verdict(NamedTuple):
    action: Action
    reason: str = ""
    score: float | None = None
    # Of a rewritten sample's turns.
    texts: list[str] | None = None
    # What one part of a step tells another, or the review page. It must be JSON.
    note: Any = None


KEEP = Verdict("keep")
# The step has nothing to say of such a sample. It is kept, and not counted as examined.
SKIP = Verdict("skip")


def keep(score: float | None = None) -> Verdict:
    return KEEP if score is None else Verdict("keep", "", _rounded(score))


def drop(reason: str, score: float | None = None) -> Verdict:
    return Verdict("drop", reason, _rounded(score))


def review(reason: str, score: float | None = None) -> Verdict:
    """Holds the sample back until a person decides."""
    return Verdict("review", reason, _rounded(score))


def rewrite(texts: Sequence[str], reason: str = "", score: float | None = None) -> Verdict:
    """`texts` take the place of `item.texts`, with the same `<image>` tags in each. Fewer cut the last turns off."""
    return Verdict("rewrite", reason, _rounded(score), list(texts))


def _rounded(score: float | None) -> float | None:
    return score if score is None or type(score) is int else round(float(score), 4)


class Step(Section):
    """Its fields are its settings in the config. Override `examine`, or `examine_all` to take batches."""

    # By default, the word that the config calls it by.
    name: Name | None = None
    # Sources or categories.
    exempt: Names = ()
    only: Names = ()

    # Stored verdicts are reused until this or a setting changes. Raise it when the step would judge differently.
    VERSION: ClassVar[int] = 1
    # Settings that do not change what `examine` finds, so that changing them repeats no work.
    NOT_EXAMINED: ClassVar[set[str]] = {"name", "exempt", "only"}

    def examine(self, item: Item) -> Verdict:
        raise NotImplementedError(f"{type(self).__name__} needs an `examine` or an `examine_all` method")

    def examine_all(self, items: list[Item]) -> list[Verdict]:
        return [self.examine(item) for item in items]

    def batch(self) -> int:
        """Above 0, the step runs in one process for each rank, as a model should, on this many samples at a time."""
        return 0

    def decide(self, found: Verdict) -> Verdict:
        """Applies the settings in `NOT_EXAMINED` to what was found."""
        return found

    def as_json(self, without: set[str]) -> Any:
        """As JSON that is the same in every process, which the order of a set is not."""

        def plain(value: Any) -> Any:
            return sorted(value, key=str) if isinstance(value, set | frozenset) else str(value)

        return json.loads(json.dumps(self.model_dump(exclude=without), default=plain))

    def inputs(self) -> Any:
        """Changes when something outside the settings does, such as a model's folder."""
        return None
