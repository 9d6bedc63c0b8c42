"""Every engine, on any number of ranks, trains the model that one process trains."""

import gc
import json
import weakref
from functools import cache, partial
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from internvl_train.data.plan.plan import Plan
from internvl_train.train import engine_startup
from internvl_train.train.engines.fixed_order import FixedOrder
from tests.builders import (
    READABLE_GRADIENT,
    REFERENCE,
    REFERENCE_ROWS,
    REFERENCE_SOURCE,
    assert_close_metrics,
    random_config,
    read_lines,
    read_metrics,
    row,
    run,
    save_llm,
    save_whole,
    weights,
    write_config,
    write_source,
    write_truncated_image,
)
from tests.faulty import fault, planted
from tests.launching import ENGINES, OFFLOADED, launch_runs, needs_deepspeed, on_each
from tests.oracle import (
    assert_same_gradients,
    checkpoint_state,
    first_gradients,
    relative_error,
    stock_loss_and_gradients,
)

VARIANTS = ENGINES | OFFLOADED
TEXT = row("Count.", "1 2 3 4 5 6 7 8 9 " * 9)


@pytest.fixture(scope="module")
def six_stages(tmp_path_factory, parts):
    """Ten steps of each stage with a tied head, and again with an untied one. Returns the config, run alone."""
    folder = tmp_path_factory.mktemp("six")
    untied = {"llm": save_llm(folder / "llm", "qwen2", tie_word_embeddings=False)}
    stages = [
        {
            "name": f"{head} {stage}",
            "train": {"stage": stage},
            "model": untied if (head, stage) == ("untied", 1) else {},
        }
        for head in ("tied", "untied")
        for stage in (1, 1.5, 2)
    ]
    sources = {
        "pictures": REFERENCE_SOURCE | {"data_augment": True, "repeat_time": 3},
        "text": write_source(folder / "text.jsonl", [TEXT] * 14),
    }
    data = {"pack_tokens": 200, "validation": {"held": REFERENCE_SOURCE}}
    train = {"max_steps": 10, "packs_per_step": 3, "learning_rate": 1e-3, "drop_path": 0.2, "max_grad_norm": 0.01}
    train |= {"weight_decay": 0.5, "validate_steps": 4}
    config = write_config(folder, sources, parts, data, train, engine={"activation_checkpointing": True}, stages=stages)
    run(config, "engine.activation_checkpointing=false")
    return config, [stage["name"] for stage in stages]


@pytest.fixture(scope="module")
def six_stages_on_two_ranks(tmp_path_factory, six_stages):
    folder = tmp_path_factory.mktemp("six on two")
    result = launch_runs("forked", on_each(six_stages[0], folder, ENGINES))
    assert "Warning" not in result.stderr
    return folder


@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_follow_one_process_through_each_stage(six_stages, six_stages_on_two_ranks, engine):
    config, stages = six_stages
    for stage in stages:
        alone, folder = config.parent / "run" / stage, six_stages_on_two_ranks / engine / stage
        lines = read_metrics(folder)
        assert_close_metrics(folder, alone, 1e-4)
        assert relative_error(weights(folder), weights(alone)) < 1e-4
        assert ("lm_head.weight" in weights(alone)) == stage.startswith("untied")
        assert len(lines) == 10
        assert sum(line["grad_norm"] > 0.01 for line in lines) > 5  # So these were clipped.


def test_the_stages_above_have_ranks_with_only_text(six_stages):
    for stage in six_stages[1]:
        plan = Plan(six_stages[0].parent / "run" / stage / "plan")
        tiles = [[plan.pack_entries(step, slot)["tiles"].sum() for slot in range(3)] for step in range(1, 11)]
        assert any(first + third and not second for first, second, third in tiles)


