"""Decides, before training, which samples make each pack and which packs make each step."""
