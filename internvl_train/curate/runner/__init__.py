"""Runs the steps over the data, part by part, and stores their verdicts so that a rerun repeats nothing."""
