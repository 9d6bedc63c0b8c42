"""Parses rows into samples, and writes samples as rows again. Start at `formats.py`."""

from internvl_train.data.sources.rows.formats import Answers, parse_row

__all__ = ["Answers", "parse_row"]
