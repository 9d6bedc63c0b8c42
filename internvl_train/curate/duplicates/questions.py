"""Decides whether a text asks a test set's question, or another that only resembles it."""

import re
from collections import Counter
from difflib import SequenceMatcher
from enum import Enum, auto

from internvl_train.curate.words import normalized_words

_MARKDOWN_OR_LATEX_DELIMITER = re.compile(r"[$`#]|\*\*|\\[()\[\]]")
_LABEL = re.compile(
    r"^[^\w\n]*(?:q|question|options|choices|problem|task|user|human|问题?|题目) ?\d* ?[:：.]\s*",
    re.IGNORECASE | re.MULTILINE,
)
_OPTION_LABEL = re.compile(r"(?<!\S)(?:\([A-Ea-e]\)|[A-Ea-e]\)|[A-E][.:])\s")
_MIN_OPTIONS = 3
_SENTENCE_END = re.compile(r"(?<=[.!?:])\s+|(?<=[。！？：\n])")
# These sentences say how to answer, or are politeness. They leave the question what it is.
_INSTRUCTION = re.compile(
    r"(?:please,? |now,? |just |only )*"
    r"(?:(?:answer|respond|reply)(?: (?:this|the|with|in|using|only|as|briefly|concisely|directly|below)\b[^\d]*)?"
    r"|(?:be|keep (?:it|your answer)) (?:brief|short|concise)[^\d]*"
    r"|(?:let'?s |let us )?(?:think|reason) (?:step|carefully|first|it|before|about it)\b[^\d]*"
    r"|(?:explain|show|justify|put|give|state|provide) (?:only |just )?(?:your|the|an?) (?:final |short |brief )?"
    r"(?:answer|reasoning|work|steps)\b[^\d]*"
    r"|solve (?:this|the following)(?: \w+){0,4}|(?:a )?quick question|one word(?: only)?|a|hi|hey|hello"
    r"|thanks?(?: you)?(?: in advance)?"
    r"|请?(?:简要|简短|直接|逐步|一步一步)?(?:回答|思考|作答).{0,10}|你好|请问|谢谢)\W*",
    re.IGNORECASE,
)
_IS_FIGURE = re.compile(r".*\d.*|[-+*/^=<>!≠≤≥×÷%]")


class Likeness(Enum):
    SAME = auto()
    # Some words differ, which may or may not change the answer.
    UNCLEAR = auto()
    OTHER = auto()


def question_words(text: str) -> list[str]:
    """Return the words by which questions are compared, so that neither formatting nor an instruction hides a leak."""
    text = _LABEL.sub("", _MARKDOWN_OR_LATEX_DELIMITER.sub("", text))
    # Options may come in any order, and under any labels.
    stem, *options = _OPTION_LABEL.split(text)
    if len(options) >= _MIN_OPTIONS:
        last_option, _, after = options[-1].partition("\n")
        text = "\n".join([stem, *sorted(option.strip().casefold() for option in [*options[:-1], last_option]), after])
    sentences = [sentence.strip() for sentence in _SENTENCE_END.split(text)]
    asking = [sentence for sentence in sentences if not _INSTRUCTION.fullmatch(sentence)]
    return normalized_words("\n".join(asking)) or normalized_words(text)


def likeness(test_words: list[str], words: list[str]) -> Likeness:
    """Compare a long test question with a text that has most of it. More or less text around it changes nothing."""
    # Options in another order are the same question.
    has_all_figures = Counter(_figures(test_words)) <= Counter(_figures(words))
    result = Likeness.SAME
    changes = SequenceMatcher(None, test_words, words, autojunk=False).get_opcodes()
    for number, (kind, start, stop, other_start, other_stop) in enumerate(changes):
        is_at_an_end = number in (0, len(changes) - 1)
        if kind == "equal" or (is_at_an_end and kind != "replace"):
            continue
        removed = _figures(test_words[start:stop])
        added = _figures(words[other_start:other_stop])
        if (removed and added and not has_all_figures) or (kind == "insert" and added == ["!"]):
            return Likeness.OTHER
        result = Likeness.UNCLEAR
    return result


def _figures(words: list[str]) -> list[str]:
    """Return the numbers and the signs of mathematics."""
    return [word.replace(",", "") for word in words if _IS_FIGURE.fullmatch(word)]
