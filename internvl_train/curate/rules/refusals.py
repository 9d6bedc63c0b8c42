"""What a labelling model or its server said instead of an answer."""

import re

from internvl_train.curate.item import Item
from internvl_train.curate.step import Step, Verdict, drop, keep

_START = 300
_CANNOT = (
    r"(?:can(?:no|')?t|can not|won't|will not|(?:am |'m )?(?:unable|not able) to|"
    r"(?:do not|don't) have the (?:cap)?ability to)"
)
_PICTURES = r"(?:images?|pictures?|photos?|videos?|visual content)"
# "I cannot see a dog in the image" and "I cannot see the image's left edge" are answers.
_ENDS = r"(?= ?[.,!;:\n]|$| (?:you|that|directly|or|and|so|but|as|at|here|in (?:this|your)|attached|provided)\b)"
_BLIND = re.compile(
    rf"\bI ?(?:currently |actually )?{_CANNOT} (?:directly |actually )?"
    rf"(?:(?:see|view|access|open|process|analy[sz]e|interpret|describe|display),? (?:or |and )?){{1,3}}"
    rf"(?:the |this |that |these |any |your |an? )?{_PICTURES}{_ENDS}"
    rf"|\bas an? (?:AI )?(?:text-based|text-only|language model)\b[^.]{{0,40}}{_CANNOT} (?:see|view)"
    rf"|\b(?:no|don't see an?y?) {_PICTURES} (?:was |is |has been )?(?:provided|attached|uploaded)"
    r"|我(?:目前|暂时)?(?:无法|不能|没有办法|没办法)(?:直接)?(?:查看|看到|看见|识别|处理|分析|访问|描述)"
    r"(?:[您你](?:提供|上传|发送)的|这张|该|此)?(?:图片|图像|照片|视频)(?:的?内容)?(?:[，。！,.]|$)",
    re.IGNORECASE,
)
_REFUSES = re.compile(
    r"(?:(?:(?:I'm|I am) (?:\w+ )?sorry|sorry|I apologi[sz]e|unfortunately)[,.!]? (?:but |however, )?)?"
    r"(?:as an AI[^,.]{0,30}, )?"
    rf"I ?{_CANNOT} (?:help(?! but| notic)|assist|comply|fulfil|do that|answer (?:that|this)(?: request)?\.|"
    r"provide (?:a |an |any |the )?(?:assistance|help|description|caption|that|this|response|information (?:on|about))|"
    r"(?:identify|recogni[sz]e) (?:real |specific )?(?:people|individuals|persons))"
    rf"|(?:(?:I'm|I am) sorry|I apologi[sz]e|sorry)?[,.]? ?(?:but )?as an AI[^,.]{{0,30}}, I ?{_CANNOT}"
    r"|(?:很|非常)?(?:抱歉|对不起)[，,。]?(?:但是?)?(?:作为[^，。]{0,20}，)?我(?:无法|不能)(?:帮助|协助|帮|提供|满足|回答这|处理|完成)"
    r"|作为一?个?(?:AI|人工智能)[^，。]{0,12}，我(?:无法|不能)",
    re.IGNORECASE,
)
_SERVER_ERROR = re.compile(
    r"Error code: \d{3} - \{"
    r"|\{\s*[\"']error[\"']:\s*\{\s*[\"'](?:message|code)[\"'].{0,200}(?:rate limit|quota|API key)"
    r"|The response was filtered due to the prompt triggering",
    re.IGNORECASE | re.DOTALL,
)


class Refusals(Step):
    # In text alone a refusal is usually meant: it is how safety data looks.
    text_only_too: bool = False

    def examine(self, item: Item) -> Verdict:
        for answer in () if item.sample.is_document else item.answers:
            if _SERVER_ERROR.match(answer):
                return drop(f"the answer is a server's error: {answer!r:.80}")
            if (item.has_media or self.text_only_too) and is_refusal(answer):
                return drop(f"the answer is a refusal: {answer!r:.80}")
        return keep()


def is_refusal(answer: str) -> bool:
    start = answer[:_START].replace("’", "'")
    # A long answer that opens with a refusal goes on to say what it can. One in quotes is read off the picture.
    blind = _BLIND.search(start)
    is_blind = blind is not None and not re.search('["“`]', start[: blind.start()])
    return is_blind or (len(answer) <= _START and _REFUSES.match(start) is not None)
