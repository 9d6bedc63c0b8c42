"""A damaged cache is built again, and the `cache` command prunes it."""

import os
import shutil

import pytest

from internvl_train.data.sources import listing
from internvl_train.errors import UserError
from tests.builders import REFERENCE, REFERENCE_ROWS, row, snapshot
from tests.data.loader.test_changed_data import in_csv
from tests.data.preparing import contents, prepare
from tests.data.sources.row_writers import as_internvl, in_gzip, in_jsonl, in_parquet
from tests.launching import command

TEXT_ROWS = [row("?", f"red {number}", image=[]) for number in range(5)]


def flip_a_bit(path):
    """As a failing disk does it, the file keeps its time."""
    status = path.stat()
    content = bytearray(path.read_bytes())
    content[min(8, len(content) - 1)] ^= 16
    path.write_bytes(content)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.slow
@pytest.mark.parametrize("container", [in_jsonl, in_gzip, in_parquet, in_csv])
def test_damage_to_any_file_changes_nothing(tmp_path, container):
    rows = [*map(as_internvl, REFERENCE_ROWS), row("?", image=[])] if container is in_jsonl else TEXT_ROWS
    source = {"annotation": f"{tmp_path}/{container(tmp_path, rows)}", "root": str(REFERENCE / "images")}

    def outcome():
        table, reader = prepare(tmp_path, source)
        return contents(reader), list(table.skipped()), table.counts, table.index.fingerprint

    expected = outcome()
    clean = shutil.copytree(tmp_path / "cache", tmp_path / "clean")
    paths = [path for path, content in snapshot(tmp_path / "cache").items() if content]
    assert len(paths) >= 10
    for path in paths:
        for damage in (flip_a_bit, halve, os.unlink):
            shutil.rmtree(tmp_path / "cache")
            shutil.copytree(clean, tmp_path / "cache")
            damage(path)
            assert outcome() == expected, (path, damage)


def test_damage_that_a_large_copy_hides_stops_the_loader_once(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "READ_WHOLE_BYTES", 0)
    source = {"annotation": f"{tmp_path}/{in_gzip(tmp_path, TEXT_ROWS)}"}
    expected = contents(prepare(tmp_path, source)[1])
    flip_a_bit(*tmp_path.glob("cache/files/*/copy"))
    with pytest.raises(UserError, match="what the cache holds of it is damaged"):
        contents(prepare(tmp_path, source)[1])
    assert contents(prepare(tmp_path, source)[1]) == expected


def test_pruning_takes_what_is_ours_and_unused(tmp_path):
    cache = tmp_path / "cache"
    used, unused = ({"annotation": f"{tmp_path}/{write(tmp_path, TEXT_ROWS)}"} for write in (in_gzip, in_jsonl))
    for source in (used, unused):
        prepare(tmp_path, source)
    others = [cache / "mine.txt", cache / "files" / ("0" * 32) / "a", cache / "replies" / "abc" / f"{'0' * 29}.json"]
    for path in others:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes(300_000))
    for path in cache.rglob("*"):
        os.utime(path, (1, 1))
    index = prepare(tmp_path, used)[0].index

    before = snapshot(cache)
    assert f"{cache}: 0.3 MB" in command("cache", "--cache-dir", cache)
    assert snapshot(cache) == before
    assert "Removed 2 items" in command("cache", "--cache-dir", cache, "--prune")
    assert index.folder.exists()
    assert index.files[0].folder.exists()
    command("cache", "--cache-dir", cache, "--prune", "--days", 0)
    assert set(snapshot(cache)) == set(others)
    command("cache", "--cache-dir", cache, "--prune", "--replies")
    assert set(snapshot(cache)) == set(others[:2])
