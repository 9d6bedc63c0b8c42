"""When two samples say the same."""

import hashlib
import zlib
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from internvl_train.curate.item import Item
from internvl_train.curate.words import words_of

SKETCH_BYTES = 32
# "Yes" is the answer to many questions, so a shorter answer is no sign that two similar questions are one.
LONG_ANSWER_WORDS = 20
_SHINGLE_WORDS = 3
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Wording:
    # Who speaks, and where the pictures are.
    shape: str
    # All that the model is given, and all that it learns.
    prompts: list[str]
    answers: list[str]

    @classmethod
    def of(cls, item: Item) -> "Wording":
        turns = item.sample.turns
        prompts = [part for turn in turns if not turn.supervised for part in turn.parts if isinstance(part, str)]
        shape = [(turn.role, turn.supervised, sum(not isinstance(part, str) for part in turn.parts)) for turn in turns]
        prompt = " ".join([item.sample.system_prompt or "", *prompts])
        return cls(str(shape), words_of(prompt), words_of(" ¶ ".join(item.answers)))

    def digest(self) -> bytes:
        text = "\n".join([self.shape, " ".join(self.prompts), " ".join(self.answers)])
        return hashlib.sha256(text.encode(errors="surrogatepass")).digest()

    def sketch(self) -> bytes:
        """Two sketches agree in about the share of bytes that their texts' similarity says."""
        if len(self.answers) < LONG_ANSWER_WORDS:
            return self.digest()
        # Each half on its own, so that neither a long shared prompt nor a stock answer decides the whole.
        return np.stack([_min_hash(self.answers), _min_hash(self.prompts)], axis=1).astype(np.uint8).tobytes()


def similarity(one: Wording, other: Wording, has_media: bool) -> float:
    if one == other:
        return 1
    if one.shape != other.shape or min(len(one.answers), len(other.answers)) < LONG_ANSWER_WORDS:
        return 0
    if one.prompts != other.prompts:
        # Another question on the same picture, or the same problem with other numbers, is another sample.
        if has_media or _numbers(one.prompts) != _numbers(other.prompts):
            return 0
        # So is one where a word, such as `ascending`, has changed and the answer with it.
        shorter, longer = sorted((" ".join(one.prompts), " ".join(other.prompts)), key=len)
        if one.answers != other.answers and shorter not in longer:
            return 0
    return min(_jaccard(one.prompts, other.prompts), _jaccard(one.answers, other.answers))


def shingles(words: list[str], length: int) -> NDArray[np.uint64]:
    """A hash of each run of that many words, or of all of them if there are fewer."""
    codes = np.array([zlib.crc32(word.encode(errors="surrogatepass")) for word in words], np.uint64)
    count = max(1, len(words) - length + 1)
    hashes = np.zeros(count, np.uint64)
    for start in range(min(length, len(words))):
        hashes = (hashes + codes[start : start + count]) * _MULTIPLIER
    return hashes


def _numbers(words: list[str]) -> list[str]:
    return [word for word in words if any(map(str.isdigit, word))]


def _jaccard(one: list[str], other: list[str]) -> float:
    first, second = (set(shingles(words, _SHINGLE_WORDS).tolist()) for words in (one, other))
    return len(first & second) / len(first | second)


@cache
def _hasher() -> Any:
    from datasketch import MinHash

    return MinHash(SKETCH_BYTES // 2, hashfunc=int)


def _min_hash(words: list[str]) -> NDArray[Any]:
    hasher = _hasher()
    hasher.clear()
    hasher.update_batch((shingles(words, _SHINGLE_WORDS) >> np.uint64(32)).tolist())
    return np.asarray(hasher.digest())
