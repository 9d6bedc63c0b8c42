"""Hashes propose pairs of samples, and the samples themselves are then compared."""
