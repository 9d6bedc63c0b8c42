"""Defines the entry: the integers that say how one sample trains. The packer and the loader need nothing else."""

import numpy as np

from internvl_train.config import FrameLimits
from internvl_train.data.tables import IntArray, Table

# Plans store these records, so a change is a new run format.
ENTRY = np.dtype(
    [
        # The source's number in the plan's list of sources.
        ("source", "<i4"),
        # It counts from 1, through all of the source's files. Unlike a position in the cache, it outlives a release.
        ("row", "<i8"),
        # What the sample takes of a pack. Image context tokens count as tokens, and a video frame is one tile.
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


def draw_frames(entries: Table, frame_limits: FrameLimits, video_tokens: IntArray, rng: np.random.Generator) -> None:
    """Lower each entry's frames in place, from the most that it has and that fit, to a count drawn for this visit.

    `video_tokens` is the table from `video_token_table`.
    """
    most_frames = entries["frames"].astype(int)
    drawn_frames = rng.integers(frame_limits.fewest, frame_limits.most + 1, len(entries))
    # Where the frames have times, motion has set their number already.
    is_settled = entries["timestamps"] & frame_limits.by_motion
    frames = np.where(is_settled, most_frames, np.minimum(most_frames, drawn_frames))
    timestamps = entries["timestamps"].astype(int)
    entries["tokens"] -= entries["videos"] * (video_tokens[timestamps, most_frames] - video_tokens[timestamps, frames])
    entries["tiles"] -= entries["videos"] * (most_frames - frames)
    entries["frames"] = frames
