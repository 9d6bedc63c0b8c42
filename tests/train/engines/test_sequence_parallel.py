"""Ranks that share each pack train the model that one process trains."""

import pytest
import torch

from benchmarks.real_shapes import model_config
from internvl_train import api
from internvl_train.config import load_stages
from internvl_train.data.plan.plan import PackSize, Plan
from internvl_train.errors import UserError
from internvl_train.model.estimates.activation_memory import trace_activations
from tests.builders import (
    READABLE_GRADIENT,
    REFERENCE,
    REFERENCE_ROWS,
    REFERENCE_SOURCE,
    assert_close_metrics,
    interrupted_copy,
    read_lines,
    row,
    run,
    save_llm,
    save_whole,
    weights,
    write_config,
    write_source,
    write_truncated_image,
)
from tests.launching import ENGINES, launch_runs, on_each
from tests.oracle import assert_same_gradients, first_gradients, relative_error, stock_loss_and_gradients

SHARED = "engine.sequence_parallel=2"


@pytest.fixture(scope="module")
def mixed(tmp_path_factory, parts):
    """A config and its run alone, with drop path, clipping, validation, text alone, and a row that fails to load."""
    folder = tmp_path_factory.mktemp("mixed")
    broken = row("?", "x" * 9, image=write_truncated_image(folder / "cut.png"))
    sources = {
        "pictures": write_source(folder / "rows.jsonl", [*REFERENCE_ROWS, broken], data_augment=True),
        "one tile": write_source(
            folder / "small.jsonl", [row("<image>?", "x " * 70, image="a.png")] * 2, max_dynamic_patch=1
        ),
        "text": write_source(folder / "text.jsonl", [row("Count.", "1 2 3 4 5 6 7 8 9 " * 9)] * 4),
    }
    data = {"pack_tokens": 200, "validation": {"held": REFERENCE_SOURCE}}
    train = {"max_steps": 4, "packs_per_step": 3, "learning_rate": 1e-3, "drop_path": 0.2, "max_grad_norm": 0.01}
    config = write_config(folder, sources, parts, data, train | {"save_steps": 1, "keep_checkpoints": 4})
    return config, run(config)


def assert_follows(folder, alone):
    assert_close_metrics(folder, alone, 1e-4)
    assert relative_error(weights(folder), weights(alone)) < 1e-4


def test_the_run_has_the_hard_packs(mixed):
    _, alone = mixed
    plan = Plan(alone / "plan")
    packs = [plan.pack_entries(step, slot) for step in (1, 2, 3, 4) for slot in range(3)]
    assert any(not pack["tiles"].sum() for pack in packs)
    assert any(pack["tiles"].sum() == 1 for pack in packs)
    assert any(pack["tokens"].sum() % 2 for pack in packs)
    assert read_lines(alone / "skipped.jsonl")


def test_every_engine_follows_one_process_and_resumes_with_another_group_size(tmp_path, mixed):
    config, alone = mixed
    interrupted_copy(alone, tmp_path / "resumed", 1)
    runs = on_each(config, tmp_path, ENGINES, SHARED, "engine.activation_checkpointing=true")
    result = launch_runs("forked", [*runs, [config, SHARED, f"output_dir={tmp_path / 'resumed'}"]])
    assert "shared among 2 ranks" in result.stdout
    assert "Resuming after step 1" in result.stdout
    for name in (*ENGINES, "resumed"):
        assert_follows(tmp_path / name, alone)
        assert read_lines(tmp_path / name / "skipped.jsonl") == read_lines(alone / "skipped.jsonl")
    assert_follows(run(config, f"output_dir={interrupted_copy(tmp_path / 'fsdp', tmp_path / 'back', 2)}"), alone)


def test_two_groups_beside_each_other(tmp_path, mixed):
    config, alone = mixed
    engines = {"fsdp": ENGINES["fsdp"], "four": ["engine.sequence_parallel=4"]}
    launch_runs("forked", [[config, SHARED, *rest] for _, *rest in on_each(config, tmp_path, engines)], ranks=4)
    for name in engines:
        assert_follows(tmp_path / name, alone)


