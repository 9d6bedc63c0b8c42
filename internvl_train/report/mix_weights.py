"""Collects what a run's adaptive mix has decided so far, for mix_weights.html."""

from pathlib import Path
from typing import NamedTuple

from internvl_train.data.plan.plan import Plan
from internvl_train.data.plan.stretches import Decision, stored_decisions
from internvl_train.report.charts import factor_chart

_MAX_TABLE_ROWS = 50


class MixWeights(NamedTuple):
    categories: list[str]
    # These are the latest decisions, each with the step from which it holds. The chart has all of them.
    decisions: list[tuple[int, Decision]]
    chart: str


def mix_weights_of(run_folder: Path) -> MixWeights | None:
    """Return None for a run whose mix has not adapted."""
    decisions = list(stored_decisions(run_folder / "plan"))
    categories = sorted({category for _, decision in decisions for category in decision.factors})
    if not categories:
        return None
    first_steps = [step for step, _ in decisions]
    last_step = Plan(run_folder / "plan").stretch_around(first_steps[-1])[-1]
    factors = [[decision.factors.get(category, 1.0) for _, decision in decisions] for category in categories]
    return MixWeights(categories, decisions[-_MAX_TABLE_ROWS:], factor_chart([*first_steps, last_step + 1], factors))
