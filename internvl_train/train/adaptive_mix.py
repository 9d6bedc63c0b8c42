"""This decides an adaptive mix from the validation's scores, and plans each stretch of steps under its decision.

A category's *weakness* is its loss or its error rate, or else 1 minus its score. The factor on its configured share is
proportional to that, within bounds. Each decision starts from the configured mix, so noise does not add up.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from internvl_train.config import Config
from internvl_train.config.sections import AdaptiveMix
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.data.plan.planner import Planner
from internvl_train.data.plan.stretches import AdaptedPlan, Decision, stored_decisions
from internvl_train.data.sources.skipped import VALIDATION_PREFIX
from internvl_train.io.progress import print_line
from internvl_train.train.branching import origin_run_folder
from internvl_train.train.log_files import METRICS, read_step_lines

# A perfect score counts as this, so that several of them still share out evenly.
_LEAST_WEAKNESS = 1e-6


def mix_factors(shares: Mapping[str, float], weaknesses: Mapping[str, float], max_factor: float) -> dict[str, float]:
    """Return a factor for each category that has a weakness. Together, those keep the share that they had."""
    share = np.array([shares[category] for category in weaknesses], np.float64)
    weakness = np.maximum(list(weaknesses.values()), _LEAST_WEAKNESS)

    def factors_at(scale: float) -> Any:
        return np.clip(scale * weakness, 1 / max_factor, max_factor)

    # The total share is linear in the scale, between the scales at which some category meets a bound.
    corners = np.sort([*(1 / max_factor / weakness), *(max_factor / weakness)])
    totals = [share @ factors_at(scale) for scale in corners]
    factors = factors_at(float(np.interp(share.sum(), totals, corners)))
    return dict(zip(weaknesses, factors.tolist(), strict=True))


@dataclass
class MixAdapter:
    """Only rank 0 uses this. The other ranks, and the loader's workers, read the stretches that it writes."""

    config: Config
    mix: AdaptiveMix
    plan: AdaptedPlan
    sources: Sequence[EntryTable]
    validation_sources: Sequence[EntryTable]
    flop_cost: FlopCost
    lower_is_better: bool
    # This job starts after this step. If it is a new branch, the steps up to there were its origin's.
    start_step: int

    def plan_through(self, step: int) -> None:
        """Decide and plan each stretch up to this step's, unless it is stored."""
        decisions = dict(stored_decisions(self.plan.folder))
        decision = Decision(factors={}, scores={})
        for first_step in range(1, step + 1, self.mix.every):
            if first_step in decisions:
                decision = decisions[first_step]
                continue
            if first_step <= self.start_step:
                decision = self._decisions_of_origin.get(first_step, decision)
            else:
                decision = self._decide(first_step) or decision
            self.plan.add_stretch(first_step, decision, self._planner, self.config.data)

    @cached_property
    def _planner(self) -> Planner:
        return Planner(self.sources, self.config, self.flop_cost)

    @cached_property
    def _decisions_of_origin(self) -> dict[int, Decision]:
        origin = origin_run_folder(self.config.branch)
        return dict(stored_decisions(origin / "plan")) if origin else {}

    def _validations_before(self, first_step: int) -> list[dict[str, Any]]:
        """Return the lines of metrics with scores from the stretch that ends before this step."""
        origin = origin_run_folder(self.config.branch)
        run_folders = [self.config.output_dir]
        if origin and first_step == self.start_step + 1:
            run_folders.insert(0, origin)
        lines = (
            line for folder in run_folders for line in read_step_lines(folder / METRICS, with_key=str(self.mix.by))
        )
        return [line for line in lines if first_step - self.mix.every <= line["step"] < first_step]

    def _decide(self, first_step: int) -> Decision | None:
        """Return the mix from this step on, or None if the stretch before it has no scores to go by."""
        recent_lines = self._validations_before(first_step)
        shares: Counter[str] = Counter()
        for source, count in zip(self.sources, self._planner.counts.tolist(), strict=True):
            shares[self.config.data.category_of(source.name)] += count
        scores = self._scores_in(recent_lines[-1]) if recent_lines else {}
        scores = {category: score for category, score in scores.items() if shares[category]}
        if not scores:
            return None
        weaknesses = {category: score if self.lower_is_better else 1 - score for category, score in scores.items()}
        if min(*weaknesses.values(), *scores.values()) < -_LEAST_WEAKNESS:
            print_line(
                f"The mix cannot adapt at step {first_step:,}: {self.mix.by} must be a score from 0 to 1, or an error "
                "of 0 or more. Scale the metric, and start the same command again for the later steps."
            )
            return None
        factors = mix_factors(shares, weaknesses, self.mix.max_factor)
        listed = ", ".join(f"{category} x{factor:.2f}" for category, factor in factors.items())
        print_line(f"The mix from step {first_step:,} on, by {self.mix.by}: {listed}")
        return Decision(factors, scores)

    def _scores_in(self, line: Mapping[str, Any]) -> dict[str, float]:
        """Return each category's score, in which each of its sources counts by its number of samples."""
        categories = self.config.data.validation_categories()
        score_sums: dict[str, float] = {}
        samples: Counter[str] = Counter()
        for source in self.validation_sources:
            name = source.name.removeprefix(VALIDATION_PREFIX)
            score = line.get(f"{self.mix.by}/{name}")
            if score is not None:
                category = categories[name]
                score_sums[category] = score_sums.get(category, 0) + score * source.counts["entries"]
                samples[category] += source.counts["entries"]
        return {category: score_sum / samples[category] for category, score_sum in score_sums.items()}
