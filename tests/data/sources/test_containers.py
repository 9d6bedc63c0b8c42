"""The same samples give the same token ids and pixels, however they are stored."""

import math
import random
import re
import shutil
import tarfile
import zipfile
from datetime import datetime
from io import BytesIO

import pytest

from internvl_train.data.loader.workers import PackWorkers
from internvl_train.data.sources.containers import json_array, jsonl, parquet, tar
from internvl_train.errors import UserError
from internvl_train.io import remote, storage
from tests.builders import REFERENCE_ROWS, REFERENCE_SOURCE, row, write_source
from tests.data.preparing import assert_upstreams, contents, orders_of, prepare
from tests.data.sources.row_writers import (
    CONTAINERS,
    IMAGES,
    SHAPES,
    as_internvl,
    as_swift,
    in_compressed_tar,
    in_gzip,
    in_json_array,
    in_jsonl,
    in_jsonl_from_windows,
    in_parquet,
    in_tars,
)
from tests.data.writers import serving, write_parquet, write_tar


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """Return the token ids, labels and pixels of the reference rows."""
    _, reader = prepare(tmp_path_factory.mktemp("expected"), REFERENCE_SOURCE)
    assert_upstreams(reader)
    return contents(reader)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(IMAGES, tmp_path / "我的 data")


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_format_in_every_container(tmp_path, folder, expected, shape, container):
    name = container(folder, list(map(shape, REFERENCE_ROWS)))
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert contents(prepare(tmp_path, {"annotation": f"{folder}/{name}"})[1]) == expected
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_formats_may_change_from_row_to_row_and_containers_from_file_to_file(tmp_path, folder, expected):
    rows = [shape(record) for shape, record in zip(SHAPES, REFERENCE_ROWS, strict=True)]
    names = [in_json_array(folder, rows[:2]), in_compressed_tar(folder, rows[2:3]), in_jsonl(folder, rows[3:])]
    assert contents(prepare(tmp_path, {"annotation": [f"{folder}/{name}" for name in names]})[1]) == expected


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("container", [in_jsonl, in_json_array, in_gzip, in_parquet, in_tars])
@pytest.mark.slow
def test_every_container_over_http(tmp_path, folder, expected, container, has_ranges):
    name = container(folder, list(map(as_internvl, REFERENCE_ROWS))).replace("*", "{2,10}")
    with serving(tmp_path, has_ranges) as server:
        _, reader = prepare(tmp_path, {"annotation": f"{server.url}/{folder.name}/{name}"}, "data.workers=1")
        assert contents(reader) == expected
        assert [pack.samples for (pack,) in PackWorkers(reader, orders_of(reader, [1]), False)] == [5]


def test_a_zip_and_a_file_url(tmp_path, folder, expected):
    in_jsonl(folder, REFERENCE_ROWS)
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in folder.iterdir():
            archive.write(path, f"set/{path.name}")
    for annotation in (f"zip://set/*.jsonl::{tmp_path}/all.zip", f"file://{folder}/rows.jsonl"):
        assert contents(prepare(tmp_path, {"annotation": annotation})[1]) == expected


def test_a_tar_is_read_by_range_and_not_cached(tmp_path, folder):
    image = (IMAGES / "a.png").read_bytes()
    write_tar(
        folder / "0.tar",
        {f"{n}.{kind}": image if kind == "png" else b"x" for n in range(60) for kind in ("png", "txt")},
    )
    with serving(folder) as server:
        _, reader = prepare(tmp_path, {"annotation": f"{server.url}/0.tar"}, "data.pack_tiles=7")
        server.sent.clear()
        assert reader[1, 0][0].samples == len(server.sent) == 1
    assert server.sent[0] < len(image) + 3000
    assert sum(path.stat().st_size for path in (tmp_path / "cache").rglob("*") if path.is_file()) < 30_000


