"""Qwen2.5-VL and Qwen3-VL get the stock processor's inputs, and the stock model's gradient and answers."""

import json
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from peft import PeftModel

from internvl_train import api
from internvl_train.config import FrameLimits, ModelConfig, load_stages
from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.plan.plan import PackSize
from internvl_train.data.sources.rows.placing import question_sample
from internvl_train.errors import UserError
from internvl_train.infer.prompts import build_prompt
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.estimates.activation_memory import trace_activations
from internvl_train.model.packed import RecomputedBlocks
from internvl_train.model.pixel_normalization import Normalize
from tests.builders import (
    READABLE_GRADIENT,
    REFERENCE,
    assert_close_metrics,
    copy_model,
    interrupted_copy,
    read_lines,
    read_metrics,
    row,
    run,
    write_config,
    write_source,
)
from tests.data.preparing import prepare
from tests.launching import ENGINES, command, launch_runs, on_each
from tests.oracle import assert_same_gradients, checkpoint_state, first_gradients, relative_error
from tests.qwen import (
    CHATS,
    FAMILIES,
    answer_losses,
    chat,
    save_qwen,
    stock_inputs,
    stock_loss,
    stock_model,
    stock_processor,
    tile_size,
    write_media,
)


class Qwen(NamedTuple):
    family: str
    folder: Path
    media: Path

    @property
    def settings(self):
        return {"path": str(self.folder), "tile_size": tile_size(self.family)}

    def config(self, folder, rows=tuple(one for one, _ in CHATS), data=(), **train):
        folder.mkdir(exist_ok=True)
        source = write_source(folder / "rows.jsonl", rows, self.media)
        return write_config(folder, {"s": source}, self.settings, data, train)


@pytest.fixture(scope="module", params=FAMILIES)
def qwen(request, tmp_path_factory):
    # Large weights make the next token depend on all that came before.
    folder = save_qwen(tmp_path_factory.mktemp("qwen"), request.param, initializer_range=0.1)
    return Qwen(request.param, folder, write_media(tmp_path_factory.mktemp("media")))


def assert_stock_inputs(qwen, ids, position_ids, tiles, stock):
    assert ids.tolist() == stock["input_ids"][0].tolist()
    expected_positions, _ = stock_model(qwen.folder).model.get_rope_index(**stock)
    assert position_ids.T.tolist() == expected_positions[:, 0].tolist()

    preprocessing = read_blueprint(ModelConfig(**qwen.settings)).preprocessing
    pixels = Normalize(preprocessing)(tiles.unflatten(1, (2, 3)))  # [tokens, frame, colour, height, width]
    patches = pixels.unflatten(4, (2, -1)).unflatten(3, (2, -1)).permute(0, 3, 5, 2, 1, 4, 6).flatten(3)
    kinds = stock["mm_token_type_ids"][stock["mm_token_type_ids"] > 0]
    assert len(kinds) == len(tiles)
    for kind, key in {1: "pixel_values", 2: "pixel_values_videos"}.items():
        if key in stock:
            torch.testing.assert_close(patches[kinds == kind].flatten(0, 2), stock[key], atol=1e-5, rtol=0)


@pytest.mark.parametrize("number", range(len(CHATS)))
def test_ids_positions_and_pixels_are_the_stock_processors(tmp_path, qwen, number):
    one_row, messages = CHATS[number]
    _, reader = prepare(tmp_path, write_source(tmp_path / "rows.jsonl", [one_row], qwen.media), model=qwen.settings)
    (pack,) = reader[1, 0]
    stock = stock_inputs(qwen.folder, messages, qwen.media)
    assert_stock_inputs(qwen, pack.input_ids, pack.position_ids, pack.tiles, stock)


