"""Someone's scans and spreadsheet go through every command, with no conversion."""

import pytest

from internvl_train import api
from internvl_train.config.meta import load_sources
from internvl_train.data.webdataset_writer import write_shards
from tests.builders import REFERENCE, read_lines, write_source
from tests.curate.curating import curated
from tests.data.preparing import contents, prepare_all
from tests.data.sources.plain_rows import messages, text
from tests.data.sources.reading_back import write_files

BILLS = "No,Scan,Total,Weight,Shop\n7,a.png,1.50,3 kg,Mart\n8,b.png,<box>[[0 0 9 9]]</box> cafÃ©,1 kg,Deli\n"
SETTINGS = {
    "columns": {"image": "Scan", "answer": "Total", "id": "No"},
    "ignore_fields": ["weight"],
    "prompt": "Total?",
    "box_units": "pixels",
}


@pytest.fixture
def bills(tmp_path):
    folder = write_files(tmp_path / "bills", {"bills.csv": BILLS, "scans/a.png": None, "scans/b.png": None})
    return {"annotation": str(folder), "root": str(folder / "scans"), **SETTINGS}


def trained_on(folder, sources):
    return contents(prepare_all(folder, sources)[1])


def test_shards_and_curated_rows_train_as_the_spreadsheet_does(tmp_path, bills):
    expected = trained_on(tmp_path, {"s": bills})
    write_shards(load_sources({"s": bills}), tmp_path / "shards", 10, tmp_path / "cache")
    output = curated(tmp_path, {"s": bills}, [{"step": "length"}])
    assert trained_on(tmp_path, str(tmp_path / "shards")) == trained_on(tmp_path, str(output)) == expected
    first = read_lines(output / "kept" / "s.jsonl")[0]
    assert (first["id"], first["Shop"], first["ignored_fields"]) == ("7", "Mart", {"Weight": "3 kg"})


def test_a_rewrite_keeps_tools_and_the_part_that_is_not_learned(tmp_path):
    def chat(word):
        return messages("?", [text("A draft.", weight=0), text(f" The {word} is open.")], tools=[{"name": "hours"}])

    output = curated(
        tmp_path, [chat("cafÃ©")], [{"step": "tests.curate.user_steps:Replace", "old": "cafÃ©", "new": "café"}]
    )
    mended = {"s": write_source(tmp_path / "mended.jsonl", [chat("café")])}
    assert trained_on(tmp_path, str(output)) == trained_on(tmp_path, mended)


def test_eval_takes_a_spreadsheet_and_a_folders_held_out_split(tmp_path, bills):
    options = {"max_new_tokens": 1, "cache_dir": tmp_path / "cache"}
    first, _ = api.evaluate(REFERENCE / "model", {"s": bills}, **options).predictions
    assert (first.id, first.row, first.question, first.expected) == ("7", 2, "<image>\nTotal?", ["1.50"])
    splits = write_files(
        tmp_path / "set", {f"{split}.csv": f"question,answer\n?,{split}\n" for split in ("train", "test")}
    )
    (only,) = api.evaluate(REFERENCE / "model", splits, **options).predictions
    assert only.expected == ["test"]
