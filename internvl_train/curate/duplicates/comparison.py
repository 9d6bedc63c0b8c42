"""Compares a sample with its candidates, the earlier samples whose fingerprints resemble its own."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest

from PIL import Image

from internvl_train.curate.duplicates.candidates import Candidate, Relation
from internvl_train.curate.duplicates.pictures import is_same_picture
from internvl_train.curate.duplicates.step import Duplicates
from internvl_train.curate.duplicates.texts import NormalizedText, word_similarity
from internvl_train.curate.item import Item
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.verdicts import KEEP, Verdict, drop, review


@dataclass(frozen=True)
class CopyFinder:
    """Drops each sample that is a copy, and holds one that is contradicted. A verdict's note is for the review page."""

    step: Duplicates
    parts_by_key: Mapping[str, Part]

    def __call__(self, items: list[Item]) -> list[Verdict]:
        return [self._examine(item) for item in items]

    def _examine(self, item: Item) -> Verdict:
        text = None  # An exact copy needs none.
        for candidate in map(Candidate._make, item.context):
            part = self.parts_by_key[candidate.part_key]
            row_index = candidate.row_index
            if candidate.relation == Relation.EXACT_COPY:
                return drop(f"the same as {part.describe_row(row_index, candidate.is_made)}", 1)._replace(
                    note={"is_copy": True}
                )
            other = [candidate.part_key, row_index, candidate.changes]
            if candidate.relation == Relation.CONTRADICTION:
                reason = f"its answer contradicts that of {part.describe_row(row_index, candidate.is_made)}"
                return review(reason)._replace(note={"other": other})

            earlier = Item(part, row_index, part.fetch(row_index), candidate.changes)
            text = text or NormalizedText.of(item)
            earlier_text = NormalizedText.of(earlier)
            similarity = word_similarity(text, earlier_text, item.has_media)
            if (
                similarity >= self.step.text_similarity
                and self._have_same_pictures(item, earlier)
                and (text == earlier_text or self._have_same_meaning(item, earlier))
            ):
                note = {"is_copy": True, "other": other}
                return drop(
                    f"nearly the same as {part.describe_row(row_index, candidate.is_made)}", similarity
                )._replace(note=note)
        return KEEP

    def _have_same_pictures(self, item: Item, earlier: Item) -> bool:
        if not item.has_media:
            return True
        for picture, earlier_picture in zip_longest(item.pictures(), earlier.pictures()):
            if picture is None or earlier_picture is None or self._pictures_differ(picture, earlier_picture):
                return False
        return True

    def _pictures_differ(self, first: Image.Image, second: Image.Image) -> bool:
        if not self.step.image_model:
            return not is_same_picture(first, second)
        from internvl_train.curate.models.encoders import picture_similarity

        return picture_similarity(self.step.image_model, first, second) < self.step.embedding_similarity

    def _have_same_meaning(self, item: Item, earlier: Item) -> bool:
        """Return whether the step's text model, if it has one, agrees on every turn that differs."""
        model_name = self.step.text_model
        if not model_name:
            return True
        from internvl_train.curate.models.encoders import text_similarity

        return all(
            text == earlier_text or text_similarity(model_name, text, earlier_text) >= self.step.embedding_similarity
            for text, earlier_text in zip(item.texts, earlier.texts, strict=True)
        )
