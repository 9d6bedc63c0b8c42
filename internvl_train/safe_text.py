"""Makes text from users' files safe to show: it must neither reveal a secret nor drive the terminal."""

import re
from typing import NamedTuple

# In a chain such as `zip://a.png::https://host/all.zip`, only the last link reaches a server.
_UP_TO_SERVER = re.compile(r"(?:(?!https?:|s?ftp:)\w+(?:://(?:(?!::).)*)?::)*+[\w+.-]+://", re.I | re.S)
_LOGIN = re.compile(
    r"[^/?#:@\[]*:(?!\d*(?:[/?#]|$))[^@]*@(?:[^/?#]*@)?"  # What follows the colon is no port, so it is a password.
    r"|[^/?#]*@"
)
# A store's keys and patterns may hold a plain `?`.
_QUERY_START = re.compile(r"\?(?=[\w-]+=)")
_HTTP_QUERY_START = re.compile(r"[?#]")
# Azure writes `CONTAINER@ACCOUNT` where others have a login.
_PROTOCOLS_WITHOUT_LOGIN = ("abfs", "abfss", "az", "wasb", "wasbs")

# A URL in quotes runs to the closing quote, and any other to the next space.
_URL_IN_TEXT = re.compile(
    r"""(?<=")\w{1,16}://(?:[^"\\\n]|\\.)*+"""
    r"""|(?<=')\w{1,16}://(?:[^'\\\n]|\\.)*+"""
    r"""|\w{1,16}://[^\s`"]*"""
)
# A URL may have been mistyped, or made into a `Path`.
_URL_AS_PATH = re.compile(r"\b(https?|s?ftp|s3|gs):/(?!/)")
_QUERY_AFTER_PATH = re.compile(r"(?<=\w)\?[\w-]{1,64}=[^\s'\"`]*")
# These are the control characters other than a tab and a line break, and those that turn the direction of text.
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


class SplitUrl(NamedTuple):
    """A URL, parted into what may be shown and what may not."""

    public: str
    # This is `user:password@` or `token@`, or is empty.
    login: str
    # This starts with its `?`, or is empty.
    query: str


def split_at_server(url: str) -> tuple[str, str]:
    """Return a URL up to the `://` of its last link, and the rest. The first is empty if that link is a local path."""
    start = _UP_TO_SERVER.match(url)
    return (start[0], url[start.end() :]) if start else ("", url)


def split_off_secrets(url: str) -> SplitUrl:
    """Take the login and the query string out of a URL. A local path has neither."""
    protocols, rest = split_at_server(url)
    protocol = protocols.rpartition("::")[2].removesuffix("://").lower()
    if protocol in ("", "file"):
        return SplitUrl(url, "", "")
    login_match = None if protocol in _PROTOCOLS_WITHOUT_LOGIN else _LOGIN.match(rest)
    login = login_match[0] if login_match else ""
    rest = rest.removeprefix(login)
    query_start = _HTTP_QUERY_START if protocol in ("http", "https") else _QUERY_START
    path = query_start.split(rest, maxsplit=1)[0]
    return SplitUrl(protocols + path, login, rest.removeprefix(path))


def without_secrets(text: str) -> str:
    """Take the login and the query string out of each URL in a text, such as a library's message or a row's JSON."""
    text = _URL_AS_PATH.sub(r"\1://", text)
    if "://" in text:
        text = _URL_IN_TEXT.sub(lambda url: split_off_secrets(url[0]).public, text)
    return _QUERY_AFTER_PATH.sub("", text)


def escaped(text: str) -> str:
    r"""Spell out the control characters other than tabs and line breaks, as in `\x1b`."""
    return _CONTROL_CHARACTER.sub(lambda character: ascii(character[0])[1:-1], text)


def escaped_line(text: str) -> str:
    """Spell out every control character, so that the text cannot pass for several lines."""
    return escaped(text).replace("\n", r"\n").replace("\t", r"\t")


def quoted(value: object, limit: int) -> str:
    """Return the start of a value's `repr`, for a message. Secrets go first, as a cut URL no longer shows its login."""
    return without_secrets(repr(value))[:limit]
