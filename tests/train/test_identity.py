"""A setting that a later release adds is compared when it says so, and breaks no older run."""

from pathlib import Path

import pytest

from internvl_train.config import Config, DataConfig, ModelConfig, TrainConfig
from internvl_train.config.effects import DecidesIndirectly, DecidesResult, FreeToChange
from internvl_train.errors import UserError
from internvl_train.train import identity


class LaterTrain(TrainConfig):
    beta: DecidesResult[float] = 0.1
    log_steps: FreeToChange[int] = 1


class LaterData(DataConfig):
    overlap: DecidesResult[int] = 0


class LaterConfig(Config):
    data: DecidesIndirectly[LaterData]
    train: DecidesIndirectly[LaterTrain]


def identity_with(kind, data, train):
    config = kind(output_dir="run", model=ModelConfig(path="model"), data={"sources": {}} | data, train=train)
    return identity.identity_of(config, [], "weights", "chat", "fp32")


def resume_later(monkeypatch, data, train):
    before = identity_with(Config, {}, {})
    monkeypatch.setattr(identity, "Config", LaterConfig)
    identity.refuse_change(Path("run"), before, identity_with(LaterConfig, data, train))


def test_an_older_run_has_the_default_of_a_new_setting(monkeypatch):
    resume_later(monkeypatch, {}, {"log_steps": 5})
    assert {"train.beta", "data.overlap"} < identity_with(LaterConfig, {}, {}).keys()


@pytest.mark.parametrize(
    ("data", "train", "line"),
    [({"overlap": 8}, {}, "data.overlap: was 0, is 8"), ({}, {"beta": 0.5}, "train.beta: was 0.1, is 0.5")],
)
def test_another_value_of_a_new_setting_is_refused(monkeypatch, data, train, line):
    with pytest.raises(UserError, match=line):
        resume_later(monkeypatch, data, train)


def test_a_setting_must_declare_its_effect():
    with pytest.raises(TypeError, match=r"Careless\.beta must say whether it decides the result"):

        class Careless(TrainConfig):
            beta: float = 0.1
