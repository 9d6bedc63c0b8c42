"""This package writes a model, or one part of it, in either layout, one tensor at a time. It starts in `run.py`."""
