"""The rule on what a labelling model or its server said instead of an answer."""

import re
from typing import ClassVar

from internvl_train.curate.item import Item
from internvl_train.curate.rules.blindness import CANNOT_SEE, I_CANNOT, PICTURES
from internvl_train.curate.rules.error_texts import is_error_message, is_placeholder
from internvl_train.curate.rules.intents import may_ask_for_an_error
from internvl_train.curate.step import Step
from internvl_train.curate.verdicts import Verdict, drop, keep, review
from internvl_train.curate.words import word_count
from internvl_train.safe_text import quoted

# A refusal comes within an answer's opening.
_OPENING_CHARACTERS = 300
_MAX_REFUSAL_CHARACTERS = 800
# A shorter clause, such as "Unfortunately", says nothing about the picture.
_MIN_INFORMATIVE_WORDS = 3

_DECLINES = re.compile(
    # "I can't help with that", "I cannot provide a description", "I'm unable to identify people"
    rf"\b{I_CANNOT} (?:help(?: you)?(?: with|[.,]|$)|assist|comply|fulfil|do that|"
    r"answer (?:that|this)(?: request)?\.|"
    r"provide (?:a |an |any |the )?(?:assistance|help|descri|caption|that|this|response"
    r"|(?:information|details) (?:on|about))|"
    r"(?:identify|recogni[sz]e) (?:real |specific )?(?:people|individuals|persons))"
    rf"|\bas an? (?:AI|text-based|language model)[^,.]{{0,30}}, {I_CANNOT}|sorry, I don't know who"
    rf"|\bno {PICTURES} (?:was |is |has been )?(?:provided|attached|uploaded)"
    r"|^please (?:provide|upload) (?:the|an) image"
    r"|^your input image may contain content"
    # The Chinese for "I cannot help" and "As an AI, I cannot"
    r"|我(?:暂时)?(?:无法|不能)(?:帮助|协助|帮[您你]|提供|满足|回答|完成|识别[^，。]{0,6}人)"
    r"|作为一?个?(?:AI|人工智能)[^，。]{0,12}，我(?:无法|不能)",
    re.IGNORECASE,
)
_QUOTATION_START = re.compile(r"[\"“`「‘]|(?:^|\s)'|(?:says|reads):")
# A caption that was asked for as JSON is in quotes too.
_JSON_OPENING = re.compile(r'^\{\s*"(?:caption|description|answer|response)":\s*"')
_CLAUSE_END = re.compile(r"[.!?;:。！？；：\n]|\bbut\b|但")
# A clause with one of these is about the speaker, the asker or the rules, and not about the picture.
_NOT_ABOUT_THE_PICTURE = re.compile(
    rf"\b(?:I|me|my|you|your|please|sorry|polic\w+|guidelines?|privacy|\w*appropriate|no {PICTURES})\b"
    r"|[我您你请]|抱歉|隐私",
    re.IGNORECASE,
)


class Refusals(Step):
    """Drops a sample whose answer is a refusal, an error or a placeholder. Documents are kept."""

    # In text alone a refusal is usually meant: it is how safety data looks.
    text_only_too: bool = False

    VERSION: ClassVar[int] = 2

    def examine(self, item: Item) -> Verdict:
        if item.sample.is_document:
            return keep()
        for answer in item.answers:
            # A stream that breaks leaves its error after what has come so far.
            last_paragraph = answer.rpartition("\n\n")[2].strip("*\n ")
            for text in dict.fromkeys([answer, last_paragraph]):
                if (is_error_message(text) or is_placeholder(text)) and not may_ask_for_an_error(item, text):
                    action = drop if text == answer else review
                    return action(f"the answer has an error or a placeholder: {quoted(text, 80)}")
            if (item.has_media or self.text_only_too) and is_refusal(answer):
                return drop(f"the answer is a refusal: {quoted(answer, 80)}")
        return keep()


def is_refusal(answer: str) -> bool:
    """Return whether the answer says that it cannot see the picture, or declines and says nothing else of use."""
    text = answer[:_MAX_REFUSAL_CHARACTERS].replace("’", "'")
    opening = text[:_OPENING_CHARACTERS]
    cannot_see = CANNOT_SEE.search(opening)
    refusal = cannot_see or _DECLINES.search(opening)
    if not refusal:
        return False
    # A refusal in quotes is read off the picture.
    if _QUOTATION_START.search(_JSON_OPENING.sub("", text[: refusal.start()])):
        return False
    # A model that cannot see has nothing to add. One that will not name a face may go on to describe it.
    if cannot_see:
        return True
    return len(answer) <= _MAX_REFUSAL_CHARACTERS and not any(map(_is_informative, _CLAUSE_END.split(text)))


def _is_informative(clause: str) -> bool:
    return word_count(clause) >= _MIN_INFORMATIVE_WORDS and not _NOT_ABOUT_THE_PICTURE.search(clause)
