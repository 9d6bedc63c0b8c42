"""LoRA, frozen parts, each part's learning rate, and new tokens."""

import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText, AutoProcessor

from internvl_train.errors import UserError
from internvl_train.model.formats.tensor_names import part_of
from tests.builders import (
    READABLE_GRADIENT,
    REFERENCE,
    REFERENCE_ROWS,
    assert_close_metrics,
    assert_same_run,
    interrupted_copy,
    model_weights,
    random_config,
    read_lines,
    row,
    run,
    weights,
    write_config,
    write_source,
)
from tests.launching import ENGINES, command, launch_runs, on_each
from tests.oracle import assert_same_gradients, checkpoint_state, relative_error, stock_loss

IMAGES = REFERENCE / "images"
BOTH = {"llm_lora_rank": 4, "vision_lora_rank": 2, "lora_alpha": 6, "learning_rate": 1e-2}


def stock(folder):
    return AutoModelForImageTextToText.from_pretrained(folder)


def changes(folder, start):
    """By part, how far its furthest weight moved."""
    before, after, moved = model_weights(start), weights(folder), {}
    for name, tensor in before.items():
        if not torch.equal(tensor, after[name]):
            moved[part_of(name)] = max(moved.get(part_of(name), 0), (tensor - after[name]).abs().max().item())
    return moved


@pytest.mark.parametrize(
    ("settings", "changed"),
    [
        ({"freeze": ["vision"]}, "projector llm embeddings"),
        ({"freeze": ["embeddings", "projector"]}, "vision llm"),
        ({"stage": 1, "unfreeze": ["llm"]}, "projector llm embeddings"),
        ({"freeze": ["llm"], "unfreeze": ["embeddings"]}, "vision projector embeddings"),
        ({"llm_lora_rank": 2, "freeze": ["vision", "projector", "embeddings"]}, "llm"),
        ({"stage": 1, "vision_lora_rank": 2}, "vision projector"),
    ],
)
def test_exactly_the_intended_parts_change(tmp_path, whole_model, settings, changed):
    engine = {"activation_checkpointing": True}
    folder = run(write_config(tmp_path, model={"path": str(whole_model)}, train=settings, engine=engine))
    assert set(changes(folder, whole_model)) == set(changed.split())


