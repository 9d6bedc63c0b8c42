"""Checks the verdicts that a step returns, which may be a user's, and puts them into the form that is stored."""

import hashlib
import json
import math
import re
from dataclasses import replace
from io import BytesIO
from itertools import chain
from typing import Any

from PIL import Image

from internvl_train.config import Source
from internvl_train.curate.changes import MEDIA_TAG, Changes, tags_of
from internvl_train.curate.item import Item
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.phase import StepPhase
from internvl_train.curate.verdicts import Verdict, drop
from internvl_train.data.sources.containers import Row
from internvl_train.data.sources.rows import parse_row
from internvl_train.data.sources.rows.fields import name_of
from internvl_train.data.sources.rows.formats import known_keys
from internvl_train.data.sources.rows.writing import to_row
from internvl_train.errors import BadSample, UserError
from internvl_train.io.atomic import atomic_file
from internvl_train.safe_text import quoted

_UNUSUAL_TAG = re.compile("<(?!/?(?:image|video|ref|box)>)")


def validated(phase: StepPhase, item: Item, verdict: Verdict) -> Verdict:
    """Return the verdict as it is to be stored. Raise `UserError` if the step is at fault."""
    if not isinstance(verdict, Verdict) or not isinstance(verdict.reason, str):
        expected = "keep(), drop(REASON), review(REASON), rewrite(TEXTS), make(SAMPLES) or SKIP"
        raise _faulty_step(phase, item, f"got {quoted(verdict, 80)}. Return {expected}")
    if verdict.score is not None and not math.isfinite(verdict.score):
        return Verdict("review", f"the score is {verdict.score}")
    try:
        if verdict.samples:
            return verdict._replace(samples=[_validated_sample(item, sample) for sample in verdict.samples])
        if verdict.action == "rewrite":
            return _validated_rewrite(item, verdict)
        if verdict.all_changes:
            raise BadSample("a new sample must be returned as make([SAMPLE])")
    except BadSample as error:
        raise _faulty_step(phase, item, f"{error}. Correct the step") from None
    return verdict


def has_its_images(verdict: Verdict, part: Part) -> bool:
    """Return whether the images of a stored verdict are still there, and undamaged."""
    paths = [part.images_folder / name for name in (verdict.changes or {}).get("images", {}).values()]
    return all(path.is_file() and _file_name_for(path.read_bytes()) == path.name for path in paths)


def _validated_rewrite(item: Item, verdict: Verdict) -> Verdict:
    if verdict.texts == item.texts:
        verdict = verdict._replace(texts=None)
    if verdict.texts is None and not verdict.changes:
        return Verdict("keep", score=verdict.score)
    return _with_checked_changes(item, verdict)


def _validated_sample(item: Item, sample: Verdict) -> Verdict:
    is_failure = isinstance(sample, Verdict) and sample.action == "drop" and not sample.all_changes
    if is_failure:
        return sample
    if not isinstance(sample, Verdict) or sample.action not in ("keep", "drop", "review") or not sample.all_changes:
        raise BadSample(f"`make` takes a list of new_sample(...), each with some change, and got {quoted(sample, 80)}")
    if sample.score is not None and not math.isfinite(sample.score):
        sample = sample.held(f"the score is {sample.score}")._replace(score=None)
    sample = _with_checked_changes(item, sample)
    if reason := _why_unreadable(item, sample):
        return drop(f"training could not read the new sample: {reason}")
    return sample


def _why_unreadable(item: Item, sample: Verdict) -> str | None:
    """A model may write markup such as `<bbox>`, which asks for something when it stands in a row."""
    texts = [*(sample.texts or ()), *chain.from_iterable((sample.changes or {}).get("exchanges", ()))]
    if not any(map(_UNUSUAL_TAG.search, texts)):
        return None
    changed = item.changed_by(sample.all_changes or {}).sample
    fields = to_row(replace(changed, notes={}), lambda image: "image.png", lambda video: "video.mp4")
    try:
        parse_row(Row(fields), Source.model_construct(annotation=[]), root="/")
    except BadSample as error:
        return error.reason
    return None


def _with_checked_changes(item: Item, verdict: Verdict) -> Verdict:
    changes = Changes(**(verdict.changes or {}))
    if changes.get("exchanges"):
        changes["exchanges"] = _with_tags(item, changes["exchanges"])
    if "images" in changes:
        changes["images"] = {
            position: _store_image(item, position, image) for position, image in changes["images"].items()
        }
    if "fields" in changes:
        changes["fields"] = _checked_fields(changes["fields"])
    verdict = verdict._replace(changes=changes or None)
    if verdict.texts is None and "clip" not in changes:
        return verdict
    if verdict.texts == []:
        raise BadSample("a rewrite needs a text for at least one question and its answer")
    # Applying the changes checks their tags, and cuts off any turns after the last answer.
    applied_texts = item.changed_by(verdict.all_changes or {}).texts
    return verdict._replace(texts=applied_texts) if verdict.texts else verdict


def _with_tags(item: Item, exchanges: list[list[str]]) -> list[list[str]]:
    """Return the exchanges with a tag for each of the sample's pictures."""
    if not all(len(exchange) == 2 and all(isinstance(text, str) for text in exchange) for exchange in exchanges):
        raise BadSample(f"`exchanges` is {quoted(exchanges, 80)}, not a list of (question, answer)")
    if not all(answer.strip() for _, answer in exchanges):
        raise BadSample("a new sample has an empty answer")
    needed_tags = tags_of(item.sample)
    tags = [tag for question, _ in exchanges for tag in MEDIA_TAG.findall(question)]
    if tags == needed_tags:
        return exchanges
    if tags:
        raise BadSample("a new sample's questions must have a tag for each picture, in their order, or no tags")
    (first_question, first_answer), *others = exchanges
    return [["\n".join([*needed_tags, first_question]), first_answer], *others]


def _store_image(item: Item, position: str, image: Any) -> str:
    """Save a changed image without loss, and return its file's name."""
    if position not in map(str, range(len(item.sample.images))) or not isinstance(image, Image.Image):
        raise BadSample(f"`images` maps positions under {len(item.sample.images)} to PIL images")
    encoded = BytesIO()
    image.save(encoded, "PNG", compress_level=1)
    name = _file_name_for(encoded.getvalue())
    with atomic_file(item.part.images_folder / name) as file:
        file.write(encoded.getvalue())
    return name


def _file_name_for(png: bytes) -> str:
    return f"{hashlib.sha256(png).hexdigest()[:32]}.png"


def _checked_fields(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields as they will be read back from the store."""
    try:
        fields = json.loads(json.dumps(fields, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise BadSample(f"`fields` must be JSON: {error}") from None
    for key in fields:
        if name_of(key) in known_keys():
            raise BadSample(f"`fields` has `{key}`, which training would read as part of the sample")
    return fields


def _faulty_step(phase: StepPhase, item: Item, problem: str) -> UserError:
    return UserError(f"step `{phase.name}`, at {item.part.describe_row(item.row_index)}: {problem}.")
