"""Configs and overrides that are given as Python dicts."""

import copy
import json
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

from internvl_train.config import load_stages
from internvl_train.config.meta import load_sources
from internvl_train.errors import UserError

SOURCES = {"s": {"annotation": Path("rows.jsonl")}}
CONFIG = {"output_dir": Path("out"), "model": {"path": Path("some/model")}, "data": {"sources": SOURCES}}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").touch()


def test_a_dict_is_the_same_config_as_its_file():
    config = CONFIG | {"train": {"learning_rate": 4e-5, "freeze": ("vision",), "max_steps": None}, "engine": None}
    Path("run.yaml").write_text(json.dumps(config, default=str))
    (from_dict,) = load_stages(MappingProxyType(config))
    (from_file,) = load_stages("run.yaml")
    assert from_dict.config == from_file.config
    assert from_dict.config_file is None


@pytest.mark.parametrize(
    ("key", "value", "text"),
    [
        ("output_dir", Path("elsewhere"), "elsewhere"),
        ("model.new_tokens", ("<a1>", "<b1>"), "[<a1>, <b1>]"),
        ("data.sources.s.repeat_time", 0.5, "0.5"),
        ("data.curriculum", ({"start": 0.5, "weights": {"s": 2}},), "[{start: 0.5, weights: {s: 2}}]"),
        ("train", {"epochs": 2}, "{epochs: 2}"),
        ("train.max_steps", 2e4, "20000"),
        ("train.max_steps", np.int64(7), "7"),
        ("train.max_steps", None, "null"),
        ("train.epochs", np.float32(0.5), "0.5"),
        ("engine.compile", False, "false"),
        ("branch.skip_steps", 501, "501"),
        ("branch.skip_steps", (501, "600-610"), "501,600-610"),
    ],
)
def test_a_dict_override_equals_the_command_lines(key, value, text):
    config = CONFIG | {"train": {"max_steps": 3}, "branch": {"checkpoint": Path("old/checkpoints/step-1")}}
    overridden = load_stages(config, {key: value})
    assert overridden == load_stages(config, [f"{key}={text}"])
    assert overridden != load_stages(config)


def test_text_in_a_dict_override_is_not_parsed():
    (stage,) = load_stages(CONFIG, {"model.system_prompt": "null"})
    assert stage.config.model.system_prompt == "null"


def test_a_dict_has_a_base_and_stages_and_is_left_unchanged():
    Path("base.yaml").write_text("base: finetune\ntrain: {epochs: 3}")
    stages = ({"name": 1.5, "train": {"stage": 1.5}}, {"name": "tune"}, {"name": "other", "after": 1.5})
    config = CONFIG | {"base": Path("base.yaml"), "stages": stages}
    overrides = {"stages.tune.train": {"epochs": 2}, "data.sources": SOURCES, "data.sources.s.repeat_time": 2}
    before = copy.deepcopy((config, overrides))

    loaded = load_stages(config, overrides)

    assert [stage.config.train.epochs for stage in loaded] == [3, 2, 3]
    assert [stage.config.model.path for stage in loaded] == ["some/model", "out/1.5/model", "out/1.5/model"]
    assert loaded[0].config.data.sources["s"].repeat_time == 2
    assert (config, overrides) == before


@pytest.mark.parametrize("load", [load_stages, load_sources])
@pytest.mark.parametrize("argument", [None, ["run.yaml"], 3, b"run.yaml"])
def test_what_is_neither_a_path_nor_a_dict_is_refused(load, argument):
    with pytest.raises(UserError, match=r"^(config|sources): must be a file's path or a dict, not "):
        load(argument)


@pytest.mark.parametrize(
    ("config", "overrides", "message"),
    [
        ({}, None, "config: output_dir: is missing"),
        (CONFIG | {"train": {"freeze": {"llm"}}}, None, "config: {'llm'} cannot be a setting"),
        (CONFIG | {"train.max_steps": 3}, None, "only an override has a dotted key.*train: {max_steps: VALUE}"),
        (CONFIG, {"train.lr": 1}, "overrides: train.lr: .*`train.learning_rate`"),
        (CONFIG, {"train.llm_lora_rank": True}, "train.llm_lora_rank: must be a valid integer, not True"),
        (CONFIG, {("train", "epochs"): 2}, "overrides: has a key that is not text"),
        (CONFIG, [("train.epochs", 2)], "overrides: .* is not an override"),
        (CONFIG, 5, "overrides: 5 is not an override"),
    ],
)
def test_mistakes(config, overrides, message):
    with pytest.raises(UserError, match=message):
        load_stages(config, overrides)


def test_a_dict_that_contains_itself_is_refused():
    config = dict(CONFIG)
    config["stages"] = [config]
    with pytest.raises(UserError, match="contains itself"):
        load_stages(config)
