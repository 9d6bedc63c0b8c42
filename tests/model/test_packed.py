import math
import random
from collections import Counter
from itertools import product

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel

from internvl_train.config import ModelConfig
from internvl_train.config.recipe import Trained
from internvl_train.data.shortcuts import shortcuts
from internvl_train.errors import UserError
from internvl_train.model.blueprint import describe
from internvl_train.model.loading import load_model
from internvl_train.model.packed import PackedModel
from internvl_train.model.trainable import Recomputed, prepare_layers, train_only
from tests.builders import save_llm
from tests.oracle import assert_same_gradients

LENGTHS = [9, 30, 14]
POSITIONS = torch.cat([torch.arange(length) for length in LENGTHS])


def build(settings):
    blueprint = describe(ModelConfig(**settings))
    return PackedModel(load_model(blueprint, torch.float32), blueprint.preprocessing)


def pack_loss(model):
    tiles = torch.randint(256, (2, 3, 56, 56), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    supervised = torch.tensor([7, 20, 50])
    loss, _ = model(
        LENGTHS, POSITIONS + 5, POSITIONS, tiles, torch.arange(10, 18), supervised, supervised, torch.ones(3)
    )
    return loss


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": 5}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    ],
)
def test_a_packed_sample_is_the_llms_own_forward_pass(tmp_path, parts, model_type, settings):
    model = build(parts | {"llm": save_llm(tmp_path, model_type, **settings)})
    model.check_isolation(torch.device("cpu"), torch.float32)
    stock, embeddings = AutoModel.from_pretrained(tmp_path, attn_implementation="eager"), torch.randn(sum(LENGTHS), 32)
    expected = torch.cat([stock(inputs_embeds=one[None]).last_hidden_state[0] for one in embeddings.split(LENGTHS)])
    torch.testing.assert_close(model.hidden_states(embeddings, POSITIONS, LENGTHS), expected)


