"""How many tokens a video takes, for each number of frames."""

import numpy as np

from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.media.frames import frame_label
from internvl_train.data.tables import IntArray


def added_tokens(chat: ChatFormat, most_frames: int, tile_tokens: int) -> IntArray:  # [2, most_frames + 1]
    """What a video of so many frames adds to its outline in the index, without timestamps and with them.

    That outline has one plain label and one empty image. Where times differ in tokens, the longest counts.
    """
    times = (3661.0 * digits + digits % 10 / 10 for digits in range(60))
    longest = max(times, key=lambda seconds: chat.count_between_images(frame_label(2, seconds)))
    labels = [
        [0] + [chat.count_between_images(frame_label(number, seconds)) + 2 for number in range(1, most_frames + 1)]
        for seconds in (None, longest)
    ]
    return np.cumsum(labels, axis=1) - labels[0][1] + np.arange(most_frames + 1) * tile_tokens
