"""The steps that need no model, and look at one sample at a time."""
