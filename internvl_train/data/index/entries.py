"""Defines the entry: the integers that say how one sample trains. The packer and the loader need nothing else."""

import numpy as np

# Plans store these records, so a change is a new run format.
ENTRY = np.dtype(
    [
        # The source's number in the plan's list of sources.
        ("source", "<i4"),
        # It counts from 1, through all of the source's files. Unlike a position in the cache, it outlives a release.
        ("row", "<i8"),
        # What the sample takes of a pack. Image context tokens count as tokens, and `media/tiling.py` explains tiles.
        ("tokens", "<i4"),
        ("tiles", "<i4"),
        ("supervised", "<i4"),
        # The part that is kept. A chat keeps its first `stop` answers. A document keeps its header, and the tokens
        # from `start` to `stop` of its outline (see `tokenizing.py`).
        ("start", "<i4"),
        ("stop", "<i4"),
        # The most tiles that the grid of each image may have.
        ("tiles_per_image", "<i2"),
        ("videos", "<i2"),
        # How many frames each video gives, and whether their labels show their times.
        ("frames", "<i2"),
        ("timestamps", "?"),
    ]
)
