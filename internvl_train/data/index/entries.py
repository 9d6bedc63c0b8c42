"""An entry: all that the packer and the loader need to know of one sample as it will train."""

import numpy as np

from internvl_train.config import FrameLimits
from internvl_train.data.tables import IntArray, Table

# Plans store these: a change is a new run format.
ENTRY = np.dtype(
    [
        ("source", "<i4"),
        # From 1, through all of the source's files. Unlike a place in the cache, it outlives a release.
        ("row", "<i8"),
        ("tokens", "<i4"),
        ("tiles", "<i4"),
        ("supervised", "<i4"),
        # The part that is kept: a chat's answers, or the tokens of a document's outline.
        ("start", "<i4"),
        ("stop", "<i4"),
        ("tiles_per_image", "<i2"),
        ("videos", "<i2"),
        # For each video.
        ("frames", "<i2"),
        ("timestamps", "?"),
    ]
)


def draw_frames(entries: Table, frame_limits: FrameLimits, added_tokens: IntArray, random: np.random.Generator) -> None:
    """Lowers each entry's frames, from the most that it has and that fit, to a count drawn for this visit."""
    videos, timestamps, most = entries["videos"], entries["timestamps"].astype(int), entries["frames"].astype(int)
    frames = np.minimum(most, random.integers(frame_limits.fewest, frame_limits.most + 1, len(entries)))
    entries["tokens"] -= videos * (added_tokens[timestamps, most] - added_tokens[timestamps, frames])
    entries["tiles"] -= videos * (most - frames)
    entries["frames"] = frames
