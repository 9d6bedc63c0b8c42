"""Recognises what a server, a proxy or a script has left in place of an answer: an error, or a placeholder.

A wrong guess about a stored answer loses a sample, so `is_error_message` takes only texts that are nothing else.
A wrong guess about a model's fresh reply only asks again, so `may_be_error_reply` takes more.
"""

import re
from http import HTTPStatus

_MAX_SHORT_ERROR_LENGTH = 300
_STATUS_PHRASE = "|".join(re.escape(status.phrase) for status in HTTPStatus if status >= HTTPStatus.BAD_REQUEST)
_STATUS_LINE = rf"(?:HTTP(?:/[\d.]+)? )?(?:error )?[45]\d\d\W+(?:{_STATUS_PHRASE}|(?:client|server) error|gateway time)"
# These begin an error, which may be of any length.
_ERROR_OPENING = re.compile(
    r"Traceback \(most recent"
    r"|\{\s*[\"'](?:error|errors|detail)[\"']\s*:|\{\s*[\"'](?:object|type|status)[\"']\s*:\s*[\"']error"
    r"|[\[(*\s]*(?:[\w.]+(?:error|exception)|API error|error(?: code| \d{3})+)[\])*\s]*[:：]"
    r"|[\[<*$]+(?:api[ _])?error|upstream (?:connect |request )?(?:error|timed? ?out)|HTTPS?ConnectionPool\("
    r"|The response was filtered due to|This model's maximum context length|You exceeded your current quota"
    r"|You(?:'ve| have) (?:reached|hit|exceeded) (?:your|the|our) [\w ]{0,20}(?:limit|cap)\b"
    r"|Just a moment\W+Enable JavaScript|Checking your browser|Attention Required! \| Cloudflare"
    # Python's messages, as `str(error)` gives them
    r"|'\w+' object (?:has no attribute|is not)|\w+ index out of range|Expecting value: line|\[Errno \d+\]"
    r"|cannot identify image file|image file is truncated|name '\w+' is not defined"
    r"|(?-i:[A-Z_]*(?:_FAILED|_ERROR|ERROR_|_TIMEOUT)[A-Z\d_]*$)"
    rf"|(?:<[^<>]{{0,80}}>\s*){{0,8}}{_STATUS_LINE}",
    re.IGNORECASE,
)
_FAILURE = (
    r"internal (?:server )?error|(?:service|server) (?:is )?(?:temporarily )?(?:unavailable|overloaded|error)"
    r"|(?:the |our |that |API )?(?:request|connection|read|operation|upstream|gateway|server|service|model|engine)s? "
    r"(?:has |is |are |was )?(?:currently )?"
    r"(?:timed? ?-?out|failed|refused|reset|error|overloaded|unavailable|not (?:found|loaded|ready|available))"
    r"|an? (?:unexpected |unknown |internal )?error (?:has )?occurred|something went wrong|no healthy upstream"
    r"|(?:the server had|there was) an error|failed to (?:generate|fetch|load|get|process|obtain|parse)"
    r"|rate limit (?:reached|exceeded)|too many requests|quota exceeded|(?:invalid|incorrect) api key"
    r"|(?:cuda )?out of memory|bad gateway|network error|max retries exceeded"
    r"|服务器?(?:内部)?(?:错误|繁忙|异常)|系统繁忙|(?:请求|调用|生成)(?:超时|失败)|网络(?:错误|异常)|请求(?:过于|太)频繁"
)
# The failure is the whole first clause. "The request failed because of a strike" is an answer.
_FAILURE_ALONE = re.compile(
    rf"(?:(?:sorry|oops|error|fatal|抱歉|错误)\W+)?(?:{_FAILURE})"
    r"(?:\s*(?:[.!:;,(。！：，（\n]|$)"
    r"| (?:after \d|due to high|for \S+ in|by peer|with (?:status|other req|url)|provided)"
    r"| (?:while )?(?:process|generat)ing| (?:an? |the )?(?:response|answer|caption|image)\b)",
    re.IGNORECASE,
)
_PLACEHOLDER = re.compile(
    # What a language or a spreadsheet prints for a missing value, or for an object
    r"(?:(?-i:nan|NaN|NAN|NaT|null|NULL)|undefined|<NA>|#(?:N/A|VALUE!|REF!|NAME\?|ERROR!)"
    r"|(?:\[object \w+\],?)+|Promise \{ <pending> \}"
    r"|<[\w.<> ]+ at 0x[0-9a-f]+>|<Response \[\d+\]>|(?:ChatCompletion\w*|Choice)\(\w+=.*"
    # A template's slot that was never filled
    r"|\$?\{+ ?[\w.]*(?:answer|response|caption|output|description|text|content)\w* ?\}+|%s"
    r"|[\[<](?:(?:insert|your)\b[^\]>]*|(?:answer|response|caption|description)(?: here)?)[\]>]"
    r"|[\[<](?:placeholder|deleted|removed)[\]>]"
    # A model's special tokens, and nothing else
    r"|(?:</?s>|<(?:pad|unk|eos)>|<\|\w+\|>|\[PAD\]|\s)+"
    r"|\[?TODO(?::.{0,60})?\]?|placeholder|lorem ipsum dolor.*|[（(【]?待(?:补充|填写|标注)[)）】]?)\.?",
    re.IGNORECASE | re.DOTALL,
)
# Plain words around a slot, as in "There are {count} boats."
_SENTENCE_WITH_SLOTS = re.compile(r"[A-Z][a-z ,]{0,80} \{[a-z_]{3,30}\}(?:[a-z ,]|\{[a-z_]{3,30}\}){0,120}\.")