def test_a_failing_store_is_retried_and_then_stops_the_run_without_costing_rows(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(remote, "RETRY_SECONDS", (0, 0))
    rows = write_source(tmp_path / "rows.jsonl", [*REFERENCE_ROWS, row("?", "x", image="gone #1.png")])
    with serving(folder) as server:
        source = rows | {"root": server.url.replace("//", "//me:secret@")}
        server.failures = 1000
        with pytest.raises(UserError, match="same command again") as refusal:
            prepare(tmp_path, source)
        server.failures = 2
        entries, reader = prepare(tmp_path, source, "data.workers=1")
        assert [skip.reason for skip in entries.skipped()] == [f"no image at {server.url}/gone%20%231.png"]
        server.failures = 1000
        with pytest.raises(UserError, match=r"^http://127\S+png: cannot be read"):
            list(PackWorkers(reader, orders_of(reader, [1]), False))
    assert "secret" not in str(refusal.value)


def test_the_cost_of_a_spill_comes_first(tmp_path, folder, capsys, monkeypatch):
    source = {"annotation": f"{folder}/{in_parquet(folder, list(map(as_internvl, REFERENCE_ROWS)))}"}
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"about .* MB .* larger disk"):
        usage = shutil.disk_usage(tmp_path)._replace(free=1000)
        patch.setattr(shutil, "disk_usage", lambda path: usage)
        prepare(tmp_path, source)
    assert not list(tmp_path.rglob("*.arrow"))
    prepare(tmp_path, source)
    assert "Parquet cannot be read row by row" in capsys.readouterr().out
    prepare(tmp_path, source, "model.system_prompt=Another")
    assert "Parquet" not in capsys.readouterr().out


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("container", [in_jsonl_from_windows, in_json_array, in_parquet, in_tars])
def test_spans_of_any_size_give_the_same_rows_and_fingerprint(tmp_path, folder, monkeypatch, container, seed):
    draws = random.Random(seed)
    texts = ["".join(draws.choices('a条"\\[]{},\n', k=draws.randint(1, 60))) for _ in range(30)]
    rows = [row("?", text, image=[]) if number != 17 else row("?", image=[]) for number, text in enumerate(texts)]
    source = {"annotation": f"{folder}/{container(folder, rows)}"}

    def indexed(name):
        index = prepare(tmp_path / name, source)[0].index
        assert [index.read(row).turns[-1].text for row in index.samples["row"]] == texts[:17] + texts[18:]
        return index.fingerprint, index.samples["row"].tolist(), list(index.skipped())

    whole = indexed("whole")
    span_size = draws.randint(20, 300)
    for module in (jsonl, json_array, parquet):
        monkeypatch.setattr(module, "span_bytes", lambda size: span_size)
    monkeypatch.setattr(json_array, "_BLOCK_BYTES", 16)
    monkeypatch.setattr(parquet, "ROWS_PER_PART", draws.randint(1, 9))
    monkeypatch.setattr(tar, "SPLIT_FROM_BYTES", 0)
    assert indexed("split") == whole
    assert len(list((tmp_path / "split").rglob("*.npz"))) > len(list((tmp_path / "whole").rglob("*.npz")))


def test_a_bad_row_is_named_by_its_own_file(tmp_path, folder):
    for name in "ab":
        write_source(folder / f"{name}.jsonl", [row("?", "x"), "", "{" if name == "b" else row("?", "y")])
    (skip,) = prepare(tmp_path, {"annotation": f"{folder}/{{a,b}}.jsonl"})[0].skipped()
    assert (skip.file, skip.row) == (f"{folder}/b.jsonl", 3)


def test_a_row_over_the_size_limit_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_JSON_BYTES", 400)
    monkeypatch.setattr(jsonl, "span_bytes", lambda size: 100)
    entries, reader = prepare(
        tmp_path, write_source(tmp_path / "a", [row("?", "x"), row("?", "x" * 2000), row("?", "y")])
    )
    assert [(skip.row, skip.reason[:15]) for skip in entries.skipped()] == [(2, "the row is over")]
    assert sorted(reader.plan.entries["row"]) == [1, 3]


def without_end_mark(tar_content):
    blocks = math.ceil(len(tar_content.rstrip(b"\0")) / tarfile.BLOCKSIZE)
    return tar_content[: blocks * tarfile.BLOCKSIZE]


