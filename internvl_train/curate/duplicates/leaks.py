"""Finds training samples that show a test set's pictures or ask its questions, whatever they answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from internvl_train.curate.duplicates.leak_index import (
    NO_PICTURE,
    hash_question,
    load_leak_index,
    phash_keys,
    questions_of,
    shingle_keys,
    whole_question_keys,
)
from internvl_train.curate.duplicates.pictures import MAX_PHASH_DISTANCE, is_same_picture
from internvl_train.curate.duplicates.questions import Likeness, likeness, question_words
from internvl_train.curate.image_statistics import PHASH_BITS
from internvl_train.curate.item import Item
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.verdicts import KEEP, Verdict, drop

# A text is compared with a test question if it contains this share of that question's shingles.
_MIN_SHARE_OF_SHINGLES = 0.6
_MAX_PICTURES_TO_COMPARE = 4


@dataclass(frozen=True)
class LeakFinder:
    """Drops each sample that has a target of the leak index. The verdict's note is for the review page."""

    index_folder: Path
    test_parts: Sequence[Part]
    # Whether a test picture leaks only together with its question.
    needs_question: bool

    def __call__(self, items: list[Item]) -> list[Verdict]:
        return list(map(self._examine, items))

    def _examine(self, item: Item) -> Verdict:
        # A test sample is no less of a leak once it is translated or blurred.
        for version in item.with_original():
            if verdict := self._picture_leak(version) or self._question_leak(version):
                return verdict
        return KEEP

    def _question_leak(self, item: Item) -> Verdict | None:
        index = load_leak_index(self.index_folder)
        doubt = None
        for text in questions_of(item):
            words = question_words(text)
            # "What is this?" beside a picture is not the test's question.
            if not item.has_media:
                same_questions = index.look_up(whole_question_keys(np.array([hash_question(words)], np.uint64)))
                if len(same_questions):
                    return self.drop_as_leak("the question", index.targets[same_questions[0]], 1)

            hits, shared_shingles = np.unique(index.look_up(shingle_keys(words)), return_counts=True)
            is_question = index.targets["picture"][hits] == NO_PICTURE
            shares = np.where(is_question, shared_shingles / index.key_counts[hits].clip(min=1), 0)
            for hit, share in zip(hits, shares, strict=True):
                if share < _MIN_SHARE_OF_SHINGLES:
                    continue
                target = index.targets[hit]
                found = likeness(self._words_of(target), words)
                if found is Likeness.SAME:
                    return self.drop_as_leak("the question", target, share)
                if found is Likeness.UNCLEAR:
                    doubt = self.drop_as_leak("nearly the question", target, share)._replace(action="review")
        return doubt

    def _words_of(self, target: np.void) -> list[str]:
        """Return the words of a target's question."""
        all_words = map(question_words, questions_of(self._item_of(target)))
        return next(words for words in all_words if hash_question(words) == target["question"])

    def _picture_leak(self, item: Item) -> Verdict | None:
        for picture_index, statistics in enumerate(item.picture_statistics):
            targets = self._picture_targets(item, statistics.phash)
            identical = targets[targets["digest"] == np.array(statistics.digest, "S32")]
            if len(identical):
                return self.drop_as_leak("a picture", identical[0], 1)

            nearest = _nearest_pictures(targets, statistics.phash)
            if not nearest:
                continue
            picture = _decode_picture(item, picture_index)
            for target, distance in nearest:
                if is_same_picture(picture, self.picture_of(target)):
                    return self.drop_as_leak("a picture", target, 1 - distance / PHASH_BITS)
        return None

    def _picture_targets(self, item: Item, phash: bytes) -> NDArray[Any]:
        """Return the test pictures that share a band with `phash` and, where that is needed, a question with `item`."""
        index = load_leak_index(self.index_folder)
        targets = index.targets[np.unique(index.look_up(phash_keys(phash)))]
        targets = targets[targets["picture"] != NO_PICTURE]
        return self.with_needed_question(targets, item)

    def with_needed_question(self, targets: NDArray[Any], item: Item) -> NDArray[Any]:
        """Return the targets that the sample would leak by showing their pictures."""
        if not self.needs_question:
            return targets
        hashes = np.array([hash_question(question_words(question)) for question in item.questions], np.uint64)
        return targets[np.isin(targets["question"], hashes)]

    def picture_of(self, target: np.void) -> Image.Image:
        return _decode_picture(self._item_of(target), target["picture"])

    def _locate(self, target: np.void) -> tuple[Part, int]:
        """Return the part that a target is from, and its row's index there."""
        return self.test_parts[target["part"]], int(target["place"])

    def _item_of(self, target: np.void) -> Item:
        part, row_index = self._locate(target)
        return Item(part, row_index, part.fetch(row_index))

    def drop_as_leak(self, leaked: str, target: np.void, score: float) -> Verdict:
        part, row_index = self._locate(target)
        verdict = drop(f"it has {leaked} of the test set's {part.describe_row(row_index)}", score)
        changes = None  # No step changes a test set.
        return verdict._replace(note={"other": [part.key, row_index, changes]})


def _nearest_pictures(targets: NDArray[Any], phash: bytes) -> list[tuple[np.void, int]]:
    """Return the few targets whose pHash is close to `phash`, each with its distance in bits, the nearest first."""
    # A test picture with many questions has many targets, and is compared only once.
    _, first_of_each_picture = np.unique(targets["digest"], return_index=True)
    targets = targets[np.sort(first_of_each_picture)]
    distances = np.bitwise_count(targets["sketch"] ^ np.frombuffer(phash, np.uint8)).sum(1)
    nearest = np.argsort(distances, kind="stable")[:_MAX_PICTURES_TO_COMPARE]
    return [(targets[index], int(distances[index])) for index in nearest if distances[index] <= MAX_PHASH_DISTANCE]


def _decode_picture(item: Item, picture_index: int) -> Image.Image:
    return next(islice(item.pictures(), picture_index, None))
