"""Builds the content of `curation.json`: the counts by source, and the funnel, which has a line for each step."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

from internvl_train.curate.output.counts import VerdictCounts
from internvl_train.curate.output.folder import OUTPUT_FORMAT
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.curate.settings import Curation
from internvl_train.curate.step import READ, REVIEW


def build_summary(curation: Curation, verdict_log: VerdictLog, counts: VerdictCounts) -> dict[str, Any]:
    """Return the summary. Its keys are a released format."""
    actions_by_step = defaultdict[str, Counter[str]](Counter)
    actions_by_source = defaultdict[str, Counter[str]](Counter)
    all_actions = Counter[str]()
    for key, count in counts.actions.items():
        actions_by_step[key.step][key.action] += count
        actions_by_source[key.source][key.action] += count
        all_actions[key.action] += count

    rows = counts.rows_by_source.total()
    applied_decisions = len(counts.applied_decisions)
    return {
        "format": OUTPUT_FORMAT,
        **_row_counts(rows, all_actions),
        "kept_without_text": counts.kept_without_text,
        "decisions": {"applied": applied_decisions, "unmatched": len(curation.decisions.all) - applied_decisions},
        "sources": {
            name: _row_counts(counts.rows_by_source[name], actions_by_source[name]) for name in curation.sources
        },
        "steps": _funnel(curation, verdict_log, rows, actions_by_step),
    }


def _funnel(
    curation: Curation, verdict_log: VerdictLog, rows: int, actions_by_step: Mapping[str, Counter[str]]
) -> list[dict[str, Any]]:
    step_names = [READ]
    if curation.decisions.all:
        step_names.append(REVIEW)
    # Phases of one step may share a name, and then share a line.
    step_names += dict.fromkeys(phase.name for phase in verdict_log.phases)
    settings_by_step = {step.name: step.as_json(without={"name", "test_sets"}) for step in curation.steps}

    funnel = []
    rows_left = rows
    for name in step_names:
        actions = actions_by_step[name]
        outcomes = _outcomes(actions)
        # `read` and `review` see every row, and record no verdict on those that pass.
        examined = rows_left if name in (READ, REVIEW) else actions["examined"]
        rows_left += _net_gain(actions)
        settings = settings_by_step.get(name, {})
        funnel.append({"step": name, "examined": examined, **outcomes, "left": rows_left, "settings": settings})
    return funnel


def _row_counts(rows: int, actions: Counter[str]) -> dict[str, int]:
    return {"rows": rows, "kept": rows + _net_gain(actions), **_outcomes(actions)}


def _net_gain(actions: Counter[str]) -> int:
    return actions["made"] - actions["drop"] - actions["review"] - actions["replace"]


def _outcomes(actions: Counter[str]) -> dict[str, int]:
    return {
        "dropped": actions["drop"],
        "undecided": actions["review"],
        "rewritten": actions["rewrite"],
        "made": actions["made"],
        "replaced": actions["replace"],
    }
