"""The steps in which a model writes new text."""
