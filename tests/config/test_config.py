"""Config files, their stages and command-line overrides, and the recipe's defaults."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from internvl_train.config import Config, load_stages, read_meta
from internvl_train.config.recipe import Optimization, default_packs_per_step, resolve_optimization
from internvl_train.errors import UserError

BASE = "output_dir: out\nmodel: {path: some/model}\ndata: {sources: meta.json}\n"
STAGES = """
train: {learning_rate: 1e-3, epochs: 2}
stages:
  - {name: first, train: {stage: 1}}
  - {name: 1.5, train: {stage: 1.5, learning_rate: 2e-3}, model: {system_prompt: Be brief.}}
  - {name: bigger, model: {llm: other/llm}}
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").touch()
    Path("meta.json").write_text(json.dumps({"a.b": {"root": "images", "annotation": "rows.jsonl", "length": 7}}))


def load(text, *overrides):
    Path("run.yaml").write_bytes(text.encode())
    return load_stages(Path("run.yaml"), overrides)


def test_scalars_mean_what_they_look_like():
    (stage,) = load(BASE + "seed: 010\ntrain: {learning_rate: 4e-5, max_steps: 2e4}", "model.system_prompt=no: {x}")
    train = stage.config.train
    assert (train.learning_rate, train.max_steps, stage.config.seed) == (4e-5, 20_000, 10)
    assert stage.config.model.system_prompt == "no: {x}"


def test_a_file_saved_on_windows_is_the_same_config():
    assert load("\ufeff" + BASE.replace("\n", "\r\n")) == load(BASE)


def test_precedence_is_top_level_then_stage_then_command_line():
    def rates(*overrides):
        return [stage.config.train.learning_rate for stage in load(BASE + STAGES, *overrides)]

    assert rates() == [1e-3, 2e-3, 1e-3]
    assert rates("train.learning_rate=5e-3") == [5e-3] * 3
    assert rates("stages.1.5.train.learning_rate=7e-3", "train.learning_rate=null") == [None, 7e-3, None]


def test_each_stage_starts_from_the_one_before():
    first, second, third = load(BASE + STAGES, "model.path=another/model")
    assert [stage.config.output_dir for stage in (first, second)] == [Path("out/first"), Path("out/1.5")]
    assert (first.config.model.path, second.config.model.path) == ("another/model", "out/first/model")
    assert (third.config.model.vision, third.config.model.llm) == ("out/1.5/model", "other/llm")
    assert (second.planning_model.path, second.planning_model.system_prompt) == ("another/model", "Be brief.")
    assert (third.planning_model.vision, third.planning_model.llm) == ("another/model", "other/llm")
    assert len({stage.config.seed for stage in (first, second, third)}) == 3


def test_a_stage_may_name_the_llm_that_is_also_set_for_all():
    overrides = ["model.path=null", "model.vision=vit", "model.llm=llm", "stages.b.model.llm=llm"]
    _, second = load(BASE + "stages: [{name: a}, {name: b}]", *overrides)
    assert (second.config.model.vision, second.config.model.llm) == ("out/a/model", "llm")


