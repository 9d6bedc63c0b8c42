"""Parses rows into samples, and writes samples as rows again. Start at `formats.py`."""

from internvl_train.data.sources.rows.attachments import root_of
from internvl_train.data.sources.rows.formats import parse_row

__all__ = ["parse_row", "root_of"]