@pytest.mark.parametrize("seed", range(12))
def test_shortcuts_change_no_loss_and_no_gradient(tmp_path, parts, seed):
    """From so few words, samples start alike or are equal, up to and past their images and targets."""
    model_type, settings = [("llama", {}), ("qwen3", {}), ("mistral", {"sliding_window": 5}), ("olmo2", {})][seed % 4]
    model, draws = build(parts | {"llm": save_llm(tmp_path, model_type, **settings)}), random.Random(seed)
    lengths, ids, images, predicting = [], [], [], []
    for _ in range(12):
        own = draws.choice([[5, 6, 7, 8], [5, 6, 9], [6, 6, 7]]) + draws.choices([5, 6], [9, 1], k=draws.randint(7, 12))
        start = len(ids) + draws.randint(0, 4)
        images += range(start, start + 4) if draws.random() < 0.6 else []
        predicting += sorted(draws.sample(range(len(ids), len(ids) + len(own) - 1), draws.randint(1, 3)))
        lengths, ids = [*lengths, len(own)], ids + own
    ids, images, predicting = map(torch.tensor, (ids, images, predicting))
    tiles = torch.randint(256, (len(images) // 4, 3, 56, 56), dtype=torch.uint8)
    positions = torch.cat([torch.arange(length) for length in lengths])
    pack = lengths, ids, positions, tiles, images, predicting, ids[predicting + 1], torch.rand(len(predicting))
    found = shortcuts(lengths, ids, images, predicting)
    assert len(found["stand_ins"][positions < 3].unique()) < 3 * 12
    assert len(ids) - 1 not in found["run_positions"]
    results = []
    for loss, terms in (model(*pack, **found), model(*pack)):
        results.append((terms, dict(enumerate(torch.autograd.grad(loss, list(model.parameters()))))))
    torch.testing.assert_close(results[0][0], results[1][0])
    assert_same_gradients(results[0][1], results[1][1])


def test_shortcuts_that_save_little_are_not_taken():
    no_images = torch.zeros(0, dtype=torch.int64)
    assert shortcuts([50, 50], torch.arange(100), no_images, torch.tensor([48, 98])) == {}


def test_editing_one_sample_does_not_move_the_others(parts):
    model, embeddings = build(parts), torch.randn(sum(LENGTHS), 32)
    before = model.hidden_states(embeddings, POSITIONS, LENGTHS).split(LENGTHS)
    embeddings[9:39] += 1
    after = model.hidden_states(embeddings, POSITIONS, LENGTHS).split(LENGTHS)
    assert [torch.equal(*pair) for pair in zip(before, after, strict=True)] == [True, False, True]


def test_an_llm_that_mixes_tokens_outside_attention_is_caught(parts):
    model = build(parts)
    model.vlm.model.language_model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(dim=1))
    with pytest.raises(UserError, match="cannot train on packs"):
        model.check_isolation(torch.device("cpu"), torch.float32)


def test_no_tensor_is_tokens_by_tokens_or_tokens_by_vocabulary(parts):
    shapes = set()

    class RecordShapes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            shapes.update([tuple(result.shape[-2:])] if isinstance(result, torch.Tensor) else [])
            return result

    model = build(parts)
    with RecordShapes():
        pack_loss(model).backward()
    tokens, vocabulary = sum(LENGTHS), model.vlm.lm_head.out_features
    assert (3, vocabulary) in shapes
    assert not shapes & {(tokens, tokens), (tokens, vocabulary)}


@pytest.mark.parametrize(("trained", "vit_passes"), [(["projector"], 1), (["vision", "projector"], 2)])
def test_a_frozen_vit_has_no_graph_and_a_frozen_llm_is_still_recomputed(parts, trained, vit_passes):
    model, passes, graphs = build(parts), Counter(), []
    train_only(model.vlm, Trained(tuple(trained)))
    prepare_layers(model.vlm, 0, Recomputed(vision=3 * ("vision" in trained), llm=2))
    vision, llm = model.vlm.model.vision_tower, model.vlm.model.language_model
    vision.register_forward_hook(lambda _, __, output: graphs.append(output.last_hidden_state.requires_grad))
    vision.encoder.layer[0].attention.register_forward_pre_hook(lambda *_: passes.update(["vit"]))
    llm.layers[0].mlp.register_forward_pre_hook(lambda *_: passes.update(["llm"]))
    pack_loss(model).backward()
    assert graphs == ["vision" in trained]
    assert passes == {"vit": vit_passes, "llm": 2}


def test_drop_path_drops_whole_branches_of_single_tiles_at_a_rising_rate(parts):
    vlm, plain = build(parts).vlm, build(parts).vlm
    train_only(vlm, Trained(("vision",)))
    prepare_layers(vlm, 0.5, Recomputed())
    torch.manual_seed(0)
    hidden = torch.randn(2000, 3, 24)
    layers = zip(vlm.model.vision_tower.encoder.layer, plain.model.vision_tower.encoder.layer, strict=True)
    for rate, (layer, stock) in zip([0, 0.25, 0.5], layers, strict=True):
        assert torch.equal(layer.eval()(hidden), stock(hidden))
        found, matched, scales = layer.train()(hidden), 0, (stock.lambda_1.data.clone(), stock.lambda_2.data.clone())
        for kept in product([True, False], repeat=2):
            stock.lambda_1.data, stock.lambda_2.data = (
                scale * own / (1 - rate) for scale, own in zip(scales, kept, strict=True)
            )
            tiles = torch.isclose(found, stock(hidden), rtol=1.3e-6, atol=1e-5).flatten(1).all(dim=1).sum().item()
            assert tiles / 2000 == pytest.approx(math.prod(1 - rate if own else rate for own in kept), abs=0.04)
            matched += tiles
        assert matched == 2000


def test_recomputation_repeats_drop_paths_choices(parts):
    gradients = []
    for recompute in (False, True):
        model = build(parts)
        train_only(model.vlm, Trained.in_stage(2))
        prepare_layers(model.vlm, 0.5, Recomputed(3, 2) if recompute else Recomputed())
        torch.manual_seed(3)
        gradients.append(torch.autograd.grad(pack_loss(model), list(model.parameters())))
    torch.testing.assert_close(*gradients)
