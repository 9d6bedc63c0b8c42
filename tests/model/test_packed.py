"""These tests compare the model as it trains with stock transformers' modules."""

import copy
import math
import random
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel

from internvl_train.config import Config, ModelConfig
from internvl_train.data.index.entries import ENTRY
from internvl_train.data.index.tokenizing import UNSUPERVISED
from internvl_train.data.loader.pack import LoadedSample, PassOrigin, build_pack
from internvl_train.data.loader.random_packs import random_pack
from internvl_train.data.loader.shared_prefixes import find_positions_to_run
from internvl_train.data.plan.plan import PackSize
from internvl_train.errors import UserError
from internvl_train.model.blocks.decoder import Decoder
from internvl_train.model.blocks.drop_path import draw_kept_tiles
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.blocks.samples import PackedSamples
from internvl_train.model.blocks.transformers_decoder import check_isolation
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats.loading import load_model
from internvl_train.model.packed import RecomputedBlocks
from internvl_train.model.prepare import prepare_model
from internvl_train.model.shallow import random_pack_format
from internvl_train.model.weight_map import tensor_named
from internvl_train.train.objectives.supervised import SupervisedObjective
from tests.builders import save_llm
from tests.oracle import assert_same_gradients

CPU = torch.device("cpu")
SIZES = [
    PackSize(tokens=9, tiles=0, supervised=1),
    PackSize(tokens=30, tiles=2, supervised=1),
    PackSize(tokens=14, tiles=0, supervised=1),
]
LENGTHS = [size.tokens for size in SIZES]
# The `parts` fixture's LLM and ViT have these sizes.
LLM_WIDTH = 32
VIT_WIDTH = 24
VIT_BLOCKS = 3
TOKENS_PER_TILE = 4
NOTHING_RECOMPUTED = RecomputedBlocks()
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 512}


def stock_model(settings):
    return load_model(read_blueprint(ModelConfig(**settings)), torch.float32)


def build(settings, recomputed=NOTHING_RECOMPUTED, **train):
    """Return the model, and a pack for it."""
    blueprint = read_blueprint(ModelConfig(**settings))
    config = Config(output_dir=Path("unused"), model=settings, data={"sources": {}}, train=train)
    model = prepare_model(stock_model(settings), blueprint.preprocessing, config, Kernels(), lambda _: recomputed)
    model.load_unsharded(CPU, torch.float32)
    pack = random_pack(SIZES, random_pack_format(blueprint.config), 300)
    return model, without_shortcuts(pack)


def without_shortcuts(pack):
    return replace(pack, run_positions=None, shared_prefix_index=None)


def loss_of(model, pack):
    return SupervisedObjective(model, "square")(pack)


def decode(model, pack, embeddings):
    """Return the LLM's last hidden state at every token: [tokens, width]."""
    return model.decoder(embeddings, pack.position_ids, PackedSamples.of(pack), torch.arange(len(embeddings)))


@pytest.mark.parametrize(
    ("model_type", "settings", "has_our_blocks"),
    [
        ("llama", {}, True),
        ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN, "sliding_window": 5}, True),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}, True),
        ("qwen3", {"head_dim": 16}, True),
        ("mistral", {"sliding_window": 5}, True),
        ("llama", {"hidden_act": "gelu"}, False),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, False),
    ],
)
def test_a_packed_sample_is_the_llms_own_pass(tmp_path, parts, model_type, settings, has_our_blocks):
    model, pack = build(parts | {"llm": save_llm(tmp_path, model_type, **settings)})
    assert isinstance(model.decoder, Decoder) == has_our_blocks
    stock = AutoModel.from_pretrained(tmp_path, attn_implementation="eager")
    embeddings = torch.randn(sum(LENGTHS), LLM_WIDTH)
    stock_outputs = [stock(inputs_embeds=sample[None], use_cache=False) for sample in embeddings.split(LENGTHS)]
    expected = torch.cat([output.last_hidden_state[0] for output in stock_outputs])
    actual = decode(model, pack, embeddings)
    torch.testing.assert_close(actual, expected)

    output_gradient = torch.randn(expected.shape)
    actual.backward(output_gradient)
    expected.backward(output_gradient)

    def gradient_of(name):
        return tensor_named(model, name).grad

    gradients = {name: parameter.grad for name, parameter in stock.named_parameters() if parameter.grad is not None}
    ours = {name: model.weights.stored_tensor(f"model.language_model.{name}", gradient_of) for name in gradients}
    assert_same_gradients(ours, gradients)


