"""A checkpoint holds the trained weights and Adam's moments, in pieces that any engine and any world size can read.

The step number is all else that a run needs: data order and randomness follow from it.
"""
