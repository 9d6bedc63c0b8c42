"""The memory estimate, and what follows from it."""

import json
from functools import cache
from itertools import product
from unittest.mock import patch

import pytest
import torch

from benchmarks.ours import Ours
from benchmarks.real_shapes import model_config
from benchmarks.task import Task
from internvl_train.config import load_stages
from internvl_train.data.plan.plan import PackSize
from internvl_train.model.estimates.activation_memory import trace_activations
from internvl_train.model.estimates.live_bytes import LiveBytes
from internvl_train.model.estimates.sizes import ModelSizes
from internvl_train.model.packed import RecomputedBlocks
from internvl_train.report.memory_advice import memory_advice
from internvl_train.train.engines import EngineLayout
from internvl_train.train.engines.layout_choice import Hardware
from internvl_train.train.memory_plan import MemoryPlan
from tests.builders import run, save_llm, write_config
from tests.launching import command

FULL_PACK, LARGE_SAMPLE = PackSize(16384, 48, 2000), PackSize(4000, 13, 500)
DDP = EngineLayout("ddp", torch.bfloat16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stage", [1, 1.5, 2])
@pytest.mark.parametrize("layers", [0, 1, 9])
def test_the_estimate_is_near_the_tensors_that_a_pack_makes(stage, dtype, layers):
    task = Task.of("toy", stage, 512, 1, torch.device("cpu"), dtype)
    ours = Ours(task, {"recompute_vision_layers": layers, "recompute_llm_layers": layers})
    engine, (pack,) = ours.engine(), ours.passes
    with LiveBytes() as live:
        engine.module(pack).loss_sum.backward()
    # A GPU has a copy of the tiles, and here they are used where they are.
    counted = live.peak + pack.tiles.numel()
    assert ours.memory_plan.total_bytes - ours.memory_plan.state_bytes == pytest.approx(counted, rel=0.15)


def config_with(folder, *overrides):
    return load_stages(write_config(folder), overrides)[0].config


@cache
def sizes_of(model):
    return ModelSizes.of(model_config(model))


def memory_plan(config, model, gibibytes, layout=DDP, ranks=8):
    activations = trace_activations(model_config(model), config, FULL_PACK, torch.bfloat16, native=True)
    hardware = Hardware(ranks, 8, gibibytes * 2**30)
    return MemoryPlan(config, sizes_of(model), activations, FULL_PACK, LARGE_SAMPLE, layout, hardware)


def test_the_trace_finds_what_a_block_must_keep(tmp_path):
    """In bf16. The ViT's: its input, two norms' outputs, QKV, attention's output, the middle, and GELU's both sides."""
    activations = memory_plan(config_with(tmp_path), "2B", 80).activations
    assert activations.vision.per_block == pytest.approx(2 * 1025 * 1024 * (1 + 2 + 3 + 1 + 1 + 2 * 4), rel=0.01)
    assert activations.llm.per_block == pytest.approx(2 * (2048 * (1 + 2 + 2 + 1 + 1) + 3 * 8192), rel=0.01)


def test_auto_splits_first_and_recomputes_no_more_than_one_sample_needs(tmp_path):
    config, chosen = config_with(tmp_path), []
    for gibibytes in (20, 53, 59, 80, 400):
        own = memory_plan(config, "2B", gibibytes)
        assert own.recomputed == (0, 0)
        assert (own.splitter is None) == (gibibytes == 400)
        chosen.append(own.recomputed_for(LARGE_SAMPLE))
        cheaper = [
            other
            for other in map(RecomputedBlocks._make, product(range(25), repeat=2))
            if own.added_flops(LARGE_SAMPLE, other) < own.added_flops(LARGE_SAMPLE, chosen[-1])
        ]
        assert own.fits_every_sample == (gibibytes > 20)
        assert not any(own.fits(LARGE_SAMPLE, other) for other in cheaper)
    assert (chosen[0], chosen[3], chosen[4]) == ((24, 24), (0, 0), (0, 0))
    assert len(set(chosen)) == 4


def test_a_sharded_run_recomputes_where_gathering_again_would_cost_more(tmp_path):
    config = config_with(tmp_path)
    near, far = (
        memory_plan(config, "8B", 80, EngineLayout("fsdp", torch.bfloat16, shard_group_size=group), 64)
        for group in (8, 64)
    )
    assert (near.recomputed, near.splitter.in_lockstep) == ((0, 0), True)
    assert any(far.recomputed)
    assert far.splitter is None


def test_under_zero_3_every_pass_recomputes_alike(tmp_path):
    own = memory_plan(config_with(tmp_path), "8B", 40, EngineLayout("deepspeed", torch.bfloat16, zero_stage=3))
    assert own.fits_every_sample
    assert own.recomputed_for(PackSize(9, 0, 1)) == own.recomputed_for(FULL_PACK) == own.recomputed != (0, 0)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("engine.activation_checkpointing=true", (24, 24)),
        ("engine.activation_checkpointing=true train.stage=1", (0, 24)),
        ("engine.activation_checkpointing=false engine.recompute_llm_layers=5", (0, 5)),
        ("engine.activation_checkpointing=true engine.recompute_vision_layers=0", (0, 24)),
        ("engine.recompute_vision_layers=99 engine.recompute_llm_layers=0", (24, 0)),
    ],
)
def test_a_count_wins_over_the_switch(tmp_path, overrides, expected):
    own = memory_plan(config_with(tmp_path, *overrides.split()), "2B", 80)
    assert own.recomputed == own.recomputed_for(FULL_PACK) == expected


