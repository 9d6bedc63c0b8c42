"""Under an adaptive mix, a run is planned in *stretches* of equally many steps, each when the run gets there.

The plan that is written before step 1 is then a forecast under the configured mix, which fixes the number of steps.
Each stretch is a plan of its own in a subfolder, `from-step-N`. Its header also has the decision that it was planned
under. No stretch is ever written again, so a resume repeats each decision. `train/adaptive_mix.py` makes them.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from internvl_train.config import DataConfig
from internvl_train.data.plan.plan import Plan
from internvl_train.data.plan.planner import Cursor, Planner
from internvl_train.data.tables import IntArray, Table
from internvl_train.io.atomic import atomic_folder
from internvl_train.io.seals import seal_folder

_FOLDER_PREFIX = "from-step-"


class Decision(NamedTuple):
    """The mix of one stretch. A category that is not named has a factor of 1, and had no score."""

    # The factor on each category's configured share, and the validation's scores that led to it.
    factors: Mapping[str, float]
    scores: Mapping[str, float]


class AdaptedPlan(Plan):
    """Its steps are those of the stretches. All else, such as its totals, is the forecast's."""

    steps_per_stretch: int

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._open_stretches: dict[int, Plan] = {}

    def packs_in(self, step: int) -> int:
        stretch, step = self._locate(step)
        return stretch.packs_in(step)

    def pack_entries(self, step: int, slot: int) -> Table:
        stretch, step = self._locate(step)
        return stretch.pack_entries(step, slot)

    def samples_per_pack(self, step: int) -> IntArray:
        stretch, step = self._locate(step)
        return stretch.samples_per_pack(step)

    def step_entries(self, step: int) -> Table:
        stretch, step = self._locate(step)
        return stretch.step_entries(step)

    def _locate(self, step: int) -> tuple[Plan, int]:
        """Return the stretch that has a step, and the step's number in it."""
        first_step = self.stretch_around(step).start
        if first_step not in self._open_stretches:
            self._open_stretches = {first_step: Plan(stretch_folder(self.folder, first_step))}
        return self._open_stretches[first_step], step - first_step + 1

    def add_stretch(self, first_step: int, decision: Decision, planner: Planner, data: DataConfig) -> None:
        """Plan the stretch from this step on, which must be the first that is not planned."""
        start = planner.start
        if first_step > 1:
            start = Cursor(*self._locate(first_step - 1)[0].header["cursor"])
        factors = [decision.factors.get(data.category_of(name), 1.0) for name in self.sources]
        with atomic_folder(stretch_folder(self.folder, first_step)) as draft:
            planner.write_stretch(
                draft, self.stretch_around(first_step), self.steps, factors, start, decision._asdict()
            )
            seal_folder(draft)


def open_plan(folder: Path) -> Plan:
    """Return the plan whose steps a run takes."""
    plan = Plan(folder)
    return AdaptedPlan(folder) if plan.steps_per_stretch else plan


def stretch_folder(plan_folder: Path, first_step: int) -> Path:
    return plan_folder / f"{_FOLDER_PREFIX}{first_step}"


def stretch_folders(plan_folder: Path) -> dict[int, Path]:
    """Return the folders of the stretches that are planned, by their first steps, in order."""
    folders = plan_folder.glob(f"{_FOLDER_PREFIX}*")
    numbers = (folder.name.removeprefix(_FOLDER_PREFIX) for folder in folders)
    return {step: stretch_folder(plan_folder, step) for step in sorted(map(int, filter(str.isdecimal, numbers)))}


def stored_decisions(plan_folder: Path) -> Iterator[tuple[int, Decision]]:
    """Yield each decision so far, with the step from which it holds."""
    for first_step, folder in stretch_folders(plan_folder).items():
        header = Plan(folder).header
        yield first_step, Decision(header["factors"], header["scores"])
