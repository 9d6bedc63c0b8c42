"""Reads a flat row, whose question and answer are fields of their own, as in a table. A caption is such a row too."""

import re
from collections import Counter
from typing import Any

from internvl_train.data.sources.rows.attachments import looks_like_media
from internvl_train.data.sources.rows.conversations import TurnReader, is_turn_list, take_thought
from internvl_train.data.sources.rows.fields import RowFields
from internvl_train.data.sources.rows.messages import Message, text_of, texts_in
from internvl_train.data.sources.rows.tally import FieldTally
from internvl_train.data.sources.rows.values import as_list, as_text, not_text_error, structured
from internvl_train.errors import BadSample, RowFault
from internvl_train.safe_text import quoted

# Of each group, the first field that has a value is read.
_QUESTION_NAMES = ("question", "query", "instruction", "prompt", "problem")
# These hold the question only in a row that has no field of those names.
_LESSER_QUESTION_NAMES = ("input", "text")
ANSWER_NAMES = ("answer", "response", "output", "completion", "answers")
CAPTION_NAMES = ("caption", "text", "txt")
FLAT_NAMES = (*_QUESTION_NAMES, *_LESSER_QUESTION_NAMES, *ANSWER_NAMES, "label", "history")

CLASS_PROMPT = "What is this?"
DETECTION_PROMPT = "Find the objects in this image, and give the name and the boxes of each kind."

_OPTION = re.compile(r"(option|choice|candidate)s?(_?\w)?|(op)?[a-e]")
# A field with one of these names, if it is left over, would have been a part of the question or of the answer.
_BESIDE_ANY = f"{'|'.join(_QUESTION_NAMES)}|context|passage|hint|{_OPTION.pattern}"
BESIDE_AN_ANSWER = re.compile(rf"{_BESIDE_ANY}|text|(question|answer)_?\d+")
BESIDE_A_CAPTION = re.compile(rf"{_BESIDE_ANY}|\w*(question|answer)\w*|solution|ground_truth|target")
BESIDE_A_LABEL = re.compile(rf"{_BESIDE_ANY}|b?box(es)?|objects|points?|count|[xy]_?(min|max|1|2)")


def has_answer(row: RowFields) -> bool:
    """Return whether the row has an answer, or a place for one. Its `text` is then a question, and no caption."""
    if row.first_name(_answer_names(row)):
        return True
    # In a table of mixed rows, a caption's row has blanks for both the question and the answer.
    has_blank_question = row.has_column(_QUESTION_NAMES) and not row.first_name(_QUESTION_NAMES)
    is_caption = "caption" in row.values or (has_blank_question and "text" in row.values)
    return row.has_column(ANSWER_NAMES) and not is_caption


def _answer_names(row: RowFields) -> tuple[str, ...]:
    # Whoever names the question of a caption means the caption as its answer.
    usual_names = (*ANSWER_NAMES, *CAPTION_NAMES) if "question" in row.source.columns else ANSWER_NAMES
    return row.names_for("answer", usual_names)


def has_only_a_label(row: RowFields) -> bool:
    return row.has_column(("label",)) and not row.first_name(CAPTION_NAMES)


def read_question_and_answer(row: RowFields, reader: TurnReader) -> list[Message]:
    """Read a question and its answer, after the exchanges of ms-swift's and LLaMA-Factory's `history`."""
    answer = _take_answer(row, reader, _answer_names(row))
    if answer[0].role != "assistant":  # TRL's `chosen` may be a whole chat, which repeats the `prompt`.
        prompt = _take_question(row, reader, default=None) if _question_name(row) else []
        if not set(texts_in(prompt)).issubset(texts_in(answer)):
            raise BadSample("the answer is a whole chat, and the row has another question beside it")
        return answer
    return _take_history_and_question(row, reader) + answer


def is_unanswered(row: RowFields) -> bool:
    """Return whether the row has no answer, label or caption. Beside a blank answer, its `text` is the question."""
    other_names = ("label",) if has_answer(row) else ("label", *CAPTION_NAMES)
    return not row.first_name((*_answer_names(row), *other_names))


def read_question_alone(row: RowFields, reader: TurnReader) -> list[Message]:
    if not (_question_name(row) or row.source.prompt):
        raise BadSample("its `question` is missing or blank. Add one, or give --prompt")
    return _take_history_and_question(row, reader)


def _take_history_and_question(row: RowFields, reader: TurnReader) -> list[Message]:
    messages = []
    for exchange in _take_history(row):
        messages += reader.read_exchange(*exchange)
    default_question = DETECTION_PROMPT if "objects" in row.values else None
    return messages + _take_question(row, reader, default_question)


def read_label(row: RowFields, reader: TurnReader) -> list[Message]:
    """Read a `label` as the answer to the row's question, or else as the image's class."""
    answer = _take_answer(row, reader, ("label",))
    return _take_question(row, reader, CLASS_PROMPT) + answer


