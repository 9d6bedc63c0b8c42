"""Turns a question into the same token ids and pixels that training gives the model."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from internvl_train.config import FrameLimits
from internvl_train.data.loader.rendering import RenderSettings, render
from internvl_train.data.media.motion import MotionMeter
from internvl_train.data.media.tile_grids import tiles_per_image
from internvl_train.data.media.tiling import Picture
from internvl_train.data.media.video import measure_videos
from internvl_train.data.sources.sample import Sample
from internvl_train.errors import BadSample
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.layers import unscaled_positions

_ONE_FRAME = FrameLimits(fewest=1, most=1, timestamps=False)


class Prompt(NamedTuple):
    """A conversation up to the header of the answer that the model is to give."""

    ids: NDArray[np.int64]  # [tokens]
    position_ids: NDArray[np.int64]  # [tokens], or [tokens, 3] under M-RoPE
    pictures: list[Picture]
    # These are the ids, but negative for image tokens, by their picture. Equal starts have equal hidden states.
    content: NDArray[np.int64]  # [tokens]
    # If the answer's start is given, the ids end in these.
    started_ids: tuple[int, ...] = ()

    def pictures_from(self, start: int) -> list[Picture]:
        """Return the pictures whose tokens lie at or after this position, which must not be inside one."""
        is_image = self.content[:start] < 0
        earlier_pictures = np.count_nonzero(is_image[1:] & ~is_image[:-1])
        return self.pictures[earlier_pictures:]


def build_prompt(
    sample: Sample,
    blueprint: Blueprint,
    max_tiles: int | None = None,
    frame_limits: FrameLimits = _ONE_FRAME,
    answer_start: str = "",
) -> Prompt:
    """Tokenize and tile a sample that ends in a question. `max_tiles` defaults to the model's training limit."""
    chat = blueprint.chat_format
    available_frames, is_timed = measure_videos(sample.videos)
    motion = MotionMeter() if frame_limits.by_motion and sample.videos and is_timed else None
    if motion:
        available_frames = min(available_frames, motion.frame_count(sample.videos, frame_limits.fewest))
    settings = RenderSettings(
        tiles_per_image=int(tiles_per_image(max_tiles or blueprint.preprocessing.max_tiles, len(sample.images))),
        frames=min(available_frames, frame_limits.most),
        timestamps=frame_limits.timestamps and is_timed,
        motion=motion,
    )
    tile = blueprint.tile_shape
    rendered = render(sample, settings, chat, tile)
    started_ids = chat.start_of_answer(answer_start) if answer_start else []
    ids = np.array(rendered.text.ids + chat.answer_header + started_ids)
    limit = unscaled_positions(blueprint.config.text_config)
    if limit and len(ids) > limit:
        raise BadSample(f"it has {len(ids):,} tokens, and the LLM rescales positions past {limit:,}")

    image_positions = np.flatnonzero(np.isin(ids, chat.context_ids))
    position_ids = tile.position_ids(torch.arange(len(ids)), torch.from_numpy(image_positions), rendered.grids)
    checksums = np.array([_checksum(picture) for picture in rendered.pictures], np.int64)
    content = ids.copy()
    content[image_positions] = -1 - checksums.repeat(
        [len(picture.tiles) * tile.tokens for picture in rendered.pictures]
    )
    return Prompt(ids, position_ids.numpy(), rendered.pictures, content, tuple(started_ids))


def _checksum(picture: Picture) -> int:
    """Return a 63-bit hash of a picture's pixels and shape."""
    digest = hashlib.sha256(repr(picture.grid).encode())
    digest.update(picture.tiles.permute(0, 2, 3, 1).contiguous().numpy().data)
    return int.from_bytes(digest.digest()[:8]) >> 1
