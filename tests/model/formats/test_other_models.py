"""These tests cover InternLM2 and its tokenizer, `select_layer`, other tile sizes, and plain ViTs."""

import json
import random
from pathlib import Path

import pytest
import timm
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    ViTConfig,
    ViTForImageClassification,
)

from internvl_train.config import ModelConfig
from internvl_train.errors import UserError
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats.loading import load_model
from internvl_train.model.formats.pretrained import PretrainedFiles
from internvl_train.model.formats.tokenizer import load_tokenizer
from tests.builders import REFERENCE, REFERENCE_ROWS, copy_model, jolt, read_lines, run, save_whole, write_config
from tests.model.originals import INTERNLM2, TEXTS, edit_json, save_internlm2, write_sentencepiece
from tests.oracle import stock_loss


def load(**settings):
    return load_model(read_blueprint(ModelConfig(**settings)), torch.float32)


def test_a_stand_alone_internlm2_gives_upstreams_logits(tmp_path, parts):
    model = load(**parts | {"llm": save_internlm2(tmp_path / "llm")})
    samples = json.loads((INTERNLM2 / "expected.json").read_text())["samples"]
    (text,) = (sample for sample in samples if sample["id"] == "text")
    expected = load_file(INTERNLM2 / "expected.safetensors")["text.last_logits"]
    torch.testing.assert_close(
        model(input_ids=torch.tensor([text["input_ids"]])).logits[0, -4:], expected, atol=1e-4, rtol=0
    )


def test_internlm2s_first_loss_is_upstreams(tmp_path):
    source = {"annotation": str(INTERNLM2 / "samples.jsonl"), "root": str(INTERNLM2 / "images")}
    folder = run(write_config(tmp_path, {"s": source}, {"path": str(INTERNLM2 / "model")}))
    (line,) = read_lines(folder / "metrics.jsonl")
    expected = json.loads((INTERNLM2 / "expected.json").read_text())
    assert line["loss"] == pytest.approx(expected["loss"]["square"], abs=3e-4)


def test_a_sample_past_a_dynamic_ropes_limit_is_refused(tmp_path):
    llm = json.loads((INTERNLM2 / "model" / "config.json").read_text())["llm_config"] | {"max_position_embeddings": 200}
    config = write_config(tmp_path, model={"path": copy_model(INTERNLM2 / "model", tmp_path / "model", llm_config=llm)})
    with pytest.raises(UserError, match=r"Set data\.pack_tokens=200"):
        run(config)
    assert (run(config, "data.pack_tokens=200") / "model").is_dir()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_dummy_prefix": True},
        {
            "user_defined_symbols": ["[UNUSED_1]", "[UNUSED_2]"],
            "split_digits": True,
            "allow_whitespace_only_pieces": True,
        },
        {
            "add_dummy_prefix": True,
            "remove_extra_whitespaces": True,
            "normalization_rule_name": "nmt_nfkc",
            "user_defined_symbols": ["[UNUSED_1]", "[UNUSED_2]"],
        },
        {"byte_fallback": False},
    ],
)
def test_internlm2s_tokenizer_is_the_sentencepiece_librarys(tmp_path, options):
    pieces = write_sentencepiece(tmp_path, **options)
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<img>": len(pieces)}))
    tokenizer = load_tokenizer(PretrainedFiles(str(tmp_path)))
    words = [word for text in TEXTS for word in text.split(" ")]
    draws = random.Random(0)
    random_texts = ["".join(draws.choices(words + [" "] * 30, k=12)) for _ in range(300)]
    for text in TEXTS + random_texts:
        assert tokenizer(text).input_ids == [1, *pieces.encode(text)], text
        if options.get("byte_fallback", True):
            assert tokenizer.decode(pieces.encode(text)) == pieces.decode(pieces.encode(text))
    # Upstream cuts at added tokens, and hands each stretch to the library.
    expected = [1, 3, *pieces.encode("user\nIt is"), len(pieces), *pieces.encode(" red"), 4]
    assert tokenizer("<|im_start|>user\nIt is<img> red<|im_end|>").input_ids == expected


def test_a_model_with_that_tokenizer_trains_and_reloads_in_stock_transformers(tmp_path, parts):
    model = save_whole(parts | {"llm": save_internlm2(tmp_path / "llm", rows=400)}, tmp_path / "whole")
    folder = run(write_config(tmp_path, model=parts | {"llm": str(tmp_path / "llm")}))
    stock = AutoModelForImageTextToText.from_pretrained(model)
    processor = AutoProcessor.from_pretrained(folder / "model")
    expected = stock_loss(stock, processor, REFERENCE_ROWS, REFERENCE / "images").item()
    assert read_lines(folder / "metrics.jsonl")[0]["loss"] == pytest.approx(expected, rel=1e-5)
    (tmp_path / "llm" / "tokenizer.model").write_text("version https://git-lfs")
    with pytest.raises(UserError, match="git lfs pull"):
        load(**parts | {"llm": str(tmp_path / "llm")})


