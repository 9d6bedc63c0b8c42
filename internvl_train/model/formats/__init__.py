"""This package reads and writes models and their tokenizers.

A "layout" is a way to store a model: its config's keys and its tensors' names. InternVL has two. The transformers
layout is that of `InternVLForConditionalGeneration`, which we use in memory and for saving. The original layout is that
of OpenGVLab's releases, which come with remote code.

`readers.py` picks the reader for a model's layout, `loading.py` builds the model, `saving.py` saves it, and `export/`
converts it.
"""
