"""Distillation against stock transformers' two ViTs, on every engine, and as a stage before stage 1."""

import shutil
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoProcessor, Dinov2Config, Dinov2Model

from internvl_train import api
from internvl_train.errors import UserError
from internvl_train.model.weight_map import WeightMap
from tests.builders import (
    REFERENCE,
    REFERENCE_ROWS,
    REFERENCE_SOURCE,
    assert_close_metrics,
    assert_same_run,
    interrupted_copy,
    jolt,
    model_weights,
    read_lines,
    read_metrics,
    row,
    run,
    save_whole,
    weights,
    write_config,
    write_source,
)
from tests.launching import ENGINES, command, launch_runs, on_each
from tests.model.originals import INTERNLM2
from tests.oracle import assert_same_gradients, checkpoint_state, first_gradients, relative_error, stock_inputs
from tests.pairs import stock_model
from tests.report.parsed_page import ParsedPage

IMAGES = REFERENCE / "images"


@pytest.fixture(scope="module")
def student(tmp_path_factory, parts):
    return save_whole(parts, tmp_path_factory.mktemp("student") / "model")


def save_teacher(folder, width, patch_size):
    """Its tiles have four patches a side, as the student's do."""
    torch.manual_seed(5)
    shape = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2}
    teacher = jolt(Dinov2Model(Dinov2Config(**shape, image_size=4 * patch_size, patch_size=patch_size)))
    teacher.save_pretrained(folder)
    return teacher.eval()


def config_for(folder, model, teacher, sources=None, **train):
    train = {"objective": "distill", "teacher": str(teacher), "max_steps": 2, "packs_per_step": 8} | train
    return write_config(folder, sources, {"path": str(model)}, {"pack_tiles": 8}, train)


@pytest.mark.parametrize(("width", "patch_size"), [(24, 14), (40, 16)], ids=["alike", "wider with larger patches"])
def test_loss_and_gradient_are_those_of_two_stock_vits(tmp_path, student, width, patch_size):
    teacher = save_teacher(tmp_path / "teacher", width, patch_size)
    folder = run(config_for(tmp_path, student, tmp_path / "teacher", save_steps=1, max_grad_norm=1e9, learning_rate=0))
    found = first_gradients(folder)

    processor = AutoProcessor.from_pretrained(student)
    rows = [row for row in REFERENCE_ROWS if row.get("image")]
    pixels = torch.cat([stock_inputs(processor, row, IMAGES, max_tiles=6)["pixel_values"] for row in rows])
    vit = stock_model(student).model.vision_tower
    trained = {f"model.vision_tower.{name}": parameter for name, parameter in vit.named_parameters()}
    features = vit(pixels).last_hidden_state[:, 1:]
    if width != 24:
        trained["feature_map.weight"] = checkpoint_state(folder, 1, "weights")["feature_map.weight"].requires_grad_()
        features = features @ trained["feature_map.weight"].T
    resized = F.interpolate(pixels, size=4 * patch_size, mode="bilinear", antialias=True)
    wanted = teacher(resized).last_hidden_state[:, 1:].detach()
    loss = (1 - F.cosine_similarity(features, wanted, dim=2)).mean()
    loss.backward()

    line = read_metrics(folder)[0]
    assert (line["tiles"], line["loss"]) == (len(pixels), pytest.approx(loss.item(), rel=1e-5))
    assert line["packs"] > 1
    assert_same_gradients(found, {name: one.grad for name, one in trained.items() if one.grad is not None})
    assert [line["kind"] for line in read_lines(folder / "skipped.jsonl")] == ["no_picture"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_is_near_fp32(tmp_path, student, device, capsys):
    config = config_for(tmp_path, student, INTERNLM2 / "model", save_steps=1, max_grad_norm=1e9)
    fp32, bf16 = (
        run(config, f"engine.precision={name}", "engine.compile=false", f"output_dir={tmp_path / name}")
        for name in ("fp32", "bf16")
    )
    assert f"on 1 x {device}" in capsys.readouterr().out
    assert 0 < relative_error(first_gradients(bf16), first_gradients(fp32)) < 0.05


def test_only_the_vit_is_loaded_and_changed_and_a_folder_needs_no_text(tmp_path, student):
    shutil.copytree(IMAGES, tmp_path / "pictures")
    config = config_for(tmp_path, student, INTERNLM2 / "model", str(tmp_path / "pictures"))
    with patch.object(WeightMap, "load", autospec=True, side_effect=WeightMap.load) as load:
        folder = run(config)
    assert {call.args[1].partition(".")[0] for call in load.call_args_list} == {"teacher", "vision", "feature_map"}
    assert read_metrics(folder)[0]["samples"] == len(list(IMAGES.iterdir()))
    before, after = model_weights(student), weights(folder)
    assert before.keys() == after.keys()
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        name for name in before if "vision_tower" in name
    }
    exported = api.export(folder / "checkpoints" / "step-2", tmp_path / "exported").folder
    torch.testing.assert_close(model_weights(exported), after, rtol=0, atol=0)


