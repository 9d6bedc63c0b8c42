"""Reads the turns of a conversation into messages: InternVL and LLaVA, `messages`, and Cauldron."""

import re
from typing import Any

from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.sources.rows.attachments import Attachments, looks_like_media
from internvl_train.data.sources.rows.fields import WEIGHT_NAMES, Fields, RowFields, name_of
from internvl_train.data.sources.rows.messages import (
    MaskedText,
    Message,
    Parts,
    Placeholder,
    on_separate_lines,
    substitute,
    text_of,
)
from internvl_train.data.sources.rows.placing import place_media
from internvl_train.data.sources.rows.tools import as_json, tool_calls_text, tool_result_parts
from internvl_train.data.sources.rows.values import as_list, as_objects, as_text, as_weight
from internvl_train.data.sources.sample import Role
from internvl_train.errors import BadSample
from internvl_train.safe_text import quoted

_TOOL_CALLERS = ("tool_call", "function_call")
_TOOLS = ("tool", "tool_response", "function", "observation")
# InternVL 3.5 writes a document as one turn of this speaker.
_DOCUMENT_SPEAKER = "pretrain"
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("human", "user", *_TOOLS), "user"),
    **dict.fromkeys(("gpt", "assistant", "model", _DOCUMENT_SPEAKER, *_TOOL_CALLERS), "assistant"),
}
THOUGHT_NAMES = ("reasoning_content", "thinking", "reasoning", "thought")
_IMAGE_NAMES = ("image", "image_url", "input_image")
_VIDEO_NAMES = ("video", "video_url")
_TEXT_TYPES = ("text", "input_text", "output_text")
# Qwen-VL names an image in the text.
_PATH_IN_TAGS = re.compile(r"<img>([^<>]+)</img>")


class TurnReader:
    """Reads the turns of one row."""

    def __init__(self, row: RowFields, attachments: Attachments) -> None:
        self._row = row
        self.attachments = attachments

    def read_turns(self, value: Any, name: str) -> list[Message]:
        """Read turns that have `from` and `value`, or `role` and `content`. `name` is that of their field."""
        return [self._read_turn(turn, number) for number, turn in enumerate(as_objects(value, name), 1)]

    def read_exchanges(self, value: Any, name: str) -> list[Message]:
        """Read objects that each have a `user` text and an `assistant` text."""
        messages = []
        for stored in as_objects(value, name):
            exchange = self._row.nested(stored, "an exchange")
            exchange.take("user")
            exchange.take("assistant")
            messages += self.read_exchange(stored.get("user"), stored.get("assistant"))
        return messages

    def read_exchange(self, question: Any, answer: Any) -> list[Message]:
        """Return a user's question and the supervised answer to it. Raise `BadSample` if either is not text."""
        return [self.read_question(question), Message("assistant", [as_text(answer, "the answer")], supervised=True)]

    def read_question(self, question: Any) -> Message:
        message = Message("user", [as_text(question, "the question")])
        self._insert_named_images(message)
        return message

    def _read_turn(self, stored: dict[str, Any], number: int) -> Message:
        if "from" not in stored and "role" not in stored:
            stored = {name_of(key): value for key, value in stored.items()}
        speaker_key, content_key = ("from", "value") if stored.get("from") else ("role", "content")
        speaker = str(stored.get(speaker_key)).strip().lower()
        role = _ROLES.get(speaker)
        if role is None:
            raise _unknown_speaker_error(stored.get(speaker_key), number)
        message = Message(role, [], supervised=role == "assistant", is_document=speaker == _DOCUMENT_SPEAKER)

        # Most turns have only a speaker and a content.
        turn = None
        if len(stored) > 2 or content_key not in stored:
            other_fields = {key: value for key, value in stored.items() if key not in (speaker_key, content_key)}
            turn = self._row.of_turn(other_fields, f"the {role}'s turn", role)
        calls = turn.take("tool_calls", "function_call") if turn and role == "assistant" else None

        content = stored.get(content_key)
        if speaker in _TOOL_CALLERS:
            message.is_tool = True
            message.parts = [tool_calls_text(content, self._row)]
        elif speaker in _TOOLS:
            message.is_tool = True
            message.parts = tool_result_parts(self._read_content(content, message, number, may_be_data=True))
        elif content is not None or not calls:
            message.parts = self._read_content(content, message, number)
        if calls:
            message.parts = on_separate_lines([*message.parts, tool_calls_text(calls, self._row)])
        self._insert_named_images(message)
        if turn:
            self._apply_other_fields(turn, message)
        return message

    def _apply_other_fields(self, turn: Fields, message: Message) -> None:
        """Give the message its turn's weight, reasoning, images and videos."""
        if not _take_is_learned(turn, message.role):
            message.supervised = False
        if message.role == "assistant":
            # OpenAI's harmony format has the reasoning as a message of its own.
            if turn.take("channel") == "analysis":
                message.thought = in_think_tags(text_of(message))
                message.parts = [part for part in message.parts if not isinstance(part, str)]
            take_thought(turn, message)
        if media := self.attachments.listed(turn) or self.attachments.implied(turn):
            place_media([message], media)

    def _insert_named_images(self, message: Message) -> None:
        """Replace each `<img>PATH</img>` in a user's text by its image."""

        def image_or_text(match: re.Match[str]) -> MediaFile | str:
            is_a_file = looks_like_media(match[1]) or "/" in match[1]
            return self.attachments.image(match[1]) if is_a_file else match[0]

        if message.role == "user":
            for part in message.parts:
                if isinstance(part, str) and "</img>" in part:
                    substitute(message, _PATH_IN_TAGS, image_or_text)
                    break

    def _read_content(self, content: Any, message: Message, number: int, may_be_data: bool = False) -> Parts:
        """Read a text or a list of parts. With `may_be_data`, any other JSON value is its own text."""
        if type(content) is str:
            return [content]
        items = as_list(content)
        if may_be_data and not all(map(_is_part, items or [None])):
            return [as_json(content)]
        return on_separate_lines([self._read_part(item, message, number) for item in items])

    def _read_part(self, stored: Any, message: Message, number: int) -> Any:
        """Read one item of a turn's content. An image or a video that names no file is a placeholder."""
        if type(stored) is dict and len(stored) <= 2:  # Most parts have nothing else to account for.
            if stored.get("type") == "text" and type(stored.get("text")) is str:
                return stored["text"]
            if stored == {"type": "image"}:
                return Placeholder(MediaFile)
        description = f"the text of turn {number}"
        if not isinstance(stored, dict):
            return as_text(stored, description)
        part = self._row.of_turn(stored, f"a part of the {message.role}'s turn", message.role)
        # Qwen-VL's parts may have no type.
        part_type = str(part.take("type") or part.first_name((*_IMAGE_NAMES, *_VIDEO_NAMES, "text")))
        if "type" not in part.values and "text" in part.values and part_type != "text":
            raise BadSample(f"a part of turn {number} has both a picture and a text; make them two parts")
        is_learned = _take_is_learned(part, message.role)
        if part_type in _IMAGE_NAMES or part_type in _VIDEO_NAMES:
            return self._read_media_part(part, is_image=part_type in _IMAGE_NAMES)
        if part_type in _TEXT_TYPES:
            value = part.take("text", "value", "content")
            is_empty_text = value is None and "" in (stored.get("text"), stored.get("value"))
            text = "" if is_empty_text else as_text(value, description)
        elif part_type in _TOOL_CALLERS and message.role == "assistant":
            text = tool_calls_text(part.take("value", "text", part_type), self._row)
        elif part_type in THOUGHT_NAMES and message.role == "assistant":
            thought = in_think_tags(as_text(part.take(part_type, "text", "value") or "", description))
            if is_learned and not message.thought:
                message.thought = thought
                return ""
            text = thought
        else:
            raise BadSample(f"turn {number} has a part of type {quoted(part_type, 40)}, not text, an image or a video")
        return text if is_learned else MaskedText(text)

    def _read_media_part(self, part: Fields, is_image: bool) -> MediaFile | Video | Placeholder:
        value = part.take(*(_IMAGE_NAMES if is_image else _VIDEO_NAMES), "bytes", "base64", "path", "url", "value")
        if value is not None:
            return self.attachments.image(value) if is_image else self.attachments.video(value, part)
        return Placeholder(MediaFile if is_image else Video, part.take("index"))


