"""The model as it trains, against stock transformers' modules."""

import copy
import math
import random
from collections import Counter
from dataclasses import replace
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
from internvl_train.data.loader.shared_prefixes import find_shortcuts
from internvl_train.data.plan.plan import PackSize
from internvl_train.errors import UserError
from internvl_train.model.blocks.decoder import Decoder
from internvl_train.model.blocks.drop_path import draw_kept_tiles
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.blocks.samples import PackedSamples
from internvl_train.model.blocks.transformers_decoder import check_isolation
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats.loading import load_model
from internvl_train.model.packed import Recomputed
from internvl_train.model.prepare import prepare_model
from internvl_train.model.shallow import random_pack_format
from internvl_train.model.weight_map import tensor_named
from internvl_train.train.objectives.supervised import SupervisedObjective
from tests.builders import save_llm
from tests.oracle import assert_same_gradients

CPU = torch.device("cpu")
SIZES = [PackSize(9, 0, 1), PackSize(30, 2, 1), PackSize(14, 0, 1)]
LENGTHS = [size.tokens for size in SIZES]
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0, "original_max_position_embeddings": 512}


def stock_model(settings):
    return load_model(read_blueprint(ModelConfig(**settings)), torch.float32)


def build(settings, recomputed=(0, 0), **train):
    """Return the model, and a pack for it."""
    blueprint = read_blueprint(ModelConfig(**settings))
    config = Config(output_dir=Path("unused"), model=settings, data={"sources": {}}, train=train)
    model = prepare_model(
        stock_model(settings), blueprint.preprocessing, config, Kernels(), lambda _: Recomputed(*recomputed)
    )
    model.load_whole(CPU, torch.float32)
    pack = random_pack(SIZES, random_pack_format(blueprint.config), 300)
    return model, replace(pack, run_positions=None, shared_prefix_index=None)


def loss_of(model, pack):
    return SupervisedObjective(model, "square")(pack)


def decode(model, pack, embeddings):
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
    stock, embeddings = AutoModel.from_pretrained(tmp_path, attn_implementation="eager"), torch.randn(sum(LENGTHS), 32)
    samples = embeddings.split(LENGTHS)
    expected = torch.cat([stock(inputs_embeds=one[None], use_cache=False).last_hidden_state[0] for one in samples])
    found, upstream = decode(model, pack, embeddings), torch.randn(expected.shape)
    torch.testing.assert_close(found, expected)

    found.backward(upstream)
    expected.backward(upstream)
    gradients = {name: one.grad for name, one in stock.named_parameters() if one.grad is not None}
    ours = {
        name: model.weights.stored_tensor(f"model.language_model.{name}", lambda own: tensor_named(model, own).grad)
        for name in gradients
    }
    assert_same_gradients(ours, gradients)


def test_joined_and_padded_weights_are_stored_as_they_were(whole_model):
    settings = {"path": str(whole_model)}
    model, stock = build(settings)[0], dict(stock_model(settings).named_parameters())
    assert len(model.head.weight) % 64 == 0 != model.head.vocabulary % 64
    assert not model.head.weight[model.head.vocabulary :].any()
    assert len(list(model.parameters())) < len(stock)
    stored = {name: model.weights.stored_tensor(name, lambda own: tensor_named(model, own)) for name in stock}
    torch.testing.assert_close(stored, stock, rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(12))
def test_shortcuts_change_no_loss_and_no_gradient(tmp_path, parts, seed):
    """From so few words, samples start alike or are equal, up to and past their images and targets."""
    model_type, settings = [("llama", {}), ("qwen3", {}), ("mistral", {"sliding_window": 5}), ("olmo2", {})][seed % 4]
    settings = parts | {"llm": save_llm(tmp_path, model_type, **settings)}
    model, draws, samples = build(settings)[0], random.Random(seed), []
    for _ in range(12):
        ids = draws.choice([[5, 6, 7, 8], [5, 6, 9], [6, 6, 7]]) + draws.choices([5, 6], [9, 1], k=draws.randint(7, 12))
        ids, labels, tiles = torch.tensor(ids), torch.full([len(ids)], UNSUPERVISED), int(draws.random() < 0.6)
        targets = draws.sample(range(1, len(ids)), draws.randint(1, 3))
        labels[targets] = ids[targets]
        start = draws.randint(0, 4)
        ids[start : start + 4 * tiles] = 0
        entry = np.zeros(1, ENTRY)[0]
        entry["tokens"], entry["tiles"], entry["supervised"] = len(ids), tiles, len(targets)
        samples.append(LoadedSample(entry, ids, labels, [torch.randint(256, (tiles, 3, 56, 56), dtype=torch.uint8)]))
    pack = build_pack(samples, random_pack_format(read_blueprint(ModelConfig(**settings)).config))
    assert len(pack.shared_prefix_index[pack.position_ids < 3].unique()) < 3 * 12
    assert len(pack.input_ids) - 1 not in pack.run_positions
    results = []
    for loss, terms in (
        loss_of(model, one) for one in (pack, replace(pack, run_positions=None, shared_prefix_index=None))
    ):
        results.append((terms, dict(enumerate(torch.autograd.grad(loss, list(model.parameters()))))))
    torch.testing.assert_close(results[0][0], results[1][0])
    assert_same_gradients(results[0][1], results[1][1])


