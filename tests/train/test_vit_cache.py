"""Reading a frozen ViT's outputs from disk changes nothing but the work."""

import time

import pytest

from internvl_train import api
from internvl_train.data.loader.tile_store import TileStore
from internvl_train.model.blocks.vision import VisionEncoder
from internvl_train.train import vit_caching
from tests.builders import assert_close_metrics, read_metrics, run, write_config
from tests.faulty import fault
from tests.launching import ENGINES, launch_runs, on_each

TRAIN = {"epochs": 3, "packs_per_step": 2, "learning_rate": 1e-2, "llm_lora_rank": 2, "freeze": ["vision"]}


@pytest.fixture
def tiles_run(monkeypatch):
    monkeypatch.setattr(vit_caching, "_MIN_FLOPS_PER_TILE", 0)
    monkeypatch.setattr(vit_caching, "_MIN_SHARE_OF_FLOPS", 0)
    forward = VisionEncoder.forward
    counts = []

    def counting(vit, tiles, *others):
        counts.append(len(tiles))
        return forward(vit, tiles, *others)

    monkeypatch.setattr(VisionEncoder, "forward", counting)
    return counts


@pytest.mark.parametrize("override", ["train.freeze=vision", "train.freeze=vision,projector"])
def test_later_epochs_read_what_there_was_room_for(tmp_path, tiles_run, override):
    config = write_config(tmp_path, train=TRAIN | {"packs_per_step": 1})
    totals = {}
    for gib in (0, 5e-6, 1):
        tiles_run.clear()
        folder = run(config, override, f"engine.vit_cache_gib={gib}", f"output_dir={tmp_path / str(gib)}")
        totals[gib] = sum(tiles_run)
        assert_close_metrics(folder, tmp_path / "0", 1e-5)
        assert not list(folder.glob(".vit-cache*"))
    tiles_per_epoch = read_metrics(folder)[0]["tiles"]
    assert totals[0] > totals[5e-6] > totals[1]
    assert totals[0] - totals[1] >= 2 * tiles_per_epoch


def test_a_slow_disk_does_not_make_a_tile_run_again(tmp_path, tiles_run, monkeypatch):
    write = TileStore.write
    monkeypatch.setattr(TileStore, "write", lambda *arguments: (time.sleep(0.01), write(*arguments)))
    folder = run(write_config(tmp_path, train=TRAIN | {"packs_per_step": 1}))
    # The trial of the heaviest pack comes before the first epoch.
    assert sum(tiles_run) <= 2 * read_metrics(folder)[0]["tiles"]


def test_damaged_files_are_computed_again(tmp_path, tiles_run):
    damaged = []

    def damage(_):
        for file in tmp_path.glob("run/.vit-cache*/*/*"):
            damaged.append(file)
            file.write_bytes(b"\x7f" * 64 + file.read_bytes()[64:])

    config = write_config(tmp_path, train=TRAIN | {"epochs": 4})
    api.train(config, on_step=damage)
    assert damaged
    assert_close_metrics(
        tmp_path / "run", run(config, "engine.vit_cache_gib=0", f"output_dir={tmp_path / 'off'}"), 1e-5
    )


@pytest.mark.parametrize(
    "override", ["train.freeze=null", "data.sources.reference.data_augment=true", "train.epochs=1"]
)
def test_nothing_is_kept_that_would_not_come_again(tmp_path, tiles_run, override, capsys):
    run(write_config(tmp_path, train=TRAIN), override)
    assert "are kept" not in capsys.readouterr().out


def test_sharding_engines_stay_in_step(tmp_path):
    config = write_config(tmp_path, data={"pack_tokens": 260}, train=TRAIN)
    engines = {name: ENGINES[name] for name in ("fsdp", "zero3") if name in ENGINES}
    printed = launch_runs("forked", on_each(config, tmp_path, engines), [fault("cache the vit", step=0)]).stdout
    assert printed.count("are kept") == len(engines)
    expected = run(config)
    for name in engines:
        assert_close_metrics(tmp_path / name, expected, 1e-4)
