"""Reduces a sample to a fingerprint: a few hashes, small enough for a rank to hold those of millions."""

import hashlib

import numpy as np

from internvl_train.curate.duplicates.claims import Claim, claim_of
from internvl_train.curate.duplicates.texts import SIGNATURE_BYTES, NormalizedText
from internvl_train.curate.image_statistics import PHASH_BYTES
from internvl_train.curate.item import Item

_EXACT_DIGEST_BYTES = 16
_TEXT_DIGEST_BYTES = 4
_SUBJECT_BYTES = 8
_CLAIM_BYTES = 4

# Fingerprints are stored in this layout.
FINGERPRINT = np.dtype(
    [
        # This is equal for samples with identical text and pixels.
        ("exact_digest", f"S{_EXACT_DIGEST_BYTES}"),
        # This is equal for samples with the same normalized text.
        ("text_digest", "u1", _TEXT_DIGEST_BYTES),
        # These two are close for samples with similar texts, and with similar pictures.
        ("text_signature", "u1", SIGNATURE_BYTES),
        ("phash", "u1", PHASH_BYTES),
        # Two answers contradict each other if only the second of these differs. Without a claim, both are 0.
        ("subject", f"<u{_SUBJECT_BYTES}"),
        ("claim", f"<u{_CLAIM_BYTES}"),
    ]
)
# While copies are looked for, each fingerprint has its sample's number.
NUMBERED_FINGERPRINT = np.dtype([*FINGERPRINT.descr, ("sample", "<i8")])


def exact_fingerprint(content: bytes) -> bytes:
    """Return a `FINGERPRINT` record that matches only those of the same content."""
    return hashlib.sha256(content).digest()[:_EXACT_DIGEST_BYTES].ljust(FINGERPRINT.itemsize, b"\0")


def fingerprint_of(item: Item, near: bool) -> bytes:
    """Return one `FINGERPRINT` record. Without `near`, the hashes for near copies are zeros."""
    claim = claim_of(item)
    near_hashes = bytes(_TEXT_DIGEST_BYTES + SIGNATURE_BYTES + PHASH_BYTES)
    claim_hashes = bytes(_SUBJECT_BYTES + _CLAIM_BYTES)
    if near or claim:
        text = NormalizedText.of(item)
        if near:
            near_hashes = text.digest()[:_TEXT_DIGEST_BYTES] + text.signature() + _combined_phash(item)
        if claim:
            claim_hashes = _claim_hashes(item, text, claim)
    return _exact_digest(item) + near_hashes + claim_hashes


def _claim_hashes(item: Item, text: NormalizedText, claim: Claim) -> bytes:
    """Return the hash of all that the last answer is about, and then that of what it claims."""
    pictures = [statistics.digest for statistics in item.picture_statistics]
    subject = repr([claim.kind, text.prompt_words, item.answers[:-1], pictures])
    subject_hash = hashlib.sha256(subject.encode()).digest()[:_SUBJECT_BYTES]
    return subject_hash + hashlib.sha256(claim.value.encode()).digest()[:_CLAIM_BYTES]


def _exact_digest(item: Item) -> bytes:
    turns = [(turn.role, turn.supervised, turn.masked_parts, turn.text) for turn in item.sample.all_turns]
    digest = hashlib.sha256(repr([item.sample.system_prompt, item.sample.tools, turns]).encode())
    digest.update(b"".join(statistics.digest for statistics in item.picture_statistics))
    return digest.digest()[:_EXACT_DIGEST_BYTES]


def _combined_phash(item: Item) -> bytes:
    """Return one pHash for all of a sample's pictures, which take turns to give a byte. Without any, it is zeros."""
    phashes = [statistics.phash for statistics in item.picture_statistics]
    if not phashes:
        return bytes(PHASH_BYTES)
    return bytes(phashes[index % len(phashes)][index] for index in range(PHASH_BYTES))
