"""Compares a sample with the earlier ones that its hashes resemble."""

from collections.abc import Mapping
from dataclasses import dataclass

from internvl_train.curate.duplicates.pictures import is_same_picture
from internvl_train.curate.duplicates.step import Duplicates
from internvl_train.curate.duplicates.texts import Wording, similarity
from internvl_train.curate.item import Item
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.step import KEEP, Verdict, drop


@dataclass(frozen=True)
class Confirmer:
    step: Duplicates
    # By their keys.
    parts: Mapping[str, Part]

    def __call__(self, items: list[Item]) -> list[Verdict]:
        return list(map(self._examine, items))

    def _examine(self, item: Item) -> Verdict:
        wording = None
        for key, place, is_exact, texts in item.given:
            part = self.parts[key]
            if is_exact:
                return drop(f"the same as {part.named(place)}", 1)._replace(note={"is_copy": True})
            other, wording = Item(part, place, part.fetch(place), texts), wording or Wording.of(item)
            other_wording = Wording.of(other)
            score = similarity(wording, other_wording, item.has_media)
            if (
                score >= self.step.text_similarity
                and self._has_same_pictures(item, other)
                and (wording == other_wording or self._has_same_meaning(item, other))
            ):
                note = {"is_copy": True, "other": [key, place, texts]}
                return drop(f"nearly the same as {part.named(place)}", score)._replace(note=note)
        return KEEP

    def _has_same_pictures(self, item: Item, other: Item) -> bool:
        if not item.has_media:
            return True
        ones, others = item.pictures(), other.pictures()
        for one in ones:
            if (another := next(others, None)) is None:
                return False
            if not self.step.image_model:
                if not is_same_picture(one, another):
                    return False
                continue
            from internvl_train.curate.models.encoders import picture_similarity

            if picture_similarity(self.step.image_model, one, another) < self.step.embedding_similarity:
                return False
        return next(others, None) is None

    def _has_same_meaning(self, item: Item, other: Item) -> bool:
        if not self.step.text_model:
            return True
        from internvl_train.curate.models.encoders import text_similarity

        pairs = zip(item.texts, other.texts, strict=True)
        model, least = self.step.text_model, self.step.embedding_similarity
        return all(one == another or text_similarity(model, one, another) >= least for one, another in pairs)
