"""Converts what cannot be read row by row into JSONL in the cache: tables, COCO files and folders of images.

Each converter yields one item for each row, and appends to a list of notes whatever it leaves out.
`containers/converted.py` reads the result. A run knows its data by these rows, so a change to them is a new run format.
"""
