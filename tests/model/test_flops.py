"""The FLOP model against torch's own count of what ran."""

import math

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.real_shapes import model_config
from benchmarks.trainers import Task, our_engine, packed
from internvl_train.config import ModelConfig
from internvl_train.config.recipe import Trained
from internvl_train.data.cost import Cost
from internvl_train.data.entries import ENTRY
from internvl_train.model.blueprint import describe
from internvl_train.model.flops import training_cost
from internvl_train.model.sizes import Sizes
from tests.builders import save_llm


@pytest.mark.parametrize("stage", [1, 1.5, 2])
def test_it_counts_the_products_that_run(stage):
    task = Task.of("toy", stage, 512, 1, torch.device("cpu"), torch.float32)
    engine, (pack,) = our_engine(task, task.footprint()), packed(task)
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **__: 2 * left.numel() * right[1]}
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        engine.backward(pack, 1, last=True)
    # Plain attention also multiplies the half that the causal mask hides: 2 products, 3 passes, 3 layers of width 64.
    hidden = 2 * 3 * 3 * 64 * sum(length**2 for length in pack.lengths)
    assert task.flops == pytest.approx(counter.get_total_flops() - hidden, rel=1e-4)


def test_the_8b_costs_what_is_known_of_its_forward_pass():
    sizes = Sizes.of(model_config("8B"))
    cost = training_cost(sizes, Trained.in_stage(2))
    assert sizes.count() == pytest.approx(8.075e9, rel=1e-3)
    assert [cost.per_tile / 3, cost.per_token / 3] == pytest.approx([7.26e11, 1.4e10], rel=0.04)
    assert cost.per_pair == {math.inf: 3 * 2 * 262_144}


def test_a_window_limits_the_pairs():
    entries = np.zeros(2, ENTRY)
    entries["tokens"] = [40, 2000]
    pairs = [sum(min(place + 0.5, 100) for place in range(tokens)) for tokens in (40, 2000)]
    assert Cost(0, 0, 0, {100: 1}).of(entries).tolist() == pairs


def test_windows_and_experts_are_read_from_the_config(tmp_path, parts):
    def sizes(model_type, **settings):
        return describe(ModelConfig(**parts | {"llm": save_llm(tmp_path / model_type, model_type, **settings)})).sizes

    assert sizes("qwen2", use_sliding_window=True, sliding_window=5, max_window_layers=1).windows == [math.inf, 5]
    assert sizes("mistral", sliding_window=5).windows == [5, 5]
    experts, router = sizes("qwen3_moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=24), 8 * 32
    assert experts.llm.multiplied == sizes("qwen3").llm.multiplied + router
