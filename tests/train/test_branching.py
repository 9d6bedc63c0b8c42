"""A new run that goes on from another's checkpoint."""

import shutil

import pytest
import torch

from internvl_train.errors import UserError
from tests.builders import (
    REFERENCE_SOURCE,
    interrupted_copy,
    random_config,
    read_metrics,
    run,
    snapshot,
    weights,
    write_config,
)
from tests.faulty import fault, planted
from tests.oracle import checkpoint_state


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    """Its rate only warms up, so that its schedule does not depend on its length."""
    config = random_config(tmp_path_factory.mktemp("parent"), repeats=3, keep_checkpoints=9, warmup_steps=20)
    return config, run(config)


def branch(parent, folder, step, *overrides):
    config, origin = parent
    return run(config, f"output_dir={folder}", f"branch.checkpoint={origin}/checkpoints/step-{step}", *overrides)


def test_training_longer_equals_a_run_that_was_longer_from_the_start(tmp_path, parent, capsys):
    before = snapshot(parent[1])
    longer = branch(parent, tmp_path / "longer", 5, "train.max_steps=9")
    assert "may repeat or miss" not in capsys.readouterr().out
    expected = run(parent[0], f"output_dir={tmp_path / 'expected'}", "train.max_steps=9")
    assert read_metrics(longer) == read_metrics(expected)[5:]
    torch.testing.assert_close(weights(longer), weights(expected), rtol=0, atol=0)
    assert snapshot(parent[1]) == before


def test_skipped_steps_leave_no_trace(tmp_path, parent):
    """Like steps that are not finite, which take another way through the code."""
    skipping = branch(parent, tmp_path / "skipping", 1, "branch.skip_steps=2-3,6", "train.max_steps=7")
    assert [line["step"] for line in read_metrics(skipping)] == [4, 5, 7]
    with planted([fault("nan", step) for step in (2, 3, 6)]):
        expected = run(parent[0], f"output_dir={tmp_path / 'expected'}", "train.max_steps=7")
    torch.testing.assert_close(weights(skipping), weights(expected), rtol=0, atol=0)


def test_a_branch_resumes_after_its_origin_is_gone(tmp_path, parent):
    copy = parent[0], shutil.copytree(parent[1], tmp_path / "parent")
    finished = branch(copy, tmp_path / "branch", 2, "branch.skip_steps=4")
    shutil.rmtree(copy[1])
    resumed = branch(copy, interrupted_copy(finished, tmp_path / "again", step=2), 2, "branch.skip_steps=4")
    assert read_metrics(resumed) == read_metrics(finished)
    torch.testing.assert_close(*(checkpoint_state(one, 5, "exp_avg_sq") for one in (resumed, finished)), rtol=0, atol=0)


def test_a_branch_on_other_samples_says_so(tmp_path, parent, capsys):
    branch(parent, tmp_path, 2, "seed=5")
    assert "may repeat or miss some samples" in capsys.readouterr().out


def test_a_branch_of_a_later_stage_starts_there(tmp_path):
    stages = [{"name": name, "train": {"stage": stage}} for name, stage in (("a", 1), ("b", 1.5), ("c", 2))]
    train = {"max_steps": 3, "save_steps": 1, "learning_rate": 1e-3}
    config = write_config(tmp_path, {"s": REFERENCE_SOURCE}, train=train, stages=stages)
    whole = run(config)
    last = run(config, f"output_dir={tmp_path / 'new'}", f"branch.checkpoint={tmp_path}/run/b/checkpoints/step-2")
    assert sorted(path.name for path in last.parent.iterdir()) == ["b", "c"]
    assert [line["step"] for line in read_metrics(last.parent / "b")] == [3]
    torch.testing.assert_close(weights(last), weights(whole), rtol=0, atol=0)
    again = run(config, f"output_dir={tmp_path / 'again'}", f"branch.checkpoint={tmp_path}/new/b/checkpoints/step-2")
    torch.testing.assert_close(weights(again), weights(whole), rtol=0, atol=0)
    with pytest.raises(UserError, match="not of one of the stages a, b, c"):
        run(config, f"branch.checkpoint={tmp_path}/run")


@pytest.mark.parametrize(
    ("step", "override", "message"),
    [
        (7, "seed=0", "no folder .*step-7. There are step-1, step-2"),
        (5, "seed=0", "from step 5, and this run ends at step 5. Raise train.max_steps"),
        (2, "branch.skip_steps=2-3", "2-3 is not within steps 3 to 5"),
        (2, "branch.skip_steps=5-6", "5-6 is not within steps 3 to 5"),
        (2, "train.stage=1.5", "train.stage: was 2"),
        (2, "model.path={parent}/model", "the model's weights"),
        (2, "branch.checkpoint={parent}", "is no checkpoint. Name one of .*step-1, "),
        (2, "branch.checkpoint={parent}/model", "is no checkpoint: checkpoint.json is missing"),
    ],
)
def test_a_branch_that_cannot_be_is_refused(tmp_path, parent, step, override, message):
    with pytest.raises(UserError, match=message):
        branch(parent, tmp_path, step, override.format(parent=parent[1]))
