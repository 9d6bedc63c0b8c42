"""Validation scores generated answers, keeps the best checkpoint, and may end the run."""

import shutil

import pytest
import torch

from internvl_train import api
from internvl_train.errors import UserError
from internvl_train.train.validation import Validation
from tests.builders import (
    REFERENCE_ROWS,
    REFERENCE_SOURCE,
    assert_same_run,
    model_weights,
    read_metrics,
    row,
    run,
    weights,
    write_config,
    write_source,
)
from tests.launching import ENGINES, command, launch_runs, on_each
from tests.report.parsed_page import ParsedPage

LOSSES = {1: 5.0, 2: 3.0, 3: 4.0, 4: 3.0, 5: 3.5, 6: 1.0, 7: 2.0}


@pytest.fixture
def scripted_config(tmp_path, monkeypatch):
    monkeypatch.setattr(Validation, "measure", lambda _, objective, engine, step: {"validation_loss": LOSSES[step]})
    train = {"stage": 1, "max_steps": 7, "validate_steps": 1, "save_steps": 4, "keep_checkpoints": 1}
    return write_config(tmp_path, data={"validation": {"v": REFERENCE_SOURCE}}, train=train)


def kept(folder):
    return (folder / "best").resolve().name, sorted(path.name for path in (folder / "checkpoints").iterdir())


def stop_after(step):
    def on_step(report):
        if report.step == step:
            raise ZeroDivisionError

    return on_step


def test_the_best_checkpoint_outlives_pruning_and_resuming(scripted_config, tmp_path):
    folder = tmp_path / "run"
    with pytest.raises(ZeroDivisionError):
        api.train(scripted_config, on_step=stop_after(5))
    assert kept(folder) == ("step-2", ["step-2", "step-5"])
    (folder / "best").unlink()
    shutil.copytree(folder / "checkpoints" / "step-2", folder / "best")  # As `scp -r` leaves it.
    assert api.train(scripted_config).best == folder / "best"
    assert kept(folder) == ("step-6", ["step-6", "step-7"])
    assert list(folder.glob("earlier-best-*/checkpoint.json"))
    assert api.train(scripted_config, {"output_dir": tmp_path / "off", "train.best_by": None}).best is None
    assert_same_run(tmp_path / "off", folder)


def test_early_stopping_saves_the_best_weights_also_after_a_failure_at_its_last_step(scripted_config, tmp_path):
    folder = run(scripted_config, "train.early_stopping=3")
    assert len(read_metrics(folder)) == 5
    exported = api.export(folder / "best", tmp_path / "exported").folder
    torch.testing.assert_close(weights(folder), model_weights(exported), rtol=0, atol=0)
    again = {"output_dir": tmp_path / "again", "train.early_stopping": 3}
    with pytest.raises(ZeroDivisionError):
        api.train(scripted_config, again, on_step=stop_after(5))
    api.train(scripted_config, again)
    assert_same_run(tmp_path / "again", folder)


def test_figures_on_other_data_are_not_compared_and_a_users_best_stays(scripted_config, tmp_path, monkeypatch):
    with pytest.raises(ZeroDivisionError):
        api.train(scripted_config, on_step=stop_after(6))
    other = write_source(tmp_path / "other.jsonl", REFERENCE_ROWS[:1])
    (tmp_path / "run" / "STOP").touch()
    with pytest.raises(api.Stopped):
        api.train(scripted_config, {"data.validation": {"v": other}})
    assert (tmp_path / "run" / "best" / "checkpoint.json").exists()
    assert api.train(scripted_config, {"data.validation": {"v": other}}).best.resolve().name == "step-7"

    (tmp_path / "mine" / "best").mkdir(parents=True)
    folder = run(scripted_config, f"output_dir={tmp_path / 'mine'}")
    assert kept(folder) == ("best", ["step-6", "step-7"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.metrics=anls"], r"needs data\.validation"),
        (["train.early_stopping=2"], r"needs data\.validation"),
        (["data.validation=0.5", "train.metrics=nls"], "there is no `nls`"),
        (["data.validation=0.5", "train.metrics=json:nothing"], "no function `nothing`"),
        (["data.validation=0.5", "train.best_by=anls"], "`validation_anls` is not measured"),
        (["data.validation=0.5", "train.metrics=box_iou"], "can score none"),
        (["data.validation=5"], "below 1"),
        (["data.validation=1e-9"], "takes no sample"),
        (["train.save_steps=1.5"], "share of the run"),
    ],
)
def test_mistakes_are_refused_before_the_first_step(tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        run(write_config(tmp_path), *overrides)
    assert not (tmp_path / "run" / "checkpoints").exists()


def test_every_engine_scores_as_eval_does_and_trains_as_without_metrics(tmp_path, monkeypatch):
    # One rank gets the images and the other the text, and they finish at different times.
    rows = [row("What?", "a red circle " * 2, image="a.png"), row("Hm?", "no"), row("And?", "blue", image="b.png")]
    validation = {"v": write_source(tmp_path / "v.jsonl", rows)}
    (tmp_path / "checksum.py").write_text("def letters(answer, truth):\n    return sum(map(ord, answer))\n")
    train = {"max_steps": 2, "validate_steps": 1, "packs_per_step": 2, "learning_rate": 1e-2, "llm_lora_rank": 2}
    train |= {"metrics": ["cer", "checksum:letters"], "best_by": "letters", "early_stopping": 5, "drop_path": 0.3}
    config = write_config(tmp_path, data={"validation": validation, "pack_tokens": 260}, train=train)
    engines = {name: settings for name, settings in ENGINES.items() if name not in ("zero1", "zero2")}
    launch_runs("forked", on_each(config, tmp_path, engines))
    monkeypatch.chdir(tmp_path)
    plain = read_metrics(run(config, "train.metrics=null", "train.best_by=loss"))

    for name in engines:
        lines = read_metrics(tmp_path / name)
        assert [line["loss"] for line in lines] == pytest.approx([line["loss"] for line in plain], rel=1e-5)
        best = max(lines, key=lambda line: line["validation_letters"])
        assert (tmp_path / name / "best").resolve().name == f"step-{best['step']}"
        for state in ("best", "model"):
            scores = api.evaluate(tmp_path / name / state, metrics=["cer", "checksum:letters"]).scores()
            assert (scores["cer"], scores["letters"]) == (best["validation_cer/v"], best["validation_letters"])

    command("report", tmp_path / "ddp", tmp_path / "run", "--output", tmp_path / "both.html")
    page = ParsedPage(tmp_path / "both.html")
    assert {"Loss by step", "Validation cer by step"} <= page.images().keys()
    assert {"engine.backend", "train.best_by"} <= set(page.texts["td"])
    assert "train.learning_rate" not in page.texts["td"]
    with pytest.raises(UserError, match="is not the folder of a run"):
        command("report", tmp_path / "ddp", tmp_path / "cache")
