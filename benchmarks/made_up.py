"""Generated data, and a tokenizer, for the benchmarks."""

import json
import math
import random
from collections.abc import Iterable
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.plan.flop_cost import FlopCost

# The forward FLOPs of InternVL 2.5 8B, by which upstream's packer was measured.
COST = FlopCost(per_tile=7.26e11, per_token=1.4e10, per_target=0, per_pair={math.inf: 2 * 262_144})
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROSE = """the a of and in on with is are two red small large old wooden street table window person dog train chart
value total between which shows standing photograph background 2019 37.5% approximately colourful behind"""
WORDS = _PROSE.split()


def chat_format(name: str) -> ChatFormat:
    # Not at the top, where every worker process would import torch with it.
    from transformers import AutoTokenizer

    from internvl_train.model.formats.tokenizer import with_image_tokens

    return ChatFormat.of(with_image_tokens(AutoTokenizer.from_pretrained(name))[0], "You are a helpful assistant.")


def words(draws: random.Random, count: int) -> str:
    return " ".join(draws.choices(WORDS, k=count))


def chat_row(question: str, answer: str, **fields: Any) -> dict[str, Any]:
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}], **fields}


def jpeg(width: int, height: int) -> bytes:
    """Smooth noise, which compresses about as a photo does."""
    noise = np.random.default_rng(0).integers(256, size=(height // 16, width // 16, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((width, height)).save(file := BytesIO(), "JPEG")
    return file.getvalue()


def write_jsonl(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path
