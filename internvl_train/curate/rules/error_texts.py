"""Recognises the text of an error that a server or a proxy has sent in place of a model's reply."""

import re
from http import HTTPStatus

_STATUS_PHRASE = "|".join(re.escape(status.phrase) for status in HTTPStatus if status >= HTTPStatus.BAD_REQUEST)
# An error page, a JSON error or a traceback may be of any length.
_ERROR_OPENING = re.compile(
    r"<!doctype|<html|<\?xml|<head|<h1|Traceback \(most recent"
    r"|\{\s*[\"'](?:error|errors|detail|message|code|status|object)[\"']\s*:"
    r"|[\[(*\s]*(?:[\w.]*(?:error|exception)|fatal|错误)(?: code)?(?: \d{3})?[\])*\s]*[:：]"
    r"|\[error\]|upstream (?:connect |request )?(?:error|timed? ?out)"
    rf"|(?:HTTP(?:/[\d.]+)? )?(?:error )?[45]\d\d\W+(?:{_STATUS_PHRASE}|(?:client|server) error|gateway time)",
    re.IGNORECASE,
)
# These words make an error only at the start of a short text. A caption may tell of an error on a screen.
_SHORT_ERROR = re.compile(
    rf"(?:{_STATUS_PHRASE}|error|failed|timeout|null|none|nan|undefined|\[object Object\]|(?:HTTP )?[45]\d\d)\W*$"
    r"|internal (?:server )?error|(?:service|server) (?:is )?(?:temporarily )?(?:unavailable|overloaded|busy|error)"
    r"|(?:the |our )?(?:request|connection|read|operation|upstream|gateway|server|service|model|engine)s? "
    r"(?:has |is |are |was )?(?:currently )?"
    r"(?:timed? ?-?out|failed|refused|reset|error|overloaded|busy|unavailable|not (?:found|loaded|ready|available))"
    r"|an? (?:unexpected |unknown |internal )?error (?:has )?occurred|something went wrong|no healthy upstream"
    r"|rate limit|too many requests|quota exceeded|(?:invalid|incorrect) api key|(?:cuda )?out of memory"
    r"|bad gateway|please try again|服务器?(?:内部)?(?:错误|繁忙|异常)|系统繁忙|请求(?:超时|失败)",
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
_MAX_SHORT_ERROR_LENGTH = 300


def is_error_text(reply: str) -> bool:
    text = reply.strip()
    if _ERROR_OPENING.match(text):
        return True
    if len(text) > _MAX_SHORT_ERROR_LENGTH:
        return False
    return bool(_SHORT_ERROR.match(text) or (_SERVICE_TALK.search(text) and not _TELLS_OF_A_PICTURE.search(text)))
