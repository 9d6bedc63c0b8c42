"""Generates a model's answers, and scores them."""
