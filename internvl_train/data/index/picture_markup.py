"""A markup says how a model family spells pictures in a chat. InternVL's is here, as it is the default."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from internvl_train.data.media.frames import frame_label
from internvl_train.data.sources.sample import Sample, Turn
from internvl_train.tokens import IMAGE_CONTEXT, IMAGE_END, IMAGE_START, VIDEO


@dataclass(frozen=True)
class PictureMarkup:
    # This is part of a chat format's fingerprint.
    name: str
    # Between these two tags stands one of the context tokens for each of a picture's features.
    start: str
    end: str
    image_context: str
    video_context: str
    # So many of a video's frames stand between one pair of tags, after a label.
    frames_per_picture: int
    # It is given the picture's number in its video, from 1, and its time if that is to be shown.
    frame_label: Callable[[int, float | None], str]
    # No text becomes one of these either.
    other_control_tokens: tuple[str, ...] = ()
    always_shows_times: bool = False
    # Whether the index must know the size of each video's frames.
    needs_frame_sizes: bool = False
    breaks_lines_beside_pictures: bool = True

    @property
    def control_tokens(self) -> tuple[str, ...]:
        return (self.start, self.end, self.image_context, self.video_context, *self.other_control_tokens)

    def with_own_line_breaks(self, sample: Sample) -> Sample:
        """Return the sample as this family writes it. Rows come with a line break between a picture and text."""
        if self.breaks_lines_beside_pictures:
            return sample
        turns = (turn if turn.role == "assistant" else _without_breaks_beside_pictures(turn) for turn in sample.turns)
        return replace(sample, turns=tuple(turns))


def _without_breaks_beside_pictures(turn: Turn) -> Turn:
    picture_places = {place for place, part in enumerate(turn.parts) if not isinstance(part, str)}
    parts = list(turn.parts)
    for place, part in enumerate(parts):
        if isinstance(part, str):
            text = part.removeprefix("\n") if place - 1 in picture_places else part
            parts[place] = text.removesuffix("\n") if place + 1 in picture_places else text
    return replace(turn, parts=tuple(parts))


INTERNVL_MARKUP = PictureMarkup(
    name="internvl",
    start=IMAGE_START,
    end=IMAGE_END,
    image_context=IMAGE_CONTEXT,
    video_context=IMAGE_CONTEXT,
    frames_per_picture=1,
    frame_label=frame_label,
    other_control_tokens=(VIDEO,),
)