_MAY_OPEN_AN_ERROR = re.compile(
    r"<!doctype|<html|<\?xml|<head|<h1|\{\s*[\"'](?:message|code|status|object)[\"']\s*:"
    r"|[\[(*\s]*(?:error|exception|fatal|错误)[\])*\s]*[:：]",
    re.IGNORECASE,
)
# These words make an error only at the start of a short text. A caption may tell of an error on a screen.
_MAY_BE_A_SHORT_ERROR = re.compile(
    rf"(?:{_STATUS_PHRASE}|error|failed|timeout|none|(?:HTTP )?[45]\d\d)\W*$|{_FAILURE}|rate limit|please try again"
    r"|(?:the |our )?(?:server|service|model|engine)s? (?:is |are )?(?:currently )?busy",
    re.IGNORECASE,
)
# These may come anywhere in a short text, unless it tells of a picture.
_SERVICE_TALK = re.compile(
    r"try again|your (?:current )?(?:request|quota|api key|plan|prompt)|(?:had|encountered|returned) an error"
    r"|(?:network|server|connection|gateway|api) error|context (?:length|window)|rate.limit|timed out"
    r"|model \S* ?is (?:currently |still )?(?:loading|overloaded)|server is (?:busy|overloaded|down)|稍后[再重]试",
    re.IGNORECASE,
)
_TELLS_OF_A_PICTURE = re.compile(
    r"\b(?:image|picture|photo|screen|dialog|window|page|sign|poster|show|display|say|read)\w*\b|图|显示", re.IGNORECASE
)


def is_error_message(text: str) -> bool:
    return bool(_ERROR_OPENING.match(text) or (len(text) <= _MAX_SHORT_ERROR_LENGTH and _FAILURE_ALONE.match(text)))


def is_placeholder(text: str) -> bool:
    return bool(_PLACEHOLDER.fullmatch(text) or _SENTENCE_WITH_SLOTS.fullmatch(text))


def may_be_error_reply(reply: str) -> bool:
    text = reply.strip()
    if is_error_message(text) or is_placeholder(text) or _MAY_OPEN_AN_ERROR.match(text):
        return True
    if len(text) > _MAX_SHORT_ERROR_LENGTH:
        return False
    talks_of_the_service = _SERVICE_TALK.search(text) and not _TELLS_OF_A_PICTURE.search(text)
    return bool(_MAY_BE_A_SHORT_ERROR.match(text) or talks_of_the_service)
