"""Works out how many tokens a video's labels and tags take, for each number of frames."""

import math

import numpy as np

from internvl_train.data.index.tokenizing import IMAGE_TAG_TOKENS, ChatFormat
from internvl_train.data.tables import IntArray

_HOUR_MINUTE_AND_SECOND = 3600.0 + 60 + 1


def video_token_table(chat: ChatFormat, most_frames: int) -> IntArray:  # [2, most_frames + 1]
    """Return, at `[timestamps, frames]`, the tokens that a video adds to what the index counted, without its tiles'.

    The index counted one frame: a label without a time, and an empty `<img></img>`.
    Where times differ in their number of tokens, the longest counts.
    """
    plain = _outline_tokens_by_frames(chat, most_frames, None)
    timed = _outline_tokens_by_frames(chat, most_frames, _time_with_most_tokens(chat))
    counted_by_index = plain[1]
    table: IntArray = np.stack([timed if chat.markup.always_shows_times else plain, timed]) - counted_by_index
    return table


def _outline_tokens_by_frames(chat: ChatFormat, most_frames: int, seconds: float | None) -> IntArray:
    """Return the tokens in the labels and empty images of 0 to `most_frames` frames."""
    pictures_by_frames = [math.ceil(frames / chat.markup.frames_per_picture) for frames in range(most_frames + 1)]
    labels = [chat.markup.frame_label(number, seconds) for number in range(1, pictures_by_frames[-1] + 1)]
    tokens_by_picture = [chat.count_tokens_between_images(label) + IMAGE_TAG_TOKENS for label in labels]
    return np.cumsum([0, *tokens_by_picture])[pictures_by_frames]


def _time_with_most_tokens(chat: ChatFormat) -> float:
    """Return the time with the longest label among 00:00:00.0, 01:01:01.1 and so on, up to 59:59:59.9."""
    times = [_HOUR_MINUTE_AND_SECOND * digits + digits % 10 / 10 for digits in range(60)]
    return max(times, key=lambda seconds: chat.count_tokens_between_images(chat.markup.frame_label(2, seconds)))
