"""Times `predict` and `eval` beside stock `generate` at each batch size, on the same rows and with the same answers.

    python -m benchmarks.answering [--model FOLDER] [--samples 32] [--same-products]

By default the model is DINOv2-small with SmolLM2-135M, on tiles of 224 pixels. Each time includes loading the model,
and leaves out importing the libraries. No two rows share an image.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from benchmarks.made_up import TOKENIZER, write_jsonl
from internvl_kernels import products
from internvl_train import api
from internvl_train.config import ModelConfig
from internvl_train.distributed.devices import compute_dtype, local_device
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats.loading import load_model, stored_tensors
from internvl_train.model.formats.saving import save_model
from internvl_train.model.weight_map import stored_shapes

# These become 1, 1, 3, 4 and 7 tiles.
PICTURE_SIZES = [(224, 224), (260, 240), (448, 224), (672, 224), (672, 448)]
TOPICS = ("cats", "rain", "bread", "trains", "the moon", "chess", "rivers", "shoes")
QUESTIONS = {
    "short": ["Name one word about {}."],
    "long": ["Write one sentence about {}.", "Write a paragraph about {}.", "List three facts about {}."],
}
TOKEN_LIMITS = {"short": 8, "long": 128}


def write_model(folder: Path) -> Path:
    settings = ModelConfig(vision="facebook/dinov2-small", llm=TOKENIZER, tile_size=224)
    blueprint = read_blueprint(settings)
    model = load_model(blueprint, torch.float32)
    save_model(model, stored_shapes(model), iter(stored_tensors(model).values()), torch.float32, blueprint, 6, folder)
    return folder


def write_rows(folder: Path, kind: str, count: int) -> list[dict[str, str]]:
    draws = random.Random(0)
    rows = []
    for number in range(count):
        colours = np.random.default_rng(number).integers(256, size=(6, 6, 3), dtype=np.uint8)
        image = folder / f"{number}.png"
        Image.fromarray(colours).resize(draws.choice(PICTURE_SIZES)).save(image)
        question = draws.choice(QUESTIONS[kind]).format(draws.choice(TOPICS))
        rows.append({"image": str(image), "question": question, "answer": "none"})
    write_jsonl(folder / f"{kind}.jsonl", rows)
    return rows


def stock_answers(folder: Path, rows: list[dict[str, str]], token_limit: int, batch_size: int) -> list[str]:
    device = local_device()
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=compute_dtype("auto", device)).to(device)
    processor = AutoProcessor.from_pretrained(folder, padding_side="left")
    answers = []
    for start in range(0, len(rows), batch_size):
        batch = rows[start : start + batch_size]
        contents = [[{"type": "image"}, {"type": "text", "text": row["question"]}] for row in batch]
        texts = [
            processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
            for content in contents
        ]
        images = [Image.open(row["image"]) for row in batch]
        inputs = processor(text=texts, images=images, padding=True, add_special_tokens=False, return_tensors="pt")
        output = model.generate(**inputs.to(device), max_new_tokens=token_limit)
        new_texts = processor.batch_decode(output[:, inputs["input_ids"].shape[1] :])
        answers += [text.partition("<|im_end|>")[0] for text in new_texts]
    return answers


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    started = time.perf_counter()
    with redirect_stdout(sys.stderr):
        result = work()
    return time.perf_counter() - started, result


def compare(model: Path, folder: Path, kind: str, options: argparse.Namespace) -> None:
    rows = write_rows(folder, kind, options.samples)
    data = folder / f"{kind}.jsonl"
    limit = TOKEN_LIMITS[kind]
    stock = {size: timed(partial(stock_answers, model, rows, limit, size)) for size in options.batch_sizes}
    best_seconds, expected = min(stock.values())
    words = np.mean([len(answer.split()) for answer in expected])
    rates = ", ".join(f"{len(rows) / seconds:.2f} at batch {size}" for size, (seconds, _) in stock.items())
    print(f"{kind} answers of {words:.0f} words, in samples/s. Stock: {rates}")

    def predict() -> list[str]:
        (folder / "out.csv").unlink(missing_ok=True)
        return [row.answer for row in api.predict(model, data, folder / "out.csv", max_new_tokens=limit).answers]

    def evaluate() -> list[str]:
        result = api.evaluate(model, data, max_new_tokens=limit, output=folder / "scored.jsonl")
        return [row.answer for row in result.predictions]

    def report(name: str, work: Callable[[], list[str]]) -> None:
        seconds, answers = timed(work)
        same = sum(answer == stock_answer for answer, stock_answer in zip(answers, expected, strict=True))
        print(
            f"  {name}: {len(rows) / seconds:.2f}, {best_seconds / seconds:.2f} times; {same} equal answers", flush=True
        )

    report("predict", predict)
    (folder / "out.csv").unlink()
    report("eval", evaluate)
    if options.same_products and products.PREFERS_ONEDNN:
        products.PREFERS_ONEDNN = False
        report("predict with stock's matrix products", predict)
        products.PREFERS_ONEDNN = True
        (folder / "out.csv").unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", type=Path, help="A model in the transformers layout.")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[1, 4, 8, 16, 32])
    parser.add_argument("--kinds", nargs="+", default=list(QUESTIONS), choices=list(QUESTIONS))
    parser.add_argument("--same-products", action="store_true", help="Also time ours without oneDNN's fp32 products.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = options.model or write_model(folder / "model")
        for kind in options.kinds:
            compare(model, folder, kind, options)


if __name__ == "__main__":
    main()
