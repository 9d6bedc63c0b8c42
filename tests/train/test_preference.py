"""DPO and MPO against two stock models, on every engine, and their stored reference."""

import json
import re
import shutil
from collections import Counter
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file

from internvl_train import api
from internvl_train.data.loader.reader import PackReader
from internvl_train.errors import BadSample, Stopped, UserError
from internvl_train.model.blocks.vision import VisionEncoder
from tests.builders import (
    REFERENCE_ROWS,
    assert_same_run,
    interrupted_copy,
    read_lines,
    read_metrics,
    run,
    save_llm,
    save_whole,
    weights,
    write_config,
    write_source,
    write_truncated_image,
)
from tests.data.writers import write_video
from tests.faulty import fault, planted
from tests.launching import ENGINES, launch_runs, on_each
from tests.oracle import checkpoint_state, relative_error
from tests.pairs import PAIRS, gradients_of_step, stock_step

# An epoch is one step, of several packs, and every gradient can be read from the checkpoints.
READABLE = {"max_steps": 3, "packs_per_step": 8, "save_steps": 1, "keep_checkpoints": 9, "max_grad_norm": 1e9}
READABLE |= {"learning_rate": 2e-3, "warmup_steps": 0}


def config_for(folder, model, objective="mpo", rows=PAIRS, data=(), **train):
    folder.mkdir(exist_ok=True)
    source = {"pairs": write_source(folder / "pairs.jsonl", rows)}
    train = READABLE | {"objective": objective} | train
    return write_config(folder, source, {"path": str(model)}, {"pack_tokens": 400, **dict(data)}, train)


def assert_third_step_is_the_formulas(folder, model, objective, pairs_by_step=(PAIRS,) * 3, beta=0.1):
    rewards = []
    for step, pairs in enumerate(pairs_by_step, 1):
        weights_before = checkpoint_state(folder, step - 1, "weights") if step > 1 else None
        delta = sum(rewards) / max(1, len(rewards))
        figures, gradients = stock_step(model, weights_before, pairs, objective, delta, beta)
        rewards += [figures["reward_chosen"], figures["reward_rejected"]] * len(pairs)
    assert abs(delta) > 0.01
    assert read_lines(folder / "metrics.jsonl")[2] == pytest.approx(
        read_lines(folder / "metrics.jsonl")[2] | figures, rel=1e-4, abs=1e-5
    )
    assert relative_error(gradients_of_step(folder, 3), gradients) < 1e-4


@pytest.mark.parametrize("objective", ["dpo", "mpo"])
def test_loss_and_gradient_are_those_of_two_stock_models(tmp_path, whole_model, objective):
    folder = run(config_for(tmp_path, whole_model, objective, data={"pack_tiles": 8}, beta=0.2))
    assert_third_step_is_the_formulas(folder, whole_model, objective, beta=0.2)
    assert read_metrics(folder)[0]["packs"] > 1


@pytest.mark.parametrize("llm", [("mistral", {"sliding_window": 9}), ("olmo2", {})], ids=lambda llm: llm[0])
def test_so_are_they_with_a_window_on_transformers_layers_and_with_a_shared_system_prompt(tmp_path, parts, llm):
    settings = parts | {"llm": save_llm(tmp_path / "llm", llm[0], **llm[1]), "system_prompt": "Be brief. " * 9}
    model = save_whole(settings, tmp_path / "model")
    folder = run(config_for(tmp_path, model, data={"pack_tokens": 2000}))
    assert_third_step_is_the_formulas(folder, model, "mpo")


@pytest.fixture(scope="module")
def model(tmp_path_factory, parts):
    return save_whole(parts, tmp_path_factory.mktemp("whole") / "model")


