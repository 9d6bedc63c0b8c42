"""These tests compare the FLOP estimate with torch's count of what ran, and with known figures."""

import math

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.ours import Ours
from benchmarks.real_shapes import model_config
from benchmarks.task import Task
from internvl_train.config import ModelConfig
from internvl_train.config.recipe import TrainedParts
from internvl_train.data.index.entries import ENTRY
from internvl_train.data.plan.flop_cost import FlopCost
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.estimates.flops import training_cost
from internvl_train.model.estimates.sizes import ModelSizes
from tests.builders import save_llm


@pytest.mark.parametrize("stage", [1, 1.5, 2])
def test_it_counts_the_products_that_run(stage):
    task = Task.of("toy", stage, 512, 1, torch.device("cpu"), torch.float32)
    engine = Ours(task).engine()
    (pack,) = Ours(task).passes
    # torch has no formula for these operators. Each of ours is given the arguments' shapes.
    formulas = {
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: lambda query, *_, **__: (
            4 * query.numel() * query[2]
        ),
        torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda query, *_, **__: (
            8 * query.numel() * query[2]
        ),
        torch.ops.internvl_kernels.add_product: lambda _, left, right, *__, **___: 2 * left.numel() * right[1],
        torch.ops.internvl_kernels.cpu_product: lambda rows, weight, *_, **__: 2 * rows.numel() * weight[0],
    }
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        engine.module(pack).loss_sum.backward()
    # Plain attention also multiplies the half that the causal mask hides: 2 products, 3 passes, 3 layers of width 64.
    masked = 2 * 3 * 3 * 64 * sum(length**2 for length in pack.lengths)
    llm_products = 3 if stage == 2 else 2
    # The last layer's queries are part of a joined product, so they are also made where no target needs them.
    queries = 2 * llm_products * 64 * 64 * (pack.size.tokens - pack.size.supervised)
    # Each of 16 patches is padded from 588 numbers to 592.
    patch_products = 1 if stage == 1 else 2
    padding = 2 * patch_products * 16 * 4 * 32 * pack.size.tiles
    # The head is padded from 500 rows to 512.
    padding += 2 * llm_products * 12 * 64 * pack.size.supervised
    assert task.flops == pytest.approx(counter.get_total_flops() - masked - queries - padding, rel=1e-4)


def test_the_8b_costs_what_is_known_of_its_forward_pass():
    sizes = ModelSizes.of(model_config("8B"))
    cost = training_cost(sizes, TrainedParts.in_stage(2))
    assert sizes.count() == pytest.approx(8.075e9, rel=1e-3)
    assert [cost.per_tile / 3, cost.per_token / 3] == pytest.approx([7.26e11, 1.4e10], rel=0.04)
    assert cost.per_pair == {math.inf: 3 * 2 * 262_144}


def test_a_window_limits_the_pairs():
    entries = np.zeros(2, ENTRY)
    entries["tokens"] = [40, 2000]
    pairs = [sum(min(position + 0.5, 100) for position in range(tokens)) for tokens in (40, 2000)]
    assert FlopCost(per_tile=0, per_token=0, per_target=0, per_pair={100: 1}).of(entries).tolist() == pairs


def test_windows_and_experts_are_read_from_the_config(tmp_path, parts):
    def sizes(model_type, **settings):
        llm = save_llm(tmp_path / model_type, model_type, **settings)
        return read_blueprint(ModelConfig(**parts | {"llm": llm})).sizes

    assert sizes("qwen2", use_sliding_window=True, sliding_window=5, max_window_layers=1).windows == [math.inf, 5]
    assert sizes("mistral", sliding_window=5).windows == [5, 5]
    assert sizes("llama", sliding_window=5).windows == [math.inf, math.inf]  # Llama ignores that setting.
    experts = sizes("qwen3_moe", num_experts=8, num_experts_per_tok=2, moe_intermediate_size=24)
    router = 8 * 32  # It has a row for each expert.
    assert experts.llm.layer_matmul_parameters == sizes("qwen3").llm.layer_matmul_parameters + router
