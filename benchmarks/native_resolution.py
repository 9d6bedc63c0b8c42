"""Samples a second on the CPU beside ms-swift, for a small random Qwen2.5-VL or Qwen3-VL on pictures of mixed sizes.

python3 -m venv /tmp/swift && /tmp/swift/bin/pip install ms-swift==4.6.0 torchvision qwen-vl-utils
python -m benchmarks.native_resolution /tmp/swift/bin/swift qwen2_5_vl [--lora]

The method is that of `benchmarks.peer`. Both sides update after about 8 samples, and neither scales a picture down.
"""

import argparse
import json
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForImageTextToText, AutoTokenizer, Qwen2Tokenizer

from benchmarks.made_up import TOKENIZER, chat_row, jpeg, words, write_jsonl
from benchmarks.peer import SAMPLES_PER_STEP, Trial, median_rates
from internvl_train import api

_SIDES = (96, 800)
# ms-swift has the released ids of these built in, so the vocabulary is padded to put them there.
_FIRST_PICTURE_ID = 151652
_PICTURE_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>", "<|video_pad|>"]
_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\\n' + m['content'] + '<|im_end|>\\n' }}{% endfor %}"
)
_LLM: dict[str, Any] = {
    "vocab_size": 151936,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]},
}
_VIT: dict[str, Any] = {"depth": 8, "hidden_size": 256, "num_heads": 4, "out_hidden_size": _LLM["hidden_size"]}


def write_model(folder: Path, family: str) -> None:
    bpe = json.loads(AutoTokenizer.from_pretrained(TOKENIZER).backend_tokenizer.to_str())["model"]
    padding = {f"unused-{number}": number for number in range(len(bpe["vocab"]), _FIRST_PICTURE_ID)}
    tokenizer = Qwen2Tokenizer(bpe["vocab"] | padding, [tuple(pair) for pair in bpe["merges"]])
    tokenizer.add_special_tokens(
        {"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>", *_PICTURE_TOKENS]}
    )
    llm = _LLM | {"bos_token_id": 0, "eos_token_id": tokenizer.eos_token_id}
    if family == "qwen2_5_vl":
        vit = _VIT | {"intermediate_size": 688, "fullatt_block_indexes": [7]}
        config = transformers.Qwen2_5_VLConfig(text_config=llm, vision_config=vit, tie_word_embeddings=True)
        parts = (transformers.Qwen2VLImageProcessor(), tokenizer, transformers.Qwen2VLVideoProcessor())
        processor = transformers.Qwen2_5_VLProcessor(*parts, chat_template=_TEMPLATE)
    else:
        vit = _VIT | {"intermediate_size": 1024, "deepstack_visual_indexes": [1, 3, 5]}
        llm |= {"head_dim": 64}
        config = transformers.Qwen3VLConfig(text_config=llm, vision_config=vit, tie_word_embeddings=True)
        parts = (transformers.Qwen2VLImageProcessor(patch_size=16), tokenizer, transformers.Qwen3VLVideoProcessor())
        processor = transformers.Qwen3VLProcessor(*parts, chat_template=_TEMPLATE)
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.save_pretrained(folder)


def write_rows(folder: Path, count: int) -> Path:
    draws = random.Random(0)
    rows = []
    for number in range(count):
        (folder / f"{number}.jpg").write_bytes(jpeg(draws.randint(*_SIDES), draws.randint(*_SIDES)))
        question = "<image>" + words(draws, draws.randint(5, 20))
        rows.append(chat_row(question, words(draws, draws.randint(3, 60)), image=f"{number}.jpg"))
    return write_jsonl(folder / "rows.jsonl", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("swift")
    parser.add_argument("family", choices=["qwen2_5_vl", "qwen3_vl"])
    parser.add_argument("--lora", action="store_true", help="Train only the LLM, by LoRA. By default all trains.")
    parser.add_argument("--samples", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--try", dest="settings", nargs="+", default=["1"], help="Batch sizes, each with any options.")
    options = parser.parse_args()
    if options.lora:
        train = {"llm_lora_rank": 16, "freeze": ["vision", "projector"]}
        trained = "--tuner_type lora --lora_rank 16 --lora_dropout 0 --freeze_vit true --freeze_aligner true"
    else:
        train = {"stage": 2}
        trained = "--tuner_type full --freeze_vit false --freeze_aligner false"
    # Ours adds no system prompt to this model's samples, so ms-swift must not either.
    swift_options = f"{trained} --model_type {options.family} --template {options.family} --system="

    with tempfile.TemporaryDirectory() as name:
        trial = Trial(Path(name), name, options.samples, max_tiles=12, train=train, swift_options=swift_options)
        write_model(trial.folder / "model", options.family)
        data = {"sources": str(write_rows(trial.folder, options.samples)), "cache_dir": name}
        plan = api.plan({"output_dir": name + "/run", "model": {"path": name + "/model"}, "data": data})
        print(f"{plan.samples} samples, {plan.tokens:,} tokens, of which {plan.tiles:,} are of pictures")
        pack_tokens = round(plan.tokens / plan.samples * (SAMPLES_PER_STEP + 0.5))
        sides: dict[str, Callable[[], float]] = {
            "ours": partial(trial.ours, pack_tokens),
            "ours, without oneDNN": partial(trial.ours, pack_tokens, with_onednn=False),
        }
        sides |= trial.swift_sides(options.swift, options.settings)
        ours, without_onednn, *others = median_rates(sides, options.rounds).values()
    best = max(others)
    print(f"Medians: {ours:.2f} and {without_onednn:.2f} against {best:.2f} at best")
    print(f"That is {ours / best:.2f} times, and {without_onednn / best:.2f} without oneDNN")


if __name__ == "__main__":
    main()
