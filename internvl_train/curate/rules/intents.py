"""Tells what a sample's questions ask for. An answer that looks like a fault may be just what was asked."""

import re

from internvl_train.curate.item import Item

_ASKS_FOR_TEXT = re.compile(
    r"transcri|\bOCR\b|\b(?:reads?|says?|written|printed|(?<!alt )text|words?|extract)\b"
    r"|\b(?:type|write|copy) (?:it |this )?(?:out|up|down)\b|文字|文本|写[了着的]|识别|提取|转录",
    re.IGNORECASE,
)
_ASKS_FOR_A_LAYOUT = re.compile(
    r"\b(?:convert|digiti[sz]e|parse|markdown|html|latex|csv|json|the table|receipt|left to right|in order|sequence"
    r"|pattern)\b|内容|转[写换成为]|表格|依次|从左到右",
    re.IGNORECASE,
)
# This is narrower than the first, as a mere mention of words or of text will not do.
_ASKS_FOR_A_TRANSCRIPT = re.compile(
    r"transcri|\bOCR\b|\bwhat (?:do|does|did) (?:\S+ ){1,6}(?:say|read|spell)\b|\b(?:is|are|'s) (?:written|printed)\b"
    r"|\b(?:what|which)(?:'s| is| are)? (?:the |all |this )*(?:text|words?|letters?)\b"
    r"(?! (?:best |would |could )?(?:describ|colou?r|about))"
    r"|\b(?:read|extract|recogni[sz]e|type|copy|write) (?:out |off |down |up |all |the |this )*(?:text|words|lines)\b"
    r"|(?:^|[.\n] ?)(?:please )?(?:read|digiti[sz]e|parse|convert)\b"
    r"|\bwhat(?:'s| is| are) the (?:\w+ )?(?:title|headline|heading|brand)s?\b|\bwho (?:wrote|is the author)\b"
    r"|写[了着的]是?什么|(?:识别|提取|读出).{0,8}(?:文字|文本)|转[录写]|标题是",
    re.IGNORECASE,
)
_ASKS_ABOUT_A_SCREEN = re.compile(
    r"\b(?:screen\w*|page|dialog|pop-?up|window|terminal|console|display\w*|message|title|heading|label|sign|cell"
    r"|column|banner)s?\b|屏幕|截图|页面|弹窗|显示|提示",
    re.IGNORECASE,
)
_ASKS_ABOUT_PROGRAMS = re.compile(
    r"error|exception|traceback|\b(?:HTTP|status|API|JSON|SQL|regex|python|java\w*|pandas|excel|code|program|script"
    r"|function|command|outputs?|prints?|returns?|raises?|throws?|evaluates?|value|logs?|message|placeholder|template"
    r"|token|filler|dummy|translat\w+|slope|limit|divided)\b"
    # Code or a formula
    r"|[`=]|\w\(|\d ?/ ?\d|错误|报错|异常|输出|返回|状态码|提示|翻译|代码",
    re.IGNORECASE,
)
_ASKS_TO_REPEAT = re.compile(
    r"\b(?:\d+|ten|twelve|\w+teen|\w+ty|\w+ty-\w+|hundred|thousand|four|five|six|seven|eight|nine) "
    r"(?:more |identical |equal )?(?:times|copies|repeat\w*|lines|rows|zero\w*)\b"
    r"|\brepeat\b|[\d十百千五六七八九] ?[遍次]|重复"
    # A program's output, or a song
    r"|\brange\(|\bfor ?\(|\bwhile ?\(|[\"'] ?\* ?\d|\b(?:lyrics|song|chant|mantra)\b|歌词",
    re.IGNORECASE,
)


def asks_to_read(item: Item) -> bool:
    """Return whether the answer may go through what the picture shows, line by line or thing by thing."""
    return _asks_of_a_picture(item, _ASKS_FOR_TEXT, _ASKS_FOR_A_LAYOUT)


def asks_for_text(item: Item, question: str) -> bool:
    """Return whether the answer to one of the sample's questions is text that is read off a picture."""
    return item.has_media and bool(_ASKS_FOR_A_TRANSCRIPT.search(question))


def may_ask_for_an_error(item: Item, answer: str) -> bool:
    """Return whether an error's text or a placeholder could be the right answer."""
    if _asks_of_a_picture(item, _ASKS_FOR_TEXT, _ASKS_ABOUT_A_SCREEN):
        return True
    quoted_answer = re.compile(rf"(?<!\w){re.escape(answer.rstrip('.'))}(?!\w)", re.IGNORECASE)
    return any(_ASKS_ABOUT_PROGRAMS.search(question) or quoted_answer.search(question) for question in item.questions)


def asks_to_repeat(item: Item) -> bool:
    return any(map(_ASKS_TO_REPEAT.search, item.questions))


def _asks_of_a_picture(item: Item, *patterns: re.Pattern[str]) -> bool:
    return item.has_media and any(pattern.search(question) for pattern in patterns for question in item.questions)
