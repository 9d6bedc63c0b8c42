"""Reads the decisions files that people save from the review page, and finds the decisions about a row."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from internvl_train.config.field_types import Section
from internvl_train.config.size_limits import too_deep_error
from internvl_train.curate.runner.parts import Part
from internvl_train.errors import UserError
from internvl_train.safe_text import quoted

DECISIONS_FILE = "decisions.json"
DECISIONS_FORMAT = 1
_MAX_FILE_MIB = 256


class Decision(Section):
    """A person's choice about a row that a step flagged. These fields are a released format.

    "keep" lets the row pass that one step, and "drop" takes it out before any step.
    """

    source: str
    # This identifies the row's content, so that the decision follows the row when others are added or removed.
    digest: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
    # This counts from 1 through the source. It is set only where the decision is about one copy of a row.
    position: int | None = None
    step: str
    decision: Literal["keep", "drop"]
    # The remaining fields are for people to read, and play no part in finding the row.
    row: int | None = None
    id: str | None = None
    reason: str = ""


class Decisions:
    """All the decisions of a curation. Of two about the same row and step, the later one counts."""

    def __init__(self, decisions: Sequence[Decision] = ()) -> None:
        latest = {
            (decision.source, decision.digest, decision.position, decision.step): decision for decision in decisions
        }
        self.all = list(latest.values())
        self._by_source_and_digest: dict[tuple[str, int], list[Decision]] = {}
        for decision in self.all:
            digest = int(decision.digest, 16)
            self._by_source_and_digest.setdefault((decision.source, digest), []).append(decision)

    def about_row(self, part: Part, row_index: int, digest: int) -> Sequence[Decision]:
        """Return the decisions that apply to this row."""
        same_content = self._by_source_and_digest.get((part.source_name, digest))
        if not same_content:
            return ()
        position = part.position_in_source(row_index)
        return [decision for decision in same_content if decision.position in (None, position)]


def read_decisions(paths: Sequence[Path]) -> Decisions:
    return Decisions([decision for path in paths for decision in _read_file(path)])


def _read_file(path: Path) -> list[Decision]:
    fix = "Save it again from review.html."
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_MIB * 2**20 + 1)
    if len(content) > _MAX_FILE_MIB * 2**20:
        raise UserError(f"{path}: over {_MAX_FILE_MIB} MiB, so it is not a decisions file. {fix}")
    try:
        document: Any = json.loads(content)
    except RecursionError:
        raise too_deep_error(str(path)) from None
    except ValueError as error:
        raise UserError(f"{path}: not valid JSON: {error}. {fix}") from None
    if not isinstance(document, dict) or not isinstance(document.get("decisions"), list):
        raise UserError(f"{path}: has no list of `decisions`. {fix}")
    if document.get("format") != DECISIONS_FORMAT:
        raise UserError(
            f"{path}: has format {quoted(document.get('format'), 20)}, not {DECISIONS_FORMAT}. Upgrade to read it."
        )
    decisions = []
    for number, fields in enumerate(document["decisions"], 1):
        try:
            decisions.append(Decision.model_validate(fields))
        except ValidationError as error:
            problem = error.errors()[0]
            location = "".join(f"`{key}`: " for key in problem["loc"])
            raise UserError(f"{path}: decision {number}: {location}{problem['msg']}. Correct or remove it.") from None
    return decisions
