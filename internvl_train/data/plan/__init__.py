"""Decides, before training, which samples make each pack and which packs make each step.

`planner` takes samples in the order of the `mixture`, groups them with the `packer`, and writes what `plan` opens.
"""
