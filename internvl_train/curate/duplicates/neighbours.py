"""Finds each sample's likeliest earlier copies by sorting, without comparing all pairs.

Samples are sorted by a few bytes of their sketches and compared with their neighbours, and then again by other bytes.
Unlike buckets, a window stays small when a million samples share one question or one look.
"""

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from internvl_train.curate.duplicates.pictures import MOST_DIFFERING_BITS
from internvl_train.curate.duplicates.texts import SKETCH_BYTES, Wording
from internvl_train.curate.item import Item
from internvl_train.data.tables import IntArray

PRINT = np.dtype([("exact", "S16"), ("wording", "u1", 4), ("text", "u1", SKETCH_BYTES), ("look", "u1", SKETCH_BYTES)])
SUSPECTS = 3
_WINDOW = 3
# 16 bytes of MinHash estimate a similarity this badly, once in some thousand times.
_SKETCH_ERROR = 0.4


def print_of(item: Item, near: bool) -> bytes:
    exact = hashlib.sha256(
        repr([item.sample.system_prompt, [(t.role, t.supervised, t.text) for t in item.sample.turns]]).encode()
    )
    exact.update(b"".join(glance.digest for glance in item.glances))
    if not near:
        return exact.digest()[:16].ljust(PRINT.itemsize, b"\0")
    wording, glances = Wording.of(item), item.glances
    look = (
        bytes(glances[at % len(glances)].sketch[at] for at in range(SKETCH_BYTES)) if glances else bytes(SKETCH_BYTES)
    )
    return exact.digest()[:16] + wording.digest()[:4] + wording.sketch() + look


def first_copies(prints: NDArray[Any]) -> IntArray:
    """For each sample, the first one that is exactly the same, which may be itself."""
    _, first, group = np.unique(prints["exact"], return_index=True, return_inverse=True)
    return first[group]


def near_pairs(prints: NDArray[Any], text_similarity: float) -> tuple[IntArray, IntArray]:
    """The later and the earlier sample of each pair, sorted by the later and then by likeness."""
    most_text_bytes = SKETCH_BYTES / 2 * (1 - text_similarity + _SKETCH_ERROR)
    texts, looks = np.ascontiguousarray(prints["text"]), np.ascontiguousarray(prints["look"]).view(np.uint64)
    best = np.empty((3, 0), np.int64)
    for key in _sort_keys(prints):
        order = np.argsort(key, kind="stable")
        text, look, found = texts[order], looks[order], [best]
        for gap in range(1, _WINDOW + 1):
            differs = text[gap:] != text[:-gap]
            text_bytes = np.maximum(differs[:, 0::2].sum(1), differs[:, 1::2].sum(1))  # Of answers, and of prompts.
            close = np.flatnonzero(text_bytes <= most_text_bytes)
            bits = np.bitwise_count(look[close + gap] ^ look[close]).sum(1, dtype=np.int64)
            close, bits = close[bits <= MOST_DIFFERING_BITS], bits[bits <= MOST_DIFFERING_BITS]
            one, other = order[close], order[close + gap]
            found.append(np.stack([np.maximum(one, other), bits + 8 * text_bytes[close], np.minimum(one, other)]))
        best = _nearest(np.concatenate(found, axis=1))
    return best[0], best[2]


def _sort_keys(prints: NDArray[Any]) -> Iterator[NDArray[np.uint64]]:
    def key(text: NDArray[np.uint8], look: NDArray[np.uint8]) -> NDArray[np.uint64]:
        return np.ascontiguousarray(np.stack([text, look], axis=2)).reshape(-1, 8).view(">u8")[:, 0].astype(np.uint64)

    # Equal wordings meet here even if a long template fills their sketches.
    yield key(prints["wording"], prints["look"][:, :4])
    for start in range(0, SKETCH_BYTES, 2):
        columns = np.arange(start, start + 4) % SKETCH_BYTES
        yield key(prints["text"][:, columns], prints["look"][:, columns])


def _nearest(pairs: IntArray) -> IntArray:
    """Of columns of (later, distance, earlier), the few nearest of each later sample, once each."""
    pairs = pairs[:, np.lexsort(pairs[::-1])]
    is_new = np.ones(pairs.shape[1], bool)
    is_new[1:] = (pairs[:, 1:] != pairs[:, :-1]).any(0)
    pairs = pairs[:, is_new]
    is_near = np.ones(pairs.shape[1], bool)
    is_near[SUSPECTS:] = pairs[0, SUSPECTS:] != pairs[0, :-SUSPECTS]
    return pairs[:, is_near]
