"""Steps that are not finite, memory, failures and stalls."""

import math
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch._subclasses.fake_tensor import is_fake

from internvl_train.data.plan.plan import Plan
from internvl_train.errors import UserError
from internvl_train.model.formats.checkpoints import saved_steps
from internvl_train.model.packed import PackedModel
from tests.builders import (
    REFERENCE,
    assert_same_run,
    copy_model,
    interrupted_copy,
    random_config,
    read_lines,
    read_metrics,
    row,
    run,
    write_config,
    write_source,
)
from tests.faulty import fault, planted
from tests.launching import ENGINES, launch_runs


def test_a_step_that_is_not_finite_is_skipped_and_its_samples_are_listed(tmp_path, capsys):
    config = random_config(tmp_path, repeats=3, keep_checkpoints=9)
    with planted([fault("nan", 2, slot=1)]):
        folder = run(config)
        assert saved_steps(folder) == [1, 3, 4, 5]
        # Adam must count the updates after a resume as it would have without one.
        for step in (1, 3):
            resumed = run(config, f"output_dir={interrupted_copy(folder, tmp_path / str(step), step)}")
            assert_same_run(resumed, folder)
            assert read_lines(resumed / "non_finite.jsonl") == read_lines(folder / "non_finite.jsonl")
    plan, listed = Plan(folder / "plan"), read_lines(folder / "non_finite.jsonl")
    assert [(sample["step"], sample["row"]) for sample in listed] == [(2, row) for row in plan.step_entries(2)["row"]]
    culprit = plan.pack_entries(2, 1)["row"][0]
    assert [sample["row"] for sample in listed if sample["loss"] is None] == [culprit]
    assert f"Skipped step 2: the loss of 1 of its samples is not finite (row {culprit} of" in capsys.readouterr().out
    assert [line["loss"] is None for line in read_metrics(folder)] == [False, True, False, False, False]
    assert "NaN" not in (folder / "metrics.jsonl").read_text()


@pytest.mark.parametrize(("steps", "last"), [(12, 7), (4, 4)])
def test_several_in_a_row_stop_the_run_and_the_advice_works(tmp_path, steps, last):
    config = random_config(tmp_path, max_steps=steps)
    with planted([fault("nan", step) for step in range(3, 8)]):
        with pytest.raises(UserError, match=f"not finite in steps 3 to {last}") as refusal:
            run(config)
        assert saved_steps(tmp_path / "run") == [1, 2]
        assert not (tmp_path / "run" / "model").exists()
        advice = str(refusal.value).splitlines()[-1].split()
        assert (run(config, f"output_dir={tmp_path / 'new'}", *advice) / "model").exists()


def test_the_advice_in_a_branch_keeps_its_skipped_steps(tmp_path):
    config, advice = random_config(tmp_path, max_steps=14), []
    with planted([fault("nan", step) for step in range(3, 13)]):
        for name in ("first", "second"):
            with pytest.raises(UserError) as refusal:
                run(config, f"output_dir={tmp_path / name}", *advice)
            advice = str(refusal.value).splitlines()[-1].split()
        assert [line["step"] for line in read_metrics(run(config, *advice))] == [2, 13, 14]


@pytest.mark.parametrize("steps", [1, 2])
def test_a_model_that_is_not_finite_is_never_saved(tmp_path, steps):
    model = Path(copy_model(REFERENCE / "model", tmp_path / "model"))
    tensors = load_file(REFERENCE / "model" / "model.safetensors")
    save_file(tensors | {"mlp1.3.bias": torch.full((32,), torch.inf)}, model / "model.safetensors")
    with pytest.raises(UserError, match=r"not finite in steps? 1.*Check the starting model"):
        run(write_config(tmp_path, model={"path": str(model)}, train={"max_steps": steps, "save_steps": 1}))
    assert not list((tmp_path / "run").rglob("*.safetensors"))