def test_shortcuts_that_save_little_are_not_taken():
    no_images = torch.zeros(0, dtype=torch.int64)
    assert find_shortcuts([50, 50], torch.arange(100), no_images, torch.tensor([48, 98])) == (None, None)


def test_editing_one_sample_does_not_move_the_others(parts):
    (model, pack), embeddings = build(parts), torch.randn(sum(LENGTHS), 32)
    before = decode(model, pack, embeddings).split(LENGTHS)
    embeddings[9:39] += 1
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
            shapes.update([tuple(result.shape[-2:])] if isinstance(result, torch.Tensor) else [])
            return result

    model, pack = build(parts)
    with RecordShapes():
        loss_of(model, pack).loss_sum.backward()
    tokens, vocabulary = sum(LENGTHS), len(model.head.weight)
    assert (3, vocabulary) in shapes
    assert not shapes & {(tokens, tokens), (tokens, vocabulary)}


@pytest.mark.parametrize("llm", ["llama", "olmo2"])
@pytest.mark.parametrize(("stage", "vit_passes"), [(1, 1), (1.5, 2)])
def test_a_frozen_vit_has_no_graph_and_a_frozen_llm_is_still_recomputed(tmp_path, parts, llm, stage, vit_passes):
    model, pack = build(parts | {"llm": save_llm(tmp_path, llm)}, (3 * (stage > 1), 2), stage=stage)
    passes, graphs, first = Counter(), [], model.decoder.blocks[0]
    model.vision.register_forward_hook(lambda _, __, output: graphs.append(output.requires_grad))
    model.vision.blocks[0].qkv.register_forward_pre_hook(lambda *_: passes.update(["vit"]))
    (first.gate_up if llm == "llama" else first.mlp).register_forward_pre_hook(lambda *_: passes.update(["llm"]))
    loss_of(model, pack).loss_sum.backward()
    assert graphs == [stage > 1]
    assert passes == {"vit": vit_passes, "llm": 2}


def test_drop_path_leaves_out_whole_branches_of_single_tiles_at_a_rising_rate(parts):
    model, rows = build(parts)[0], []
    hidden = torch.randn(2000, 3, 24, generator=torch.Generator().manual_seed(0))
    kept = draw_kept_tiles(PassOrigin(0, 0, 2000, tuple(range(2000))), 0.5, 3, CPU)
    layers = zip(model.vision.blocks, stock_model(parts).model.vision_tower.encoder.layer, strict=True)
    for number, (block, stock) in enumerate(layers):
        rate = [0, 0.25, 0.5][number]
        torch.testing.assert_close(block(hidden), stock(hidden))
        for product_ in (block.qkv, block.fc1):
            product_.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
        found, matched = block(hidden, *kept[2 * number : 2 * number + 2]), 0
        assert rows[-2:] == pytest.approx([2000 * (1 - rate)] * 2, rel=0.08)
        for branches in product([True, False], repeat=2):
            scaled = copy.deepcopy(stock)
            for scale, is_kept in zip((scaled.lambda_1, scaled.lambda_2), branches, strict=True):
                scale.data *= is_kept / (1 - rate)
            tiles = torch.isclose(found, scaled(hidden), rtol=1.3e-6, atol=1e-5).flatten(1).all(dim=1).sum().item()
            assert tiles / 2000 == pytest.approx(math.prod(1 - rate if one else rate for one in branches), abs=0.04)
            matched += tiles
        assert matched == 2000


def test_a_branch_that_drop_path_empties_runs_one_tile_of_no_weight(parts):
    block, hidden = build(parts)[0].vision.blocks[0], torch.randn(2, 3, 24)
    kept = draw_kept_tiles(PassOrigin(0, 0, 2, (0, 1)), 0.999, 2, CPU)[2:]
    assert [one.tiles.tolist() for one in kept] == [[-1], [-1]]
    output = block(hidden, *kept)
    assert torch.equal(output, hidden)
    assert not any(gradient.any() for gradient in torch.autograd.grad(output.sum(), list(block.parameters())))


def test_recomputation_repeats_the_random_choices(parts):
    gradients = []
    for recomputed in ((0, 0), (3, 2)):
        model, pack = build(parts, recomputed, drop_path=0.5, llm_lora_rank=2, lora_dropout=0.5)
        torch.manual_seed(3)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        gradients.append(torch.autograd.grad(loss_of(model, pack).loss_sum, trained))
    torch.testing.assert_close(*gradients)
