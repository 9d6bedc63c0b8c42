"""The defaults of the fine-tuning configs, and what a started run keeps of earlier ones."""

import random

import pytest
import torch

from internvl_train import api
from internvl_train.config import ModelConfig, recipe
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats.tensor_names import EMBEDDINGS
from internvl_train.train import defaults, run_folder
from tests.builders import REFERENCE, interrupted_copy, read_metrics, row, run, weights, write_config, write_source


def plan_of(folder, samples, **overrides):
    draws = random.Random(0)
    rows = [row("word " * draws.randint(1, 60), "An answer.") for _ in range(min(samples, 500))]
    source = write_source(folder / "rows.jsonl", rows, repeat_time=samples / len(rows))
    settings = {"model.path": REFERENCE / "model", "data.sources": {"s": source}, "output_dir": folder / "run"}
    return api.plan("finetune-lora", settings | overrides, world_size=8).stages[0]


@pytest.mark.parametrize(("samples", "pack_tokens"), [(500, 16384), (6000, 16384), (20_000, 1024)])
def test_a_step_has_enough_samples_and_a_pack_for_each_of_8_gpus(tmp_path, samples, pack_tokens):
    plan = plan_of(tmp_path, samples, **{"data.pack_tokens": pack_tokens})
    assert plan.samples == samples
    assert plan.steps >= 35 if samples < 5000 else 64 <= samples / plan.steps <= 128
    assert plan.idle_share < 0.03
    assert sum(source.cut + source.skipped for source in plan.sources.values()) == 0
    assert 9 <= plan.steps / plan.train["save_steps"] <= 10
    assert plan.train["learning_rate"] == recipe.LORA_LEARNING_RATE


def test_packs_per_step_still_means_full_packs(tmp_path):
    plan = plan_of(tmp_path, 6000, **{"train.packs_per_step": 2})
    assert (plan.token_fill > 0.95, plan.train["samples_per_step"]) == (True, None)


def test_the_resolved_config_gives_the_same_run(tmp_path):
    source = write_source(tmp_path / "rows.jsonl", [row(f"{number}?", "Yes.") for number in range(40)])
    train = {"stage": 1, "samples_per_step": 16, "save_steps": 0.5}
    folder = run(write_config(tmp_path, {"s": source}, data={"validation": 0.2}, train=train))
    assert read_metrics(run(folder / "config.yaml", f"output_dir={tmp_path / 'again'}")) == read_metrics(folder)


def distinct_grounding_rows(folder):
    tokenizer = read_blueprint(ModelConfig(path=str(folder))).tokenizer
    return len(
        weights(folder)[EMBEDDINGS][tokenizer.convert_tokens_to_ids(["<ref>", "</ref>", "<box>", "</box>"])].unique(
            dim=0
        )
    )


def test_lora_trains_rows_that_are_still_equal_and_no_others(tmp_path, parts):
    sources = {"s": write_source(tmp_path / "rows.jsonl", [row("Where?", "<ref>a</ref><box>[[1, 2, 3, 4]]</box>")])}
    lora = {"llm_lora_rank": 2, "max_steps": 2}
    stages = [{"name": "a", "train": {"stage": 1}}, {"name": "b", "train": lora}, {"name": "c", "train": lora}]
    run(write_config(tmp_path, sources, parts, stages=stages))
    first, second, third = (tmp_path / "run" / name for name in "abc")
    assert [distinct_grounding_rows(folder) for folder in (first, second)] == [1, 4]
    assert torch.equal(weights(second)[EMBEDDINGS], weights(third)[EMBEDDINGS])
    assert distinct_grounding_rows(run(write_config(tmp_path / "direct", sources, parts, train=lora))) == 4


def test_a_run_from_before_these_defaults_and_its_branches_keep_theirs(tmp_path, parts, monkeypatch):
    train = {"llm_lora_rank": 2, "freeze": ["vision"], "max_steps": 4, "save_steps": 1, "keep_checkpoints": 4}
    config = write_config(tmp_path, model=parts, train=train)
    identity_of = run_folder.identity_of
    with monkeypatch.context() as as_before:
        as_before.setattr(recipe, "LORA_LEARNING_RATE", 4e-5)
        as_before.setattr(defaults, "_lora_needs_the_embeddings", lambda *_: False)
        as_before.setattr(
            run_folder,
            "identity_of",
            lambda *given: {key: value for key, value in identity_of(*given).items() if "samples_per" not in key},
        )
        old = run(config)

    today = [config, "train.samples_per_step=auto"]
    assert read_metrics(run(*today, f"output_dir={interrupted_copy(old, tmp_path / 'resumed', 2)}")) == read_metrics(
        old
    )
    origin = f"branch.checkpoint={old / 'checkpoints' / 'step-1'}"
    branch = run(*today, origin, f"output_dir={tmp_path / 'branch'}")
    resumed_branch = run(*today, origin, f"output_dir={interrupted_copy(branch, tmp_path / 'branch again', 2)}")
    assert read_metrics(branch) == read_metrics(resumed_branch) == read_metrics(old)[1:]
    assert run(*today) == old
    assert read_metrics(run(*today, f"output_dir={tmp_path / 'new'}")) != read_metrics(old)
