"""What people decided on the review page."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from internvl_train.config.schema import Section
from internvl_train.curate.runner.parts import Part
from internvl_train.errors import UserError

DECISIONS = "decisions.json"
DECISIONS_FORMAT = 1
MAX_BYTES = 2**28


class Decision(Section):
    source: str
    # Of the row's content, so that the decision follows the row when others are added or removed.
    digest: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
    # From 1, through the source. Only where the decision is about one copy of a row.
    position: int | None = None
    step: str
    decision: Literal["keep", "drop"]
    # For people.
    row: int | None = None
    id: str | None = None
    reason: str = ""


class Decisions:
    def __init__(self, decisions: Sequence[Decision] = ()) -> None:
        """Of two on one matter, the later counts."""
        self.all = list({(one.source, one.digest, one.position, one.step): one for one in decisions}.values())
        self._by_row: dict[tuple[str, int], list[Decision]] = {}
        for one in self.all:
            self._by_row.setdefault((one.source, int(one.digest, 16)), []).append(one)

    def of(self, part: Part, place: int, digest: int) -> Sequence[Decision]:
        found = self._by_row.get((part.source_name, digest), ())
        return found and [one for one in found if one.position in (None, part.rows_before_in_source + place + 1)]


def read_decisions(paths: Sequence[Path]) -> Decisions:
    return Decisions([decision for path in paths for decision in _read(path)])


def _read(path: Path) -> list[Decision]:
    fix = "Save it again from review.html."
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path}: over {MAX_BYTES >> 20} MiB, so it is not a decisions file. {fix}")
    try:
        document: Any = json.loads(path.read_bytes())
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON: {error}. {fix}") from None
    if not isinstance(document, dict) or not isinstance(document.get("decisions"), list):
        raise UserError(f"{path}: has no list of `decisions`. {fix}")
    if document.get("format") != DECISIONS_FORMAT:
        raise UserError(
            f"{path}: has format {document.get('format')!r:.20}, not {DECISIONS_FORMAT}. Upgrade to read it."
        )
    decisions = []
    for number, entry in enumerate(document["decisions"], 1):
        try:
            decisions.append(Decision.model_validate(entry))
        except ValidationError as error:
            problem = error.errors()[0]
            key = "".join(f"`{key}`: " for key in problem["loc"])
            raise UserError(f"{path}: decision {number}: {key}{problem['msg']}. Correct or remove it.") from None
    return decisions
