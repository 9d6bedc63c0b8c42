"""What `export` writes loads elsewhere, and is the same model."""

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
from internvl_train.model.formats import weight_files
from internvl_train.model.formats.loading import load_model
from internvl_train.model.formats.pretrained import PretrainedFiles
from tests.builders import REFERENCE, run, save_llm, save_whole, snapshot, write_config
from tests.launching import command
from tests.model.originals import INTERNLM2, released, save_internlm2
from tests.oracle import assert_upstreams_logits


def export(model, folder, layout, *options):
    command("export", model, folder, "--layout", layout, *options)
    return folder


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_same_tensors(found, expected):
    torch.testing.assert_close(
        *(PretrainedFiles(str(folder)).tensors() for folder in (found, expected)), rtol=0, atol=0
    )


def assert_same_model(found, expected):
    blueprints = [read_blueprint(ModelConfig(path=str(folder))) for folder in (found, expected)]
    text = "<|im_start|>user\n<ref>It is</ref> [NEW] red.<|im_end|>" + "<IMG_CONTEXT>" * blueprints[0].tokens_per_tile
    facts = [(one.tokenizer(text).input_ids, one.system_prompt, one.preprocessing) for one in blueprints]
    assert facts[0] == facts[1]
    inputs = {
        "input_ids": torch.tensor([facts[0][0]]),
        "pixel_values": torch.randn(1, 3, *[blueprints[0].tile_size] * 2),
    }
    assert torch.equal(*(load_model(one, torch.float32)(**inputs).logits for one in blueprints))


@pytest.mark.parametrize("reference", [REFERENCE, INTERNLM2])
def test_there_and_back_is_bit_exact(tmp_path, reference, monkeypatch):
    monkeypatch.setattr(weight_files, "BYTES_PER_FILE", 100_000)
    start = released(reference, tmp_path / "start")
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
        assert (back / file.name).read_bytes() == file.read_bytes()


def test_precision_is_each_tensors_own_unless_asked(tmp_path):
    start = released(INTERNLM2, tmp_path / "start")
    stored = load_file(INTERNLM2 / "model" / "model.safetensors")
    stored = {name: own if "norm" in name else own.bfloat16() for name, own in stored.items()}
    stored["mlp1.0.bias"][0] = 1e6
    save_file(stored, start / "model.safetensors")
    assert_same_tensors(export(export(start, tmp_path / "there", "transformers"), tmp_path / "back", "original"), start)
    wide = export(start, tmp_path / "wide", "original", "--precision", "fp32")
    assert {own.dtype for own in load_file(wide / "model.safetensors").values()} == {torch.float32}
    assert [config_of(tmp_path / name)["torch_dtype"] for name in ("back", "wide")] == ["bfloat16", "float32"]
    with pytest.raises(UserError, match=r"mlp1\.0\.bias has values that fp16 cannot hold"):
        export(start, tmp_path / "half", "original", "--precision", "fp16")
    assert not list(tmp_path.glob("*half*"))


def test_what_two_stages_changed_reaches_the_original_layout(tmp_path):
    start = released(INTERNLM2, tmp_path / "start", select_layer=-2)
    model = {"path": str(start), "tile_size": 84, "system_prompt": "Be brief.", "new_tokens": ["[NEW]"]}
    stages = [{"name": "a"}, {"name": "b", "model": {"new_tokens": ["[MORE]"]}}]
    trained = (
        run(write_config(tmp_path, model=model, train={"learning_rate": 1e-2}, stages=stages), "data.max_tiles=2")
        / "model"
    )
    shutil.rmtree(start)
    back = export(trained, tmp_path / "back", "original")
    assert_same_model(back, trained)
    assert config_of(back)["llm_config"]["architectures"] == ["InternLM2ForCausalLM"]
    assert (back / "conversation.py").exists()
    ids = [
        AutoTokenizer.from_pretrained(folder, trust_remote_code=False)("[NEW][MORE]").input_ids
        for folder in (back, trained)
    ]
    assert ids[0] == ids[1]
    assert ids[0][-1] == config_of(back)["llm_config"]["vocab_size"] - 1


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
    assert kind == "internlm2" or isinstance(
        json.loads((plain / "tokenizer.json").read_bytes())["model"]["merges"][0], str
    )
    assert "rope_parameters" not in config_of(plain)["llm_config"]
    code = released(REFERENCE, tmp_path / "code")
    if kind == "qwen3":
        with pytest.raises(UserError, match="does not know a `qwen3` LLM"):
            export(whole, tmp_path / "coded", "original", "--code-from", code)
    else:
        coded = export(whole, tmp_path / "coded", "original", "--code-from", code)
        assert config_of(coded) == config_of(plain) | {"auto_map": config_of(code)["auto_map"]}
        assert (coded / "modeling_internvl_chat.py").exists()


def test_the_flags_agree_with_the_weights(tmp_path, whole_model):
    folder = export(whole_model, tmp_path / "out", "transformers")
    config, is_tied = config_of(folder), "lm_head.weight" not in load_file(whole_model / "model.safetensors")
    assert config["tie_word_embeddings"] == config["text_config"]["tie_word_embeddings"] == is_tied
    assert_same_tensors(folder, whole_model)
    assert AutoProcessor.from_pretrained(folder).image_processor.max_patches == 6


@pytest.mark.parametrize("layout", ["original", "transformers"])
def test_the_parts(tmp_path, parts, layout):
    start, pixels = released(INTERNLM2, tmp_path / "start"), torch.randn(1, 3, 56, 56)
    whole = load_model(read_blueprint(ModelConfig(path=str(start))), torch.float32).model
    vit = export(start, tmp_path / "vit", layout, "--part", "vision")
    again = load_model(read_blueprint(ModelConfig(vision=str(vit), llm=parts["llm"])), torch.float32).model.vision_tower
    assert torch.equal(again(pixels).last_hidden_state, whole.vision_tower(pixels).last_hidden_state)
    projector = load_file(export(start, tmp_path / "projector", layout, "--part", "projector") / "model.safetensors")
    if layout == "transformers":
        assert torch.equal(AutoModel.from_pretrained(vit)(pixels).last_hidden_state, again(pixels).last_hidden_state)
        torch.testing.assert_close(projector, whole.multi_modal_projector.state_dict(), rtol=0, atol=0)
    else:
        found = {f"mlp1.{name}": own for name, own in projector.items()}
        found |= {f"vision_model.{name}": own for name, own in load_file(vit / "model.safetensors").items()}
        stored = load_file(start / "model.safetensors")
        torch.testing.assert_close(
            found, {name: stored[name] for name in stored if "language" not in name}, rtol=0, atol=0
        )
        assert (vit / "modeling_intern_vit.py").exists()


def test_refusals(tmp_path, parts):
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