def test_a_run_whose_memory_is_far_too_short_does_all_that_it_can(tmp_path, capsys):
    with patch("internvl_train.train.stage.detect_hardware", return_value=Hardware(1, 1, 1000)):
        run(write_config(tmp_path))
    assert "one sample at a time, recomputing no layers (up to 2 of 2 ViT layers and 2 of 2" in capsys.readouterr().out


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_llm_with_routed_experts_has_an_estimate(tmp_path, parts, precision, capfd):
    llm = save_llm(tmp_path / "llm", "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    config = write_config(tmp_path, model=parts | {"llm": llm}, engine={"precision": precision})
    (stage,) = json.loads(command("plan", config, "--json"))["stages"]
    assert stage["memory"]["bytes"] > stage["memory"]["state_bytes"]
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("gpus", "gibibytes", "named"),
    [(64, 80, "zero_stage=3"), (1, 80, "offload=true"), (8, 12, "sequence_parallel"), (1, 12, "data.pack_tokens")],
)
def test_the_settings_that_plan_names_do_fit(tmp_path, gpus, gibibytes, named):
    own, model = ["engine.backend=ddp", "engine.activation_checkpointing=false"], model_config("8B")
    advice = memory_advice(config_with(tmp_path, *own), model, FULL_PACK, FULL_PACK, gpus, gibibytes)
    assert not advice.fits
    assert named in " ".join(option.settings for option in advice.settings_that_fit)
    for option in advice.settings_that_fit:
        config = config_with(tmp_path, *own, *option.settings.split())
        pack = PackSize(config.data.pack_tokens, config.data.pack_tiles, 2000 * config.data.pack_tokens // 16384)
        again = memory_advice(config, model, pack, pack, gpus, gibibytes)
        assert (again.fits, again.engine, again.bytes) == (True, option.engine, option.bytes)


def test_plan_shows_the_memory(tmp_path):
    config = write_config(tmp_path)
    (stage,) = json.loads(command("plan", config, "--world-size", 16, "--json"))["stages"]
    assert (stage["memory"]["engine"], stage["memory"]["passes"]) == ("ddp in bfloat16", 1)
    assert stage["busy_share"] == pytest.approx(1 / 16)
    output = command("plan", config, "--world-size", 16)
    assert "This fits" in output
    assert "engine.backend=fsdp engine.shard_group_size=8" in output
    assert "Nothing fits" in command("plan", config, "engine.precision=fp32", "--gpu-memory", 0.0001)
