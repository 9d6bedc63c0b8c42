"""The loader gives the rows and pictures that were planned, or says that it cannot."""

import csv
import os
import struct
import zlib
from io import BytesIO

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from internvl_train.data.index import media_changes
from internvl_train.data.media.checksums import read_with_checksum
from internvl_train.data.media.files import MediaFile
from internvl_train.errors import UserError
from tests.builders import row, write_source
from tests.curate.curating import photo, saved
from tests.data.preparing import contents, prepare
from tests.data.sources.row_writers import CONTAINERS
from tests.data.writers import serving, write_video


def in_arrow(folder, rows):
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(folder / "rows.arrow", table.schema) as writer:
        writer.write_table(table)
    return "rows.arrow"


def in_csv(folder, rows):
    with (folder / "rows.csv").open("w", newline="") as file:
        texts = ([turn["value"] for turn in fields["conversations"]] for fields in rows)
        csv.writer(file).writerows([["question", "answer"], *texts])
    return "rows.csv"


@pytest.mark.parametrize("container", [*CONTAINERS, in_arrow, in_csv])
def test_an_edit_stops_the_loader_and_a_new_time_does_not(tmp_path, container):
    def write(word):
        return container(tmp_path, [row("?", f"{word} {number}", image=[]) for number in range(5)])

    _, reader = prepare(tmp_path, {"annotation": f"{tmp_path}/{write('red')}"})
    expected = contents(reader)
    for file in reader.indexes["s"].files:
        os.utime(file.url, (1, 1))
    assert contents(reader) == expected
    write("tan")
    with pytest.raises(UserError, match=rf"^{tmp_path}/[^/]+: has changed"):
        reader[1, 0]


def skipped_rows(reader):
    return [skip.row for skip in reader[1, 0][0].skipped]


def test_a_lone_replaced_file_is_skipped_and_a_new_run_trains_on_it(tmp_path):
    (tmp_path / "frames").mkdir()
    for number in range(20):
        photo(number).save(tmp_path / "frames" / f"{number}.png")
    write_video(tmp_path / "a.mp4", 10)
    rows = [row("?", "x", image=f"frames/{number}.png") for number in range(20)]
    rows += [row("<video>", "x") | {"video": name} for name in ("frames", "a.mp4")]
    source = write_source(tmp_path / "rows.jsonl", rows, tmp_path)
    settings = ("data.pack_tiles=999", "train.packs_per_step=1")
    _, reader = prepare(tmp_path, source, *settings)
    photo(99).save(tmp_path / "frames" / "3.png")
    write_video(tmp_path / "a.mp4", 10, keyframes=2)
    assert sorted(skipped_rows(reader)) == [4, 21, 22]
    assert skipped_rows(prepare(tmp_path, source, *settings)[1]) == []


def test_a_replaced_remote_image_is_skipped_only_until_the_next_start(tmp_path, monkeypatch):
    monkeypatch.setattr(media_changes, "KEPT_ROWS_TO_READ", 1)
    rows = [row("?", "x", image=saved(tmp_path, f"{number}.png", photo(number))) for number in range(2)]
    with serving(tmp_path) as server:
        source = write_source(tmp_path / "rows.jsonl", rows, server.url)
        prepare(tmp_path, source)
        photo(9).save(tmp_path / "1.png")
        assert [skipped_rows(prepare(tmp_path, source)[1]) for _ in range(2)] == [[2], []]


def test_a_passing_404_is_not_remembered(tmp_path):
    for number in range(2):
        photo(number).save(tmp_path / f"{number}.png")
    with serving(tmp_path) as server:
        rows = [row("?", "x", image=f"{number}.png") for number in range(2)]
        source = write_source(tmp_path / "rows.jsonl", rows, server.url)
        (tmp_path / "1.png").rename(tmp_path / "away")
        assert prepare(tmp_path, source)[0].counts["entries"] == 1
        (tmp_path / "away").rename(tmp_path / "1.png")
        assert prepare(tmp_path, source)[0].counts["entries"] == 2


@pytest.mark.parametrize("size", [(40, 40), (180, 180), (700, 700)])
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "BMP", "TIFF", "WEBP"])
def test_a_checksum_sees_a_small_edit_and_is_the_same_however_the_file_is_read(tmp_path, kind, size):
    pixels = np.random.default_rng(0).integers(256, size=(*size, 3), dtype=np.uint8)
    checksums = []
    with serving(tmp_path) as server:
        for _ in range(2):
            file = BytesIO()
            Image.fromarray(pixels).save(file, kind)
            (tmp_path / "a").write_bytes(file.getvalue())
            names = (f"{tmp_path}/a", f"{server.url}/a")
            checksums += {read_with_checksum(MediaFile(name), whole)[1] for name in names for whole in (True, False)}
            pixels[size[0] // 2 :][:4, :4] = 0
    assert len(checksums) == len(set(checksums)) == 2


def test_the_checksum_that_runs_store(tmp_path, monkeypatch):
    content = np.random.default_rng(0).bytes(200_000)
    (tmp_path / "a").write_bytes(content)
    expected = zlib.crc32(struct.pack("<Q", 200_000) + content[:32768] + content[-32768:])
    assert read_with_checksum(MediaFile(f"{tmp_path}/a"), whole=False)[1] == expected
    monkeypatch.setattr("internvl_train.data.media.checksums.size_of", lambda url: 0)  # As some servers say.
    assert read_with_checksum(MediaFile(f"{tmp_path}/a"), whole=False)[1] == expected
