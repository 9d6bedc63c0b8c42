"""A run's folder, a stage's, a checkpoint and an adapter each stand for the model that the stage would save."""

import shutil
from pathlib import Path

import pytest
import torch

from internvl_train import api
from internvl_train.config import ModelConfig
from internvl_train.errors import UserError
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats.loading import load_model
from tests.builders import REFERENCE, REFERENCE_SOURCE, model_weights, read_metrics, run, write_config
from tests.launching import command
from tests.train.test_golden_curves import golden_config

TRAIN = {"max_steps": 2, "learning_rate": 1e-2}


def assert_same_model(name, expected):
    blueprints = [read_blueprint(ModelConfig(path=str(path))) for path in (name, expected)]
    assert len({(one.chat_format.fingerprint, one.preprocessing, one.tile_size) for one in blueprints}) == 1
    torch.testing.assert_close(*(load_model(one, torch.float32).state_dict() for one in blueprints), rtol=0, atol=0)


@pytest.mark.parametrize(
    "train", [{"stage": 1}, {"stage": 2}, {"llm_lora_rank": 2, "vision_lora_rank": 3, "lora_alpha": 5}], ids=str
)
def test_the_last_checkpoint_is_the_saved_model(tmp_path, parts, train):
    model = parts | {"system_prompt": "Be brief.", "new_tokens": ["[NEW]"]}
    folder = run(write_config(tmp_path, model=model, train=TRAIN | train, seed=3))
    expected = (folder / "model").rename(tmp_path / "expected")
    assert_same_model(folder, expected)
    checkpoint = shutil.copytree(folder / "checkpoints" / "step-2", tmp_path / "copied")
    shutil.rmtree(folder)
    assert_same_model(checkpoint, expected)
    exported = api.export(checkpoint, tmp_path / "exported").folder
    torch.testing.assert_close(model_weights(exported), model_weights(expected), rtol=0, atol=0)
    assert command("chat", checkpoint, "Hi", "--max-new-tokens", 3) == command(
        "chat", expected, "Hi", "--max-new-tokens", 3
    )

    shard = checkpoint / "shard-00000.safetensors"
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    with pytest.raises(UserError, match="does not match its checksum"):
        command("chat", checkpoint, "Hi")


def test_stages_go_on_from_an_adapter_as_from_its_merged_model(tmp_path, parts):
    stages = [
        {"name": "z", "train": {"vision_lora_rank": 2, "llm_lora_rank": 2}},
        {"name": "b", "model": {"llm": parts["llm"]}, "train": {"llm_lora_rank": 2}},
        {"name": "a", "train": {"llm_lora_rank": 2}},
    ]
    config = write_config(tmp_path, train=TRAIN, stages=stages)
    merged = run(config, f"output_dir={tmp_path / 'merged'}")
    for _ in range(2):  # The second call finds it finished.
        result = api.train(config, {"train.merge_lora": False})
    assert result.model == tmp_path / "run" / "a" / "adapter"
    assert not list(tmp_path.glob("run/*/model"))
    assert read_metrics(result.model.parent) == read_metrics(merged)
    shutil.rmtree(tmp_path / "run" / "a" / "checkpoints")
    with pytest.raises(UserError, match="`export` the adapter"):
        api.train(config, {"train.merge_lora": False, "stages.a.train.merge_lora": True})
    assert_same_model((tmp_path / "run").rename(tmp_path / "moved"), merged / "model")


def test_a_checkpoint_that_4b2fbb9_stored_on_two_ranks_is_a_model(tmp_path):
    config = golden_config(tmp_path, "qwen2_vit300m", "lora")
    expected = run(config, f"output_dir={tmp_path / 'new'}", "train.save_steps=4") / "checkpoints" / "step-4"
    stored = shutil.copytree(Path(__file__).with_name("stored") / "4b2fbb9" / "lora", tmp_path / "old")
    with pytest.raises(UserError, match="which model it started from"):
        api.export(stored, tmp_path / "out")
    shutil.copy(config, stored / "config.yaml")
    exports = [api.export(state, tmp_path / name).folder for state, name in ((stored, "out"), (expected, "expected"))]
    torch.testing.assert_close(*map(model_weights, exports), atol=1e-4, rtol=0)
    assert not torch.equal(
        *(
            model_weights(one)["model.language_model.layers.0.mlp.up_proj.weight"]
            for one in (exports[0], REFERENCE / "model")
        )
    )


def test_what_is_no_model_says_why(tmp_path):
    stages = [{"name": "a"}, {"name": "b"}, {"name": "c", "after": "a"}]
    folder = run(write_config(tmp_path, train={"max_steps": 1, "stage": 1}, stages=stages))
    sources = {"s": REFERENCE_SOURCE}
    with pytest.raises(UserError, match="several runs or last stages"):
        api.evaluate(folder.parent, sources)
    with pytest.raises(UserError, match="no best checkpoint"):
        api.evaluate(folder / "best", sources)
    with pytest.raises(UserError, match=r"no data\.validation"):
        api.evaluate(folder)
    for name in ("model", "checkpoints"):
        shutil.rmtree(folder / name)
    with pytest.raises(UserError, match="no model, adapter or checkpoint"):
        api.evaluate(folder, sources)