def role_of(turn: dict[str, Any]) -> Role | None:
    """Return the role of a turn as it is stored, or None if its speaker is unknown."""
    return _ROLES.get(str(Fields(turn).take("from", "role")).strip().lower())


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in (*_TEXT_TYPES, *_IMAGE_NAMES, *_VIDEO_NAMES)


def _unknown_speaker_error(speaker: Any, number: int) -> BadSample:
    if speaker is None:
        return BadSample(f"turn {number} needs `from` and `value`, or `role` and `content`")
    return BadSample(
        f"turn {number} is from {quoted(speaker, 40)}, not from the user, the assistant, the system or a tool"
    )


def _take_is_learned(fields: Fields, role: Role) -> bool:
    """Return False if a weight of the turn or the part is 0 or false. One that we cannot honour stays unread."""
    is_learned = True
    for name in WEIGHT_NAMES:
        if name not in fields.values:
            continue
        value = fields.values[name]
        weight = as_weight(value)
        # On a question, a weight of 1 is a table's default, but `true` asks for the question to be learned.
        if weight == 0 or (weight == 1 and (role == "assistant" or value is not True)):
            fields.take(name)
        is_learned = is_learned and weight != 0
    return is_learned


def in_think_tags(thought: str) -> str:
    thought = thought.strip().removeprefix("<think>").removesuffix("</think>").strip()
    return f"<think>\n{thought}\n</think>\n\n" if thought else ""


def take_thought(fields: Fields, answer: Message, names: tuple[str, ...] = THOUGHT_NAMES) -> None:
    """Give the answer the reasoning in one of these fields, unless its text has that already."""
    name = fields.first_name(names)
    if name is None or not isinstance(fields.values[name], str):
        return
    thought = fields.take(name)
    text = answer.thought + text_of(answer)
    if "</think>" not in text:
        answer.thought = in_think_tags(thought)
    elif thought.strip() not in text:
        raise BadSample(f"an answer has one thought in `{name}`, and another in its text")


def is_turn_list(value: Any) -> bool:
    """Return whether a value is a turn or a list of turns, as TRL's `prompt` and `completion` may be."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and ("role" in first or "from" in first)
