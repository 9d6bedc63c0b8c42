"""The review page: the funnel, the scores, and flagged samples to decide on."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from io import BytesIO
from itertools import islice
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from internvl_train.curate.item import Item
from internvl_train.curate.output.tally import Tally
from internvl_train.curate.runner.decisions import DECISIONS, DECISIONS_FORMAT, Decision
from internvl_train.curate.runner.ledger import Entry
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.settings import Curation
from internvl_train.curate.step import READ, REVIEW
from internvl_train.data.sources.rows.writing import to_json
from internvl_train.errors import BadSample
from internvl_train.wording import shortened

_PICTURES, _SIDE, _TURNS, _CHARACTERS = 4, 320, 12, 3000
_BINS = 30


def card_of(
    line: dict[str, Any], part: Part, entry: Entry, item: Item | None, parts: Mapping[str, Part]
) -> dict[str, Any]:
    verdict = entry.verdicts[line["step"]]
    copy = verdict.note if isinstance(verdict.note, dict) else {}
    views = [_view(item)]
    if "other" in copy:
        key, place, texts = copy["other"]
        views.append(_view(Item(parts[key], place, parts[key].fetch(place), texts)))
    decision = Decision(
        source=part.source_name,
        digest=f"{entry.digest:016x}",
        position=part.rows_before_in_source + entry.place + 1 if copy.get("is_copy") else None,
        step=line["step"],
        decision="drop",
        row=line["row"],
        id=None if line["id"] is None else _as_text(shortened(str(line["id"]), 200)),
        reason=_as_text(verdict.reason),
    )
    if line["step"] == REVIEW:  # So that a change of mind replaces that decision.
        decision = next(one for one in entry.decisions if one.decision == "drop")
    return {
        "step": line["step"],
        "decision": decision.model_dump(),
        "file": line["file"].rpartition("/")[2],
        "score": verdict.score,
        "is_undecided": verdict.action == "review",
        "views": views,
    }


def _as_text(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()


def _view(item: Item | None) -> dict[str, Any]:
    view: dict[str, Any] = {"pictures": [], "turns": []}
    if not item:
        return view
    with suppress(BadSample):
        view["turns"] = [(turn.role, shortened(turn.text, _CHARACTERS)) for turn in item.sample.turns[:_TURNS]]
        view["turns"] += [("", f"and {more:,} more turns")] if (more := len(item.sample.turns) - _TURNS) > 0 else []
        for picture in islice(item.pictures(), _PICTURES):
            size = f"{picture.width} x {picture.height}"
            picture.thumbnail((_SIDE, _SIDE))
            picture.save(file := BytesIO(), "JPEG", quality=80)
            view["pictures"].append((size, base64.b64encode(file.getvalue()).decode()))
    view["turns"] = view["turns"] or [("row", shortened(to_json(item.fields).decode(), _CHARACTERS // 4))]
    return view


def review_page(summary: dict[str, Any], tally: Tally, cards: Sequence[dict[str, Any]], curation: Curation) -> str:
    loader = PackageLoader(__package__, "")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = "{:,}".format
    script = loader.get_source(environment, "review.js")[0].replace("\r\n", "\n")
    steps = [
        step
        | {
            "histogram": _histogram(tally, step["step"]),
            "cards": sorted(
                (card for card in cards if card["step"] == step["step"]), key=lambda card: not card["is_undecided"]
            ),
            "can_decide": step["step"] != READ,
        }
        for step in summary["steps"]
    ]
    earlier = [decision.model_dump() for decision in curation.decisions.all]
    return environment.get_template("review.html").render(
        summary=summary,
        steps=steps,
        review_step=REVIEW,
        folder=curation.settings.output_dir.absolute(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        state={"key": summary["key"], "format": DECISIONS_FORMAT, "file": DECISIONS, "earlier": earlier},
    )


def _histogram(tally: Tally, step: str) -> dict[str, Any] | None:
    found = sorted((score, is_out, count) for (own, is_out, score), count in tally.scores.items() if own == step)
    if not found or found[0][0] == found[-1][0]:
        return None
    scores, is_out, counts = map(np.array, zip(*found, strict=True))
    # Lengths and perplexities spread over several powers of ten.
    is_wide = scores[0] >= 0 and scores[-1] > 1000
    edges = (
        np.geomspace(scores[0] + 1, scores[-1] + 1, _BINS + 1) - 1
        if is_wide
        else np.linspace(scores[0], scores[-1], _BINS + 1)
    )
    edges[[0, -1]] = scores[0], scores[-1]
    passed, stopped = (np.histogram(scores, edges, weights=counts * own)[0].astype(int) for own in (~is_out, is_out))
    # By the logarithm, or the few that a rule drops would not show beside the many that it keeps.
    heights = np.log1p([passed, stopped]) / np.log1p(max(passed.max(), stopped.max()))
    bins = zip(edges, edges[1:], passed.tolist(), stopped.tolist(), *heights, strict=False)
    return {"bins": list(bins), "ticks": edges[:: _BINS // 3]}