def read_caption(row: RowFields, reader: TurnReader) -> list[Message]:
    """Read the caption as the answer to the source's prompt."""
    caption = row.take(*CAPTION_NAMES)
    if isinstance(caption, list) and isinstance(caption[0], str):
        if len(caption) > 1:
            row.tally.notes.add("of a row's several captions, only the first is used")
        caption = caption[0]
    if not isinstance(caption, str):
        raise not_text_error(caption, "the caption")
    # A caption file's last line break is not part of the caption.
    caption = caption.strip().replace("\r\n", "\n")
    if not caption:
        raise BadSample("no answer to learn from: the caption is empty")
    return reader.read_exchange(_use_prompt(row) or row.source.caption_prompt, caption)


def with_separate_answer(messages: list[Message], row: RowFields, reader: TurnReader) -> list[Message]:
    """Complete a chat that ends with a question or with an empty answer, if the row has its answer in a field."""
    names = row.names_for("answer", ANSWER_NAMES)
    if not messages or not row.first_name(names):
        return messages
    last = messages[-1]
    is_open = last.role == "user" or (last.supervised and not text_of(last).strip())
    return messages + _take_answer(row, reader, names) if is_open else messages


def listed_answers(answers: Any) -> list[str]:
    """Return the texts of a row's `answers`, each of which is right."""
    items = structured(answers)
    if isinstance(items, dict) and "text" in items:  # SQuAD's has the texts beside their positions.
        items = items["text"]
    # VQAv2 lists each annotator's answer as a mapping.
    return [
        as_text(item.get("answer") if isinstance(item, dict) else item, "one of `answers`") for item in as_list(items)
    ]


def _take_answer(row: RowFields, reader: TurnReader, names: tuple[str, ...]) -> list[Message]:
    name = row.first_name(names)
    if name is None:
        raise BadSample("no answer to learn from: the row's answer is empty")
    if name == "answers":
        # The field stays unread, so that `eval` and a row that is written again have all of them.
        answer = max(Counter(listed_answers(row.values[name])).items(), key=lambda item: item[1], default=("",))[0]
    else:
        answer = row.take(name)
    if is_turn_list(answer):
        return reader.read_turns(as_list(answer), name)
    if isinstance(answer, list) and len(answer) == 1:
        (answer,) = answer
    if isinstance(answer, bool) and name != "label":
        answer = str(answer)
    message = Message("assistant", [as_text(answer, f"`{row.keys[name]}`")], supervised=True)
    # A row's `reasoning` is as often an annotator's note.
    take_thought(row, message, ("reasoning_content", "thinking"))
    return [message]


def lacks_question(row: RowFields) -> bool:
    answer = row.values.get(row.first_name(_answer_names(row)) or "")
    is_whole_chat = isinstance(answer, list) and len(answer) > 1 and is_turn_list(answer)
    return not is_whole_chat and _question_name(row) is None


def _question_name(row: RowFields) -> str | None:
    # Alpaca's `input` may stand alone.
    usual_names = (*_QUESTION_NAMES, "input") if row.has_column(_QUESTION_NAMES) else _LESSER_QUESTION_NAMES
    name = row.first_name(row.names_for("question", usual_names))
    return None if name == "input" and _is_a_path(row.values[name]) else name


def _is_a_path(value: Any) -> bool:
    return looks_like_media(value) and " " not in str(value).strip()


def _take_question(row: RowFields, reader: TurnReader, default: str | None) -> list[Message]:
    """Read the row's question. One without gets the source's `prompt`, or else `default`."""
    name = _question_name(row)
    question = row.take(name) if name else _use_prompt(row) or default
    if question is None:
        raise BadSample("the row has an answer but no question", RowFault.NO_QUESTION)
    if name and is_turn_list(question):
        return reader.read_turns(as_list(question), name)
    question = as_text(question, "the question")
    if "input" in row.unread and not _is_a_path(row.unread["input"]):  # Alpaca splits a question in two.
        question += "\n" + as_text(row.take("input"), "`input`")
    for other_name, value in list(row.unread.items()):
        if BESIDE_AN_ANSWER.fullmatch(other_name) and _is_spelled_out(other_name, structured(value), question):
            row.take(other_name)
    return [reader.read_question(question)]


def _is_spelled_out(name: str, value: Any, question: str) -> bool:
    """Return whether a text is in the question already. An option must be there with its letter, as in `B. cat`."""
    letter = r"\b[A-Za-z][.):]\s*" if _OPTION.fullmatch(name) else ""
    return all(
        isinstance(item, str) and re.search(letter + re.escape(item.strip()), question) for item in as_list(value)
    )


def _use_prompt(row: RowFields) -> str | None:
    row.tally.findings.add(FieldTally.NEEDED_PROMPT)
    return row.source.prompt


def _take_history(row: RowFields) -> list[list[Any]]:
    history = structured(row.take("history")) or []
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BadSample(f"`history` is {quoted(history, 40)}, not a list of [question, answer] pairs")
    return history