def test_three_ranks_share_heads_that_they_do_not_divide(tmp_path, parts):
    """The gradient of each LLM is checked against stock transformers'. The last runs on transformers' own layers."""
    shapes = {"hidden_size": 48, "head_dim": 8}
    llms = {
        "4 on 2": ("qwen2", shapes | {"num_attention_heads": 4, "num_key_value_heads": 2}),
        "6 on 2": ("llama", shapes | {"num_attention_heads": 6, "num_key_value_heads": 2}),
        "2 on 1": ("mistral", shapes | {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 16}),
        "other": ("olmo2", {}),
    }
    configs = {}
    for name, (model_type, settings) in llms.items():
        model = save_whole(
            parts | {"llm": save_llm(tmp_path / f"llm {name}", model_type, **settings)}, tmp_path / f"model {name}"
        )
        configs[model] = write_config(tmp_path / name, model={"path": str(model)}, train=READABLE_GRADIENT)
    launch_runs("forked", [[config, "engine.sequence_parallel=3"] for config in configs.values()], ranks=3)
    for model, config in configs.items():
        loss, gradients = stock_loss_and_gradients(model, REFERENCE_ROWS, REFERENCE / "images")
        assert read_lines(config.parent / "run" / "metrics.jsonl")[0]["loss"] == pytest.approx(loss, rel=1e-5)
        assert_same_gradients(first_gradients(config.parent / "run"), gradients)


def test_ranks_that_make_no_whole_groups_are_refused(tmp_path):
    config = write_config(tmp_path)
    with pytest.raises(UserError, match="2 does not divide the number of ranks, 1"):
        run(config, SHARED)
    with pytest.raises(UserError, match=r"2 does not divide the number of ranks, 3.*--world-size"):
        api.plan(config, [SHARED], world_size=3)


def test_plan_proposes_it_for_a_sample_that_does_not_fit_and_names_the_llms_positions(tmp_path):
    long_row = row("Count.", "1 2 3 4 5 6 7 8 9 " * 2500)
    sources = {"s": write_source(tmp_path / "rows.jsonl", [long_row])}
    config = write_config(tmp_path, sources, data={"pack_tokens": 64_000}, engine={"activation_checkpointing": True})
    (alone,) = api.plan(config, world_size=4).stages
    assert any("positions (max_position_embeddings)" in remark for remark in alone.remarks)

    gibibytes = 0.7 * alone.memory.bytes / 2**30
    advice = api.plan(config, world_size=4, gpu_memory=gibibytes).stages[0].memory
    assert not advice.fits
    settings = advice.settings_that_fit[0].settings.split()
    assert any(setting.startswith("engine.sequence_parallel=") for setting in settings)
    assert api.plan(config, settings, world_size=4, gpu_memory=gibibytes).stages[0].memory.fits


def test_a_sample_that_longrope_would_rescale_on_only_some_ranks_is_refused(tmp_path, parts):
    factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "original_max_position_embeddings": 64}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 8.0, **factors}
    llm = save_llm(tmp_path / "llm", "llama", rope_parameters=rope, max_position_embeddings=512)
    with pytest.raises(UserError, match="rescales positions past 64"):
        api.plan(write_config(tmp_path, model=parts | {"llm": llm}), [SHARED], world_size=2)


def test_the_estimate_is_that_of_the_rank_with_the_targets(tmp_path):
    """With a large vocabulary, the logits are most of what comes and goes."""
    config = write_config(tmp_path)
    model = model_config("toy")
    model.text_config.vocab_size = 50_000
    alone, shared = (
        trace_activations(model, load_stages(config, overrides)[0].config, PackSize(400, 3, 100), torch.float32, False)
        for overrides in ([], [SHARED])
    )
    assert shared.working == pytest.approx(alone.working, rel=0.1)
    assert 0.5 <= shared.llm.total / alone.llm.total < 0.65
