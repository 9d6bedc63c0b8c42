"""The funnel, as `curation.json` holds it."""

from collections import Counter, defaultdict
from typing import Any

from internvl_train.curate.output.folder import FORMAT
from internvl_train.curate.output.tally import Tally
from internvl_train.curate.runner.ledger import Ledger
from internvl_train.curate.settings import Curation
from internvl_train.curate.step import READ, REVIEW


def summary_of(curation: Curation, ledger: Ledger, tally: Tally) -> dict[str, Any]:
    by_step, by_source = defaultdict[str, Counter[str]](Counter), defaultdict[str, Counter[str]](Counter)
    for (source, step, action), count in tally.counts.items():
        by_step[step][action] += count
        by_source[source][action] += count

    def outcomes(actions: Counter[str]) -> dict[str, int]:
        return {"dropped": actions["drop"], "undecided": actions["review"], "rewritten": actions["rewrite"]}

    def totals(rows: int, actions: Counter[str]) -> dict[str, int]:
        return {"rows": rows, "kept": rows - actions["drop"] - actions["review"], **outcomes(actions)}

    left = rows = tally.rows.total()
    settings = {step.name: step.as_json({"name", "test_sets"}) for step in curation.steps}
    names = [
        READ,
        *([REVIEW] if curation.decisions.all else []),
        *(check.name for own in ledger.passes for check in own),
    ]
    funnel = []
    for name in dict.fromkeys(names):
        own = outcomes(by_step[name])
        examined = left if name in (READ, REVIEW) else by_step[name]["keep"] + sum(own.values())
        left -= own["dropped"] + own["undecided"]
        funnel.append({"step": name, "examined": examined, **own, "left": left, "settings": settings.get(name, {})})
    return {
        "format": FORMAT,
        **totals(rows, sum(by_step.values(), Counter())),
        "decisions": {"applied": len(tally.applied), "unmatched": len(curation.decisions.all) - len(tally.applied)},
        "sources": {name: totals(tally.rows[name], by_source[name]) for name in curation.sources},
        "steps": funnel,
    }