def test_each_part_has_its_rate(tmp_path, whole_model):
    """Adam's first step moves a weight by the rate."""
    train = {"learning_rate": 1e-3, "vision_learning_rate": 1e-4, "llm_learning_rate": 1e-2, "weight_decay": 0}
    folder = run(write_config(tmp_path, model={"path": str(whole_model)}, train=train))
    expected = {"vision": 1e-4, "projector": 1e-3, "llm": 1e-2, "embeddings": 1e-2}
    assert changes(folder, whole_model) == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.freeze=vision,projector,llm", "leaves nothing to train"),
        ("train.freeze=vit", "must be 'vision'"),
        ("train={freeze: [llm], unfreeze: [llm]}", "in both"),
        ("train={llm_lora_rank: 4, unfreeze: [llm]}", "whole or by LoRA"),
        ("model.new_tokens=Z", "in the vocabulary already"),
        ("model.new_tokens=<img>", "overlaps the chat format"),
    ],
)
def test_contradictions_are_refused(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        run(write_config(tmp_path), override)


def test_lora_is_stock_pefts_in_gradient_and_logits(tmp_path, whole_model):
    train = (
        BOTH | READABLE_GRADIENT | {"max_steps": 3, "keep_checkpoints": 3, "warmup_steps": 0, "freeze": ["embeddings"]}
    )
    folder = run(write_config(tmp_path, model={"path": str(whole_model)}, train=train))
    processor, adapted = (
        AutoProcessor.from_pretrained(whole_model),
        PeftModel.from_pretrained(stock(whole_model), folder / "adapter"),
    )
    loss = stock_loss(adapted, processor, REFERENCE_ROWS, IMAGES).item()
    command("export", folder / "adapter", tmp_path / "merged")
    for merged in (folder / "model", tmp_path / "merged"):
        assert stock_loss(stock(merged), processor, REFERENCE_ROWS, IMAGES).item() == pytest.approx(loss, rel=1e-6)
    assert loss < 0.99 * read_lines(folder / "metrics.jsonl")[0]["loss"]

    # The third step's gradient, where neither factor is zero, is in the change of Adam's first moment.
    state = checkpoint_state(folder, 2, "weights")
    assert all(".lora_" in name or "projector" in name for name in state)
    own = {
        name.removeprefix("base_model.model.").replace("modules_to_save.default.", ""): parameter.requires_grad_()
        for name, parameter in adapted.named_parameters()
    }
    for name, tensor in state.items():
        own[name].data.copy_(tensor)
    stock_loss(adapted, processor, REFERENCE_ROWS, IMAGES).backward()
    before, after = (checkpoint_state(folder, step, "exp_avg") for step in (2, 3))
    found = {name: (after[name] - 0.9 * before[name]) * 10 for name in state}
    assert_same_gradients(found, {name: own[name].grad for name in state})


def test_peft_loads_an_adapter_beside_an_llm_with_frozen_embeddings(tmp_path, whole_model):
    train = {"vision_lora_rank": 2, "freeze": ["embeddings"], "learning_rate": 1e-2}
    folder, ids = run(write_config(tmp_path, model={"path": str(whole_model)}, train=train)), torch.arange(9)[None]
    adapted = PeftModel.from_pretrained(stock(whole_model), folder / "adapter")
    torch.testing.assert_close(adapted(input_ids=ids).logits, stock(folder / "model")(input_ids=ids).logits)


def test_a_lora_run_resumes_and_refuses_another_rank(tmp_path):
    config = random_config(tmp_path, **BOTH, lora_dropout=0.2, keep_checkpoints=9)
    finished = run(config)
    assert_same_run(run(config, f"output_dir={interrupted_copy(finished, tmp_path / 'again')}"), finished)
    with pytest.raises(UserError, match=r"train\.llm_lora_rank: was 4, is 8"):
        run(config, "train.llm_lora_rank=8")


def test_an_adapter_is_merged_only_into_its_own_model(tmp_path):
    start = Path(shutil.copytree(REFERENCE / "model", tmp_path / "start"))
    folder = run(write_config(tmp_path, model={"path": str(start)}, train=BOTH))
    moved = start.rename(tmp_path / "moved")
    for options, message in {(): "with --base", ("--base", folder / "model"): "other weights"}.items():
        with pytest.raises(UserError, match=message):
            command("export", folder / "adapter", tmp_path / "out", *options)
    command("export", folder / "adapter", tmp_path / "out", "--base", moved, "--layout", "original")
    command("export", folder / "model", tmp_path / "expected", "--layout", "original")
    torch.testing.assert_close(*(load_file(tmp_path / name / "model.safetensors") for name in ("out", "expected")))


@pytest.mark.parametrize("name", ["adapter-1", "4b2fbb9/adapter"])
def test_a_stored_adapter_still_merges(tmp_path, name):
    """Never write these folders again. The loss is that of the `model/` that the adapter's run saved."""
    adapter = Path(__file__).with_name("stored") / name
    command("export", adapter, tmp_path / "out", "--base", REFERENCE / "model")
    loss = stock_loss(stock(tmp_path / "out"), AutoProcessor.from_pretrained(tmp_path / "out"), REFERENCE_ROWS, IMAGES)
    assert loss.item() == pytest.approx(float((adapter / "loss.txt").read_text()), rel=1e-5)


def test_lora_and_part_rates_on_every_engine(tmp_path):
    config = random_config(tmp_path, **BOTH, max_steps=3, vision_learning_rate=3e-3, lora_dropout=0.1)
    cases = {
        "both": ["engine.activation_checkpointing=true"],
        "only": ["train.vision_lora_rank=null", "train.freeze=vision,projector", "engine.precision=bf16"],
    }
    launch_runs("forked", [one for name in cases for one in on_each(config, tmp_path / name, ENGINES, *cases[name])])
    for name, tolerance in {"both": 1e-4, "only": 5e-2}.items():
        alone = run(config, *cases[name], f"output_dir={tmp_path / name / 'alone'}")
        for engine in ENGINES:
            folder = tmp_path / name / engine
            assert_close_metrics(folder, alone, tolerance)
            assert relative_error(weights(folder), weights(alone)) < tolerance
            adapters = [load_file(one / "adapter" / "adapter_model.safetensors") for one in (folder, alone)]
            assert relative_error(*adapters) < tolerance


def test_new_tokens_are_learned_under_lora(tmp_path, whole_model):
    sources = {"s": write_source(tmp_path / "rows.jsonl", [row("Point.", "<point>1</point>")])}
    model = {"path": str(whole_model), "new_tokens": ["<point>", "</point>"]}
    folder = run(
        write_config(tmp_path, sources, model, train={"llm_lora_rank": 4, "max_steps": 40, "learning_rate": 2e-2})
    )
    command("export", folder / "adapter", tmp_path / "merged")
    for saved in (folder / "model", tmp_path / "merged"):
        processor = AutoProcessor.from_pretrained(saved)
        prompt = processor.apply_chat_template([{"role": "user", "content": "Point."}], add_generation_prompt=True)
        ids = processor(text=prompt, return_tensors="pt")["input_ids"]
        answer = stock(saved).generate(ids, max_new_tokens=9)[0, ids.shape[1] :]
        assert (processor.decode(answer, skip_special_tokens=True), len(answer)) == ("<point>1</point>", 4)
