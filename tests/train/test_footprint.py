"""The memory estimate, and what follows from it."""

import json
from itertools import product
from unittest.mock import patch

import pytest
import torch

from benchmarks.real_shapes import model_config
from benchmarks.tracing import peak_bytes
from benchmarks.trainers import Task, our_engine, packed
from internvl_train.config import load_stages
from internvl_train.data.plan import PackSize
from internvl_train.model.sizes import Sizes
from internvl_train.model.trainable import Recomputed, prepare_layers
from internvl_train.train.advice import memory_advice
from internvl_train.train.engines import Layout
from internvl_train.train.engines.choice import Hardware
from internvl_train.train.footprint import Footprint
from tests.builders import run, write_config
from tests.launching import command

FULL_PACK = PackSize(16384, 48, 2000)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("stage", [1, 1.5, 2])
@pytest.mark.parametrize("layers", [0, 1, 9])
def test_the_estimate_is_near_the_tensors_that_a_pack_makes(stage, dtype, layers):
    task = Task.of("toy", stage, 512, 1, torch.device("cpu"), dtype)
    footprint = task.footprint(recompute_vision_layers=layers, recompute_llm_layers=layers)
    engine, (pack,) = our_engine(task, footprint), packed(task)
    engine.backward(pack, 1, last=False)
    # A GPU has a copy of the tiles, and here they are used where they are.
    counted = peak_bytes(lambda: engine.backward(pack, 1, last=True)) + pack.tensors["tiles"].numel()
    assert footprint.activations.peak(footprint.recomputed()) == pytest.approx(counted, rel=0.15)


def config_with(folder, *overrides):
    return load_stages(write_config(folder), overrides)[0].config


@pytest.fixture(scope="module")
def sizes():
    return {name: Sizes.of(model_config(name)) for name in ("2B", "8B")}


def footprint(config, sizes, gibibytes):
    return Footprint(config, sizes, FULL_PACK, Layout("ddp", torch.bfloat16), Hardware(8, 8, gibibytes * 2**30))


def test_auto_recomputes_no_more_than_it_must(tmp_path, sizes):
    config, chosen = config_with(tmp_path), []
    for gibibytes in (20, 70, 80, 141, 400):
        own = footprint(config, sizes["2B"], gibibytes)
        chosen.append(own.recomputed())
        cheaper = [
            other
            for other in map(Recomputed._make, product(range(25), repeat=2))
            if own.added_flops(other) < own.added_flops(chosen[-1])
        ]
        assert own.fits(chosen[-1]) == (gibibytes > 20)
        assert not any(map(own.fits, cheaper))
    assert (chosen[0], chosen[-1]) == ((24, 24), (0, 0))
    assert len(set(chosen)) == 5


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
def test_a_count_wins_over_the_switch(tmp_path, sizes, overrides, expected):
    assert footprint(config_with(tmp_path, *overrides.split()), sizes["2B"], 80).recomputed() == expected


def test_a_run_recomputes_when_its_memory_is_short(tmp_path, capsys):
    with (
        patch("internvl_train.train.stage.survey", return_value=Hardware(1, 1, 1000)),
        patch("internvl_train.train.building.prepare_layers", wraps=prepare_layers) as prepared,
    ):
        run(write_config(tmp_path))
    assert prepared.call_args.args[2] == (2, 2)
    assert "Recomputing 2 of 2 ViT layers and 2 of 2 LLM layers" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("gpus", "gibibytes", "named"), [(64, 80, "zero_stage=3"), (1, 80, "offload=true"), (8, 12, "data.pack_tokens")]
)
def test_the_settings_that_plan_names_do_fit(tmp_path, sizes, gpus, gibibytes, named):
    own = ["engine.backend=ddp", "engine.activation_checkpointing=false"]
    advice = memory_advice(config_with(tmp_path, *own), sizes["8B"], FULL_PACK, gpus, gibibytes)
    assert not advice["fits"]
    assert named in " ".join(option["settings"] for option in advice["settings_that_fit"])
    for option in advice["settings_that_fit"]:
        config = config_with(tmp_path, *own, *option["settings"].split())
        pack = PackSize(config.data.pack_tokens, config.data.pack_tiles, 2000 * config.data.pack_tokens // 16384)
        again = memory_advice(config, sizes["8B"], pack, gpus, gibibytes)
        assert (again["fits"], again["engine"], again["bytes"]) == (True, option["engine"], option["bytes"])


def test_plan_shows_the_memory(tmp_path):
    config = write_config(tmp_path)
    (stage,) = json.loads(command("plan", config, "--world-size", 16, "--json"))["stages"]
    assert stage["memory"]["engine"] == "ddp in bfloat16"
    assert stage["busy_share"] == pytest.approx(1 / 16)
    output = command("plan", config, "--world-size", 16)
    assert "This fits" in output
    assert "engine.backend=fsdp engine.shard_group_size=8" in output
    assert "Nothing fits" in command("plan", config, "engine.precision=fp32", "--gpu-memory", 0.0001)
