"""Writes what a curation leaves in its `output_dir`. `writer.py` shows the order in which that happens."""
