"""Finds training samples that show a test set's pictures or ask its questions, whatever they answer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from internvl_train.curate.duplicates.pictures import MOST_DIFFERING_BITS, is_same_picture
from internvl_train.curate.duplicates.texts import shingles
from internvl_train.curate.image_statistics import BLANK_CONTRAST, Glance
from internvl_train.curate.item import Item
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.curate.step import KEEP, Verdict, drop
from internvl_train.curate.words import word_count, words_of
from internvl_train.data.sources.containers import Row
from internvl_train.errors import BadSample, UserError
from internvl_train.io.atomic import build_once

_RUN_WORDS = 8
# A shorter question, such as "Which of the following statements is not true?", is anyone's.
_OWN_WORDS = 12
# A run of words in more test questions than this is their template.
_MOST_QUESTIONS_OF_A_RUN = 3
_SHARE_OF_A_QUESTION = 0.6
_PICTURES_TO_COMPARE = 4

# A question of a test sample without pictures, or one picture of a test sample.
_TARGET = np.dtype(
    [
        ("part", "<i4"),
        ("place", "<i4"),
        ("picture", "<i4"),
        ("question", "<u8"),
        ("sketch", "u1", 32),
        ("digest", "S32"),
    ]
)
Keys = NDArray[np.uint64]


def _words(text: str) -> list[str]:
    return words_of(re.sub(r"[$*`#]|\\[()\[\]]", "", text))


def _whole(words: list[str]) -> int:
    return int(shingles(words, len(words))[0])


def _bands(glance: Glance) -> Keys:
    """Each 16 bits of the sketch with their place. A copy nearly always has one of them unchanged."""
    sketch = np.frombuffer(glance.sketch, np.uint8).astype(np.uint64)
    return np.arange(32, dtype=np.uint64) << np.uint64(16) | sketch << np.uint64(8) | np.roll(sketch, 1)


def build_index(parts: Sequence[Part], folder: Path, workers: PartWorkers) -> None:
    if not workers.distributed.on_main(folder.exists):
        found = workers.map("Reading test sets", _targets_of, parts)
        workers.distributed.on_main(partial(build_once, folder, partial(_write_index, found)))


def _targets_of(part: Part) -> list[tuple[tuple[Any, ...], Keys]]:
    bad, targets = part.bad_rows(), []
    for place, record in enumerate(part.scan()):
        if record is None or place in bad or not isinstance(record.row, Row):
            continue
        item = Item(part, place, record.row)
        question = [*item.questions, *item.answers, ""][0]
        words = _words(question)
        try:
            glances = item.glances
        except BadSample as error:
            raise UserError(f"test set, {part.named(place)}: {error}. Mend or remove the row.") from None
        for number, glance in enumerate(glances):
            if glance.contrast > BLANK_CONTRAST:
                targets.append(((place, number, _whole(words), list(glance.sketch), glance.digest), _bands(glance)))
        if words and not glances:
            runs = (
                np.unique(shingles(words, _RUN_WORDS)) if word_count(question) >= _OWN_WORDS else np.empty(0, np.uint64)
            )
            targets.append(((place, -1, _whole(words), [0] * 32, b""), runs))
    return targets


def _write_index(found: list[list[tuple[tuple[Any, ...], Keys]]], folder: Path) -> None:
    distinct: dict[tuple[int, bytes], tuple[tuple[Any, ...], Keys]] = {}
    for number, own in enumerate(found):
        for target, keys in own:
            distinct.setdefault((target[2], target[4]), ((number, *target), keys))
    targets = np.array([target for target, _ in distinct.values()], _TARGET)
    keys = np.concatenate([np.empty(0, np.uint64), *(own for _, own in distinct.values())])
    owners = np.repeat(np.arange(len(targets)), [len(own) for _, own in distinct.values()])
    _, group, counts = np.unique(keys, return_inverse=True, return_counts=True)
    tells = (counts[group] <= _MOST_QUESTIONS_OF_A_RUN) | (targets["picture"][owners] >= 0)
    runs = np.bincount(owners[tells], minlength=len(targets))
    questions = np.flatnonzero(targets["picture"] < 0)
    # Whole questions have keys of their own, which no template can take away.
    keys = np.concatenate([keys[tells], ~targets["question"][questions]])
    owners, order = np.concatenate([owners[tells], questions]), np.argsort(keys, kind="stable")
    for name, array in {"targets": targets, "runs": runs, "keys": keys[order], "owners": owners[order]}.items():
        np.save(folder / f"{name}.npy", array)


@lru_cache(4)
def _index(folder: Path) -> Mapping[str, NDArray[Any]]:
    return {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in folder.glob("*.npy")}


@dataclass(frozen=True)
class LeakFinder:
    folder: Path
    parts: Sequence[Part]
    needs_question: bool

    def __call__(self, items: list[Item]) -> list[Verdict]:
        return [self._by_picture(item) or self._by_question(item) or KEEP for item in items]

    def _owners(self, keys: Keys) -> NDArray[np.int64]:
        index = _index(self.folder)
        starts, stops = (np.searchsorted(index["keys"], keys, side) for side in ("left", "right"))
        hits = [index["owners"][starts[at] : stops[at]] for at in np.flatnonzero(stops > starts)]
        return np.concatenate([np.empty(0, np.int64), *hits])

    def _leak(self, what: str, target: Any, score: float) -> Verdict:
        part, place = self.parts[target["part"]], int(target["place"])
        return drop(f"it has {what} of the test set's {part.named(place)}", score)._replace(
            note={"other": [part.key, place, None]}
        )

    def _by_question(self, item: Item) -> Verdict | None:
        index = _index(self.folder)
        for text in item.answers if item.sample.is_document else item.questions:
            words, opening = _words(text), _words(re.split("[?？\n]", text, maxsplit=1)[0])
            # "What is this?" beside a picture is not the test's question.
            if not item.has_media and len(same := self._owners(~np.array([_whole(words), _whole(opening)], np.uint64))):
                return self._leak("the question", index["targets"][same[0]], 1)
            owners, counts = np.unique(self._owners(np.unique(shingles(words, _RUN_WORDS))), return_counts=True)
            shares = counts / index["runs"][owners].clip(1) * (index["targets"]["picture"][owners] < 0)
            if shares.max(initial=0) >= _SHARE_OF_A_QUESTION:
                return self._leak("the question", index["targets"][owners[shares.argmax()]], shares.max())
        return None

    def _by_picture(self, item: Item) -> Verdict | None:
        for number, glance in enumerate(item.glances):
            targets = _index(self.folder)["targets"][np.unique(self._owners(_bands(glance)))]
            targets = targets[targets["picture"] >= 0]
            if self.needs_question:
                asked = np.array([_whole(_words(question)) for question in item.questions], np.uint64)
                targets = targets[np.isin(targets["question"], asked)]
            if len(same := targets[targets["digest"] == np.array(glance.digest, "S32")]):
                return self._leak("a picture", same[0], 1)
            # A picture with many questions takes one turn.
            targets = targets[np.sort(np.unique(targets["digest"], return_index=True)[1])]
            bits = np.bitwise_count(targets["sketch"] ^ np.frombuffer(glance.sketch, np.uint8)).sum(1)
            nearest = [
                at for at in np.argsort(bits, kind="stable")[:_PICTURES_TO_COMPARE] if bits[at] <= MOST_DIFFERING_BITS
            ]
            own = next(islice(item.pictures(), number, None)) if nearest else None
            for at in nearest:
                part, place = self.parts[targets[at]["part"]], int(targets[at]["place"])
                other = next(islice(Item(part, place, part.fetch(place)).pictures(), targets[at]["picture"], None))
                if own and is_same_picture(own, other):
                    return self._leak("a picture", targets[at], 1 - bits[at] / 256)
        return None
