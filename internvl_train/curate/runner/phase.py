"""A phase is one sweep of a step over the data, in the form that the runner takes."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from internvl_train.curate.item import Item
from internvl_train.curate.verdicts import KEEP, Verdict


@dataclass(frozen=True)
class StepPhase:
    """A step, or one phase of a step that has several, ready to run."""

    # The results list its verdicts under this name.
    name: str
    # Its verdicts are stored under this key, which changes whenever they could.
    key: str
    # It examines only the sources of these names.
    sources: frozenset[str]
    # These three mean what `examine_all`, `decide` and `batch` mean in a `Step`.
    examine: Callable[[list[Item]], list[Verdict]]
    decide: Callable[[Verdict], Verdict] | None = None
    batch: int = 0
    needs_text: bool = True
    # The phases after one that may make samples are in another group, which those samples go through too.
    may_make_samples: bool = False
    # An earlier phase may leave a folder with a file PART_KEY.json for each part, of [sample's name, value] pairs.
    # Each value becomes that sample's `Item.context`. A sample without a value is not examined, and gets `otherwise`.
    context: Path | None = None
    otherwise: Verdict = KEEP

    @property
    def runs_alone(self) -> bool:
        """Whether it needs a group to itself, since it runs differently or is stored differently from a plain rule."""
        return bool(self.batch or self.context or self.decide)


# These phases run together, on one reading of each part.
PhaseGroup = tuple[StepPhase, ...]
