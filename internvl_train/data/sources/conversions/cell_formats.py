"""Shows a workbook's number or date as its cell does. A cell that shows `1.50` holds 1.5 and the format `0.00`.

A workbook does not say which country it was typed in. So the decimal mark is a point, and names of months are English.
"""

import re
from datetime import date, datetime, time
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import lru_cache
from typing import Any

# A format is made of these: quoted or escaped text, padding, a bracket, a run of digits' places, a part of a date, or
# any other character.
_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|[#?,.]*[0#?][0#?,.]*|y+|m+|d+|h+|s+|.', re.IGNORECASE | re.DOTALL
)
_PLACES = re.compile(r"[#?,.]*[0#?][0#?,.]*")
_CURRENCY = re.compile(r"\[\$([^-\]]*)")
_COLOUR = re.compile(r"\[(black|blue|cyan|green|magenta|red|white|yellow|color ?\d+)\]", re.IGNORECASE)
_DATE_CODES = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "dddd": "%A", "ddd": "%a", "am/pm": "%p"}
# A spreadsheet keeps so many digits of a number. The largest has about 300 more before its point.
_SIGNIFICANT_DIGITS = 15
_MAX_DIGITS = 600


def shown_text(value: Any, number_format: str) -> str | None:
    """Return what the cell shows, or None for a format that is not known here, such as a fraction's."""
    if isinstance(value, bool):
        return str(value).upper()
    sections = _sections_of(number_format)
    if isinstance(value, date | time):
        return _show_date(value, sections[0])
    if not isinstance(value, int | float):
        return None
    number = Decimal(value if isinstance(value, int) else f"{value:.{_SIGNIFICANT_DIGITS}g}")
    # A format may have a second section for negative numbers, and a third for zero.
    if number < 0 and len(sections) > 1 and sections[1] != ["@"]:
        return _show_number(-number, sections[1])
    if number == 0 and len(sections) > 2:
        return _show_number(number, sections[2])
    text = _show_number(abs(number), sections[0])
    return f"-{text}" if number < 0 and text is not None else text


@lru_cache(maxsize=256)
def _sections_of(number_format: str) -> list[list[str]]:
    sections: list[list[str]] = [[]]
    for token in _TOKEN.findall(number_format):
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    return sections


def _literal(token: str) -> str | None:
    """Return the text of a token that stands for no part of the value, or None if it is not such a token."""
    if token[0] in '"\\':
        return token[1:].removesuffix('"') if token[0] == '"' else token[1:]
    if token[0] in "_*" or _COLOUR.fullmatch(token):
        return ""
    if currency := _CURRENCY.match(token):
        return currency[1]
    is_code = token[0] == "[" or (token.isascii() and token[0].isalnum()) or _PLACES.fullmatch(token)
    return None if is_code else token


def _show_number(number: Decimal, tokens: list[str]) -> str | None:
    if "/" in tokens:
        return None
    number *= 100 ** tokens.count("%")
    runs = [token for token in tokens if _PLACES.fullmatch(token)]
    digits_by_run = _fill_runs(number, runs)
    if digits_by_run is None:
        return None
    texts = []
    for token in tokens:
        if _PLACES.fullmatch(token):
            text: str | None = digits_by_run.pop(0)
        else:
            text = f"{number:f}" if token.lower() in ("general", "@") else _literal(token)
        if text is None:
            return None
        texts.append(text)
    return "".join(texts).strip()


def _fill_runs(number: Decimal, runs: list[str]) -> list[str] | None:
    """Return the digits for each run of places. There are several in a format such as `000-0000`."""
    if len(runs) > 1:
        if any(run.strip("0") for run in runs):
            return None
        digits = _fill_places(number, "".join(runs))
        later_runs = []
        for run in reversed(runs[1:]):
            later_runs.append(digits[-len(run) :])
            digits = digits[: -len(run)]
        return [digits, *reversed(later_runs)]
    if any(run.endswith(",") for run in runs):  # This shows thousands or millions.
        return None
    return [_fill_places(number, run) for run in runs]


def _fill_places(number: Decimal, places: str) -> str:
    """Write a number in places such as `#,##0.00`, where `0` is a digit that is shown even if it is not needed."""
    whole_places, point, decimal_places = places.partition(".")
    with localcontext(prec=_MAX_DIGITS, rounding=ROUND_HALF_UP):
        whole, _, decimals = f"{number:.{len(decimal_places)}f}".partition(".")
    if "," in whole_places:
        whole = f"{int(whole):,}"
    whole = whole.lstrip("0").zfill(whole_places.count("0"))
    return whole + point + decimals.rstrip("0").ljust(decimal_places.count("0"), "0")


def _show_date(value: date | time, tokens: list[str]) -> str | None:
    if isinstance(value, time):
        moment = datetime.combine(date.min, value)
    else:
        moment = value if isinstance(value, datetime) else datetime.combine(value, time())
    codes = [token.lower() for token in tokens if _literal(token) is None]
    hour = (moment.hour - 1) % 12 + 1 if "am/pm" in codes else moment.hour
    texts = []
    codes_done = 0
    for token in tokens:
        text = _literal(token)
        if text is None:
            code = token.lower()
            # `m` means minutes after hours or before seconds, and else the month.
            follows_hours = codes_done > 0 and codes[codes_done - 1].startswith("h")
            codes_done += 1
            is_minutes = follows_hours or "".join(codes[codes_done:]).startswith("s")
            numbers = {
                "m": moment.minute if is_minutes else moment.month,
                "d": moment.day,
                "h": hour,
                "s": moment.second,
            }
            if code in _DATE_CODES:
                text = moment.strftime(_DATE_CODES[code])
            elif code[0] in numbers and len(code) <= 2:
                text = str(numbers[code[0]]).zfill(len(code))
            else:
                return None
        texts.append(text)
    return "".join(texts).strip()
