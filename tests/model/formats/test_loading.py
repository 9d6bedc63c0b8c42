"""These tests load whole and assembled models, and check what is refused."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, Dinov2Model

from internvl_train.config import ModelConfig
from internvl_train.errors import UserError
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats import safetensors_writer
from internvl_train.model.formats.loading import load_model, memory_map_model
from internvl_train.tokens import ADDED_TOKENS
from tests.builders import EXPECTED, REFERENCE, REFERENCES, copy_model, save_llm, save_whole
from tests.oracle import assert_upstreams_logits

MODEL = REFERENCE / "model"
WITH_VIT_6B = REFERENCES / "internlm2_vit6b"


def load(**settings):
    return load_model(read_blueprint(ModelConfig(**settings)), torch.float32)


@pytest.mark.parametrize("reference", [REFERENCE, WITH_VIT_6B])
def test_the_original_layout_gives_upstreams_logits(reference):
    assert_upstreams_logits(load(path=str(reference / "model")), reference)


def test_a_released_checkpoint_loads_without_running_its_code(tmp_path):
    """It is sharded, and has remote code and Qwen2's slow tokenizer files in place of tokenizer.json."""
    auto_map = {"AutoConfig": "remote.Config", "AutoModel": "remote.Model"}
    folder = Path(copy_model(MODEL, tmp_path / "model", auto_map=auto_map, attn_implementation="someone/kernel"))
    (folder / "remote.py").write_text("raise SystemExit('the remote code ran')")
    tensors = load_file(MODEL / "model.safetensors")
    shards = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(tensors)}
    for shard in set(shards.values()):
        save_file({name: tensors[name] for name in shards if shards[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "vocab.json").write_text(json.dumps(json.loads((MODEL / "tokenizer.json").read_text())["model"]["vocab"]))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    settings = json.loads((MODEL / "tokenizer_config.json").read_text()) | {"tokenizer_class": "Qwen2Tokenizer"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    for name in ("model.safetensors", "tokenizer.json"):
        (folder / name).unlink()

    assert_upstreams_logits(load(path=str(folder)), REFERENCE)
    ids = EXPECTED["samples"][2]["input_ids"]
    tokenizer = read_blueprint(ModelConfig(path=str(folder))).tokenizer
    text = read_blueprint(ModelConfig(path=str(MODEL))).tokenizer.decode(ids)
    assert tokenizer(text).input_ids == ids


def test_the_transformers_layout_loads_and_keeps_an_untied_head_whatever_the_flag_says(tmp_path):
    save_whole({"path": str(MODEL)}, tmp_path / "saved")
    model = load(path=copy_model(tmp_path / "saved", tmp_path / "flagged", tie_word_embeddings=True))
    assert_upstreams_logits(model, REFERENCE)
    assert not model.config.tie_word_embeddings


@pytest.mark.parametrize("reference", [REFERENCE, WITH_VIT_6B])
def test_a_stand_alone_internvit_is_the_one_inside_the_whole_model(tmp_path, parts, reference):
    whole = reference / "model"
    vit_config = json.loads((whole / "config.json").read_text())["vision_config"]
    (tmp_path / "config.json").write_text(json.dumps(vit_config))
    stored = load_file(whole / "model.safetensors")
    vit = {name.removeprefix("vision_model."): stored[name] for name in stored if name.startswith("vision_model.")}
    save_file(vit, tmp_path / "model.safetensors")
    pixels = torch.randn(2, 3, 56, 56)
    alone, inside = (load(vision=str(folder), llm=parts["llm"]).model.vision_tower for folder in (tmp_path, whole))
    assert torch.equal(alone(pixels).last_hidden_state, inside(pixels).last_hidden_state)
    assert torch.equal(alone.encoder.layer[1].lambda_2, vit["encoder.layers.1.ls2"])


def test_dinov2_gives_its_own_features_at_another_size(parts):
    pixels = torch.randn(2, 3, 56, 56)
    expected = Dinov2Model.from_pretrained(parts["vision"])(pixels).last_hidden_state
    torch.testing.assert_close(load(**parts).model.vision_tower(pixels).last_hidden_state, expected)


@pytest.mark.parametrize(("tied", "spare_rows"), [(True, 0), (False, 0), (False, 20), (True, 4)])
def test_assembling_keeps_the_llm_and_adds_the_tokens(tmp_path, parts, tied, spare_rows):
    settings = parts | {"llm": save_llm(tmp_path, "qwen2", tie_word_embeddings=tied, spare_rows=spare_rows)}
    llm = AutoModelForCausalLM.from_pretrained(tmp_path)
    model = load(**settings)
    old = llm.config.vocab_size - spare_rows
    ids = torch.randint(old, (1, 12))
    torch.testing.assert_close(model(input_ids=ids).logits[..., :old], llm(ids).logits[..., :old])
    blueprint = read_blueprint(ModelConfig(**settings))
    assert blueprint.tokenizer.convert_tokens_to_ids(list(ADDED_TOKENS)) == list(range(old, old + 9))
    assert blueprint.system_prompt == ""
    torch.testing.assert_close(model.lm_head.weight[old : old + 9], llm.lm_head.weight[:old].mean(0).expand(9, -1))
    assert len(model.lm_head.weight) == old + max(9, spare_rows)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == model.config.tie_word_embeddings == tied


def test_the_seed_draws_the_projector(parts):
    blueprint = read_blueprint(ModelConfig(**parts))
    first, again, other = (
        load_model(blueprint, torch.float32, seed).model.multi_modal_projector.linear_1.weight for seed in (0, 0, 1)
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("mlp1.1.bias"), "1 missing: .*linear_1.bias"),
        (lambda tensors: tensors.pop("language_model.lm_head.weight"), "1 missing: lm_head.weight"),
        (lambda tensors: tensors.update(lora_A=torch.ones(1)), "1 unexpected: lora_A"),
        (lambda tensors: tensors.update({"mlp1.1.bias": torch.ones(5)}), "1 of the wrong shape"),
    ],
)
def test_weights_that_do_not_match_are_an_error(tmp_path, change, message):
    folder = copy_model(MODEL, tmp_path / "model")
    tensors = load_file(MODEL / "model.safetensors")
    change(tensors)
    save_file(tensors, f"{folder}/model.safetensors")
    with pytest.raises(UserError, match=message):
        load(path=folder)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ps_version": "v1"}, "ps_version"),
        ({"select_layer": -4}, "select_layer"),
        ({"llm_config": {"model_type": "phi3"}}, "phi3"),
        ({"template": "phi3-chat"}, "template"),
    ],
)
def test_an_original_model_that_we_cannot_express_is_refused_by_name(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        load(path=copy_model(MODEL, tmp_path / "model", **change))


def test_wrong_parts_are_refused(tmp_path, parts):
    not_chatml = Path(shutil.copytree(parts["llm"], tmp_path / "plain"))
    (not_chatml / "chat_template.jinja").write_text("[INST] {{ messages[0]['content'] }}")
    pickled = Path(shutil.copytree(parts["llm"], tmp_path / "pickled"))
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    cases = {
        "no such model folder": {"path": str(tmp_path / "gone")},
        "has no config.json": {"path": str(tmp_path)},
        "not a whole InternVL": {"path": parts["llm"]},
        "cannot be the ViT": parts | {"vision": parts["llm"]},
        "not a text-only causal LM": parts | {"llm": parts["vision"]},
        "not ChatML": parts | {"llm": str(not_chatml)},
        "never opened": parts | {"llm": str(pickled)},
        "multiple of 28. Set it to 112": parts | {"tile_size": 100},
        "scales or caps its logits": parts | {"llm": save_llm(tmp_path / "scaled", "granite", logits_scaling=4.0)},
        "conv layers": parts | {"llm": save_llm(tmp_path / "hybrid", "lfm2", layer_types=["conv", "full_attention"])},
    }
    for message, settings in cases.items():
        with pytest.raises(UserError, match=message):
            load(**settings)


def test_a_model_saved_in_several_files_loads_in_stock_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(safetensors_writer, "BYTES_PER_FILE", 100_000)
    folder = save_whole({"path": str(MODEL)}, tmp_path / "saved")
    assert len(list(folder.glob("model-0000?-of-0000?.safetensors"))) > 2
    model, report = AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_upstreams_logits(model, REFERENCE)
    model.save_pretrained(tmp_path / "theirs")  # transformers stores the parts under other names.
    shutil.copytree(folder, tmp_path / "theirs", ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    assert_upstreams_logits(load(path=str(tmp_path / "theirs")), REFERENCE)


def mapped_safetensors_addresses():
    """Return the ranges of this process's memory that safetensors files are mapped to."""
    ranges = []
    for line in Path("/proc/self/maps").read_text().splitlines():
        if line.endswith(".safetensors"):
            start, stop = line.split()[0].split("-")
            ranges.append(range(int(start, 16), int(stop, 16)))
    return ranges


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mapping_a_model_copies_no_layer_and_rounds_no_weight(tmp_path, parts):
    """The LLM is stored in bf16 and the ViT in fp32, but for one fp32 norm in the LLM."""
    llm = Path(shutil.copytree(parts["llm"], tmp_path / "llm"))
    stored = load_file(Path(parts["llm"]) / "model.safetensors")
    save_file(
        {name: tensor if name == "model.norm.weight" else tensor.bfloat16() for name, tensor in stored.items()},
        llm / "model.safetensors",
    )
    for settings in ({"path": str(MODEL)}, parts | {"llm": str(llm)}):
        model = memory_map_model(read_blueprint(ModelConfig(**settings)), seed=0)
        mapped = mapped_safetensors_addresses()
        for name, parameter in model.named_parameters():
            if ".layer." in name or ".layers." in name:
                assert any(parameter.data_ptr() in addresses for addresses in mapped), name
    assert torch.equal(model.model.language_model.norm.weight, stored["model.norm.weight"])
    assert model.model.vision_tower.encoder.layer[0].lambda_1.dtype == torch.float32