@pytest.mark.parametrize("objective", ["dpo", "mpo"])
def test_pairs_that_fail_to_load_leave_every_denominator(tmp_path, model, objective):
    """One fails from the start, and one only in step 3, after the reference has seen it."""
    broken = PAIRS[0] | {"image": write_truncated_image(tmp_path / "cut.png"), "chosen": "x " * 30}
    load = PackReader.load
    visits = Counter()

    def load_or_fail(reader, entry, rng):
        visits[int(entry["row"])] += 1
        if entry["row"] == 2 and visits[2] == 4:
            raise BadSample("planted")
        return load(reader, entry, rng)

    with patch.object(PackReader, "load", load_or_fail):
        folder = run(config_for(tmp_path, model, objective, [*PAIRS, broken]))
    assert [(line["row"], line["step"]) for line in read_lines(folder / "skipped.jsonl")] == [(6, 1), (2, 3)]
    assert_third_step_is_the_formulas(folder, model, objective, [PAIRS, PAIRS, [PAIRS[0], *PAIRS[2:]]])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_bf16_is_near_the_formulas(tmp_path, model, device, capsys):
    folder = run(config_for(tmp_path, model, max_steps=2), "engine.precision=bf16", "engine.compile=false")
    assert f"on 1 x {device}" in capsys.readouterr().out
    first, second = read_metrics(folder)
    assert abs(first["reward_chosen"]) + abs(first["reward_rejected"]) < 0.01
    figures, gradients = stock_step(model, checkpoint_state(folder, 1, "weights"), PAIRS, "mpo", delta=0)
    assert {key: second[key] for key in figures} == pytest.approx(figures, rel=0.05, abs=0.02)
    assert relative_error(gradients_of_step(folder, 2), gradients) < 0.05


def test_a_pairs_tiles_run_once_a_visit_and_once_in_all_for_the_reference(tmp_path, model):
    tiles_by_mode = Counter()
    forward = VisionEncoder.forward

    def counting(vit, tiles, *others):
        if type(tiles) is torch.Tensor and len(vit.blocks) == 3:  # The memory trace has only two.
            tiles_by_mode[vit.training] += len(tiles)
        return forward(vit, tiles, *others)

    with patch.object(VisionEncoder, "forward", counting):
        folder = run(config_for(tmp_path, model, rows=PAIRS[:2], data={"pack_tokens": 2000}))
    tiles = read_metrics(folder)[0]["tiles"]
    assert tiles_by_mode == {False: tiles, True: 4 * tiles}  # The memory trial is the fourth.


def test_the_reference_sees_each_visits_own_pixels_and_frames(tmp_path, model):
    """The weights stay as they are, so any other input would show as a reward."""
    rows = [
        *PAIRS,
        {"video": str(write_video(tmp_path / "clip.mp4", 30)), "question": "?", "chosen": "Up.", "rejected": "No."},
    ]
    config = config_for(tmp_path, model, rows=rows, data={"min_frames": 2, "max_frames": 4}, learning_rate=0)
    lines = read_metrics(run(config, "data.sources.pairs.data_augment=true"))
    assert len({line["sft_loss"] for line in lines}) == 3
    assert {(line["reward_chosen"], line["reward_rejected"]) for line in lines} == {(0, 0)}


def test_validation_on_pairs_gives_the_formulas_figures(tmp_path, model):
    validation = {"held": write_source(tmp_path / "held.jsonl", PAIRS[3:])}
    config = config_for(tmp_path, model, "dpo", PAIRS[:3], {"validation": validation}, best_by="reward_margin")
    folder = run(config)
    figures, _ = stock_step(model, weights(folder), PAIRS[3:], "dpo", delta=0)
    lines = read_metrics(folder)
    assert {key: lines[-1][f"validation_{key}"] for key in figures} == pytest.approx(figures, rel=1e-4, abs=1e-5)
    best = max(lines, key=lambda line: line["validation_reward_margin"])
    assert (folder / "best").resolve().name == f"step-{best['step']}"


@pytest.fixture(scope="module")
def chained(tmp_path_factory, model):
    """MPO with all randomness on and a mix that adapts, and then DPO by LoRA. Returns the config, run alone."""
    folder = tmp_path_factory.mktemp("chained")
    sources = {
        "a": write_source(folder / "a.jsonl", PAIRS, data_augment=True, repeat_time=2),
        "b": write_source(folder / "b.jsonl", [pair | {"question": "And this?"} for pair in PAIRS[1:]], repeat_time=2),
    }
    stages = [
        {"name": "mpo", "train": {"objective": "mpo"}, "data": {"adaptive_mix": {"every": 3}}},
        {"name": "lora", "train": {"objective": "dpo", "llm_lora_rank": 2, "lora_dropout": 0.1, "freeze": ["vision"]}},
    ]
    train = {"max_steps": 6, "packs_per_step": 3, "save_steps": 1, "keep_checkpoints": 9, "validate_steps": 3}
    train |= {"learning_rate": 1e-3, "drop_path": 0.2}
    data = {"pack_tokens": 150, "validation": sources}
    config = write_config(folder, sources, {"path": str(model)}, data, train, stages=stages)
    run(config)
    return config


