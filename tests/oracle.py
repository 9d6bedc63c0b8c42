"""The independent answer: stock transformers, one sample at a time, with full logits and a plain formula."""

import json

import torch
import torch.nn.functional as F
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

EXPONENTS = {"token": 0, "square": 0.5, "sample": 1}
ROLES = {"system": "system", "human": "user", "gpt": "assistant"}


def stock_inputs(processor, row, root, max_tiles, generation=False):
    images = [row["image"]] if isinstance(row.get("image"), str) else row.get("image") or []
    messages = [{"role": ROLES[turn["from"]], "content": turn["value"]} for turn in row["conversations"]]
    if not any("<image>" in message["content"] for message in messages):
        messages[0]["content"] = "<image>\n" * len(images) + messages[0]["content"]
    text = processor.apply_chat_template(messages[:-1] if generation else messages, add_generation_prompt=generation)
    pictures = {"images": [Image.open(root / name) for name in images], "max_patches": max_tiles // len(images or [0])}
    text = text.replace("<image>", "<IMG_CONTEXT>")
    return processor(text=text, add_special_tokens=False, return_tensors="pt", **(pictures if images else {}))


def answer_positions(ids, tokenizer):
    header = tokenizer("<|im_start|>assistant\n", add_special_tokens=False).input_ids
    starts = [at + len(header) for at in range(len(ids)) if ids[at : at + len(header)] == header]
    return [at for start in starts for at in range(start, ids.index(tokenizer.eos_token_id, start) + 1)]


def stock_loss(model, processor, rows, root, average="square", max_tiles=6):
    total = weights = 0
    for row in rows:
        inputs = stock_inputs(processor, row, root, max_tiles)
        ids = inputs["input_ids"][0]
        positions = torch.tensor(answer_positions(ids.tolist(), processor.tokenizer))
        weight = len(positions) ** -EXPONENTS[average]
        logits = model(**inputs).logits[0, positions - 1].float()
        total = total + weight * F.cross_entropy(logits, ids[positions], reduction="sum")
        weights += weight * len(positions)
    return total / weights


def stock_loss_and_gradients(folder, rows, root, average="square", dtype="auto"):
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, attn_implementation="eager")
    loss = stock_loss(model, AutoProcessor.from_pretrained(folder), rows, root, average)
    loss.backward()
    return loss.item(), {
        name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        for name, parameter in model.named_parameters()
    }


def checkpoint_state(run_folder, step, kind):
    """Whole tensors, put together as the manual describes the format."""
    folder = run_folder / "checkpoints" / f"step-{step}"
    manifest = json.loads((folder / "checkpoint.json").read_text())
    files, tensors = [load_file(folder / name) for name in manifest["files"]], {}
    for name, tensor in manifest["tensors"].items():
        pieces = sorted(tensor["pieces"], key=lambda piece: piece[1])
        tensors[name] = torch.cat([files[file][f"{kind}/{name}"] for file, _, _ in pieces]).view(tensor["shape"])
    return tensors


def first_gradients(run_folder):
    """After one step without clipping, Adam's first moment is a tenth of the gradient."""
    return {name: moment * 10 for name, moment in checkpoint_state(run_folder, 1, "exp_avg").items()}


def relative_error(found, expected):
    """Over all the tensors together."""
    assert found.keys() == expected.keys()
    difference = sum((found[name].double() - expected[name].double()).square().sum() for name in expected)
    return float((difference / sum(tensor.double().square().sum() for tensor in expected.values())).sqrt())


def assert_same_gradients(found, expected):
    assert relative_error(found, expected) < 1e-5
    # Each tensor too, or a small one could be wrong unseen. The floor is for those that are zero but for rounding.
    floor = 1e-8 * max(tensor.norm() for tensor in expected.values())
    for name, tensor in expected.items():
        assert (found[name] - tensor).norm() <= 1e-5 * tensor.norm() + floor, name


def assert_upstreams_logits(model, reference):
    expected = load_file(reference / "expected.safetensors")
    samples = {sample["id"]: sample for sample in json.loads((reference / "expected.json").read_text())["samples"]}
    for name in ("multi-image", "text"):
        ids = torch.tensor([samples[name]["input_ids"]])
        logits = model(input_ids=ids, pixel_values=expected.get(f"{name}.pixel_values")).logits
        torch.testing.assert_close(logits[0, -4:], expected[f"{name}.last_logits"], atol=1e-4, rtol=0)
