"""The step that reads the text in each image with RapidOCR."""

import hashlib
import re
from functools import cache
from importlib.metadata import version
from typing import Any, ClassVar, Self

import numpy as np
from PIL import Image
from pydantic import model_validator

from internvl_train.config.field_types import Count, PositiveCount
from internvl_train.curate.changes import MEDIA_TAG, without_tags
from internvl_train.curate.item import Item
from internvl_train.curate.step import Share, Step
from internvl_train.curate.synthesis.annotations import OCR_FIELD, OCR_HEADING, in_thousandths
from internvl_train.curate.verdicts import SKIP, Verdict, keep, rewrite
from internvl_train.distributed.ranks import ranks_on_this_node
from internvl_train.distributed.workers import available_cores
from internvl_train.extras import require_extra
from internvl_train.wording import counted

_BATCH_SIZE = 16
# RapidOCR fails on a picture whose short side it would scale down to nothing.
_MAX_ASPECT_RATIO = 50


class Ocr(Step):
    """Adds the field `ocr` to each row with images, and puts the text before the question in a share of them."""

    share: Share = 0.5
    # A line that the engine is less sure of is left out.
    min_confidence: Share = 0.5
    # A question gets only the first lines, up to this length. The field has all.
    max_characters: PositiveCount = 2000
    seed: Count = 0

    SETTINGS_OUTSIDE_KEY: ClassVar[set[str]] = Step.SETTINGS_OUTSIDE_KEY | {"share"}
    NEEDS_TEXT: ClassVar[bool] = False

    @model_validator(mode="after")
    def _require_engine(self) -> Self:
        require_extra("synthesis", "The step `ocr`")
        return self

    def batch(self) -> int:
        return _BATCH_SIZE

    def inputs(self) -> Any:
        return _engine_name()

    def examine_all(self, items: list[Item]) -> list[Verdict]:
        # Neighbouring rows often ask about one image.
        lines_by_pixels: dict[bytes, list[dict[str, Any]]] = {}
        return [self._examine(item, lines_by_pixels) if item.sample.images else SKIP for item in items]

    def _examine(self, item: Item, lines_by_pixels: dict[bytes, list[dict[str, Any]]]) -> Verdict:
        """Keep the sample as it is, with all that `decide` needs as the verdict's note."""
        lines = []
        for position, image in enumerate(item.images()):
            digest = hashlib.sha256(repr(image.size).encode() + image.tobytes()).digest()
            if digest not in lines_by_pixels:
                lines_by_pixels[digest] = read_lines(image, self.min_confidence)
            lines += [{"image": position, **line} for line in lines_by_pixels[digest]]
        note = {"lines": lines, "texts": self._texts_with(lines, item), "draw": item.random(self.seed).random()}
        return keep(len(lines))._replace(note=note)

    def decide(self, verdict: Verdict) -> Verdict:
        if not verdict.note or not verdict.note["lines"]:
            return verdict
        lines = verdict.note["lines"]
        texts = verdict.note["texts"] if verdict.note["draw"] < self.share else None
        reason = counted(len(lines), "line") + (", put before the question" if texts else "")
        return rewrite(texts, reason, verdict.score, fields={OCR_FIELD: lines}, model=_engine_name())

    def _texts_with(self, lines: list[dict[str, Any]], item: Item) -> list[str] | None:
        """Return the sample's texts with each image's lines after its tag, if it is a chat that lacks them."""
        if not lines or not item.has_text or item.sample.is_document or OCR_HEADING in "".join(item.texts):
            return None
        texts = []
        first_position = 0
        for turn in item.sample.all_turns:
            stop = first_position + sum(part in item.sample.images for part in turn.parts)
            of_turn = [self._line_for(lines, position) for position in range(first_position, stop)]
            first_position = stop
            if turn.role == "user" and any(of_turn):
                texts.append(_before_question("\n".join(of_turn), turn.text))
            else:
                texts.append(turn.text)
        return texts if texts != item.texts else None

    def _line_for(self, lines: list[dict[str, Any]], position: int) -> str:
        text = " | ".join(without_tags(line["text"]) for line in lines if line["image"] == position)
        # A page may show markup such as `<bbox>`, which in a row would ask for something.
        text = re.sub(r"<(?=\S)", "< ", text)
        if len(text) > self.max_characters:
            text = text[: self.max_characters].rsplit(" | ", 1)[0]
        return f"{OCR_HEADING}{text}" if text else ""


def _before_question(lines: str, turn_text: str) -> str:
    """Put the lines after the tags that open a turn, and before its words."""
    start = 0
    while tag := MEDIA_TAG.match(turn_text, len(turn_text) - len(turn_text[start:].lstrip())):
        start = tag.end()
    return "\n".join(filter(None, [turn_text[:start], *lines.split("\n"), turn_text[start:].lstrip()]))


def read_lines(image: Image.Image, min_confidence: float) -> list[dict[str, Any]]:
    """Return each line's `text`, its `box` in thousandths of the image, and its `confidence`, from top to bottom."""
    shortest_side = max(image.size) // _MAX_ASPECT_RATIO
    padded = image
    if min(image.size) < shortest_side:
        padded = Image.new("RGB", (max(image.width, shortest_side), max(image.height, shortest_side)), "white")
        padded.paste(image)
    result = _engine()(padded, text_score=min_confidence)
    if not getattr(result, "txts", None) or getattr(result, "boxes", None) is None:
        return []
    lines = []
    for corners, text, confidence in zip(result.boxes, result.txts, result.scores, strict=True):
        fractions = np.asarray(corners) / image.size  # [4 corners, 2]
        box = in_thousandths([*fractions.min(0), *fractions.max(0)])
        lines.append({"text": text, "box": box, "confidence": round(float(confidence), 3)})
    return lines


@cache
def _engine_name() -> str:
    return f"RapidOCR {version('rapidocr')}"


@cache
def _engine() -> Any:
    from rapidocr import RapidOCR

    threads = available_cores(ranks_on_this_node())
    return RapidOCR(params={"Global.log_level": "error", "EngineConfig.onnxruntime.intra_op_num_threads": threads})
