"""Train InternVL-style vision-language models on packed data, from one config."""

__version__ = "0.1.0"
