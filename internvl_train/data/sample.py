"""A sample, and how an InternVL row becomes one."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from internvl_train.errors import BadSample

PLACEHOLDER = "<image>"

Role = Literal["system", "user", "assistant"]
ROLES: dict[str, Role] = {
    "system": "system",
    "human": "user",
    "user": "user",
    "gpt": "assistant",
    "assistant": "assistant",
}


@dataclass(frozen=True)
class Turn:
    role: Role
    # The text, split where an image stands.
    pieces: tuple[str, ...]

    @property
    def images(self) -> int:
        return len(self.pieces) - 1


@dataclass(frozen=True)
class Sample:
    turns: tuple[Turn, ...]
    images: tuple[str, ...]

    @classmethod
    def of(cls, messages: Sequence[tuple[Role, str]], images: Sequence[str]) -> Self:
        """Only a user's `<image>` is a placeholder. Without any, the images lead the first user turn."""
        turns = [Turn(role, tuple(text.split(PLACEHOLDER)) if role == "user" else (text,)) for role, text in messages]
        placeholders = sum(turn.images for turn in turns)
        if images and not placeholders:
            first = next((number for number, turn in enumerate(turns) if turn.role == "user"), None)
            if first is None:
                raise BadSample("the sample has images but no user turn to put them in")
            turns[first] = Turn("user", ("", *["\n"] * (len(images) - 1), "\n" + turns[first].pieces[0]))
        elif placeholders != len(images):
            raise BadSample(f"{placeholders} {PLACEHOLDER} placeholders for {len(images)} images")
        return cls(tuple(turns), tuple(images))

    def first_turns(self, count: int) -> "Sample":
        turns = self.turns[:count]
        return Sample(turns, self.images[: sum(turn.images for turn in turns)])

    def first_answers(self, count: int | None = None) -> "Sample":
        """The sample up to and including its `count`th answer, or its last one."""
        ends = [number for number, turn in enumerate(self.turns, 1) if turn.role == "assistant"]
        if not ends:
            raise BadSample("no answer to learn from: no turn is from `gpt`")
        return self.first_turns(ends[:count][-1])


def parse_row(line: bytes) -> Sample:
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise BadSample(f"not valid JSON in UTF-8: {error}") from None
    if not isinstance(row, dict) or not isinstance(row.get("conversations"), list):
        raise BadSample('no `conversations` list; a row looks like {"conversations": [{"from": "human", "value": ...')
    # Ignoring these would train on answers about pictures that the model never saw.
    for key in ("video", "videos", "images"):
        if row.get(key):
            raise BadSample(f"`{key}` is not supported; only `image`, as a path or a list of paths")
    messages = [_parse_turn(turn, number) for number, turn in enumerate(row["conversations"], 1)]
    return Sample.of(messages, _parse_images(row.get("image"))).first_answers()


def _parse_turn(turn: Any, number: int) -> tuple[Role, str]:
    if not isinstance(turn, dict) or "from" not in turn or "value" not in turn:
        raise BadSample(f"turn {number} needs `from` and `value`")
    role, text = ROLES.get(str(turn["from"]).strip().lower()), turn["value"]
    if role is None:
        raise BadSample(f"turn {number} is from {turn['from']!r:.40}, not from `human`, `gpt` or `system`")
    if type(text) not in (str, int, float):
        raise BadSample(f"the `value` of turn {number} is {text!r:.40}, not text")
    return role, str(text)


def _parse_images(value: Any) -> list[str]:
    paths = [] if value in (None, "") else value if isinstance(value, list) else [value]
    for path in paths:
        if not isinstance(path, str) or not path:
            raise BadSample(f"`image` holds {path!r:.40}, not a path")
        if "://" in path:
            raise BadSample(f"the image {path:.200} is a URL; download it and give its path")
    return paths
