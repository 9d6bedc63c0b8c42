"""Hashes a sample's text, and measures how similar the texts of two samples are."""

import hashlib
import zlib
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from internvl_train.curate.item import Item
from internvl_train.curate.words import normalized_words

SIGNATURE_BYTES = 32
# "Yes" is the answer to many questions, so a shorter answer is no sign that two similar questions are one.
_MIN_LONG_ANSWER_WORDS = 20
_SHINGLE_WORDS = 3
# This is 2**64 over the golden ratio, the usual multiplier for hashing. It mixes the high bits best.
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class NormalizedText:
    """A sample's words, without case, spacing or the punctuation of sentences."""

    # For each turn: who speaks, whether it is learned, and how many images and videos it has. Then any rejected answer.
    structure: str
    # All that the model is given.
    prompt_words: list[str]
    # All that the model learns.
    answer_words: list[str]

    @classmethod
    def of(cls, item: Item) -> Self:
        prompts = [item.sample.system_prompt or "", *item.sample.tools]
        structure = []
        for turn in item.sample.turns:
            texts = [piece for piece in turn.parts if isinstance(piece, str)]
            media_count = len(turn.parts) - len(texts)
            structure.append((turn.role, turn.supervised, media_count))
            if not turn.supervised:
                prompts += texts
        # Pairs often share a question and a chosen answer, so only those with one rejected answer can be copies.
        rejected = item.sample.rejected
        return cls(
            structure=f"{structure} {normalized_words(rejected.text)}" if rejected else str(structure),
            prompt_words=normalized_words(" ".join(prompts)),
            answer_words=normalized_words(" ¶ ".join(item.answers)),
        )

    @property
    def has_long_answer(self) -> bool:
        return len(self.answer_words) >= _MIN_LONG_ANSWER_WORDS

    def digest(self) -> bytes:
        text = "\n".join([self.structure, " ".join(self.prompt_words), " ".join(self.answer_words)])
        return hashlib.sha256(text.encode(errors="surrogatepass")).digest()

    def signature(self) -> bytes:
        """Return a MinHash signature. Two agree in about the share of bytes that their texts' similarity says.

        The even bytes are the answers' and the odd ones the prompts', so that neither a long shared prompt nor a stock
        answer decides the whole. A text with a short answer matches only its equal, so its digest serves.
        """
        if not self.has_long_answer:
            return self.digest()
        interleaved = np.stack([_min_hash(self.answer_words), _min_hash(self.prompt_words)], axis=1)
        return interleaved.astype(np.uint8).tobytes()


def word_similarity(first: NormalizedText, second: NormalizedText, has_media: bool) -> float:
    """Return the lower of the prompts' and the answers' Jaccard similarity, or 0 for texts that cannot be copies."""
    if first == second:
        return 1
    if first.structure != second.structure or not (first.has_long_answer and second.has_long_answer):
        return 0
    if first.prompt_words != second.prompt_words:
        # Another question on the same picture, or the same problem with other numbers, is another sample.
        if has_media or _numbers(first.prompt_words) != _numbers(second.prompt_words):
            return 0
        # So is one where a word, such as `ascending`, has changed and the answer with it.
        shorter, longer = sorted((" ".join(first.prompt_words), " ".join(second.prompt_words)), key=len)
        if first.answer_words != second.answer_words and shorter not in longer:
            return 0
    return min(_jaccard(first.prompt_words, second.prompt_words), _jaccard(first.answer_words, second.answer_words))


def shingle_hashes(words: list[str], length: int) -> NDArray[np.uint64]:
    """Return a hash of each shingle, which is a run of `length` words. Fewer words than that make one shingle."""
    word_hashes = np.array([zlib.crc32(word.encode(errors="surrogatepass")) for word in words], np.uint64)
    shingle_count = max(1, len(words) - length + 1)
    hashes = np.zeros(shingle_count, np.uint64)
    for offset in range(min(length, len(words))):
        hashes = (hashes + word_hashes[offset : offset + shingle_count]) * _HASH_MULTIPLIER
    return hashes


def _numbers(words: list[str]) -> list[str]:
    return [word for word in words if any(map(str.isdigit, word))]


def _jaccard(first_words: list[str], second_words: list[str]) -> float:
    first = set(shingle_hashes(first_words, _SHINGLE_WORDS).tolist())
    second = set(shingle_hashes(second_words, _SHINGLE_WORDS).tolist())
    return len(first & second) / len(first | second)


@cache
def _min_hasher() -> Any:
    """Return this process's one `MinHash`, which is costly to make. What it is given has been hashed already."""
    from datasketch import MinHash

    return MinHash(SIGNATURE_BYTES // 2, hashfunc=int)


def _min_hash(words: list[str]) -> NDArray[Any]:
    hasher = _min_hasher()
    hasher.clear()
    # `MinHash` takes hashes of 32 bits.
    hasher.update_batch((shingle_hashes(words, _SHINGLE_WORDS) >> np.uint64(32)).tolist())
    return np.asarray(hasher.digest())
