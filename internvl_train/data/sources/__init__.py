"""Reads the files that a user names, and makes a `Sample` of each row.

In the order of the flow:

- `files.py` lists a source's files, and splits each into spans that can be read independently. `folders.py` finds
  them in a folder, and `conversions/` first makes JSONL of a table, a COCO file or a folder of images.
- `containers/` finds the rows in a span of JSONL, a JSON array, Parquet, Arrow or a tar.
- `rows/` parses a row into the `Sample` of `sample.py`.
- `scanning.py` does both for one span, and `reading.py` for a whole source.
- `skipped.py` decides how many bad rows a source may have, and `notes.py` says what else was not used.
"""
