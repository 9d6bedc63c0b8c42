"""The base class of curation steps."""

import json
from collections.abc import Callable, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from internvl_train.config.field_types import Name, Section, as_list
from internvl_train.curate.item import Item
from internvl_train.curate.verdicts import SKIP, Verdict

# These are types for the settings of steps.
Names = Annotated[tuple[Name, ...], BeforeValidator(as_list)]
Share = Annotated[float, Field(ge=0, le=1)]

# The results list rows that cannot be read, and rows that a person dropped, as if steps of these names dropped them.
READ = "read"
REVIEW = "review"


class Step(Section):
    """A filter, a rewriter or a maker of samples. Its fields are its settings in the config.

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
    # This sentence is printed if a step that makes data finds no sample that it applies to.
    NEEDS: ClassVar[str] = ""
    # A step that needs text skips the samples that are only pictures.
    NEEDS_TEXT: ClassVar[bool] = True
    # A row without text is unreadable, unless it is in a bare folder, or a step with this setting is to examine it.
    STARTS_FROM_PICTURES: ClassVar[bool] = False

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


def examine_where(
    items: list[Item], applies: Callable[[Item], bool], examine: Callable[[list[Item]], Sequence[Verdict]]
) -> list[Verdict]:
    """Examine the items that a step applies to as one batch, and skip the others."""
    verdicts = [SKIP] * len(items)
    indices = [index for index, item in enumerate(items) if applies(item)]
    if indices:
        for index, verdict in zip(indices, examine([items[index] for index in indices]), strict=True):
            verdicts[index] = verdict
    return verdicts
