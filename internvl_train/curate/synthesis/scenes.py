"""Writes out what is known of an image for a model that is to ask about it, and checks the boxes in its reply."""

import hashlib
import re
from dataclasses import dataclass

from internvl_train.curate.item import Item
from internvl_train.curate.models.request import Request, to_jpeg
from internvl_train.curate.synthesis.annotations import (
    Box,
    box_tags,
    caption_of,
    group_boxes,
    in_thousandths,
    label_of,
    objects_of,
    ocr_lines_of,
)
from internvl_train.data.media.images import content_of
from internvl_train.distributed.workers import map_in_threads
from internvl_train.wording import shortened

_MAX_CAPTION_CHARACTERS = 4000
_MAX_OCR_LINES = 100
_ABOUT_BOXES = "A box is [left, top, right, bottom], from 0 to 1000."

_NUMBER = r"-?\d+(?:\.\d+)?"
_FOUR_NUMBERS = rf"({_NUMBER}), *({_NUMBER})(?:, *|[)\]](?:,| to| and|-)? *[(\[])({_NUMBER}), *({_NUMBER})"
_ONE_BOX = rf"[(\[] *{_FOUR_NUMBERS} *[)\]]"
_BOX = re.compile(_ONE_BOX)
# Boxes that follow one another become one list, whatever brackets and tags the model has put around them.
_LIST_OF_BOXES = re.compile(rf"(?:<box>)?(?:\[{_ONE_BOX}(?:, *{_ONE_BOX})*\]|{_ONE_BOX}(?:, *{_ONE_BOX})*)(?:</box>)?")
# What is left of this kind, once the boxes are taken out, is a box that is malformed.
_OTHER_COORDINATES = re.compile(rf"</?box>|\[ *{_NUMBER}(?:, *{_NUMBER})+ *\]?|{_NUMBER}(?:, +{_NUMBER}){{3}}")


@dataclass(frozen=True)
class Scene:
    # This is the same for all rows with the same image file.
    digest: bytes
    notes: str
    boxes: frozenset[Box]
    jpeg: bytes | None

    @property
    def is_empty(self) -> bool:
        return not self.notes and not self.jpeg

    def request(self, instruction: str, seed: int = 0) -> Request:
        prompt = f"Notes on an image:\n{self.notes}\n\n{instruction}" if self.notes else instruction
        return Request(prompt, [self.jpeg] if self.jpeg else [], seed)

    def foreign_box(self, text: str) -> str | None:
        """Return the first box in the text that is not one of the scene's."""
        for match in _BOX.finditer(text):
            if tuple(map(float, match.groups())) not in self.boxes:
                return match[0]
        others = _OTHER_COORDINATES.findall(_LIST_OF_BOXES.sub("", text))
        # The picture's own text may have such numbers.
        return next((other for other in others if other not in _BOX.sub("", self.notes)), None)

    def with_box_tags(self, text: str) -> str:
        """Return the text with the scene's boxes in InternVL's form."""

        def tagged(match: re.Match[str]) -> str:
            if self.foreign_box(match[0]):
                return match[0]
            return box_tags([tuple(int(float(number)) for number in box) for box in _BOX.findall(match[0])])

        return _LIST_OF_BOXES.sub(tagged, text)


def describe_scenes(items: list[Item], shows_image: bool, detector: str | None, min_score: float) -> list[Scene]:
    """Return a scene for each sample, which has one image."""
    objects_by_item = [objects_of(item).boxes_by_name for item in items]
    if detector:
        from internvl_train.curate.models.encoders import detect_objects

        for index, item in enumerate(items):
            if not objects_by_item[index]:
                found = detect_objects(detector, next(item.images()), min_score)
                objects_by_item[index] = group_boxes((name, in_thousandths(box)) for name, box in found)
    return map_in_threads(lambda index: _scene_of(items[index], objects_by_item[index], shows_image), range(len(items)))


def _scene_of(item: Item, boxes_by_name: dict[str, list[Box]], shows_image: bool) -> Scene:
    lines = []
    if label := label_of(item, "label"):
        lines.append(f"It shows: {label}")
    if caption := caption_of(item):
        lines.append(f"Caption: {shortened(caption, _MAX_CAPTION_CHARACTERS)}")
    boxes = set()
    for name, boxes_of_name in boxes_by_name.items():
        lines += [f"Object: {name} at {list(box)}" for box in boxes_of_name]
        boxes.update(boxes_of_name)
    for line in ocr_lines_of(item)[:_MAX_OCR_LINES]:
        box = line.get("box")
        has_box = isinstance(box, list) and len(box) == 4 and all(type(number) is int for number in box)
        lines.append(f'Text: "{line["text"]}"' + (f" at {box}" if has_box else ""))
        if has_box:
            boxes.add(tuple(line["box"]))
    if boxes:
        lines.append(_ABOUT_BOXES)
    digest = hashlib.sha256(content_of(item.sample.images[0])).digest()
    return Scene(digest, "\n".join(lines), frozenset(boxes), to_jpeg(next(item.images())) if shows_image else None)
