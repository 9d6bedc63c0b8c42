"""Reads the files that a user names: `containers` finds their rows, and `rows` parses each into a `Sample`."""