@pytest.mark.parametrize(
    ("container", "damage", "message"),
    [
        (in_json_array, lambda content: content[:-30], "row 5, from byte .* is cut short"),
        (in_json_array, lambda content: content.replace(b"},\r\n  {", b"}{", 1), "row 1, .*no `,`"),
        (in_json_array, lambda content: content + b"[]", "more follows the array"),
        (in_jsonl, lambda content: content.decode().encode("utf-16"), "not JSONL or a JSON array in UTF-8"),
        (in_jsonl, lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (in_gzip, lambda content: content[:-30], "cannot be unpacked"),
        (in_parquet, lambda content: content[:-30], "cut short or damaged"),
        (in_tars, lambda content: content[:3000], "cut short or damaged"),
        (in_tars, without_end_mark, "cut short"),
        (in_tars, lambda content: content + content, "joining tars"),
        (in_tars, lambda content: content[:3000] + bytes(len(content) - 3000), "cut short or damaged"),
        (in_tars, lambda content: b"", "cut short or damaged"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, container, damage, message):
    folder = tmp_path / "data"
    folder.mkdir()
    source = {
        "annotation": f"{folder}/{container(folder, list(map(as_internvl, REFERENCE_ROWS)))}",
        "root": str(IMAGES),
    }
    last_file = max(folder.iterdir())
    last_file.write_bytes(damage(last_file.read_bytes()))
    with pytest.raises(UserError, match=f"{last_file.name}: .*{message}"):
        prepare(tmp_path, source)


def test_a_missing_shard_is_refused_by_name(tmp_path, folder):
    in_tars(folder, REFERENCE_ROWS[4:] * 3)
    with pytest.raises(UserError, match=r"no file at .*11\.tar"):
        prepare(tmp_path, {"annotation": f"{folder}/{{09..11}}.tar"})


def test_no_row_of_a_tar_vanishes(tmp_path):
    image = (IMAGES / "a.png").read_bytes()
    keys = ["same", "same", "__8Qx3kLm0A", "./set/last"]
    with tarfile.open(tmp_path / "0.tar", "w") as archive:
        for number, key in enumerate(keys):
            for kind, content in {"png": image, "txt": b"%d" % number}.items():
                header = tarfile.TarInfo(f"{key}.{kind}")
                header.size = len(content)
                archive.addfile(header, BytesIO(content))
        link = tarfile.TarInfo("linked.png")
        link.type = tarfile.LNKTYPE
        link.linkname = "same.png"
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("__meta__/about.txt"))
    index = prepare(tmp_path, {"annotation": str(tmp_path / "0.tar")})[0].index
    assert [index.read(number).turns[-1].text for number in index.samples["row"]] == ["0", "1", "2", "3"]
    assert [(skip.row, "--hard-dereference" in skip.reason) for skip in index.skipped()] == [(5, True)]


def test_a_time_inside_a_parquet_turn_is_harmless(tmp_path, expected):
    rows = [as_swift(record) for record in REFERENCE_ROWS]
    for fields in rows:
        for turn in fields["messages"]:
            turn["at"] = datetime(2020, 1, 1)
    source = {"annotation": write_parquet(tmp_path / "0.parquet", rows), "root": str(IMAGES)}
    assert contents(prepare(tmp_path, source)[1]) == expected


def test_the_stated_cost_counts_an_image_for_each_row_that_repeats_it(tmp_path, capsys):
    rows = [{"jpg": (IMAGES / "a.png").read_bytes() + bytes(10_000), "caption": "x"}] * 300
    prepare(tmp_path, {"annotation": write_parquet(tmp_path / "0.parquet", rows)})
    stated = float(re.search(r"about (\S+) MB", capsys.readouterr().out)[1])
    assert stated == pytest.approx(sum(path.stat().st_size for path in tmp_path.rglob("*.arrow")) / 1e6, rel=0.1)


def test_a_remote_file_without_a_version_is_known_by_its_bytes(tmp_path, folder, monkeypatch):
    monkeypatch.setattr(storage, "_VERSION_KEYS", ())
    with serving(folder) as server:
        for answer in ("one", "two"):
            in_gzip(folder, [row("?", answer)])
            entries, _ = prepare(tmp_path, {"annotation": f"{server.url}/rows.jsonl.gz"})
            assert entries.index.read(1).turns[-1].text == answer


def test_an_empty_remote_image_is_a_bad_row(tmp_path, folder):
    (folder / "empty.png").touch()
    in_jsonl(folder, [*REFERENCE_ROWS, row("?", "x", image="empty.png")])
    with serving(folder) as server:
        (skip,) = prepare(tmp_path, {"annotation": f"{server.url}/rows.jsonl"})[0].skipped()
    assert "empty.png is empty" in skip.reason