@pytest.fixture(scope="module")
def variants(tmp_path_factory, parts):
    """Short runs on every engine, with and without offloading, from one launch."""
    folder = tmp_path_factory.mktemp("variants")
    model = {"path": str(save_whole(parts, folder / "model"))}
    broken = row("?", "x" * 900, image=write_truncated_image(folder / "cut.png"))
    source = {"s": write_source(folder / "rows.jsonl", [*REFERENCE_ROWS, broken])}
    same = {"s": write_source(folder / "same.jsonl", [row("?", "A b c.")] * 16)}
    bf16 = {"precision": "bf16"}
    # Under the planned denominator the norm would be below the limit; under the true one it is above.
    clipped = READABLE_GRADIENT | {"loss_average": "token", "max_grad_norm": 2}
    slow = READABLE_GRADIENT | {"packs_per_step": 8, "learning_rate": 1e-5}
    configs = {
        "clipped": write_config(folder / "clipped", source, train=clipped),
        "bf16": write_config(folder / "bf16", source, model, {"pack_tokens": 1100}, slow, engine=bf16),
        "sums": write_config(
            folder / "sums",
            same,
            model,
            {"pack_tokens": 24},
            {"packs_per_step": 16, "max_grad_norm": 1e9, "loss_average": "sample"},
            engine=bf16,
        ),
        "nan": random_config(folder / "nan", repeats=9, max_steps=3),
    }
    runs = [one for name in ("clipped", "bf16", "sums") for one in on_each(configs[name], folder / name, VARIANTS)]
    runs += on_each(configs["sums"], folder / "sums of two", VARIANTS, "train.packs_per_step=2", "train.max_steps=1")
    poisoned = {f"poisoned {name}": settings for name, settings in VARIANTS.items()}
    tied = f"model.path={model['path']}"
    runs += on_each(configs["nan"], folder / "nan", poisoned, tied)
    runs += on_each(configs["nan"], folder / "nan bf16", poisoned, tied, "engine.precision=bf16")
    launch_runs("forked", runs, [fault("nan", step=2, slot=1, run=name) for name in poisoned])
    with planted([fault("nan", step=2, slot=1)]):
        run(configs["nan"], tied)
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
def test_clipping_follows_the_corrected_gradient(variants, variant):
    folder = variants / "clipped" / variant
    assert 2 < read_metrics(folder)[0]["grad_norm"] < 6
    assert torch.nn.utils.get_total_norm(first_gradients(folder).values()) == pytest.approx(2, rel=1e-5)
    assert_close_metrics(folder, variants / "clipped" / "ddp", 1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_bf16_keeps_fp32_master_weights(variants, variant):
    assert_bf16_step(variants / "bf16" / variant, variants / "model")


@pytest.mark.parametrize("variant", VARIANTS)
def test_bf16_gradients_are_summed_in_fp32(variants, variant):
    """The packs are all alike, so 16 of them have the gradient of two. A sum in bf16 would be off by over 1e-3."""
    many, two = (variants / name / variant for name in ("sums", "sums of two"))
    assert [read_metrics(folder)[0]["packs"] for folder in (many, two)] == [16, 2]
    assert relative_error(first_gradients(many), first_gradients(two)) < 1e-6


@pytest.mark.parametrize("precision", ["nan", "nan bf16"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_nan_on_one_rank_skips_the_step_on_all(variants, variant, precision):
    folder, alone = variants / precision / f"poisoned {variant}", variants / "nan" / "run"
    assert [line["grad_norm"] is None for line in read_metrics(folder)] == [False, True, False]
    assert_close_metrics(folder, alone, 1e-5 if precision == "nan" else 5e-2)
    # Adam's moments would show a gradient that was left over, and the weights an update that was counted.
    for kind, tolerance in {"exp_avg": (1e-4, 5e-2), "weights": (1e-4, 5e-3)}.items():
        found, expected = (checkpoint_state(one, 3, kind) for one in (folder, alone))
        assert relative_error(found, expected) < tolerance[precision != "nan"]
    assert [sample["rank"] for sample in read_lines(folder / "non_finite.jsonl") if sample["loss"] is None] == [1]


def test_hybrid_sharding_on_four_ranks(tmp_path):
    """Most weights do not divide evenly here, and the class token has rows for only one rank."""
    config = random_config(tmp_path, packs_per_step=7, max_steps=3, keep_checkpoints=3)
    alone = run(config)
    layouts = {"hybrid": ["engine.shard_group_size=2"], "replicas": ["engine.shard_group_size=1"]} | ENGINES
    output = launch_runs("forked", on_each(config, tmp_path, layouts), ranks=4).stdout
    assert "4 x cpu with fsdp in groups of 2" in output
    for name in layouts:
        assert_same_gradients(first_gradients(tmp_path / name), first_gradients(alone))
        # After that, Adam makes a whole step of the rounding in a gradient that is nearly zero.
        assert_close_metrics(tmp_path / name, alone, 1e-4)
        assert (
            relative_error(checkpoint_state(tmp_path / name, 3, "exp_avg"), checkpoint_state(alone, 3, "exp_avg"))
            < 1e-4
        )
        assert relative_error(weights(tmp_path / name), weights(alone)) < 1e-4


@needs_deepspeed
def test_a_deepspeed_json_with_auto_values(tmp_path):
    common = dict.fromkeys(("train_batch_size", "gradient_accumulation_steps", "gradient_clipping"), "auto")
    common |= {"fp16": {"enabled": "auto", "loss_scale": 0}, "bf16": {"enabled": "auto"}, "steps_per_print": 2000}
    common |= {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.999], "eps": 1e-8}}}
    files = {
        "two": {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 1e3, "round_robin_gradients": True},
        "three": {"stage": 3, "reduce_bucket_size": "auto", "sub_group_size": 1e4, "overlap_comm": True}
        | {"offload_optimizer": {"device": "cpu", "pin_memory": True}, "stage3_param_persistence_threshold": 1e5},
    }
    for name, zero in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(common | {"zero_optimization": zero}))
    config = random_config(tmp_path)
    alone = run(config)
    settings = {name: [f"engine.deepspeed_config={tmp_path / name}.json"] for name in files}
    resumed = {f"resumed {name}": [*settings[name], f"branch.checkpoint={alone}/checkpoints/step-4"] for name in files}
    output = launch_runs("deepspeed", on_each(config, tmp_path, settings | resumed)).stdout
    assert "deepspeed ZeRO-2 in" in output
    assert "deepspeed ZeRO-3, offloaded," in output
    for name in settings | resumed:
        assert read_metrics(tmp_path / name)[-1] == pytest.approx(read_metrics(alone)[-1], rel=1e-5)
        assert (
            relative_error(checkpoint_state(tmp_path / name, 5, "exp_avg"), checkpoint_state(alone, 5, "exp_avg"))
            < 1e-4
        )


