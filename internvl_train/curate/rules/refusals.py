"""The rule on what a labelling model or its server said instead of an answer, in English or Chinese."""

import re

from internvl_train.curate.item import Item
from internvl_train.curate.step import Step, Verdict, drop, keep
from internvl_train.curate.words import word_count
from internvl_train.safe_text import quoted

# A refusal comes within an answer's opening.
_OPENING_CHARACTERS = 300
_MAX_REFUSAL_CHARACTERS = 800
# A shorter clause, such as "Unfortunately", says nothing about the picture.
_MIN_INFORMATIVE_WORDS = 3

_I_CANNOT = (
    r"I ?(?:currently |actually )?(?:can(?:no|')?t|can not|won't|will not"
    r"|(?:am|'m) (?:unable to|not able to|not capable of)"
    r"|(?:do not|don't) (?:have (?:the (?:cap)?ability|access) to|feel comfortable))"
)
_PICTURES = r"(?:images?|pictures?|photos?|videos?|visual content)"
# The picture itself must be what is not seen: "I cannot see the image's left edge" is an answer.
_PHRASE_END = r"(?= ?[.,!;:\n]|$| (?:you|that|directly|or|and|so|but|as|at|here|in (?:this|your)|attached|provided)\b)"
_CANNOT_SEE = re.compile(
    # "I cannot view or analyze images", but not "I cannot see a dog in the image"
    rf"\b{_I_CANNOT} (?:directly |actually )?"
    rf"(?:(?:see|view|access|open|process|analy[sz]e?|interpret|describe?|display)(?:ing)?,? (?:or |and )?){{0,3}}"
    rf"(?:the |this |that |these |any |your |an? )?{_PICTURES}{_PHRASE_END}"
    # "I don't see an image attached"
    rf"|\bI (?:do not|don't) see an?y? {_PICTURES}(?: in your| attached| provided|[.,])"
    # The Chinese for "I cannot view the image that you provided"
    r"|我(?:目前|暂时)?(?:无法|不能|没有办法|没办法|没有)(?:直接)?(?:查看|看到|看见|收到|识别|处理|分析|访问|描述)"
    r"(?:[您你](?:提供|上传|发送)的|这张|该|此|任何)?(?:图片|图像|照片|视频)(?:的?内容|的能力)?(?:[，。！,.]|$)",
    re.IGNORECASE,
)
_DECLINES = re.compile(
    # "I can't help with that", "I cannot provide a description", "I'm unable to identify people"
    rf"\b{_I_CANNOT} (?:help(?: you)?(?: with|[.,]|$)|assist|comply|fulfil|do that|"
    r"answer (?:that|this)(?: request)?\.|"
    r"provide (?:a |an |any |the )?(?:assistance|help|descri|caption|that|this|response"
    r"|(?:information|details) (?:on|about))|"
    r"(?:identify|recogni[sz]e) (?:real |specific )?(?:people|individuals|persons))"
    rf"|\bas an? (?:AI|text-based|language model)[^,.]{{0,30}}, {_I_CANNOT}|sorry, I don't know who"
    rf"|\bno {_PICTURES} (?:was |is |has been )?(?:provided|attached|uploaded)"
    r"|^please (?:provide|upload) (?:the|an) image"
    r"|^your input image may contain content"
    # The Chinese for "I cannot help" and "As an AI, I cannot"
    r"|我(?:暂时)?(?:无法|不能)(?:帮助|协助|帮[您你]|提供|满足|回答|完成|识别[^，。]{0,6}人)"
    r"|作为一?个?(?:AI|人工智能)[^，。]{0,12}，我(?:无法|不能)",
    re.IGNORECASE,
)
_QUOTATION_START = re.compile(r"[\"“`「‘]|(?:^|\s)'|(?:says|reads):")
_CLAUSE_END = re.compile(r"[.!?;:。！？；：\n]|\bbut\b|但")
# A clause with one of these is about the speaker, the asker or the rules, and not about the picture.
_NOT_ABOUT_THE_PICTURE = re.compile(
    rf"\b(?:I|me|my|you|your|please|sorry|polic\w+|guidelines?|privacy|\w*appropriate|no {_PICTURES})\b"
    r"|[我您你请]|抱歉|隐私",
    re.IGNORECASE,
)
_ASKS_TO_READ = re.compile(
    r"transcri|\bOCR\b|\bread\b|\b(?:say|written)\b|\btext (?:in|on|from)\b|文字|写[了着的]", re.IGNORECASE
)
_SERVER_ERROR = re.compile(
    r"Error code: \d{3} - \{"
    r"|\{\s*[\"']error[\"']:\s*\{\s*[\"'](?:message|code)[\"'].{0,200}(?:rate limit|quota|API key)"
    r"|The response was filtered due to the prompt triggering",
    re.IGNORECASE | re.DOTALL,
)


class Refusals(Step):
    """Drops a sample whose answer is a refusal or a server's error. Documents are kept."""

    # In text alone a refusal is usually meant: it is how safety data looks.
    text_only_too: bool = False

    def examine(self, item: Item) -> Verdict:
        if item.sample.is_document:
            return keep()
        for answer in item.answers:
            # Where the question asks to read something, the error may be what the picture shows.
            if _SERVER_ERROR.match(answer) and not any(map(_ASKS_TO_READ.search, item.questions)):
                return drop(f"the answer is a server's error: {quoted(answer, 80)}")
            if (item.has_media or self.text_only_too) and is_refusal(answer):
                return drop(f"the answer is a refusal: {quoted(answer, 80)}")
        return keep()


def is_refusal(answer: str) -> bool:
    """Return whether the answer says that it cannot see the picture, or declines and says nothing else of use."""
    text = answer[:_MAX_REFUSAL_CHARACTERS].replace("’", "'")
    opening = text[:_OPENING_CHARACTERS]
    cannot_see = _CANNOT_SEE.search(opening)
    refusal = cannot_see or _DECLINES.search(opening)
    if not refusal:
        return False
    # A refusal in quotes is read off the picture.
    if _QUOTATION_START.search(text[: refusal.start()]):
        return False
    # A model that cannot see has nothing to add. One that will not name a face may go on to describe it.
    if cannot_see:
        return True
    return len(answer) <= _MAX_REFUSAL_CHARACTERS and not any(map(_is_informative, _CLAUSE_END.split(text)))


def _is_informative(clause: str) -> bool:
    return word_count(clause) >= _MIN_INFORMATIVE_WORDS and not _NOT_ABOUT_THE_PICTURE.search(clause)