def test_weights_that_an_update_made_infinite_are_never_saved(tmp_path):
    with pytest.raises(UserError, match=r"step-1: not written, as weights/.* is not finite"):
        run(write_config(tmp_path, train={"learning_rate": 1e38, "weight_decay": 1e38}))
    assert not list((tmp_path / "run").rglob("*.safetensors"))


def test_an_infinite_loss_skips_the_step_even_if_its_gradient_is_finite(tmp_path):
    def head_loss(hidden, head, targets, weights, **_):
        return hidden.sum() + head.sum() + math.inf, weights * math.inf

    with (
        patch("internvl_train.model.blocks.vocabulary.weighted_head_loss", head_loss),
        pytest.raises(UserError, match="not finite"),
    ):
        run(write_config(tmp_path))


@pytest.mark.parametrize("heaviest", ["tokens", "tiles"])
def test_a_pack_that_does_not_fit_fails_before_the_first_step(tmp_path, heaviest):
    large = row("?", "1 " * 160) if heaviest == "tokens" else row("?", "1 " * 125, image=["a.png"] * 6)
    source = write_source(tmp_path / "rows.jsonl", [row("?", "1 " * 130)] * 60 + [large])
    config = write_config(
        tmp_path, {"s": source | {"system_prompt": ""}}, data={"pack_tokens": 512}, train={"packs_per_step": 1}
    )
    forward, packs = PackedModel.forward, []

    def forward_with_little_memory(model, pack):
        if not is_fake(model.head.weight):  # The memory estimate runs the model too.
            packs.append(pack.lengths)
            if len(pack.tiles) or max(pack.lengths) > 320:
                torch.empty(2**50)
        return forward(model, pack)

    advice = r"(?s)Out of memory on the heaviest pack.*lower data.pack_tokens \(512\)"
    with patch.object(PackedModel, "forward", forward_with_little_memory), pytest.raises(UserError, match=advice):
        run(config)
    assert len(packs) == 1
    assert read_metrics(tmp_path / "run") == []
    assert 61 not in Plan(tmp_path / "run" / "plan").step_entries(1)["row"]


def test_trying_the_heaviest_pack_changes_nothing(tmp_path):
    config = random_config(tmp_path, weight_decay=0.5)
    with patch("internvl_train.train.engine_startup.try_passes"):
        untried = run(config, f"output_dir={tmp_path / 'untried'}")
    assert_same_run(run(config), untried)


def test_slow_indexing_ends_no_rank_but_one_ranks_failure_ends_all_with_its_cause(tmp_path):
    config, faults = random_config(tmp_path, repeats=3), [fault("slow index", 0), fault("raise", 3, slot=1)]
    result = launch_runs("torchrun", [[config, *ENGINES["fsdp"]]], faults, check=False)
    assert result.returncode != 0
    assert result.stderr.count("Error on rank") == 1
    assert "Error on rank 1" in result.stderr
    assert "ZeroDivisionError: planted\nThis rank was loading pack 2 of step 3:" in result.stderr
    assert "by peer" not in result.stderr
    assert saved_steps(tmp_path / "run") == [1, 2]


def test_a_stall_prints_each_ranks_stack_and_samples_and_ends_the_job(tmp_path):
    config = random_config(tmp_path, repeats=3, packs_per_step=2, stall_limit="3s")
    result = launch_runs("torchrun", [[config]], [fault("hang", 2, slot=1)], check=False)
    assert result.returncode != 0
    plan = Plan(tmp_path / "run" / "plan")
    for rank, doing, frame in ((0, "running", "in finish_reducing"), (1, "loading", "in act")):
        report = result.stderr.rpartition(f"Rank {rank} (")[2].partition("\nRank ")[0]
        rows = ", ".join(map(str, plan.pack_entries(2, rank)["row"]))
        assert f"no progress for 3s. It is {doing} pack {rank + 1} of step 2:" in report
        assert f"samples.jsonl (source `s`), rows {rows}\n" in report
        assert frame in report
    assert result.stderr.count("the run has stalled") == 1
