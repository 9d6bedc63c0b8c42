"""Writes a model in either layout, or a part of it, one tensor at a time."""
