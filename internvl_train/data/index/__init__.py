"""Tokenizes and measures every sample once, so that the plan can be made from integers alone."""
