"""Asks for a chain of thought, and finds the final answer in one."""

import re

INSTRUCTION = "\nThink step by step. Then end with a line of the form `Final answer: ANSWER`."

_FINAL_ANSWER_MARKER = re.compile(r"final answer(?:\s+is\b)?[\s*:：]*", re.IGNORECASE)
# A weaker marker: "answer is", "answer:", or the same in Chinese.
_ANSWER_MARKER = re.compile(r"answer(?:\s+is\b[\s:：]*|[\s*]*[:：])|答案[是为：:]+", re.IGNORECASE)
# The content of `\boxed{...}`, which may hold one more level of braces.
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
# A whole text inside `$...$`, `\(...\)` or `\[...\]`.
_MATH_DELIMITERS = re.compile(r"^\$+(.+?)\$+$|^\\[(\[](.+)\\[)\]]$")
# A line of only these characters is Markdown or LaTeX around the answer.
_MARKUP_CHARACTERS = " *`$\\[]:"


def split_thought(text: str) -> tuple[str, str]:
    """Return a reasoning model's `<think>` block, and the answer after it. An unfinished thought has no answer."""
    thought, end, answer = text.rpartition("</think>")
    if "<think>" in answer:
        return text.strip().removeprefix("<think>").strip(), ""
    if not end:
        return "", text
    return thought.strip().removeprefix("<think>").strip(), answer.strip()


def final_answer(text: str) -> str:
    """Return what follows the last marker of an answer, or else the last `\\boxed{}`, or else the last line."""
    marked_text = _text_after_marker(text)
    if marked_text is None:
        position = -1
    else:  # The answer is the first thing after a marker.
        position = 0
        text = marked_text

    boxed: list[str] = _BOXED.findall(text)
    if boxed:
        return boxed[position].strip()
    lines = [line for line in text.splitlines() if line.strip(_MARKUP_CHARACTERS)]
    if not lines:
        return ""
    answer = lines[position].strip(" *`").rstrip(".。").strip(" *`")
    return _MATH_DELIMITERS.sub(r"\1\2", answer).strip()


def _text_after_marker(text: str) -> str | None:
    """Return the rest of the text after the last marker of an answer, or None if it has no marker."""
    end = _end_of_last_match(_FINAL_ANSWER_MARKER, text)
    if end is None:
        end = _end_of_last_match(_ANSWER_MARKER, text)
        return None if end is None else text[end:]

    # After "Final answer", a weaker marker counts only on the answer's own line, as in "The answer is 42".
    rest = text[end:]
    first_line, _, _ = rest.strip().partition("\n")
    end = _end_of_last_match(_ANSWER_MARKER, first_line)
    return rest if end is None else rest.strip()[end:]


def _end_of_last_match(pattern: re.Pattern[str], text: str) -> int | None:
    matches = list(pattern.finditer(text))
    return matches[-1].end() if matches else None