def without_accuracies(folder):
    """Rounding decides whether a margin of zero counts."""
    lines = [{key: line[key] for key in line if "accuracy" not in key} for line in read_metrics(folder)]
    return [pytest.approx(line, rel=2e-3, abs=2e-5) for line in lines]


def test_two_ranks_of_every_engine_follow_one_process(tmp_path, chained):
    launch_runs("forked", on_each(chained, tmp_path, ENGINES))
    for engine in ENGINES:
        for stage in ("mpo", "lora"):
            alone = chained.parent / "run" / stage
            found = [line.expected for line in without_accuracies(tmp_path / engine / stage)]
            assert found == without_accuracies(alone), (engine, stage)
            assert relative_error(weights(tmp_path / engine / stage), weights(alone)) < 1e-4


def test_ranks_that_share_each_pack_follow_one_process(tmp_path, chained):
    # Each rank would draw dropout masks of its own.
    plain = [chained, "train.lora_dropout=0"]
    run(*plain, f"output_dir={tmp_path / 'alone'}")
    launch_runs(
        "forked", [[*plain, *ENGINES["fsdp"], "engine.sequence_parallel=2", f"output_dir={tmp_path / 'shared'}"]]
    )
    for stage in ("mpo", "lora"):
        shared, alone = tmp_path / "shared" / stage, tmp_path / "alone" / stage
        assert [line.expected for line in without_accuracies(shared)] == without_accuracies(alone)
        assert relative_error(weights(shared), weights(alone)) < 1e-4


@pytest.mark.parametrize("step", [2, 3, 4])
def test_a_resume_repeats_the_run_bit_for_bit(tmp_path, chained, step, capsys):
    finished = chained.parent / "run"
    interrupted_copy(finished / "mpo", tmp_path / "mpo", step)
    run(chained, f"output_dir={tmp_path}")
    assert_same_run(tmp_path / "mpo", finished / "mpo")
    assert "Running the starting model" not in capsys.readouterr().out.partition("lora: training")[0]


def test_a_resume_computes_a_lost_reference_with_the_starting_weights_on_other_ranks(tmp_path, chained):
    finished = chained.parent / "run"
    for stage, engine in (("mpo", "fsdp"), ("lora", "ddp")):
        if stage == "lora":
            shutil.copytree(finished / "mpo", tmp_path / stage / "mpo")
        folder = interrupted_copy(finished / stage, tmp_path / stage / stage, 4)
        shutil.rmtree(folder / "adapter", ignore_errors=True)
        for file in (folder / "reference").iterdir():
            file.write_bytes(b"\0" * 4 + file.read_bytes()[4:])
        result = launch_runs("forked", [[chained, *ENGINES[engine], f"output_dir={tmp_path / stage}"]])
        assert "Running the starting model" in result.stdout.partition(f"{stage}: saved")[0]
        assert [line.expected for line in without_accuracies(folder)] == without_accuracies(finished / stage)


def test_a_stop_during_the_reference_keeps_what_is_done(tmp_path, model, capsys):
    config = config_for(tmp_path, model, data={"pack_tokens": 120}, packs_per_step=1, max_steps=4)
    undisturbed = run(config, f"output_dir={tmp_path / 'undisturbed'}")
    with planted([fault("stop file", 2, reference=True)]), pytest.raises(Stopped):
        run(config)
    assert not (tmp_path / "run" / "checkpoints").exists()
    capsys.readouterr()
    assert_same_run(run(config), undisturbed)
    left = re.search(r"on (\d+) pairs? to train on", capsys.readouterr().out)
    assert 0 < int(left[1]) < sum(line["samples"] for line in read_metrics(undisturbed))


def test_a_stored_reference_is_not_used_for_another_picture_or_model(tmp_path, model, whole_model):
    shutil.copy(write_source(tmp_path / "x", [])["root"] + "/a.png", tmp_path / "image.png")
    rows = [PAIRS[0] | {"image": str(tmp_path / "image.png")}]
    config = config_for(tmp_path, model, rows=rows, data={"max_tiles": 1}, max_steps=1)
    for overrides in ([], [], [f"model.path={whole_model}"]):
        folder = run(config, *overrides)
        assert read_metrics(folder)[0]["reward_chosen"] == 0
        for name in ("checkpoints", "model"):
            shutil.rmtree(folder / name)
        shutil.copy(write_source(tmp_path / "x", [])["root"] + "/b.png", tmp_path / "image.png")


