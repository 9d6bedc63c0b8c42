"""Reads a preference pair, which is a row with a chosen and a rejected answer to one question.

The row is split into two ordinary rows, one with each answer. Those are parsed like any other, and joined again. So
pairs can come in every format of chats and of questions.
"""

import re
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from internvl_train.data.sources.rows.conversations import is_turn_list, role_of
from internvl_train.data.sources.rows.fields import SET_ASIDE, RowFields, with_set_aside
from internvl_train.data.sources.rows.flat import ANSWER_NAMES
from internvl_train.data.sources.rows.values import as_list, as_objects, as_weight, structured
from internvl_train.data.sources.sample import Sample
from internvl_train.errors import BadSample, RowFault

_ANSWER_WORD = "(response|answer|output|text|message|conversation|completion)s?"
CHOSEN_NAME = re.compile(f"chosen(_{_ANSWER_WORD})?|{_ANSWER_WORD}_chosen")
REJECTED_NAME = re.compile(f"rejected(_{_ANSWER_WORD})?|{_ANSWER_WORD}_rejected")
PAIR_KEYS = ("chosen", "rejected", "rejected_response")
_CHAT_NAMES = ("conversations", "messages")
_FLAGS = ("0", "1", "0.0", "1.0", "true", "false", "yes", "no")


class PairRows(NamedTuple):
    """A row with the chosen answer, and one with the rejected answer, if there is one."""

    chosen: RowFields
    rejected: RowFields | None


def split_pair(row: RowFields) -> PairRows:
    """Return a row for each answer. A row that is no pair comes back as it is."""
    chosen_name, rejected_name = _names_of_answers(tuple(row.keys))
    chosen = row.values.get(chosen_name)
    rejected = row.values.get(rejected_name)
    if rejected is None and (chosen is None or row.first_name(ANSWER_NAMES)):
        return PairRows(row, None)
    # A flag such as `rejected: 0` is no answer. It stays unread, and stops the source.
    may_be_flag = chosen is None and rejected_name == "rejected" and "rejected" not in row.source.columns
    if isinstance(chosen, bool) or isinstance(rejected, bool) or (may_be_flag and str(rejected).lower() in _FLAGS):
        return PairRows(row, None)
    if chosen is None and chosen_name in row.keys:
        raise BadSample(f"`{row.keys[chosen_name]}` is empty")
    if as_weight(row.values.get("is_tie")):
        raise BadSample("it is marked as a tie", RowFault.NO_PREFERENCE)

    row = row.changed(removed=[chosen_name, rejected_name, "is_tie"], added={})
    if chosen is None:  # In ms-swift's pairs, the row's own answer is the chosen one.
        return PairRows(row, _with_answer(row, rejected))
    row = _without_own_answer(row, chosen)
    return PairRows(_with_answer(row, chosen), None if rejected is None else _with_answer(row, rejected))


@lru_cache(maxsize=1024)
def _names_of_answers(names: tuple[str, ...]) -> tuple[str, str]:
    """Return the names under which a row with these fields would have its chosen and its rejected answer."""
    chosen_name = min(filter(CHOSEN_NAME.fullmatch, names), key=len, default="chosen")
    rejected_name = min(filter(REJECTED_NAME.fullmatch, names), key=len, default="rejected")
    return chosen_name, rejected_name


def _without_own_answer(row: RowFields, chosen: Any) -> RowFields:
    """Set aside an answer beside `chosen` and `rejected`, such as the truth that they were judged by, and say so."""
    chat_name = row.first_name(_CHAT_NAMES)
    if chat_name and row.values[chat_name] != chosen:
        turns = as_objects(row.values[chat_name], chat_name)
        if _is_whole_chat(chosen) or _without_last_answer(turns) != turns:
            row.tally.notes.add(f"`chosen` takes the place of the last answer in `{row.keys[chat_name]}`")
    own_answers = {name: row.values[name] for name in ANSWER_NAMES if name in row.values}
    for name in own_answers:
        row.tally.add_unknown(f"`{row.keys[name]}`")
    earlier = {SET_ASIDE: row.values[SET_ASIDE]} if SET_ASIDE in row.values else {}
    return row.changed(removed=own_answers, added=with_set_aside(earlier, own_answers))


def _with_answer(row: RowFields, answer: Any) -> RowFields:
    """Return the row with this in place of its last answer. It may be a text, a turn, or the turns of a whole chat."""
    if is_turn_list(structured(answer)):
        answer = structured(answer)
    chat_name = row.first_name(_CHAT_NAMES)
    if chat_name is None:
        return row.changed(ANSWER_NAMES, {"answer": answer})
    if _is_whole_chat(answer):
        return row.changed(ANSWER_NAMES, {chat_name: answer})
    prompt = _without_last_answer(as_objects(row.values[chat_name], chat_name))
    return row.changed(ANSWER_NAMES, {chat_name: prompt, "answer": answer})


def _is_whole_chat(answer: Any) -> bool:
    turns = structured(answer)
    return is_turn_list(turns) and role_of(as_list(turns)[0]) != "assistant"


def _without_last_answer(turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
    stop = len(turns)
    while stop and role_of(turns[stop - 1]) == "assistant":
        stop -= 1
    return turns[:stop]


def join_pair(chosen: Sample, rejected: Sample) -> Sample:
    """Return the pair of two chats that differ only in their last answer. Earlier answers are part of the prompt."""
    for side, sample in {"chosen": chosen, "rejected": rejected}.items():
        answer = sample.turns[-1]
        if sample.is_document or not answer.supervised or not answer.text.strip():
            raise BadSample(f"the {side} answer is missing, empty or not supervised")
        if not all(isinstance(part, str) for part in answer.parts):
            raise BadSample(f"the {side} answer holds a picture; a pair's pictures must be in its question")
    prompt, other_prompt = (
        tuple(replace(turn, supervised=False, masked_parts=()) for turn in sample.turns[:-1])
        for sample in (chosen, rejected)
    )
    if prompt != other_prompt:
        raise BadSample("the chosen and the rejected chat differ before their last answer")
    if not any(turn.role == "user" for turn in prompt):
        raise BadSample("the pair has no question", RowFault.NO_QUESTION)
    if chosen.turns[-1].text == rejected.turns[-1].text:
        raise BadSample("the chosen and the rejected answer are the same", RowFault.NO_PREFERENCE)
    return replace(chosen, turns=(*prompt, chosen.turns[-1]), rejected=rejected.turns[-1])
