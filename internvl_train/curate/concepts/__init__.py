"""Finds the concepts in data, which are groups of samples whose embeddings lie close together."""
