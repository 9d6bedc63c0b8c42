"""Train InternVL-style vision-language models on packed data, from one config."""