def test_a_starting_model_that_changes_during_the_run_is_no_reference(tmp_path, model, chained):
    own_model = shutil.copytree(model, tmp_path / "model")
    file = own_model / "model.safetensors"

    def replace_the_model(report):
        save_file({name: tensor + 1 for name, tensor in load_file(file).items()}, tmp_path / "new")
        (tmp_path / "new").replace(file)

    with pytest.raises(UserError, match="the starting model has changed during the run"):
        api.train(chained, [f"output_dir={tmp_path / 'run'}", f"model.path={own_model}"], on_step=replace_the_model)


def test_eval_expects_the_chosen_answer_unless_told_otherwise(tmp_path, model):
    source = write_source(tmp_path / "pairs.jsonl", [PAIRS[0] | {"answer_gt": "circle"}])
    other = source | {"columns": {"answer": "answer_gt"}, "ignore_fields": ["chosen", "rejected"]}
    result = api.evaluate(model, {"pair": source, "other": other}, max_new_tokens=1)
    assert [prediction.expected for prediction in result.predictions] == [["A red circle."], ["circle"]]


def test_a_branch_keeps_the_reference_and_the_running_mean(tmp_path, model):
    config = config_for(tmp_path, model)
    origin = run(config)
    branch = run(config, f"output_dir={tmp_path / 'branch'}", f"branch.checkpoint={origin}/checkpoints/step-2")
    assert read_metrics(branch) == read_metrics(origin)[2:]
    with pytest.raises(UserError, match="objective: was"):
        run(
            config,
            f"output_dir={tmp_path / 'b'}",
            f"branch.checkpoint={origin}/checkpoints/step-2",
            "train.objective=dpo",
        )


def test_little_memory_changes_nothing(tmp_path, model):
    config = config_for(tmp_path, model, data={"pack_tokens": 2000})
    whole = run(config)
    with planted([{"do": "little memory", "tokens": 150, "step": 0, "slot": 0}]):
        split = run(config, f"output_dir={tmp_path / 'split'}")
    assert [line.expected for line in without_accuracies(split)] == without_accuracies(whole)


def test_equal_answers_and_rows_that_are_no_pairs_are_listed(tmp_path, model):
    equal = [PAIRS[0] | {"rejected": PAIRS[0]["chosen"]}] * 20
    folder = run(config_for(tmp_path, model, rows=[*PAIRS, *equal, REFERENCE_ROWS[0]], max_steps=1))
    assert Counter(line["kind"] for line in read_lines(folder / "skipped.jsonl")) == {
        "no_preference": 20,
        "not_a_pair": 1,
    }
    assert read_metrics(folder)[0]["samples"] == len(PAIRS)


def test_each_kind_of_stage_refuses_the_others_data(tmp_path, model):
    with pytest.raises(UserError, match=r"row 1: it has no rejected answer(.|\n)*internvl-train pairs"):
        run(config_for(tmp_path / "a", model, rows=REFERENCE_ROWS))
    config = config_for(tmp_path / "b", model, "supervised", max_steps=1)
    with pytest.raises(UserError, match=r"row 1: it has a rejected answer, so it is for train.objective=mpo"):
        run(config)
    chosen_alone = run(config, "data.sources.pairs.ignore_fields=rejected", "train.loss_average=token")
    figures, _ = stock_step(model, None, PAIRS, "mpo", delta=0)
    assert read_metrics(chosen_alone)[0]["loss"] == pytest.approx(figures["sft_loss"], rel=1e-5)


def test_the_defaults_are_the_recipes(tmp_path, model):
    source = {"pairs": write_source(tmp_path / "pairs.jsonl", PAIRS)}
    config = write_config(tmp_path, source, {"path": str(model)}, train={"objective": "mpo", "drop_path": None})
    identity = json.loads((run(config) / "run.json").read_text())["identity"]
    expected = {"learning_rate": 1e-6, "weight_decay": 0.05, "drop_path": 0.1, "beta": 0.1}
    assert {key: identity[f"train.{key}"] for key in expected} == expected