@pytest.mark.parametrize("selected", [-2, 1, 2])
def test_select_layer_takes_that_layers_features(tmp_path, parts, selected):
    pixels = torch.randn(2, 3, 56, 56)
    for name, settings in {"select_layer": {"path": str(REFERENCE / "model")}, "vision_feature_layer": parts}.items():
        whole = save_whole(settings, tmp_path / name)
        stock = AutoModelForImageTextToText.from_pretrained(whole).model
        expected = stock.get_image_features(pixel_values=pixels, vision_feature_layer=selected).pooler_output
        ours = load(path=copy_model(settings.get("path", whole), tmp_path / f"{name}-set", **{name: selected})).model
        torch.testing.assert_close(ours.get_image_features(pixel_values=pixels).pooler_output, expected)


def test_another_tile_size_resizes_the_positions_as_internvit_does():
    stored = load_file(REFERENCE / "model" / "model.safetensors")["vision_model.embeddings.position_embedding"]
    grid = F.interpolate(stored[0, 1:].T.reshape(1, -1, 4, 4), size=(6, 6), mode="bicubic", align_corners=False)
    resized = load(path=str(REFERENCE / "model"), tile_size=84).model.vision_tower.embeddings.position_embeddings
    torch.testing.assert_close(resized[0], torch.cat([stored[0, :1], grid[0].flatten(1).T]))


@pytest.mark.parametrize("kind", ["qwen3", "llama"])
def test_other_llms_in_the_original_layout(tmp_path, parts, kind):
    llm = json.loads((REFERENCE / "model" / "config.json").read_text())["llm_config"]
    llm = {key: llm[key] for key in llm if "window" not in key} | {"model_type": kind, "head_dim": 16}
    folder = Path(copy_model(REFERENCE / "model", tmp_path / "model", llm_config=llm))
    sizes = {
        key: llm[key]
        for key in llm
        if key.endswith(("_size", "_heads", "_layers", "_dim", "_eps", "_theta")) and "pruned" not in key
    }
    stock = jolt(AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **sizes))).eval()
    tensors = {
        name: tensor
        for name, tensor in load_file(REFERENCE / "model" / "model.safetensors").items()
        if "language_" not in name
    }
    save_file(
        tensors | {f"language_model.{name}": tensor for name, tensor in stock.state_dict().items()},
        folder / "model.safetensors",
    )
    ids = torch.randint(200, (1, 30))
    torch.testing.assert_close(load(path=str(folder))(input_ids=ids).logits, stock(ids).logits)


def test_transformers_plain_vit_gives_its_own_features(tmp_path, parts):
    config = ViTConfig(hidden_size=24, num_hidden_layers=2, num_attention_heads=2, intermediate_size=40, image_size=64)
    vit = jolt(ViTForImageClassification(config)).eval()
    pixels = torch.randn(2, 3, 96, 96)
    vit.save_pretrained(tmp_path)
    settings = parts | {"vision": str(tmp_path), "tile_size": 96}
    expected = vit.vit(pixels, interpolate_pos_encoding=True).last_hidden_state
    torch.testing.assert_close(load(**settings).model.vision_tower(pixels).last_hidden_state, expected)
    assert read_blueprint(ModelConfig(**settings)).preprocessing.mean == (0.5, 0.5, 0.5)


def save_timm(folder, name, **settings):
    settings |= {"embed_dim": 24, "depth": 2, "num_heads": 2, "img_size": 64}
    vit = jolt(timm.create_model(name, **settings)).eval()
    timm.models.save_for_hf(vit, folder, model_args=settings, safe_serialization=True)
    return vit


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("vit_tiny_patch16_224", {}),
        ("vit_tiny_patch16_224", {"global_pool": "avg", "qkv_bias": False}),
        ("deit3_small_patch16_224", {}),
    ],
)
def test_timms_plain_vits_give_their_own_features(tmp_path, parts, name, settings):
    vit = save_timm(tmp_path, name, **settings)
    pixels = torch.randn(2, 3, 64, 64)
    settings = parts | {"vision": str(tmp_path), "tile_size": 64}
    torch.testing.assert_close(
        load(**settings).model.vision_tower(pixels).last_hidden_state, vit.forward_features(pixels)
    )
    assert read_blueprint(ModelConfig(**settings)).preprocessing.std == vit.pretrained_cfg["std"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"architecture": "vit_base_patch16_clip_224"}, "a norm before its first layer"),
        ({"architecture": "vit_base_patch16_siglip_224", "global_pool": "map", "model_args": {}}, "no class token"),
        ({"architecture": "vit_small_patch14_reg4_dinov2"}, "register tokens"),
        ({"architecture": "resnet18", "model_args": {}, "global_pool": "avg"}, "the class ResNet"),
        ({"architecture": "hf-hub:someone/model"}, "cannot build"),
        ({"model_args": {"checkpoint_path": "weights.pkl"}}, "cannot build"),
    ],
)
def test_other_timm_models_are_refused_by_name(tmp_path, parts, change, reason):
    save_timm(tmp_path, "vit_tiny_patch16_224")
    edit_json(tmp_path / "config.json", **change)
    with pytest.raises(UserError, match=reason):
        load(**parts | {"vision": str(tmp_path)})
