"""Turns a question into the same token ids and pixels that training gives the model."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from internvl_train.config import FrameLimits
from internvl_train.data.loader.rendering import RenderSettings, render
from internvl_train.data.media.motion import MotionMeter
from internvl_train.data.media.tile_grids import tiles_per_image
from internvl_train.data.media.tiles import join_tiles, tile_checksums
from internvl_train.data.media.video import measure_videos
from internvl_train.data.sources.sample import Sample
from internvl_train.errors import BadSample
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.layers import unscaled_positions

_ONE_FRAME = FrameLimits(fewest=1, most=1, timestamps=False)


class Prompt(NamedTuple):
    """A conversation up to the header of the answer that the model is to give."""

    ids: NDArray[np.int64]  # [tokens]
    tiles: Tensor  # [tiles, 3, size, size], uint8
    # These are the ids, but negative for image tokens, by their tile's pixels. Equal starts have equal hidden states.
    content: NDArray[np.int64]  # [tokens]
    # If the answer's start is given, the ids end in these.
    started_ids: tuple[int, ...] = ()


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
    rendered = render(sample, settings, chat, blueprint.tile_shape)
    started_ids = chat.start_of_answer(answer_start) if answer_start else []
    ids = np.array(rendered.text.ids + chat.answer_header + started_ids)
    limit = unscaled_positions(blueprint.config.text_config)
    if limit and len(ids) > limit:
        raise BadSample(f"it has {len(ids):,} tokens, and the LLM rescales positions past {limit:,}")

    no_tiles = torch.empty(0, 3, blueprint.tile_size, blueprint.tile_size, dtype=torch.uint8)
    tiles = join_tiles([no_tiles, *(picture.tiles for picture in rendered.pictures)])
    content = ids.copy()
    content[ids == chat.image_context_id] = -1 - np.array(tile_checksums(tiles), np.int64).repeat(
        blueprint.tokens_per_tile
    )
    return Prompt(ids, tiles, content, tuple(started_ids))
