"""Finds each sample's likeliest earlier copies by sorting, without comparing all pairs.

Samples are sorted by a few bytes of their fingerprints and compared with their neighbours, and then again by other
bytes. Unlike buckets, a window stays small when a million samples share one question or one look.
Each rank has an array of `NUMBERED_FINGERPRINT`, sorted by `sample`, and sorts one range of each key.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from internvl_train.curate.duplicates.exchange import Exchange, Records
from internvl_train.curate.duplicates.pictures import MAX_PHASH_DISTANCE
from internvl_train.curate.duplicates.texts import SIGNATURE_BYTES
from internvl_train.data.tables import IntArray

MAX_CANDIDATES = 3
# After each sort, a sample is compared with this many that follow it.
_WINDOW = 3
# 16 bytes of MinHash estimate a similarity this badly, once in some thousand times.
_SIGNATURE_ERROR = 0.4
# A sort key takes this many bytes each from the text and the pHash. The next key starts `_KEY_STRIDE` bytes on.
_KEY_BYTES = 4
_KEY_STRIDE = 2
_BITS_PER_BYTE = 8

# Two samples that may be copies, and how far apart their fingerprints are, in bits. `other` is the earlier one.
PAIR = np.dtype([("sample", "<i8"), ("other", "<i8"), ("distance", "<i8")])


def first_copies(fingerprints: Records) -> IntArray:
    """Return for each fingerprint the index of the first one that is exactly the same, which may be its own."""
    _, first_of_group, group = np.unique(fingerprints["exact_digest"], return_index=True, return_inverse=True)
    return first_of_group[group]


def contradictions(fingerprints: Records, exchange: Exchange) -> Records:
    """Pair each sample whose claim is contradicted with one that contradicts it, which here may be a later one."""
    with_claims = fingerprints[fingerprints["subject"] != 0]
    with_claims = exchange.by_remainder(with_claims, with_claims["subject"])
    with_claims = with_claims[np.lexsort((with_claims["claim"], with_claims["subject"]))]
    subjects = np.ascontiguousarray(with_claims["subject"])
    # A subject's claims are sorted, so if any differs from a sample's, the first or the last does.
    firsts = subjects.searchsorted(subjects, "left")
    lasts = subjects.searchsorted(subjects, "right") - 1
    claims = with_claims["claim"]
    others = np.where(claims == claims[firsts], lasts, firsts)
    is_contradicted = claims != claims[others]
    samples = with_claims["sample"]
    return pairs_of(samples[is_contradicted], samples[others[is_contradicted]])


def near_pairs(fingerprints: Records, text_similarity: float, exchange: Exchange) -> Records:
    """Pair each sample with up to `MAX_CANDIDATES` earlier ones that this rank has met. See `keep_nearest`."""
    max_text_distance = SIGNATURE_BYTES / 2 * (1 - text_similarity + _SIGNATURE_ERROR)
    best = np.empty(0, PAIR)
    # Equal texts meet under the first key even if a long template fills their signatures.
    for key_start in (None, *range(0, SIGNATURE_BYTES, _KEY_STRIDE)):
        keys = _sort_keys(fingerprints, key_start)
        in_range = exchange.by_range(fingerprints, keys)
        order = np.argsort(keys if in_range is fingerprints else _sort_keys(in_range, key_start), kind="stable")
        # The window reaches into the next ranks' ranges, so that any number of ranks finds the same pairs.
        first_of_each_rank = exchange.gather(in_range[order[:_WINDOW]])
        following = np.concatenate([in_range[:0], *first_of_each_rank[exchange.distributed.rank + 1 :]])[:_WINDOW]
        samples, signatures, phashes = (
            np.concatenate([in_range[name][order], following[name]]) for name in ("sample", "text_signature", "phash")
        )
        neighbours = _close_neighbours(samples, signatures, phashes.view(np.uint64), max_text_distance)
        best = keep_nearest(np.concatenate([best, *neighbours]))
    return best


def pairs_of(samples: IntArray, others: IntArray, distances: IntArray | int = 0) -> Records:
    pairs = np.empty(len(samples), PAIR)
    pairs["sample"] = samples
    pairs["other"] = others
    pairs["distance"] = distances
    return pairs


def _sort_keys(fingerprints: Records, start: int | None) -> NDArray[np.uint64]:
    """Return keys from the signature and the pHash at this byte, or without one from the text's digest."""
    if start is None:
        return _interleave(fingerprints["text_digest"], fingerprints["phash"][:, :_KEY_BYTES])
    columns = np.arange(start, start + _KEY_BYTES) % SIGNATURE_BYTES
    return _interleave(fingerprints["text_signature"][:, columns], fingerprints["phash"][:, columns])


def _interleave(text_bytes: NDArray[np.uint8], phash_bytes: NDArray[np.uint8]) -> NDArray[np.uint64]:
    """Join two arrays of shape [samples, 4] into one number for each sample, taking a byte from each in turn."""
    key_bytes = np.ascontiguousarray(np.stack([text_bytes, phash_bytes], axis=2)).reshape(-1, 2 * _KEY_BYTES)
    return key_bytes.view(">u8")[:, 0].astype(np.uint64)


def _close_neighbours(
    samples: IntArray, signatures: NDArray[np.uint8], phashes: NDArray[np.uint64], max_text_distance: float
) -> Iterator[Records]:
    """Yield the pairs within the window whose texts and pictures are both close. All three arrays are in one order."""
    for gap in range(1, _WINDOW + 1):
        differs = signatures[gap:] != signatures[:-gap]
        # The even bytes are the answers' and the odd ones the prompts'. Both must be close.
        text_distance = np.maximum(differs[:, 0::2].sum(1), differs[:, 1::2].sum(1))
        positions = np.flatnonzero(text_distance <= max_text_distance)

        phash_distance = np.bitwise_count(phashes[positions + gap] ^ phashes[positions]).sum(1, dtype=np.int64)
        looks_alike = phash_distance <= MAX_PHASH_DISTANCE
        positions = positions[looks_alike]

        left = samples[positions]
        right = samples[positions + gap]
        distances = phash_distance[looks_alike] + _BITS_PER_BYTE * text_distance[positions]
        yield pairs_of(np.maximum(left, right), np.minimum(left, right), distances)


def keep_nearest(pairs: Records) -> Records:
    """Keep the few nearest pairs of each sample, once each, sorted by the sample and then by distance."""
    pairs = pairs[np.lexsort((pairs["other"], pairs["distance"], pairs["sample"]))]  # The last key sorts first.

    is_new = np.ones(len(pairs), bool)
    is_new[1:] = (pairs["sample"][1:] != pairs["sample"][:-1]) | (pairs["other"][1:] != pairs["other"][:-1])
    pairs = pairs[is_new]

    # A pair is one too many if the pair `MAX_CANDIDATES` before it has the same sample.
    is_among_nearest = np.ones(len(pairs), bool)
    is_among_nearest[MAX_CANDIDATES:] = pairs["sample"][MAX_CANDIDATES:] != pairs["sample"][:-MAX_CANDIDATES]
    return pairs[is_among_nearest]
