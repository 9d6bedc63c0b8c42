"""The field types and the base class that the training config and the curation config are built from.

Values from YAML and from the command line arrive as text, so these types also convert text.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from internvl_train.io.location import Location
from internvl_train.io.paths import checked_path

_SECONDS_PER_UNIT = {"days": 86400, "hours": 3600, "minutes": 60, "seconds": 1}
_MAX_DAYS = 100_000
_DECIMAL = r"\d+(?:\.\d+)?"
_DURATION_WITH_UNITS = re.compile(
    rf"(?:(?P<days>{_DECIMAL})d ?)?"
    rf"(?:(?P<hours>{_DECIMAL})h ?)?"
    rf"(?:(?P<minutes>{_DECIMAL})m ?)?"
    rf"(?:(?P<seconds>{_DECIMAL})s)?"
)
_SLURM_DURATION = re.compile(r"(?:(?P<days>\d+)-)?(?P<hours>\d+):(?P<minutes>\d\d):(?P<seconds>\d\d)")


class Section(BaseModel):
    """An immutable group of settings, which refuses unknown keys, infinity and NaN."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


def parse_duration(duration: str) -> float:
    """Return the seconds in a text such as `90m`, `23h30m` or `23:30:00`."""
    match = _DURATION_WITH_UNITS.fullmatch(duration) or _SLURM_DURATION.fullmatch(duration)
    amounts = match.groupdict(default="0") if match else {}
    seconds = sum(float(amount) * _SECONDS_PER_UNIT[unit] for unit, amount in amounts.items())
    if not seconds:
        raise ValueError("must be a time with its unit, such as 90m, 23h30m or 23:30:00")
    if seconds > _MAX_DAYS * _SECONDS_PER_UNIT["days"]:
        raise ValueError(f"must be at most {_MAX_DAYS} days")
    return seconds


def parse_step_range(span: str) -> range:
    """Return the steps in a text such as `501`, or `501-520`, which includes both ends."""
    match = re.fullmatch(r"(?P<first>\d+)(?: ?- ?(?P<last>\d+))?", span)
    if match:
        first = int(match["first"])
        last = int(match["last"] or first)
        if first <= last:
            return range(first, last + 1)
    raise ValueError("must be a step or a rising range of steps, such as 501-520")


def as_list(value: Any) -> Any:
    """Return a list for null, one integer or comma-separated text. Leave anything else for the field to check."""
    if value is None:
        return []
    if isinstance(value, int):
        return [value]
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return value


def as_list_unsplit(value: Any) -> Any:
    """Return a list for null or for one text, which stays whole because a path or a token may hold commas."""
    if value is None:
        return []
    if isinstance(value, str):
        return [value]
    return value


def _unwrap_single(values: list[str]) -> str | list[str]:
    return values[0] if len(values) == 1 else values


def _parse_integer(value: Any) -> Any:
    """Convert text such as `2e4` to an integer. Leave what is no number for the field to refuse."""
    if isinstance(value, bool):  # pydantic would take True for 1.
        raise ValueError("must be a valid integer")
    if not isinstance(value, str):
        return value
    if value.isdecimal():
        return int(value)
    try:
        number = float(value)
    except ValueError:
        return value
    return int(number) if number.is_integer() else number


def _parse_interval(value: Any) -> int | float:
    with suppress(ValueError, TypeError, OverflowError):
        number = float(value)
        if 0 < number < 1:
            return number
        if number >= 1 and number.is_integer() and not isinstance(value, bool):
            return int(number)
    raise ValueError("must be a whole number of steps, or a share of the run below 1, such as 0.1")


def _check_server_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
        raise ValueError("must look like http://HOST:8000/v1, with no key in it: that comes from the environment")
    return url


def _refuse_empty(value: Any) -> Any:
    if value == "":
        raise ValueError("must not be empty")
    return value


def _text_accepted_by(parse: Callable[[str], Any]) -> BeforeValidator:
    """Return a validator that checks a text with `parse` and keeps the text, so that the resolved config shows it."""

    def check(value: Any) -> str:
        text = str(value)
        parse(text)
        return text

    return BeforeValidator(check)


def _as_location(value: Any, check_text: ValidatorFunctionWrapHandler) -> Location:
    # pydantic would make plain text of a `Location`, which lacks its secrets.
    return value if isinstance(value, Location) else Location(check_text(value))


PARSE_INTEGER = BeforeValidator(_parse_integer)

Count = Annotated[int, Field(ge=0), PARSE_INTEGER]
PositiveCount = Annotated[int, Field(gt=0), PARSE_INTEGER]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]
Interval = Annotated[int | float, BeforeValidator(_parse_interval)]
Name = Annotated[str, Field(min_length=1)]
ServerUrl = Annotated[Name, AfterValidator(_check_server_url)]
Folder = Annotated[Path, BeforeValidator(_refuse_empty), AfterValidator(checked_path)]
Duration = Annotated[str, _text_accepted_by(parse_duration)]
StepRange = Annotated[str, _text_accepted_by(parse_step_range)]
# This is always a list in Python. A list of one is read from, and written as, a plain text.
OneOrMany = Annotated[
    list[Name], Field(min_length=1), BeforeValidator(as_list_unsplit), PlainSerializer(_unwrap_single)
]
PathOrUrl = Annotated[str, WrapValidator(_as_location)]
PathsOrUrls = Annotated[
    list[Annotated[Name, WrapValidator(_as_location)]],
    Field(min_length=1),
    BeforeValidator(as_list_unsplit),
    PlainSerializer(_unwrap_single),
]