def test_joined_and_padded_weights_are_stored_as_they_were(whole_model):
    settings = {"path": str(whole_model)}
    model, _ = build(settings)
    stock = dict(stock_model(settings).named_parameters())
    assert len(model.head.weight) % 64 == 0
    assert model.head.vocabulary % 64 != 0
    assert not model.head.weight[model.head.vocabulary :].any()
    assert len(list(model.parameters())) < len(stock)
    stored = {name: model.weights.stored_tensor(name, partial(tensor_named, model)) for name in stock}
    torch.testing.assert_close(stored, stock, rtol=0, atol=0)


def draw_sample(draws):
    """Return a sample of so few words that samples start alike or are equal, up to and past images and targets."""
    opening = draws.choice([[5, 6, 7, 8], [5, 6, 9], [6, 6, 7]])
    ids = torch.tensor(opening + draws.choices([5, 6], weights=[9, 1], k=draws.randint(7, 12)))
    tiles = 1 if draws.random() < 0.6 else 0
    targets = draws.sample(range(1, len(ids)), draws.randint(1, 3))
    labels = torch.full([len(ids)], UNSUPERVISED)
    labels[targets] = ids[targets]
    image_start = draws.randint(0, 4)
    ids[image_start : image_start + TOKENS_PER_TILE * tiles] = 0  # This is `random_pack_format`'s image token.

    entry = np.zeros(1, ENTRY)[0]
    entry["tokens"] = len(ids)
    entry["tiles"] = tiles
    entry["supervised"] = len(targets)
    return LoadedSample(entry, ids, labels, [torch.randint(256, (tiles, 3, 56, 56), dtype=torch.uint8)])


def token_losses_and_gradients(model, pack):
    loss_sum, token_losses = loss_of(model, pack)
    gradients = torch.autograd.grad(loss_sum, list(model.parameters()))
    return token_losses, dict(enumerate(gradients))


@pytest.mark.parametrize("seed", range(12))
def test_shortcuts_change_no_loss_and_no_gradient(tmp_path, parts, seed):
    llms = [("llama", {}), ("qwen3", {}), ("mistral", {"sliding_window": 5}), ("olmo2", {})]
    model_type, llm_settings = llms[seed % len(llms)]
    settings = parts | {"llm": save_llm(tmp_path, model_type, **llm_settings)}
    model, _ = build(settings)
    draws = random.Random(seed)
    samples = [draw_sample(draws) for _ in range(12)]
    pack = build_pack(samples, random_pack_format(read_blueprint(ModelConfig(**settings)).config))
    # Some of the samples' first three tokens are shared, and the pack's last token does not run.
    assert len(pack.shared_prefix_index[pack.position_ids < 3].unique()) < 3 * len(samples)
    assert len(pack.input_ids) - 1 not in pack.run_positions

    token_losses, gradients = token_losses_and_gradients(model, pack)
    expected_losses, expected_gradients = token_losses_and_gradients(model, without_shortcuts(pack))
    torch.testing.assert_close(token_losses, expected_losses)
    assert_same_gradients(gradients, expected_gradients)


def test_shortcuts_that_save_little_are_not_taken():
    no_images = torch.zeros(0, dtype=torch.int64)
    found = find_positions_to_run([50, 50], torch.arange(100), no_images, torch.tensor([48, 98]), borrowed=[0, 0])
    assert found == (None, None)


def test_editing_one_sample_does_not_move_the_others(parts):
    model, pack = build(parts)
    embeddings = torch.randn(sum(LENGTHS), LLM_WIDTH)
    before = decode(model, pack, embeddings).split(LENGTHS)
    embeddings.split(LENGTHS)[1].add_(1)
    after = decode(model, pack, embeddings).split(LENGTHS)
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, False, True]


def test_an_llm_that_mixes_tokens_outside_attention_is_caught(tmp_path):
    llm = AutoModel.from_pretrained(save_llm(tmp_path, "olmo2"))
    check_isolation(llm)
    llm.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(dim=1))
    with pytest.raises(UserError, match="cannot train on packs"):
        check_isolation(llm)


def test_no_tensor_is_tokens_by_tokens_or_tokens_by_vocabulary(parts):
    shapes = set()

    class RecordShapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            if isinstance(result, torch.Tensor):
                shapes.add(tuple(result.shape[-2:]))
            return result

    model, pack = build(parts)
    with RecordShapes():
        loss_of(model, pack).loss_sum.backward()
    tokens = sum(LENGTHS)
    vocabulary = len(model.head.weight)
    assert (len(pack.targets), vocabulary) in shapes
    assert not shapes & {(tokens, tokens), (tokens, vocabulary)}


