"""Knows what splits are called, and leaves out the rows that say they are of another split than the source's."""

import re

from internvl_train.config.source import HELD_OUT_SPLIT
from internvl_train.data.sources.rows.fields import RowFields
from internvl_train.errors import BadSample, RowFault
from internvl_train.safe_text import quoted

_PURPOSES = {
    **dict.fromkeys(("train", "training", "训练", "训练集"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "验证", "验证集"), "validation"),
    **dict.fromkeys(("test", "testing", "testmini", "eval", "evaluation", "测试", "测试集"), "test"),
}
_WORD = re.compile(r"[^\W\d_]+")


def split_word_in(name: str) -> str | None:
    """Return the first word of a name that is a split's: `val` for `annotations/captions_Val2017.json`."""
    return next((word for word in _WORD.findall(name.lower()) if word in _PURPOSES), None)


def purpose_of(split: str) -> str | None:
    """Return "train", "validation" or "test" for a split such as `seg_train` or `dev`, or None if it does not say."""
    return _PURPOSES.get(split_word_in(split) or "")


def refuse_row_of_other_split(row: RowFields) -> None:
    """Apply the source's `split` to a row that has one. Without that setting, a row's split may be only its origin."""
    split = row.values.get("split")
    if not isinstance(split, str):
        return
    wanted = row.source.split
    if wanted and wanted != HELD_OUT_SPLIT:
        is_synonym = wanted == _PURPOSES.get(split.strip().lower())
        if split.strip().lower() != wanted.lower() and not is_synonym:
            raise BadSample(f"its `split` is {quoted(split, 40)}, and not `{wanted}`", RowFault.OTHER_SPLIT)
    elif purpose_of(split) in (("train",) if wanted else ("validation", "test")):
        row.tally.notes.add(f"rows whose `split` is {purpose_of(split)} are used too; the setting `split` picks one")