@pytest.mark.parametrize("frames", [2, 6, 8, 12])
def test_some_frames_of_a_longer_video_have_the_stock_times(qwen, frames):
    sample = question_sample("What happens?", [Video(MediaFile(str(qwen.media / "24.mkv")))])
    prompt = build_prompt(sample, read_blueprint(ModelConfig(**qwen.settings)), None, FrameLimits(1, frames, False))
    stretch = 24 // frames
    middles = list(range((stretch - 1) // 2, 24, stretch))
    stock = stock_inputs(qwen.folder, chat(["24.mkv", "What happens?"])[1], qwen.media, True, middles)
    tiles = torch.cat([picture.tiles for picture in prompt.pictures])
    assert_stock_inputs(qwen, prompt.ids, prompt.position_ids, tiles, stock)


def test_loss_and_gradient_are_the_stock_models_packed_or_alone(tmp_path, qwen):
    model = stock_model(qwen.folder)
    loss = stock_loss(model, qwen.folder, qwen.media)
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    config = qwen.config(tmp_path, **READABLE_GRADIENT)
    variants = {
        "packed": [],
        "alone": ["train.samples_per_step=6", "engine.activation_checkpointing=true"],
    }
    packs = []
    for name, overrides in variants.items():
        folder = run(config, f"output_dir={tmp_path / name}", *overrides)
        packs.append(json.loads((folder / "plan" / "plan.json").read_text())["packs_per_step"])
        assert read_metrics(folder)[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)
        assert_same_gradients(first_gradients(folder), gradients)
    assert packs == [1, 6]


def test_engines_and_shared_packs_follow_one_process_and_a_resume_is_exact(tmp_path, qwen):
    rows = [*(one for one, _ in CHATS), *[row("Count.", "1 2 3 4 5 6 7 8 9 " * 6)] * 2]
    data = {"pack_tokens": 160, "min_frames": 2, "validation": 0.25}
    train = {"max_steps": 3, "packs_per_step": 3, "learning_rate": 1e-3, "save_steps": 1, "keep_checkpoints": 3}
    config = qwen.config(tmp_path, rows, data, **train, metrics="exact_match")
    alone = run(config)
    final_weights = checkpoint_state(alone, 3, "weights")

    resumed = run(config, f"output_dir={interrupted_copy(alone, tmp_path / 'resumed', 1)}")
    torch.testing.assert_close(checkpoint_state(resumed, 3, "weights"), final_weights, rtol=0, atol=0)

    variants = {name: ENGINES[name] for name in ("ddp", "fsdp", "zero3") if name in ENGINES}
    variants["shared"] = [*ENGINES["fsdp"], "engine.sequence_parallel=2"]
    launch_runs("forked", on_each(config, tmp_path, variants))
    for name in variants:
        assert_close_metrics(tmp_path / name, alone, 1e-4)
        assert relative_error(checkpoint_state(tmp_path / name, 3, "weights"), final_weights) < 1e-4


@pytest.mark.parametrize(
    "train",
    [
        {"llm_lora_rank": 2, "vision_lora_rank": 3},
        {"llm_lora_rank": 2, "freeze": ["projector"]},
    ],
)
def test_peft_loads_the_adapter_and_transformers_the_merged_model(tmp_path, qwen, train):
    validation = {"s": write_source(tmp_path / "held.jsonl", [one for one, _ in CHATS], qwen.media)}
    folder = run(qwen.config(tmp_path, data={"validation": validation}, max_steps=2, learning_rate=1e-2, **train))
    expected = read_metrics(folder)[-1]["validation_loss"]
    assert expected < read_metrics(folder)[0]["loss"]
    adapted = PeftModel.from_pretrained(stock_model(qwen.folder), folder / "adapter").merge_and_unload()
    exported = api.export(folder / "adapter", tmp_path / "exported").folder
    # The saved processor and template must prepare the samples as training did.
    for model, files in [(adapted, qwen.folder), *((stock_model(one), one) for one in (folder / "model", exported))]:
        assert stock_loss(model, files, qwen.media).item() == pytest.approx(expected, rel=1e-4)


def test_stages_train_their_parts_and_keep_new_tokens(tmp_path, qwen):
    config = qwen.config(tmp_path, [row("<image>?", "<dent> here", image="odd.png")], max_steps=1, stage=1)
    folder = run(config, "model.new_tokens=<dent>")
    trained = checkpoint_state(folder, 1, "weights")
    assert trained.keys() == {name for name, _ in stock_model(qwen.folder).named_parameters() if "merger" in name}

    (new_id,) = stock_processor(folder / "model").tokenizer("<dent>").input_ids
    assert new_id == stock_model(folder / "model").get_input_embeddings().num_embeddings - 1
    blueprint = read_blueprint(ModelConfig(path=str(folder)))
    assert blueprint.tile_shape == read_blueprint(ModelConfig(**qwen.settings)).tile_shape
    assert blueprint.chat_format.count_tokens("<dent>") == 1
    assert (blueprint.preprocessing.max_tiles, blueprint.system_prompt) == (6, "Be brief.")


def test_both_answers_of_a_pair_get_the_stock_positions(tmp_path, qwen):
    pair = {"image": "tall.png", "question": "What is this?", "chosen": "A red circle.", "rejected": "No, stripes."}
    train = {"objective": "dpo", "max_steps": 2, "save_steps": 1, "learning_rate": 1e-2, "warmup_steps": 0}
    folder = run(qwen.config(tmp_path, [pair], **train))
    policy, reference = stock_model(qwen.folder), stock_model(qwen.folder)
    policy.load_state_dict(checkpoint_state(folder, 1, "weights"), strict=False)
    for side in ("chosen", "rejected"):
        _, messages = chat(["tall.png", pair["question"]], [pair[side]])
        own, other = (answer_losses(one, qwen.folder, messages, qwen.media).sum().item() for one in (policy, reference))
        assert read_metrics(folder)[1][f"reward_{side}"] == pytest.approx(0.1 * (other - own), rel=1e-3)


def test_answers_are_stock_generates(tmp_path, qwen):
    """Many prompts start with the same picture, which then runs once."""
    starts = [["wide.png"], ["wide.png", "odd.png"], ["wide.png", "tall.png"], ["6.mkv"], []]
    chats = [chat([*start, question]) for question in ("What is this?", "Describe the picture.") for start in starts]
    saved = run(qwen.config(tmp_path, max_steps=1, learning_rate=0)) / "model"
    source = write_source(tmp_path / "questions.jsonl", [one for one, _ in chats], qwen.media)
    api.predict(saved, {"s": source}, tmp_path / "answers.jsonl", max_new_tokens=8, batch_size=4)

    model = stock_model(saved)
    expected = []
    for _, messages in chats:
        inputs = stock_inputs(saved, messages, qwen.media, generation=True)
        model.model.rope_deltas = None
        new_ids = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
        expected.append(stock_processor(saved).decode(new_ids).removesuffix("<|im_end|>"))
    assert len(set(expected)) > 5
    assert [line["answer"] for line in read_lines(tmp_path / "answers.jsonl")] == expected


def test_plan_and_report_count_vision_tokens_and_name_settings_that_do_nothing(tmp_path, qwen):
    config = qwen.config(tmp_path, data={"tile_overlap": 0.2}, drop_path=0.1)
    expected = sum(int((stock_inputs(qwen.folder, one, qwen.media)["mm_token_type_ids"] > 0).sum()) for _, one in CHATS)
    (stage,) = api.plan(config).stages
    assert (stage.tiles, stage.train["drop_path"]) == (expected, 0)
    assert stage.tile_fill == pytest.approx(expected / (48 * 9))
    printed = command("plan", config)
    assert "in vision tokens" in printed
    assert printed.count("is for separate tiles, and is not used") == 2
    command("report", config, "--output", tmp_path / "report.html")
    assert f"{expected} of 432 vision tokens" in (tmp_path / "report.html").read_text()


def test_the_estimate_keeps_an_image_on_one_of_the_ranks_that_share_a_pack(tmp_path, qwen):
    config = qwen.config(tmp_path)
    model = read_blueprint(ModelConfig(**qwen.settings)).config
    one_image, long_video = PackSize(tokens=60, tiles=54, supervised=2), PackSize(tokens=5410, tiles=5400, supervised=2)
    traced = PackSize(tokens=550, tiles=540, supervised=2)
    alone, shared = (
        trace_activations(model, load_stages(config, overrides)[0].config, traced, torch.float32, False)
        for overrides in ([], ["engine.sequence_parallel=2"])
    )
    for size, share in [(one_image, 1), (long_video, 0.5)]:
        pictures = size._replace(tokens=0)
        kept_alone, kept_shared = (memory.kept(pictures, RecomputedBlocks()) for memory in (alone, shared))
        assert kept_shared == pytest.approx(share * kept_alone, rel=0.05)


def test_what_needs_an_internvl_is_refused(tmp_path, qwen):
    with pytest.raises(UserError, match="cannot be distilled"):
        run(qwen.config(tmp_path, objective="distill", teacher=str(REFERENCE / "model")))
    with pytest.raises(UserError, match="has one layout"):
        api.export(qwen.folder, tmp_path / "exported", layout="original")
    with pytest.raises(UserError, match="quantized"):
        read_blueprint(ModelConfig(path=copy_model(qwen.folder, tmp_path / "awq", quantization_config={"bits": 4})))


@pytest.mark.gpu
def test_the_fast_path_on_a_gpu(tmp_path, qwen, capsys):
    model = stock_model(qwen.folder)
    loss = stock_loss(model, qwen.folder, qwen.media)
    loss.backward()
    folder = run(qwen.config(tmp_path, **READABLE_GRADIENT))
    assert "The fast path" not in capsys.readouterr().out
    assert read_metrics(folder)[0]["loss"] == pytest.approx(loss.item(), rel=2e-2)
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert relative_error(first_gradients(folder), gradients) < 0.1
