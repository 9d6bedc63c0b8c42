"""Tiny models, data and configs for the tests."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, Dinov2Config, Dinov2Model, PreTrainedTokenizerFast

from internvl_train.config import ModelConfig, load_stages
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats.loading import load_model
from internvl_train.model.formats.pretrained import PretrainedFiles
from internvl_train.model.formats.readers import whole_tensors
from internvl_train.model.formats.saving import save_model
from internvl_train.model.weight_map import stored_shapes
from internvl_train.train.job import train

REFERENCES = Path(__file__).parent / "reference"
REFERENCE = REFERENCES / "qwen2_vit300m"
EXPECTED = json.loads((REFERENCE / "expected.json").read_text())
REFERENCE_SOURCE = {"root": str(REFERENCE / "images"), "annotation": str(REFERENCE / "samples.jsonl")}

CORPUS = [
    "system\nuser\nassistant\n\n\n  What is this? Describe the picture.",
    "It is a red circle, and the stripes are blue.\n\n    indented code\n条纹遍布全图。",
]
CHATML = (
    "{% if messages[0]['role'] != 'system' %}{{ '<|im_start|>system\nI am a text model.<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m['role'] + '\n' + m['content'] + '<|im_end|>\n' }}{% endfor %}"
)


def make_tokenizer(style="bytes"):
    """`bytes` is like Qwen's and SmolLM's. `pieces` is like a SentencePiece one, with a BOS and a space prefix."""
    backend = Tokenizer(models.BPE())
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<s>"]
    if style == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.normalizer = normalizers.NFC()
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        backend.decoder = decoders.Metaspace(prepend_scheme="never")
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 3)])
        alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    trainer = trainers.BpeTrainer(
        vocab_size=330, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(CORPUS, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>" if style == "pieces" else "<|im_start|>",
        eos_token="<|im_end|>",
        pad_token="<|im_end|>",
        chat_template=CHATML,
    )


def jolt(model):
    """Moves norms and biases off their neutral start, so that mixing two of them up shows."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.05)
    return model


def save_llm(folder, model_type, style="bytes", spare_rows=0, **settings):
    torch.manual_seed(1)
    tokenizer = make_tokenizer(style)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 8}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": len(tokenizer) + spare_rows}
    config = AutoConfig.for_model(model_type, **shape | settings, bos_token_id=1, eos_token_id=2, pad_token_id=2)
    jolt(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_dinov2(folder):
    torch.manual_seed(2)
    config = Dinov2Config(hidden_size=24, num_hidden_layers=3, num_attention_heads=2, image_size=98, patch_size=14)
    jolt(Dinov2Model(config)).save_pretrained(folder)
    return str(folder)


def save_whole(settings, folder):
    """In the transformers layout."""
    blueprint = read_blueprint(ModelConfig(**settings))
    model = load_model(blueprint, torch.float32)
    shapes = stored_shapes(model)
    save_model(model, shapes, map(model.state_dict().get, shapes), torch.float32, blueprint, 6, folder)
    return folder


def copy_model(source, folder, **config_changes):
    shutil.copytree(source, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | config_changes))
    return str(folder)


def row(*texts, image=None):
    turns = [{"from": ("human", "gpt")[number % 2], "value": text} for number, text in enumerate(texts)]
    return {"image": image, "conversations": turns}


def write_source(path, rows, root=REFERENCE / "images", **settings):
    lines = (line if isinstance(line, str) else json.dumps(line) for line in rows)
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return {"root": str(root), "annotation": str(path), **settings}


def write_truncated_image(path):
    """Its header is whole, so it is indexed, and then fails to load."""
    content = (REFERENCE / "images" / "a.png").read_bytes()
    path.write_bytes(content[: len(content) // 2])
    return str(path)


def write_config(folder, sources=None, model=None, data=(), train=(), **others):
    """By default, the reference model and samples as upstream ran them."""
    config = {
        "output_dir": str(folder / "run"),
        "model": model or {"path": str(REFERENCE / "model")},
        "data": {"sources": sources or {"reference": REFERENCE_SOURCE}, "max_tiles": 6, "workers": 0}
        | {"cache_dir": str(folder / "cache"), **dict(data)},
        "train": {"drop_path": 0, **dict(train)},
        **others,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.in.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    return folder / "config.in.yaml"


def run(config, *overrides):
    """Trains in this process, and returns the last stage's folder."""
    stages = load_stages(config, overrides)
    train(stages)
    return stages[-1].config.output_dir


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def read_metrics(folder):
    """Without the timing, so that two runs compare equal."""
    return [line | {"seconds": 0, "data_seconds": 0, "mfu": 0} for line in read_lines(folder / "metrics.jsonl")]


def assert_close_metrics(folder, expected, tolerance):
    found, wanted = (
        [{key: math.nan if value is None else value for key, value in line.items()} for line in read_metrics(one)]
        for one in (folder, expected)
    )
    assert found == [pytest.approx(line, rel=tolerance, nan_ok=True) for line in wanted]


def model_weights(model):
    """Under the names that they have in memory and in checkpoints."""
    return whole_tensors(PretrainedFiles(str(model)))


def weights(folder):
    return model_weights(folder / "model")


def tiles_of(prompt):
    return torch.cat([picture.tiles for picture in prompt.pictures])


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def interrupted_copy(finished, folder, step=4):
    """As a kill leaves it: that checkpoint is the newest, and the next and a line of metrics are half written."""
    shutil.copytree(finished, folder, ignore=shutil.ignore_patterns("model"))
    for path in (folder / "checkpoints").glob("step-*"):
        if int(path.name.removeprefix("step-")) > step:
            path.rename(path.with_name(f".{path.name}.00000000.partial"))
    (folder / "metrics.jsonl").write_bytes((finished / "metrics.jsonl").read_bytes()[:-20])
    return folder


def assert_same_run(folder, expected):
    assert read_metrics(folder) == read_metrics(expected)
    torch.testing.assert_close(weights(folder), weights(expected), rtol=0, atol=0)
    assert not list(folder.rglob("*.partial"))


def random_config(folder, repeats=1, **train):
    """With every source of randomness on."""
    train = {"max_steps": 5, "save_steps": 1, "packs_per_step": 3, "drop_path": 0.3, "learning_rate": 1e-3} | train
    return write_config(
        folder,
        {"s": REFERENCE_SOURCE | {"data_augment": True, "repeat_time": repeats}},
        data={"pack_tokens": 260},
        train=train,
    )


REFERENCE_ROWS = read_lines(REFERENCE / "samples.jsonl")
# The first step's gradient can then be read from the first checkpoint.
READABLE_GRADIENT = {"max_steps": 2, "save_steps": 1, "max_grad_norm": 1e9}
