"""Tiles that overlap: their pixels, their number in the plan, and the model's record of them."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from internvl_train import api
from internvl_train.config import ModelConfig
from internvl_train.data.media import tiles as tiles_module
from internvl_train.data.media.tiles import TileShape, cut_tiles
from internvl_train.errors import UserError
from internvl_train.model.blueprint import read_blueprint
from tests.builders import REFERENCE_SOURCE, read_lines, run, write_config
from tests.launching import command


def test_an_image_of_a_grids_size_is_cut_without_resizing():
    pixels = np.random.default_rng(0).integers(256, size=(17, 24, 3), dtype=np.uint8)
    *tiles, _ = cut_tiles(pixels, max_tiles=6, size=10, overlap=3).permute(0, 2, 3, 1)
    expected = [pixels[top : top + 10, left : left + 10] for top in (0, 7) for left in (0, 7, 14)]
    assert torch.equal(torch.stack(tiles), torch.tensor(np.stack(expected)))


def test_the_plan_counts_the_tiles_that_are_cut():
    widths, heights, limits = np.random.default_rng(0).integers(1, [[90], [90], [13]], size=(3, 200))
    cut = [
        len(cut_tiles(np.zeros((h, w, 3), np.uint8), int(n), 10, 3))
        for w, h, n in zip(widths, heights, limits, strict=True)
    ]
    assert TileShape(10, 1, overlap=3).count(widths, heights, limits).tolist() == cut
    assert TileShape(10, 1).count(widths, heights, limits).tolist() != cut


def test_every_saved_form_of_the_model_keeps_the_overlap(tmp_path, capsys):
    train = {"llm_lora_rank": 2, "max_steps": 1, "metrics": ["exact_match"]}
    config = write_config(tmp_path, data={"tile_overlap": 0.25, "validation": {"held": REFERENCE_SOURCE}}, train=train)
    with patch.object(tiles_module, "cut_tiles", wraps=cut_tiles) as cutting:
        folder = run(config)
        api.predict(folder, {"s": REFERENCE_SOURCE}, max_new_tokens=1)
    assert {call.args[3] / call.args[2] for call in cutting.call_args_list} == {0.25}
    assert read_lines(folder / "skipped.jsonl") == []
    with pytest.raises(UserError, match="tile_overlap"):
        run(config, "data.tile_overlap=0")

    assert "tiles that overlap" in command("export", folder / "adapter", tmp_path / "original", "--layout", "original")
    for model in (folder / "model", folder / "adapter", folder / "checkpoints" / "step-1", tmp_path / "original"):
        assert read_blueprint(ModelConfig(path=str(model))).preprocessing.own.tile_overlap == 0.25
    command("report", config)

    plain = run(write_config(tmp_path / "again", model={"path": str(folder / "model")}, train={"max_steps": 1}))
    assert "To keep them, set data.tile_overlap=0.25" in capsys.readouterr().out
    assert "other runtimes" not in command("export", plain, tmp_path / "plain")
