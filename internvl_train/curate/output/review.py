"""Renders the review page: the funnel, the scores, and flagged samples to decide on, in one file."""

import base64
import hashlib
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from internvl_train.curate.output.cards import Card
from internvl_train.curate.output.counts import VerdictCounts
from internvl_train.curate.output.histogram import score_histogram
from internvl_train.curate.result import outcome_columns
from internvl_train.curate.runner.decisions import DECISIONS_FILE, DECISIONS_FORMAT
from internvl_train.curate.settings import Curation
from internvl_train.curate.step import READ, REVIEW


def render_review_page(
    curation: Curation, summary: dict[str, Any], counts: VerdictCounts, cards: Sequence[Card]
) -> str:
    """Return the page's HTML, from the template review.html, with review.js inside it."""
    loader = PackageLoader(__package__, "")
    environment = Environment(
        loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["number"] = "{:,}".format
    # The page shows untrusted data, so it allows only the script with this hash. Browsers hash it with LF line ends.
    script, _, _ = loader.get_source(environment, "review.js")
    script = script.replace("\r\n", "\n")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    script_state = {
        "key": summary["key"],
        "format": DECISIONS_FORMAT,
        "file": DECISIONS_FILE,
        "earlier": [decision.model_dump() for decision in curation.decisions.all],
    }
    return environment.get_template("review.html").render(
        summary=summary,
        steps=[_step_section(funnel_line, counts, cards) for funnel_line in summary["steps"]],
        columns=outcome_columns(summary["made"]),
        review_step=REVIEW,
        output_dir=curation.settings.output_dir.absolute(),
        script=script,
        script_hash=script_hash,
        script_state=script_state,
    )


def _step_section(funnel_line: dict[str, Any], counts: VerdictCounts, cards: Sequence[Card]) -> dict[str, Any]:
    """Return a step's line of the funnel, together with the rest that the page shows of that step."""
    step_name = funnel_line["step"]
    step_cards = [card for card in cards if card["step"] == step_name and not card["is_kept"]]
    undecided_cards = [card for card in step_cards if card["is_undecided"]]
    dropped_cards = [card for card in step_cards if not card["is_undecided"]]
    return funnel_line | {
        "histogram": score_histogram(counts.scores, step_name),
        "cards": undecided_cards + dropped_cards,
        "examples": [card for card in cards if card["step"] == step_name and card["is_kept"]],
        # No decision can make an unreadable row train.
        "can_decide": step_name != READ,
    }