@pytest.mark.parametrize("llm", ["llama", "olmo2"])
@pytest.mark.parametrize(("stage", "vit_passes"), [(1, 1), (1.5, 2)])
def test_a_frozen_vit_has_no_graph_and_a_frozen_llm_is_still_recomputed(tmp_path, parts, llm, stage, vit_passes):
    vit_trains = stage > 1
    recomputed = RecomputedBlocks(vision=VIT_BLOCKS if vit_trains else 0, llm=2)
    model, pack = build(parts | {"llm": save_llm(tmp_path, llm)}, recomputed, stage=stage)
    graphs = []
    model.vision.register_forward_hook(lambda _, __, output: graphs.append(output.requires_grad))
    passes = Counter()
    model.vision.blocks[0].qkv.register_forward_pre_hook(lambda *_: passes.update(["vit"]))
    llm_block = model.decoder.blocks[0]
    llm_mlp = llm_block.gate_up if llm == "llama" else llm_block.mlp
    llm_mlp.register_forward_pre_hook(lambda *_: passes.update(["llm"]))
    loss_of(model, pack).loss_sum.backward()
    assert graphs == [vit_trains]
    assert passes == {"vit": vit_passes, "llm": 2}


def test_drop_path_leaves_out_whole_branches_of_single_tiles_at_a_rising_rate(parts):
    model, _ = build(parts)
    tiles = 2000
    hidden = torch.randn(tiles, 3, VIT_WIDTH, generator=torch.Generator().manual_seed(0))
    kept = draw_kept_tiles(PassOrigin(0, 0, tiles, tuple(range(tiles))), 0.5, VIT_BLOCKS, CPU)
    tiles_run = []
    layers = zip(model.vision.blocks, stock_model(parts).model.vision_tower.encoder.layer, strict=True)
    for number, (block, stock) in enumerate(layers):
        rate = [0, 0.25, 0.5][number]
        torch.testing.assert_close(block(hidden), stock(hidden))
        for first_linear in (block.qkv, block.fc1):
            first_linear.register_forward_pre_hook(lambda _, inputs: tiles_run.append(len(inputs[0])))
        actual = block(hidden, *kept[2 * number : 2 * number + 2])
        assert tiles_run[-2:] == pytest.approx([tiles * (1 - rate)] * 2, rel=0.08)

        # Each tile must match the stock layer for one of the four choices of attention and MLP.
        matched = 0
        for branches in product([True, False], repeat=2):
            scaled = copy.deepcopy(stock)
            for scale, is_kept in zip((scaled.lambda_1, scaled.lambda_2), branches, strict=True):
                scale.data *= 1 / (1 - rate) if is_kept else 0
            is_close = torch.isclose(actual, scaled(hidden), rtol=1.3e-6, atol=1e-5)
            matching = is_close.flatten(1).all(dim=1).sum().item()
            probability = math.prod(1 - rate if is_kept else rate for is_kept in branches)
            assert matching / tiles == pytest.approx(probability, abs=0.04)
            matched += matching
        assert matched == tiles


def test_a_branch_that_drop_path_empties_runs_one_tile_of_no_weight(parts):
    model, _ = build(parts)
    block = model.vision.blocks[0]
    hidden = torch.randn(2, 3, VIT_WIDTH)
    kept = draw_kept_tiles(PassOrigin(0, 0, 2, (0, 1)), 0.999, 2, CPU)[2:]
    assert [branch.tiles.tolist() for branch in kept] == [[-1], [-1]]
    output = block(hidden, *kept)
    assert torch.equal(output, hidden)
    assert not any(gradient.any() for gradient in torch.autograd.grad(output.sum(), list(block.parameters())))


def test_recomputation_repeats_the_random_choices(parts):
    gradients = []
    for recomputed in (NOTHING_RECOMPUTED, RecomputedBlocks(vision=VIT_BLOCKS, llm=2)):
        model, pack = build(parts, recomputed, drop_path=0.5, llm_lora_rank=2, lora_dropout=0.5)
        torch.manual_seed(3)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        gradients.append(torch.autograd.grad(loss_of(model, pack).loss_sum, trained))
    without_recomputation, with_recomputation = gradients
    torch.testing.assert_close(without_recomputation, with_recomputation)
