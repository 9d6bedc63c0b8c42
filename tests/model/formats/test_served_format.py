"""A saved model tells a server all that training did. tests/outside checks the same with the servers' own code."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoProcessor, AutoTokenizer, InternVLForConditionalGeneration

from internvl_train import api
from internvl_train.config import ModelConfig
from internvl_train.data.sources.sample import Sample, Turn
from internvl_train.errors import UserError
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats.loading import load_model
from internvl_train.model.formats.pretrained import PretrainedFiles
from internvl_train.model.formats.tokenizer import load_tokenizer
from tests.builders import REFERENCE, copy_model, save_llm, save_whole
from tests.model.originals import INTERNLM2, edit_json, save_release, write_sentencepiece

IMAGE_AND_QUESTION = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Hi"}]}]
CHAT = Sample((Turn("user", ("Hi",)), Turn("assistant", ("Hello",), supervised=True)))
MESSAGES = [{"role": turn.role, "content": turn.text} for turn in CHAT.turns]
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def blueprint_of(folder):
    return read_blueprint(ModelConfig(path=str(folder)))


def read_json(path):
    return json.loads(path.read_bytes())


def served_ids(folder, messages):
    """As vLLM's chat endpoint tokenizes: with the template, and without special tokens."""
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    return tokenizer(tokenizer.apply_chat_template(messages, tokenize=False), add_special_tokens=False).input_ids


@pytest.mark.parametrize("template", ["internvl2_5", "Hermes-2", "internlm2-chat"])
@pytest.mark.parametrize("reference", [REFERENCE, INTERNLM2])
def test_both_layouts_serve_the_ids_that_trained(tmp_path, reference, template):
    start = save_release(reference, tmp_path / "start", template=template, system_message=None)
    (start / "chat_template.jinja").write_text("an older template")
    text = blueprint_of(start).chat_format.decode(blueprint_of(start).chat_format.outline(CHAT).ids)
    assert ("<|im_end|><|im_start|>" in text) == ("商汤" in text) == (template != "internvl2_5")

    expected = read_blueprint(ModelConfig(path=str(start), system_prompt="Be brief.")).chat_format.outline(CHAT).ids
    saved = save_whole({"path": str(start), "system_prompt": "Be brief."}, tmp_path / "saved")
    original = api.export(saved, tmp_path / "original", layout="original").folder
    for folder in (saved, original):
        assert served_ids(folder, MESSAGES) == blueprint_of(folder).chat_format.outline(CHAT).ids == expected
    config = read_json(original / "config.json")
    assert (config["template"], config["system_message"]) == (template, "Be brief.")
    assert blueprint_of(saved).tokenizer.eos_token_id in read_json(original / "generation_config.json")["eos_token_id"]
    with_system = AutoTokenizer.from_pretrained(saved).decode(
        served_ids(original, [{"role": "system", "content": "Rhyme."}, *MESSAGES])
    )
    assert "Rhyme." in with_system
    assert "brief" not in with_system


def test_the_bos_comes_once_and_each_layout_has_its_image_marker(tmp_path):
    llm = save_llm(tmp_path / "llm", "llama", "pieces")
    saved = save_whole({"vision": str(REFERENCE / "model"), "llm": llm}, tmp_path / "saved")
    original = api.export(saved, tmp_path / "original", layout="original").folder
    for folder, marker in ((saved, "<IMG_CONTEXT>"), (original, "<image>")):
        text = AutoTokenizer.from_pretrained(folder).apply_chat_template(IMAGE_AND_QUESTION, tokenize=False)
        assert text == f"<s><|im_start|>user\n{marker}\nHi<|im_end|>\n"
    rows = read_json(original / "config.json")["llm_config"]["vocab_size"]
    assert len(AutoTokenizer.from_pretrained(original)) == rows
    as_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in MESSAGES]
    (ids,) = AutoProcessor.from_pretrained(saved).apply_chat_template(as_parts, tokenize=True)
    assert list(ids) == blueprint_of(saved).chat_format.outline(CHAT).ids


def test_the_files_have_the_spellings_that_others_read(tmp_path):
    saved = save_whole({"path": str(INTERNLM2 / "model")}, tmp_path / "saved")
    origin = read_json(INTERNLM2 / "model" / "config.json")["llm_config"]
    llm = read_json(saved / "config.json")["text_config"]
    assert llm["architectures"] == ["LlamaForCausalLM"]
    assert llm["rope_theta"] == llm["rope_parameters"]["rope_theta"] == origin["rope_theta"]
    assert llm["rope_scaling"] == origin["rope_scaling"]
    assert read_json(saved / "tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    assert read_json(saved / "preprocessor_config.json")["max_patches"] == 6


@pytest.mark.parametrize(("llm_type", "settings"), [("qwen2", {}), ("qwen3_moe", EXPERTS)])
def test_tensors_are_named_as_by_save_pretrained_and_survive_the_original_layout(tmp_path, llm_type, settings):
    parts = {"vision": str(REFERENCE / "model"), "llm": save_llm(tmp_path / "llm", llm_type, **settings)}
    saved = save_whole(parts, tmp_path / "saved")
    expected = load_model(read_blueprint(ModelConfig(**parts)), torch.float32).state_dict()
    stock = InternVLForConditionalGeneration(AutoConfig.from_pretrained(saved))
    stock.load_state_dict(expected)
    stock.save_pretrained(tmp_path / "stock")
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in (saved, tmp_path / "stock")))

    original = api.export(saved, tmp_path / "original", layout="original").folder
    llm_names = {f"language_model.{name}" for name in load_file(tmp_path / "llm" / "model.safetensors")}
    assert llm_names <= load_file(original / "model.safetensors").keys()
    assert settings.items() <= read_json(original / "config.json")["llm_config"].items()
    torch.testing.assert_close(load_model(blueprint_of(original), torch.float32).state_dict(), expected, rtol=0, atol=0)


def test_internlm3s_tokenizer_is_rebuilt(tmp_path):
    pieces = write_sentencepiece(tmp_path)
    edit_json(tmp_path / "tokenizer_config.json", tokenizer_class="InternLM3Tokenizer")
    (tmp_path / "config.json").write_text("{}")
    assert load_tokenizer(PretrainedFiles(str(tmp_path)))("It is red.").input_ids == [1, *pieces.encode("It is red.")]


def test_gpt_oss_and_flash_are_refused_for_the_true_reason(tmp_path, whole_model):
    gpt_oss = {"model_type": "gpt_oss"}
    flash = save_release(REFERENCE, tmp_path / "flash")
    tensors = load_file(REFERENCE / "model" / "model.safetensors") | {"mlp2.0.weight": torch.ones(1)}
    save_file(tensors, flash / "model.safetensors")
    cases = [
        (copy_model(REFERENCE / "model", tmp_path / "original", llm_config=gpt_oss), "attention sinks"),
        (copy_model(whole_model, tmp_path / "hf", text_config=gpt_oss), "attention sinks"),
        (copy_model(REFERENCE / "model", tmp_path / "by_config", flash_mode=True), "same size without `-Flash`"),
        (flash, "same size without `-Flash`"),
    ]
    for folder, reason in cases:
        with pytest.raises(UserError, match=reason):
            load_model(blueprint_of(folder), torch.float32)
