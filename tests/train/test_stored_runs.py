"""Runs that earlier versions stored must go on. Never write these folders again: add one for each new format."""

import shutil
from pathlib import Path

import pytest

from tests.builders import REFERENCE, REFERENCE_SOURCE, read_metrics, row, run, write_config, write_source
from tests.data.writers import write_parquet, write_tar

STORED = Path(__file__).with_name("stored")


def stored_config(folder):
    image = (REFERENCE / "images" / "b.png").read_bytes()
    others = [
        {"texts": ["Stripes " * 40, None, "条纹 " * 30], "images": [None, "a.png", None]},
        row("<video>", "Three pictures.") | {"video": ["a.png", "b.png", "c.png"], "fps": 2},
    ]
    sources = {
        "reference": REFERENCE_SOURCE,
        "others": write_source(folder / "others.jsonl", others, frame_timestamps=True),
        "tar": {"annotation": write_tar(folder / "0.tar", {"0.png": image, "0.txt": b"From a tar."})},
        "parquet": {"annotation": write_parquet(folder / "0.parquet", [{"jpg": image, "caption": "From a table."}])},
    }
    train = {"stage": 1, "max_steps": 6, "save_steps": 2, "packs_per_step": 3, "learning_rate": 1e-2}
    return write_config(folder, sources, data={"pack_tokens": 300}, train=train)


@pytest.mark.parametrize("name", ["format-1"])
def test_a_stored_run_resumes_to_the_same_losses(tmp_path, name, capsys):
    """The folder has the checkpoint of step 2, and the metrics of the whole run."""
    shutil.copytree(STORED / name, tmp_path / "run")
    resumed = run(stored_config(tmp_path))
    assert "Resuming after step 2" in capsys.readouterr().out
    assert read_metrics(resumed) == [pytest.approx(line, rel=1e-3) for line in read_metrics(STORED / name)]