def test_every_engine_runs_without_a_launcher(tmp_path):
    config = random_config(tmp_path)
    launch_runs("alone", on_each(config, tmp_path, ENGINES))
    for name in ENGINES:
        assert_close_metrics(tmp_path / name, tmp_path / "ddp", 1e-5)


@cache
def stock_step(model, dtype):
    return stock_loss_and_gradients(model, REFERENCE_ROWS, REFERENCE / "images", dtype=dtype)


def assert_bf16_step(folder, model):
    loss, gradients = stock_step(model, torch.float32)
    found = first_gradients(folder)
    assert read_lines(folder / "metrics.jsonl")[0]["loss"] == pytest.approx(loss, rel=1e-2)
    expected = {name: gradients[name] for name in found}
    # On these tiny models, stock transformers in bf16 is itself up to 5.6% off.
    stocks_error = relative_error({name: stock_step(model, torch.bfloat16)[1][name] for name in found}, expected)
    assert 1e-4 < relative_error(found, expected) < max(5e-2, 1.2 * stocks_error)
    # The step is far below what bf16 can add to these weights, so only an fp32 master keeps it.
    master = checkpoint_state(folder, 1, "weights")["model.multi_modal_projector.layer_norm.weight"]
    assert (master != master.bfloat16()).float().mean() > 0.9
    assert {tensor.dtype for tensor in load_file(folder / "model" / "model.safetensors").values()} == {torch.bfloat16}


def bf16_config(folder, model, stage):
    broken = row("?", "x" * 100, image=write_truncated_image(folder / "cut.png"))
    source = write_source(folder / "rows.jsonl", [*REFERENCE_ROWS, broken])
    train = READABLE_GRADIENT | {"stage": stage, "packs_per_step": 8, "learning_rate": 1e-5}
    return write_config(
        folder, {"s": source}, {"path": str(model)}, {"pack_tokens": 400}, train, engine={"precision": "bf16"}
    )


@pytest.mark.parametrize("stage", [1, 1.5, 2])
def test_bf16_in_each_stage(tmp_path, whole_model, stage):
    assert_bf16_step(run(bf16_config(tmp_path, whole_model, stage)), whole_model)


@pytest.mark.parametrize("whole_model", ["tied"], indirect=True)
def test_bf16_with_frozen_parts_on_two_ranks(tmp_path, whole_model):
    config = bf16_config(tmp_path, whole_model, 1)
    runs = [
        one
        for stage in (1, 1.5)
        for one in on_each(
            config, tmp_path / str(stage), ENGINES, f"train.stage={stage}", "engine.activation_checkpointing=true"
        )
    ]
    launch_runs("forked", runs)
    for stage in (1, 1.5):
        for name in ENGINES:
            assert_bf16_step(tmp_path / str(stage) / name, whole_model)
    # This run followed one under ZeRO-3 in the same processes, which must leave nothing behind.
    alone = run(config, "train.stage=1.5")
    assert relative_error(first_gradients(tmp_path / "1.5" / "ddp"), first_gradients(alone)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("stage", [1, 1.5, 2])
def test_bf16_on_a_gpu(tmp_path, whole_model, stage, variant):
    folder = run(
        bf16_config(tmp_path, whole_model, stage), *VARIANTS[variant], "engine.precision=auto", "engine.compile=false"
    )
    assert_bf16_step(folder, whole_model)


def test_fsdp_keeps_no_whole_weight_beside_its_shards(tmp_path):
    """On a CPU, the blank weights that it shards take no memory. On a GPU they would be a whole fp32 model."""
    build, alive = engine_startup.build_engine, []

    def watch(layout, objective, *others):
        before = [weakref.ref(parameter) for parameter in objective.parameters()]
        engine = build(layout, objective, *others)
        gc.collect()
        alive.append(sum(parameter() is not None for parameter in before))
        return engine

    with patch.object(engine_startup, "build_engine", watch):
        run(write_config(tmp_path, train={"llm_lora_rank": 2}), "engine.backend=fsdp")
    assert alive == [0]


def test_work_is_done_in_one_order_however_it_arrives():
    order, done = FixedOrder(range(5)), []
    for arrivals in ([0, 3, 4, 1], [4, 1, 3, 0]):  # Parameter 2 is never used.
        for number in arrivals:
            order.arrive(number, partial(done.append, number))
        assert done[-2:] == [4, 3]
        order.finish(if_missing=done.append)
    assert done == [4, 3, 2, 1, 0] * 2
