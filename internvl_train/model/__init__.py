"""This package turns a pretrained model's files into the module that a stage trains.

In the order of use: `blueprint.py` reads the config and tokenizer, `formats/loading.py` maps the weights into
transformers' InternVL, and `prepare.py` rebuilds that from `blocks/` as the `PackedModel` of `packed.py`.
"""
