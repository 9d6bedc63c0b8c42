"""One sample as a step sees it. Whatever is costly is worked out on first use."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from PIL import Image

from internvl_train.curate.image_statistics import Glance, glance_at
from internvl_train.curate.runner.parts import Part
from internvl_train.data.media.images import read_image
from internvl_train.data.media.video import open_video
from internvl_train.data.sources.containers import Row
from internvl_train.data.sources.rows import parse_row
from internvl_train.data.sources.rows.chats import merged
from internvl_train.data.sources.sample import TAGS, File, Sample, Turn
from internvl_train.errors import BadSample

FRAMES_OF_A_VIDEO = 8


@dataclass
class Item:
    part: Part
    # From 0, in its part.
    place: int
    stored: Row
    # Of the turns, if a step has rewritten them.
    new_texts: Sequence[str] | None = None
    # What an earlier part of the same step found out about it.
    given: Any = None

    @property
    def source(self) -> str:
        return self.part.source_name

    @property
    def row(self) -> int:
        return self.part.row(self.place)

    @property
    def fields(self) -> dict[str, Any]:
        """The row as it is in the file."""
        return self.stored.fields

    @cached_property
    def sample(self) -> Sample:
        sample = parse_row(self.stored, self.part.source, self.part.root, needs_answer=not self.part.is_test)
        return sample if self.new_texts is None else _with_texts(sample, self.new_texts)

    @property
    def texts(self) -> list[str]:
        return [turn.text for turn in self.sample.turns]

    @cached_property
    def questions(self) -> list[str]:
        """Like the answers, without the tags of images and videos."""
        return [_words_of(turn) for turn in self.sample.turns if turn.role == "user"]

    @cached_property
    def answers(self) -> list[str]:
        """Those that the model learns."""
        return [_words_of(turn) for turn in self.sample.turns if turn.supervised]

    @cached_property
    def has_media(self) -> bool:
        return bool(self.sample.media)

    def pictures(self) -> Iterator[Image.Image]:
        """Each image as the model sees it, and evenly spaced frames of each video. Every call decodes them."""
        for part in self.sample.media:
            if isinstance(part, File):
                yield Image.fromarray(read_image(part))
                continue
            with open_video(part) as clip:
                count = min(FRAMES_OF_A_VIDEO, clip.count)
                yield from map(Image.fromarray, clip.read([int((n + 0.5) * clip.count / count) for n in range(count)]))

    @cached_property
    def glances(self) -> list[Glance]:
        return list(map(glance_at, self.pictures())) if self.has_media else []


def _words_of(turn: Turn) -> str:
    return "".join([part for part in turn.parts if isinstance(part, str)]).strip()


def _with_texts(sample: Sample, texts: Sequence[str]) -> Sample:
    if len(texts) > len(sample.turns) or not all(isinstance(text, str) for text in texts):
        raise BadSample(f"a rewrite needs one text for each of the sample's turns ({len(sample.turns)})")
    turns = (_with_text(turn, text) for turn, text in zip(sample.turns, texts, strict=False))
    return replace(sample, turns=tuple(turns)).first_answers()


def _with_text(turn: Turn, text: str) -> Turn:
    if text == turn.text:
        return turn
    media = [part for part in turn.parts if not isinstance(part, str)]
    if not media and (turn.role != "user" or TAGS[File] not in text):
        return replace(turn, parts=merged([text]))
    pieces: list[Any] = re.split(f"({'|'.join(TAGS.values())})", text)
    if pieces[1::2] != [TAGS[type(part)] for part in media]:
        raise BadSample(f"a rewritten turn must keep its <image> and <video> tags, and {text!r:.80} does not")
    pieces[1::2] = media
    return replace(turn, parts=merged(pieces))
