"""The funnel: as `curation.json` holds it, and as the command prints it."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from internvl_train.curate.output.folder import FORMAT, META, REJECTED, REVIEW_PAGE, UNDECIDED
from internvl_train.curate.output.tally import Tally
from internvl_train.curate.runner.ledger import Ledger
from internvl_train.curate.settings import Curation
from internvl_train.curate.step import READ, REVIEW
from internvl_train.errors import UserError
from internvl_train.wording import counted

_COLUMNS = ("examined", "dropped", "undecided", "rewritten", "left")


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


def print_summary(summary: dict[str, Any], output: Path) -> None:
    width = max(len(step["step"]) for step in summary["steps"])
    print(f"{'step':<{width}}" + "".join(f"{column:>14}" for column in _COLUMNS))
    for step in summary["steps"]:
        print(f"{step['step']:<{width}}" + "".join(f"{step[column]:>14,}" for column in _COLUMNS))
    for name, source in summary["sources"].items():
        if 2 * source["kept"] < source["rows"]:
            end = "" if source["kept"] else f", and is not in {META}"
            print(f"Source `{name}` keeps {source['kept']:,} of {counted(source['rows'], 'row')}{end}.")
    if unmatched := summary["decisions"]["unmatched"]:
        print(f"Decisions about rows that have changed or gone, and so not applied: {unmatched:,}")
    print(f"Kept {summary['kept']:,} of {counted(summary['rows'], 'row')}. {output / REJECTED} lists the dropped ones.")
    if summary["undecided"]:
        print(f"Held back until someone decides: {summary['undecided']:,}, listed in {UNDECIDED}.")
    print(f"Review them in {output / REVIEW_PAGE}", flush=True)
    if not summary["kept"]:
        raise UserError(
            f"Nothing is left, so there is no {META}. See the reasons in {REVIEW_PAGE}, and loosen the steps."
        )
    print(f"Train with data.sources={output / META}", flush=True)