def test_a_stage_replaces_the_sources_and_an_override_reaches_into_a_meta_file():
    first, second = load(
        BASE + "stages: [{name: x}, {name: y, data: {sources: {inline: {annotation: rows.jsonl}}}}]",
        "stages.x.data.sources.a.b.repeat_time=0.3",
    )
    assert first.config.data.sources["a.b"].repeat_time == 0.3
    assert list(second.config.data.sources) == ["inline"]


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        ("train: {learnig_rate: 1}", None, r"run.yaml: train.learnig_rate: .*`train.learning_rate`"),
        ("train: {max_tiles: 1}", None, "`data.max_tiles`"),
        ("trian: {stage: 1}", None, "trian: .*`train`"),
        ("", "train.lr=1", "command line: train.lr: .*`train.learning_rate`"),
        ("", "max_steps=1", "`train.max_steps`"),
        ("", "train.loss_average=sqare", "Did you mean `square`"),
        ("", "train.stage=3", "train.stage: must be 1, 1.5 or 2"),
        ("", "train.learning_rate=nan", "train.learning_rate: .*finite"),
        ("", "train.max_steps=true", "train.max_steps: .*integer"),
        ("", "train.max_steps=2.5", "train.max_steps: .*integer"),
        ("", "data.pack_tokens=-1", "data.pack_tokens: must be greater"),
        ("", "engine.activation_checkpointing=some", "must be auto, true or false"),
        ("", "model.llm=x", "either `path`, or `vision` and `llm`"),
        ("", "output_dir=", "output_dir: must not be empty"),
        ("", "train.max_steps", "not an override"),
        ("", "data.sources=gone.csv", "no file at .*gone.csv"),
        ("", "data.sources=nowhere.json", "nowhere.json: No such file"),
        ("", "data.sources.a.b.repeat_times=2", "`data.sources.a.b.repeat_time`"),
        ("", "data.sources.a.b.repeat_time=0", "a.b.repeat_time: must be greater than 0"),
        ("", "data.sources={s: {annotation: rows.jsonl, repeat_times: 2}}", "`repeat_time`"),
        ("", "data.sources={s: {annotation: gone.jsonl}}", "s.annotation: no file at .*gone.jsonl"),
        ("", "data.sources={s: {annotation: 'x{0..9}.tar'}}", "no file at .*x.0..9..tar"),
        ("", "data.sources={s: {annotation: 'x{0..99999999999}.tar'}}", "over 1,000,000 files"),
        ("", "data.sources={s: {annotation: 'x{0..9.tar'}}", "unclosed brace"),
        ("", "data.sources={annotation: rows.jsonl}", "at least one source by its name"),
        ("", "data.sources={s: {annotation: rows.jsonl, catgory: x}}", "`category`"),
        ("", "data.balance=sqr", "Did you mean `sqrt`"),
        ("", "data.curriculum=[{start: 0.5, weights: {ab: 2}}]", "command line: data.curriculum: .*`a.b`"),
        ("", "data.curriculum=[{start: 0.5, weights: {a.b: 0}}]", "every source has weight 0"),
        ("", "data.curriculum=[{start: 0.5, weights: {}}, {start: 0.2, weights: {}}]", "Reorder"),
        ("", "data.curriculum=[{from: 0.5, weights: {}}]", "looks like .start: 0.9"),
        (
            "",
            "data.curriculum=[{start: 90, weights: {}}]",
            "command line: data.curriculum.0.start: must be less than 1",
        ),
        ("train: 3", None, "train: must be a mapping"),
        ("seed: 1\nseed: 2", None, "`seed` appears twice"),
        ("train: {stage: 1\n", None, "run.yaml, line 5: not valid YAML"),
        ("seed: !!python/name:os.system", None, "not valid YAML"),
        ("stages: [{name: a}, {name: b, train: {epoch: 1}}]", None, "stage b: train.epoch: .*`train.epochs`"),
        ("stages: [{name: a}, {name: A}]", None, "must be unique"),
        ("stages: [{name: ../a}]", None, "names the stage's folder"),
        ("stages: [{train: {stage: 1}}]", None, "needs a `name`"),
        ("stages: [{name: a}, {name: b, model: {path: x}}]", None, "starts from the one before"),
        ("stages: [{name: warm}]", "stages.wrm.train.stage=1", "stages.warm.train"),
    ],
)
def test_mistakes_are_refused_with_the_fix(text, override, message):
    overrides = [override] if override else []
    with pytest.raises(UserError, match=message):
        load(BASE + text, *overrides)


def test_meta_paths_are_relative_to_the_working_directory_or_else_to_the_meta_file(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "beside.jsonl").touch()
    entries = {name: {"annotation": f"{name}.jsonl", "root": "images"} for name in ("rows", "beside")}
    (tmp_path / "set" / "meta.json").write_text(json.dumps(entries), encoding="utf-8-sig")
    sources = read_meta(Path("set/meta.json"))
    assert [source.root for source in sources.values()] == [f"{tmp_path}/images", f"{tmp_path}/set/images"]


@pytest.mark.parametrize(
    ("stage", "steps", "parameters", "vision", "expected"),
    [
        (1, 100_000, 0.9e9, 0.3e9, (2e-4, 100, 0.01, 0)),
        (1.5, 100_000, 8.1e9, 0.3e9, (1e-5, 100, 0.05, 0.1)),
        (2, 11_000, 3.7e9, 0.3e9, (4e-5, 330, 0.01, 0.1)),
        (2, 5500, 8.1e9, 0.3e9, (4e-5, 165, 0.05, 0.1)),
        (2, 5500, 25.5e9, 5.5e9, (2e-5, 165, 0.05, 0.4)),
        (1, 40, 0.9e9, 0.3e9, (2e-4, 4, 0.01, 0)),
    ],
)
def test_defaults_are_the_recipes(stage, steps, parameters, vision, expected):
    config = Config(output_dir="run", model={"path": "model"}, data={"sources": {}}, train={"stage": stage})
    assert resolve_optimization(config, steps, parameters, vision) == Optimization(*expected)


def test_the_default_batch_shrinks_only_for_small_data():
    assert default_packs_per_step(stage=2, packs_per_epoch=1e6) == 512
    assert default_packs_per_step(stage=1.5, packs_per_epoch=1e6) == 1024
    assert default_packs_per_step(stage=2, packs_per_epoch=1000) == 16
    assert default_packs_per_step(stage=2, packs_per_epoch=3) == 1


@pytest.mark.parametrize(("arguments", "status"), [(["--help"], 0), (["train", "run.yaml", "train.lr=1"], 1)])
def test_help_and_config_errors_import_nothing_heavy(arguments, status):
    load(BASE)
    command = [sys.executable, "-X", "importtime", "-m", "internvl_train", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == status
    assert "Traceback" not in result.stderr
    assert "pydantic" in imported
    assert not imported & {"torch", "transformers", "numpy"}
