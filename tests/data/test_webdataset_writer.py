"""`shard` writes tars that train as their sources do, and that webdataset can read."""

import json
from pathlib import Path

import pytest
import webdataset

from internvl_train.errors import UserError
from tests.builders import REFERENCE, REFERENCE_ROWS, read_lines, row, write_source
from tests.data.preparing import contents, prepare_all
from tests.data.writers import write_parquet, write_video
from tests.launching import command

IMAGES = REFERENCE / "images"


def shard(folder, sources, output, *options):
    """Run the `shard` command on these sources, and return the path of the new meta file."""
    (folder / "meta.json").write_text(json.dumps(sources))
    command("shard", folder / "meta.json", output, *options)
    return str(output / "meta.json")


def test_shards_of_any_source_train_as_the_source_does(tmp_path):
    video = write_video(tmp_path / "a.mp4", 40)
    turns = [
        {"role": "system", "content": [{"type": "text", "text": "Like"}, {"type": "image", "image": "b.png"}]},
        {"role": "user", "content": "<image> or <video>?"},
        {"role": "assistant", "content": "Not <image>.", "loss": False},
        {"role": "assistant", "content": ["This:", {"type": "image", "image": "c.png"}]},
    ]
    rows = [
        *REFERENCE_ROWS,
        {"messages": turns, "images": ["a.png"]},
        {"system": "Read.", "texts": ["<image>", None, None, "条纹 " * 200], "images": [None, "a.png", "c.png", None]},
        row("<video>", "x") | {"video": video, "clip": [1, 3]},
        row("<video><image>", "x", image="b.png") | {"videos": [["a.png", "c.png"]], "fps": 0.5},
        row("?", "x") | {"video": str(IMAGES)},
    ]
    captions = [{"jpg": (IMAGES / "a.png").read_bytes(), "caption": "Stripes."}]
    sources = {
        "../all 100%": write_source(
            tmp_path / "rows.jsonl", rows, repeat_time=2, data_augment=True, frame_timestamps=True
        ),
        "../all/100%": {
            "annotation": write_parquet(tmp_path / "0.parquet", captions),
            "caption_prompt": "描述",
            "system_prompt": "",
        },
    }
    meta = shard(tmp_path, sources, tmp_path / "out 100%", "--samples-per-shard", "3")
    _, before = prepare_all(tmp_path, sources, "data.pack_tokens=700")
    _, after = prepare_all(tmp_path, meta, "data.pack_tokens=700")
    assert contents(after) == contents(before)
    assert not any(index.has_outside_files for index in after.indexes.values())
    assert len(list((tmp_path / "out 100%").glob("*/*.tar"))) == 5


def test_webdataset_reads_the_shards_with_the_files_unchanged_and_other_fields_kept(tmp_path):
    rows = [
        row("?", "x", image="a.png") | {"id": 7},
        row("?", "x") | {"video": __file__},
        row("?", "x", image=__file__),
    ]
    shard(tmp_path, {"s": write_source(tmp_path / "rows.jsonl", rows)}, tmp_path / "out")
    (sample,) = webdataset.WebDataset(str(tmp_path / "out" / "s" / "000000.tar"), shardshuffle=False)
    assert sample["png"] == (IMAGES / "a.png").read_bytes()
    assert json.loads(sample["json"])["id"] == 7
    assert [skip["row"] for skip in read_lines(tmp_path / "out" / "skipped.jsonl")] == [2, 3]


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(tmp_path):
    source = write_source(tmp_path / "rows.jsonl", REFERENCE_ROWS)
    with pytest.raises(UserError, match="already exists"):
        shard(tmp_path, {"s": source}, tmp_path)
    with pytest.raises(UserError, match="`root`"):
        shard(tmp_path, {"good": source, "bad": source | {"root": "nowhere"}}, tmp_path / "out")
    assert sorted(map(str, tmp_path.iterdir())) == [str(Path(tmp_path, name)) for name in ("meta.json", "rows.jsonl")]


def test_the_new_meta_reads_its_own_shards_beside_older_ones(tmp_path, monkeypatch):
    shard(tmp_path, {"s": write_source(tmp_path / "rows.jsonl", [row("?", "x")])}, tmp_path / "old")
    (tmp_path / ".new.12345678.partial").mkdir()
    meta = shard(tmp_path, {"s": write_source(tmp_path / "rows.jsonl", [row("?", "x")] * 2)}, tmp_path / "new")
    monkeypatch.chdir(tmp_path / "old")
    assert prepare_all(tmp_path, meta)[1].plan.totals["samples"] == [2]
    assert not list(tmp_path.glob(".*"))
