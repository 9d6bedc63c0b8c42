"""These tests check that what `export` writes loads elsewhere, and is the same model."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from internvl_train.config import ModelConfig
from internvl_train.errors import UserError
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats import safetensors_writer
from internvl_train.model.formats.loading import load_model
from internvl_train.model.formats.pretrained import PretrainedFiles
from tests.builders import REFERENCE, run, save_llm, save_whole, snapshot, write_config
from tests.launching import command
from tests.model.originals import INTERNLM2, save_internlm2, save_release
from tests.oracle import assert_upstreams_logits


def export(model, folder, layout, *options):
    command("export", model, folder, "--layout", layout, *options)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_same_tensors(actual_folder, expected_folder):
    actual = PretrainedFiles(str(actual_folder)).tensors()
    expected = PretrainedFiles(str(expected_folder)).tensors()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_model(actual_folder, expected_folder):
    """Check that two folders give the same token ids, prompt, preprocessing and logits."""
    actual = read_blueprint(ModelConfig(path=str(actual_folder)))
    expected = read_blueprint(ModelConfig(path=str(expected_folder)))
    text = "<|im_start|>user\n<ref>It is</ref> [NEW] red.<|im_end|>" + "<IMG_CONTEXT>" * actual.tokens_per_tile
    input_ids = actual.tokenizer(text).input_ids
    assert input_ids == expected.tokenizer(text).input_ids
    assert actual.system_prompt == expected.system_prompt
    assert actual.preprocessing == expected.preprocessing

    inputs = {
        "input_ids": torch.tensor([input_ids]),
        "pixel_values": torch.randn(1, 3, actual.tile_size, actual.tile_size),
    }
    actual_logits = load_model(actual, torch.float32)(**inputs).logits
    expected_logits = load_model(expected, torch.float32)(**inputs).logits
    assert torch.equal(actual_logits, expected_logits)


@pytest.mark.parametrize("reference", [REFERENCE, INTERNLM2])
def test_there_and_back_is_bit_exact(tmp_path, reference, monkeypatch):
    monkeypatch.setattr(safetensors_writer, "BYTES_PER_FILE", 100_000)
    start = save_release(reference, tmp_path / "start")
    before = snapshot(start)
    there = export(start, tmp_path / "there", "transformers")
    assert snapshot(start) == before
    model, report = AutoModelForImageTextToText.from_pretrained(there, output_loading_info=True)
    assert not any(report.values())
    assert_upstreams_logits(model, reference)

    start = start.rename(tmp_path / "moved")
    back = export(there, tmp_path / "back", "original")
    assert len(list(back.glob("model-*"))) > 2
    assert_same_tensors(back, start)
    assert config_of(back) == config_of(start)
    for file in {*start.iterdir()} - {start / "config.json", start / "model.safetensors"}:
        if added_key := {"tokenizer_config.json": "chat_template", "generation_config.json": "eos_token_id"}.get(
            file.name
        ):
            written = json.loads((back / file.name).read_bytes())
            assert written == json.loads(file.read_bytes()) | {added_key: written[added_key]}
        else:
            assert (back / file.name).read_bytes() == file.read_bytes()


def test_precision_is_each_tensors_own_unless_asked(tmp_path):
    start = save_release(INTERNLM2, tmp_path / "start")
    stored = load_file(INTERNLM2 / "model" / "model.safetensors")
    stored = {name: tensor if "norm" in name else tensor.bfloat16() for name, tensor in stored.items()}
    stored["mlp1.0.bias"][0] = 1e6
    save_file(stored, start / "model.safetensors")
    assert_same_tensors(export(export(start, tmp_path / "there", "transformers"), tmp_path / "back", "original"), start)
    wide = export(start, tmp_path / "wide", "original", "--precision", "fp32")
    assert {tensor.dtype for tensor in load_file(wide / "model.safetensors").values()} == {torch.float32}
    assert [config_of(tmp_path / name)["torch_dtype"] for name in ("back", "wide")] == ["bfloat16", "float32"]
    with pytest.raises(UserError, match=r"mlp1\.0\.bias has values that fp16 cannot hold"):
        export(start, tmp_path / "half", "original", "--precision", "fp16")
    assert not list(tmp_path.glob("*half*"))


def test_what_two_stages_changed_reaches_the_original_layout(tmp_path):
    start = save_release(INTERNLM2, tmp_path / "start", select_layer=-2)
    model = {"path": str(start), "tile_size": 84, "system_prompt": "Be brief.", "new_tokens": ["[NEW]"]}
    stages = [{"name": "a"}, {"name": "b", "model": {"new_tokens": ["[MORE]"]}}]
    config = write_config(tmp_path, model=model, train={"learning_rate": 1e-2}, stages=stages)
    trained = run(config, "data.max_tiles=2") / "model"
    shutil.rmtree(start)
    back = export(trained, tmp_path / "back", "original")
    assert_same_model(back, trained)
    assert config_of(back)["llm_config"]["architectures"] == ["InternLM2ForCausalLM"]
    assert (back / "conversation.py").exists()
    exported_ids, trained_ids = [
        AutoTokenizer.from_pretrained(folder, trust_remote_code=False)("[NEW][MORE]").input_ids
        for folder in (back, trained)
    ]
    assert exported_ids == trained_ids
    assert exported_ids[-1] == config_of(back)["llm_config"]["vocab_size"] - 1


@pytest.mark.parametrize("kind", ["tied", "qwen3", "internlm2"])
def test_an_assembled_model_in_the_original_layout(tmp_path, parts, kind):
    llms = {
        "tied": lambda _: parts["llm"],
        "qwen3": lambda folder: save_llm(folder, "qwen3"),
        "internlm2": lambda folder: save_internlm2(folder, 400),
    }
    whole = save_whole({"vision": str(INTERNLM2 / "model"), "llm": llms[kind](tmp_path / "llm")}, tmp_path / "whole")
    plain = export(whole, tmp_path / "plain", "original")
    assert_same_model(plain, whole)
    head = "output" if kind == "internlm2" else "lm_head"
    assert f"language_model.{head}.weight" in load_file(plain / "model.safetensors")
    assert (plain / "tokenizer.model").exists() == (kind == "internlm2")
    if kind != "internlm2":
        merges = json.loads((plain / "tokenizer.json").read_bytes())["model"]["merges"]
        assert isinstance(merges[0], str)
    assert "rope_parameters" not in config_of(plain)["llm_config"]
    code = save_release(REFERENCE, tmp_path / "code")
    if kind == "qwen3":
        with pytest.raises(UserError, match="does not know a `qwen3` LLM"):
            export(whole, tmp_path / "coded", "original", "--code-from", code)
    else:
        coded = export(whole, tmp_path / "coded", "original", "--code-from", code)
        assert config_of(coded) == config_of(plain) | {"auto_map": config_of(code)["auto_map"]}
        assert (coded / "modeling_internvl_chat.py").exists()


def test_the_flags_agree_with_the_weights(tmp_path, whole_model):
    folder = export(whole_model, tmp_path / "out", "transformers")
    config = config_of(folder)
    is_tied = "language_model.lm_head.weight" not in load_file(whole_model / "model.safetensors")
    assert config["tie_word_embeddings"] == config["text_config"]["tie_word_embeddings"] == is_tied
    assert_same_tensors(folder, whole_model)
    assert AutoProcessor.from_pretrained(folder).image_processor.max_patches == 6


@pytest.mark.parametrize("layout", ["original", "transformers"])
def test_the_vit_and_the_projector_export_alone(tmp_path, parts, layout):
    start = save_release(INTERNLM2, tmp_path / "start")
    pixels = torch.randn(1, 3, 56, 56)
    whole = load_model(read_blueprint(ModelConfig(path=str(start))), torch.float32).model
    vit = export(start, tmp_path / "vit", layout, "--part", "vision")
    again = load_model(read_blueprint(ModelConfig(vision=str(vit), llm=parts["llm"])), torch.float32).model.vision_tower
    assert torch.equal(again(pixels).last_hidden_state, whole.vision_tower(pixels).last_hidden_state)
    projector = load_file(export(start, tmp_path / "projector", layout, "--part", "projector") / "model.safetensors")
    if layout == "transformers":
        assert torch.equal(AutoModel.from_pretrained(vit)(pixels).last_hidden_state, again(pixels).last_hidden_state)
        torch.testing.assert_close(projector, whole.multi_modal_projector.state_dict(), rtol=0, atol=0)
    else:
        exported = {f"mlp1.{name}": tensor for name, tensor in projector.items()}
        exported |= {f"vision_model.{name}": tensor for name, tensor in load_file(vit / "model.safetensors").items()}
        stored = load_file(start / "model.safetensors")
        torch.testing.assert_close(
            exported, {name: stored[name] for name in stored if "language" not in name}, rtol=0, atol=0
        )
        assert (vit / "modeling_intern_vit.py").exists()


def test_a_refused_export_says_why_and_writes_nothing(tmp_path, parts):
    whole = save_whole(parts, tmp_path / "whole")
    cases = {
        "a ViT with a final norm": [whole, tmp_path / "out", "original"],
        "replaces nothing": [whole, whole, "transformers"],
        "not a whole InternVL": [parts["llm"], tmp_path / "out", "original"],
        "Remove the option": [whole, tmp_path / "out", "original", "--base", whole],
        "has no code": [REFERENCE / "model", tmp_path / "out", "original", "--code-from", whole],
    }
    for message, arguments in cases.items():
        with pytest.raises(UserError, match=message):
            export(*arguments)
    assert list(tmp_path.iterdir()) == [Path(whole)]