def test_a_mix_may_have_text_alone_a_video_and_more_images_in_a_row_than_a_pack_takes(tmp_path, student, capsys):
    document = {"texts": ["Many.", *[None] * 19], "images": [None, *["a.png"] * 19]}
    video = row("<video>", "Two frames.") | {"video": ["a.png", "b.png"]}
    sources = {
        "text": write_source(tmp_path / "text.jsonl", [row("?", "x")] * 20),
        "pictures": write_source(tmp_path / "pictures.jsonl", [document, video]),
    }
    config = config_for(tmp_path, student, INTERNLM2 / "model", sources, max_steps=1)
    assert read_metrics(run(config))[0]["tiles"] == 21
    assert "have no picture, and are left out: text" in capsys.readouterr().out
    with pytest.raises(UserError, match="`distill` needs pictures"):
        run(config_for(tmp_path / "text", student, INTERNLM2 / "model", {"text": sources["text"]}))


def test_a_table_among_the_pictures_decides_and_that_is_said(tmp_path, student):
    folder = shutil.copytree(IMAGES, tmp_path / "pictures")
    (folder / "notes.csv").write_text("image,note\na.png,Blurred\n")
    (stage,) = api.plan(config_for(tmp_path, student, INTERNLM2 / "model", str(folder), max_steps=None)).stages
    assert stage.samples == 1
    assert any("only those in notes.csv are read" in remark for remark in stage.remarks)


@pytest.fixture(scope="module")
def chained(tmp_path_factory, parts):
    """All of the ViT distils with all randomness on, then its LoRA, and stage 1 follows. Returns the run's config."""
    folder = tmp_path_factory.mktemp("chained")
    stages = [
        {"name": "whole", "train": {"objective": "distill"}, "data": {"validation": {"v": REFERENCE_SOURCE}}},
        {"name": "lora", "train": {"objective": "distill", "vision_lora_rank": 2, "lora_dropout": 0.1}},
        {"name": "stage1", "train": {"stage": 1, "max_steps": 1}},
    ]
    train = {"teacher": str(INTERNLM2 / "model"), "max_steps": 3, "packs_per_step": 3, "save_steps": 1}
    train |= {"learning_rate": 1e-3, "drop_path": 0.2, "keep_checkpoints": 9, "warmup_steps": 0}
    sources = {"s": REFERENCE_SOURCE | {"data_augment": True}}
    config = write_config(folder, sources, parts, {"pack_tiles": 8}, train, stages=stages)
    run(config)
    return config


def test_stage_1_gets_the_distilled_vit(chained):
    whole, lora, stage_1 = (weights(chained.parent / "run" / name) for name in ("whole", "lora", "stage1"))
    vit = [name for name in whole if "vision_tower" in name]
    assert all(torch.equal(stage_1[name], lora[name]) for name in vit)
    assert not all(torch.equal(whole[name], lora[name]) for name in vit)
    losses = [line["validation_loss"] for line in read_metrics(chained.parent / "run" / "whole")]
    assert losses == sorted(set(losses), reverse=True)


def test_two_ranks_of_every_engine_follow_one_process(tmp_path, chained):
    launch_runs("forked", on_each(chained, tmp_path, ENGINES))
    for engine in ENGINES:
        for stage in ("whole", "lora"):
            alone = chained.parent / "run" / stage
            assert_close_metrics(tmp_path / engine / stage, alone, 1e-4)
            assert relative_error(weights(tmp_path / engine / stage), weights(alone)) < 1e-4


def test_ranks_that_share_each_pack_follow_one_process(tmp_path, chained):
    # Each rank would draw dropout masks of its own.
    plain = [chained, "train.lora_dropout=0"]
    run(*plain, f"output_dir={tmp_path / 'alone'}")
    launch_runs("forked", [[*plain, "engine.sequence_parallel=2", f"output_dir={tmp_path / 'shared'}"]])
    for stage in ("whole", "lora"):
        assert_close_metrics(tmp_path / "shared" / stage, tmp_path / "alone" / stage, 1e-4)
        assert relative_error(weights(tmp_path / "shared" / stage), weights(tmp_path / "alone" / stage)) < 1e-4


def test_a_resume_repeats_the_run_bit_for_bit_and_refuses_another_teacher(tmp_path, chained):
    finished = chained.parent / "run" / "whole"
    interrupted_copy(finished, tmp_path / "whole", 1)
    with pytest.raises(UserError, match="teacher"):
        run(chained, f"output_dir={tmp_path}", f"train.teacher={REFERENCE / 'model'}")
    run(chained, f"output_dir={tmp_path}")
    assert_same_run(tmp_path / "whole", finished)


def test_plan_counts_the_teachers_memory_and_report_shows_the_pictures(tmp_path, student):
    state_bytes = []
    for width in (40, 400):
        save_teacher(tmp_path / f"teacher-{width}", width, 14)
        config = config_for(tmp_path, student, tmp_path / f"teacher-{width}")
        state_bytes.append(api.plan(config).stages[0].memory.state_bytes)
    # Two blocks have 24 times the width squared of parameters, which are frozen, in bf16.
    assert state_bytes[1] - state_bytes[0] == pytest.approx(2 * 24 * 400**2, rel=0.15)
    command("report", config)
    assert any(url.startswith("data:image/jpeg") for url in ParsedPage(tmp_path / "run/report.html").images().values())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.teacher=null", "needs a ViT to learn from"),
        ("train.objective=supervised", "train.teacher: is for train.objective distill, which no stage has"),
        ("train.beta=0.3", "train.beta: is for train.objective dpo or mpo"),
        ("train.llm_lora_rank=4", "runs only the ViT"),
        ("train.freeze=vision", "nothing"),
    ],
)
def test_mistakes(tmp_path, student, override, message):
    with pytest.raises(UserError, match=message):
        run(config_for(tmp_path, student, INTERNLM2 / "model"), override)
