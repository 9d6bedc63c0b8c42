"""The base class of curation steps, and the verdicts that a step can give on a sample."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from internvl_train.config.field_types import Name, Section, as_list
from internvl_train.curate.item import Item

# Steps do not return "unreadable". The runner records it when a sample's pictures cannot be decoded.
Action = Literal["keep", "skip", "drop", "review", "rewrite", "unreadable"]

# These are types for the settings of steps.
Names = Annotated[tuple[Name, ...], BeforeValidator(as_list)]
Share = Annotated[float, Field(ge=0, le=1)]

# The results list rows that cannot be read, and rows that a person dropped, as if steps of these names dropped them.
READ = "read"
REVIEW = "review"

_SCORE_DECIMALS = 4


class Verdict(NamedTuple):
    """What a step says of one sample. Make one with `keep`, `drop`, `review` or `rewrite`, or use `SKIP`.

    Verdicts are stored as JSON lists, in the order of these fields.
    """

    action: Action
    reason: str = ""
    score: float | None = None
    # A rewrite gives the new text of each turn here.
    texts: list[str] | None = None
    # One phase of a step tells this to a later phase, or to the review page. It must be JSON.
    note: Any = None


KEEP = Verdict("keep")
# The step has nothing to say of such a sample. It is kept, and not counted as examined.
SKIP = Verdict("skip")


def keep(score: float | None = None) -> Verdict:
    """Let the sample pass. A score goes into the step's histogram, and into the row's history."""
    return KEEP if score is None else Verdict("keep", score=_rounded(score))


def drop(reason: str, score: float | None = None) -> Verdict:
    """Take the sample out. It is listed in `rejected.jsonl` with the reason."""
    return Verdict("drop", reason, _rounded(score))


def review(reason: str, score: float | None = None) -> Verdict:
    """Hold the sample back until a person decides."""
    return Verdict("review", reason, _rounded(score))


def rewrite(texts: Sequence[str], reason: str = "", score: float | None = None) -> Verdict:
    """Replace `item.texts`. Each turn must keep its `<image>` and `<video>` tags. Fewer texts cut off turns."""
    return Verdict("rewrite", reason, _rounded(score), list(texts))


def _rounded(score: float | None) -> float | None:
    """Return a Python int as it is, and any other number, such as NumPy's, as a rounded Python float."""
    if score is None or type(score) is int:
        return score
    return round(float(score), _SCORE_DECIMALS)


class Step(Section):
    """A filter or a rewriter of samples. Its fields are its settings in the config.

    Override `examine`, or `examine_all` and `batch` to take several samples at a time. A step is sent to worker
    processes, so a model is loaded in a cached function and never kept in the step.
    """

    # This names the step in the results. The default is the word that the config calls it by.
    name: Name | None = None
    # Both hold names of sources or of categories.
    exempt: Names = ()
    only: Names = ()

    # Stored verdicts are reused until this or a setting changes. Raise it when the step would judge differently.
    VERSION: ClassVar[int] = 1
    # These settings do not change what `examine` returns, so changing them repeats no work.
    SETTINGS_OUTSIDE_KEY: ClassVar[set[str]] = {"name", "exempt", "only"}

    def examine(self, item: Item) -> Verdict:
        """Return the verdict on one sample."""
        raise NotImplementedError(f"{type(self).__name__} needs an `examine` or an `examine_all` method")

    def examine_all(self, items: list[Item]) -> list[Verdict]:
        """Return one verdict for each item, in their order."""
        return [self.examine(item) for item in items]

    def batch(self) -> int:
        """Return how many samples `examine_all` takes at a time, or 0 to get them singly in many worker processes.

        A step with a batch size runs in one process on each rank, as a model should.
        """
        return 0

    def decide(self, verdict: Verdict, /) -> Verdict:
        """Return the final verdict on a sample that `examine` kept.

        This is applied to stored verdicts on every run. So a setting that only it uses, such as a threshold on the
        score, can be left out of the key that they are stored under, and changing it needs no model.
        """
        return verdict

    def inputs(self) -> Any:
        """Return JSON that changes when something outside the settings does, such as a model's folder."""
        return None

    def as_json(self, without: set[str]) -> Any:
        """Return the settings as JSON that is the same in every process, which the order of a set is not."""

        def to_plain(value: Any) -> Any:
            return sorted(value, key=str) if isinstance(value, set | frozenset) else str(value)

        return json.loads(json.dumps(self.model_dump(exclude=without), default=to_plain))
