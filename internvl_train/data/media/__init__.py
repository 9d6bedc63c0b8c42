"""Decodes images and videos, and cuts them into tiles."""
