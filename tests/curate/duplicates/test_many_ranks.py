"""Ranks that each hold a share of the fingerprints find just what one rank finds."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest

from internvl_train.curate.duplicates import candidates, neighbours
from internvl_train.curate.duplicates.exchange import Exchange
from internvl_train.curate.duplicates.fingerprints import FINGERPRINT


class ThreadRank:
    def __init__(self, rank, barrier, slots):
        self.rank = rank
        self.world_size = len(slots)
        self.barrier = barrier
        self.slots = slots

    def on_each(self, work):
        self.slots[self.rank] = work(self.rank, self.world_size)
        self.barrier.wait(timeout=30)
        results = list(self.slots)
        self.barrier.wait(timeout=30)
        return results


def write_exports(folder, part_sizes):
    """Write fingerprints of which many are exact copies, near copies or contradictions of others."""
    rng = np.random.default_rng(0)
    count = sum(part_sizes)
    originals = np.frombuffer(rng.bytes(FINGERPRINT.itemsize * (count // 3 + 1)), FINGERPRINT)
    fingerprints = originals[rng.integers(len(originals), size=count)]
    for index in np.flatnonzero(rng.random(count) < 0.7):
        fingerprints["exact_digest"][index] = rng.bytes(16)
        fingerprints["phash"][index] ^= np.packbits(rng.random(256) < 0.05)
        fingerprints["claim"][index] = rng.integers(2)
    exports = []
    for number, of_part in enumerate(np.split(fingerprints, np.cumsum(part_sizes)[:-1])):
        exports.append(folder / f"part {number}")
        exports[-1].mkdir()
        of_part.tofile(exports[-1] / "prints")
    return exports


@pytest.mark.parametrize(("ranks", "part_sizes"), [(2, [700, 0, 500]), (5, [300] * 10), (7, [4, 5])])
def test_any_number_of_ranks_finds_the_same_pairs(tmp_path, monkeypatch, ranks, part_sizes):
    exports = write_exports(tmp_path, part_sizes)
    expected = candidates._find_pairs(exports, 0.8, Exchange())
    assert all(len(pairs) >= sum(part_sizes) // 50 for pairs in expected.values())

    held = []
    compare = neighbours._close_neighbours
    monkeypatch.setattr(
        neighbours, "_close_neighbours", lambda *arrays: held.append(len(arrays[0])) or compare(*arrays)
    )
    barrier = Barrier(ranks)
    slots = [None] * ranks
    exchanges = [Exchange(ThreadRank(rank, barrier, slots), tmp_path) for rank in range(ranks)]
    with ThreadPoolExecutor(ranks) as pool:
        found = list(pool.map(lambda exchange: candidates._find_pairs(exports, 0.8, exchange), exchanges))
    for relation, pairs in expected.items():
        for rank in range(ranks):
            assert found[rank][relation].tolist() == pairs[(pairs["sample"] >> 32) % ranks == rank].tolist()
    assert max(held) < 1.2 * sum(part_sizes) / ranks + 10
