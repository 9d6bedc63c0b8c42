"""Tests when the cached index is reused and when it is rebuilt, and how workers and ranks share the work."""

import errno
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from internvl_train.data.index import indexing, measuring
from internvl_train.data.sources import listing
from internvl_train.data.sources.containers import jsonl
from internvl_train.data.sources.rows import formats
from internvl_train.errors import UserError
from tests.builders import read_metrics, row, run, write_config, write_source
from tests.data.preparing import prepare
from tests.launching import launch


@pytest.fixture
def measured(monkeypatch):
    """Return a list that collects the start of each span that gets measured. Spans have about 5 rows."""
    spans = []

    def measure_span(chat, task):
        spans.append(task.span.start)
        return measuring.measure_span(chat, task)

    monkeypatch.setattr(indexing, "measure_span", measure_span)
    monkeypatch.setattr(jsonl, "span_bytes", lambda size: 500)
    return spans


def numbered_rows(count, image=None):
    return [row("?", str(number), image=image) for number in range(count)]


def index_of(folder, source):
    table, _ = prepare(folder, source)
    return table.index


def test_the_index_is_reused_until_rows_images_or_chat_format_change(tmp_path, measured):
    Image.new("RGB", (56, 56)).save(tmp_path / "a.png")
    rows = [row("?", "yes", image="a.png"), row("?", "yes", image="late.png")]

    def spans_tiles_supervised(*overrides):
        """Plan again. Return the spans measured so far, and the plan's tiles and supervised tokens."""
        plan = prepare(tmp_path, write_source(tmp_path / "rows.jsonl", rows, tmp_path), *overrides)[1].plan
        return len(measured), plan.totals["tiles"][0], plan.totals["supervised"][0]

    unrelated_settings = [
        "seed=3",
        "data.pack_tokens=999",
        "data.max_tiles=2",
        "model.tile_size=112",
        "data.balance=sqrt",
        "data.max_frames=4",
        "data.frame_timestamps=true",
        "data.sources.s.repeat_time=1.2",
    ]
    assert spans_tiles_supervised() == spans_tiles_supervised(*unrelated_settings) == (1, 1, 4)
    Image.new("RGB", (112, 56)).save(tmp_path / "a.png")
    assert spans_tiles_supervised() == (2, 3, 4)
    Image.new("RGB", (56, 56)).save(tmp_path / "late.png")
    assert spans_tiles_supervised() == (3, 4, 8)
    rows[0] = row("y?", "es", image="a.png")
    assert spans_tiles_supervised() == (4, 4, 7)
    assert spans_tiles_supervised("model.system_prompt=Other")[0] == 5
    assert spans_tiles_supervised("data.sources.s.system_prompt=Other")[0] == 6


@pytest.mark.parametrize("read_whole_bytes", [0, 2**20])
def test_an_edit_that_keeps_size_and_time_is_noticed(tmp_path, monkeypatch, read_whole_bytes):
    monkeypatch.setattr(listing, "READ_WHOLE_BYTES", read_whole_bytes)
    path = tmp_path / "rows.jsonl"
    supervised = []
    for texts in (("a", "bc"), ("ab", "c")):
        source = write_source(path, [row(*texts)])
        os.utime(path, (1, 1))
        supervised += prepare(tmp_path, source)[1].plan.totals["supervised"]
    assert supervised == [3, 2]


def test_the_fingerprint_follows_the_rows_and_their_order_and_not_the_place(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "READ_WHOLE_BYTES", 0)
    rows = numbered_rows(3)

    def fingerprint(name, file_rows):
        return index_of(tmp_path, write_source(tmp_path / name, file_rows)).fingerprint

    original = fingerprint("original", rows)
    assert fingerprint("copy", rows) == original
    assert fingerprint("swapped", rows[::-1]) != original
    assert fingerprint("edited", [*rows[:2], row("?", "3")]) != original


def test_only_a_new_shard_is_indexed(tmp_path, measured):
    for number in range(3):
        write_source(tmp_path / f"{number}.jsonl", [row("?", str(number))])
        _, reader = prepare(tmp_path, {"annotation": f"{tmp_path}/*.jsonl"})
        assert len(reader.plan.entries) == len(measured) == number + 1


def test_stopped_half_way_it_goes_on(tmp_path, measured, monkeypatch, capsys):
    source = write_source(tmp_path / "rows.jsonl", numbered_rows(50))
    measure_sample = measuring.measure_sample

    def interrupt(sample, chat):
        if sample.turns[-1].text == "27":
            raise KeyboardInterrupt
        return measure_sample(sample, chat)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(measuring, "measure_sample", interrupt)
        prepare(tmp_path, source)
    stopped_in = measured.pop()
    assert index_of(tmp_path, source).samples["row"].tolist() == list(range(1, 51))
    assert stopped_in > 0
    assert measured == list(range(0, (tmp_path / "rows.jsonl").stat().st_size, 500))
    assert "Indexing goes on" in capsys.readouterr().out


def test_a_wrong_root_stops_early_and_is_not_remembered(tmp_path, measured):
    source = write_source(tmp_path / "rows.jsonl", numbered_rows(500, "a.png"), tmp_path / "mount")
    with pytest.raises(UserError, match=r"(?s)rows.jsonl, row 1: no image at .*mount/a.png.*`root`"):
        prepare(tmp_path, source)
    assert len(measured) < 10
    (tmp_path / "mount").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "mount" / "a.png")
    assert prepare(tmp_path, source)[0].counts == {"entries": 500, "skipped": 0, "shrunk": 0, "cut": 0}


def test_workers_give_the_same_index_and_pass_a_refusal_on(tmp_path, monkeypatch):
    monkeypatch.setattr(jsonl, "span_bytes", lambda size: 500)
    source = write_source(tmp_path / "rows.jsonl", [*numbered_rows(40, "a.png"), "{", *numbered_rows(40)])
    alone = index_of(tmp_path / "alone", source)
    monkeypatch.setattr(indexing, "PARALLEL_FROM_BYTES", 0)
    monkeypatch.setattr(indexing, "available_cores", lambda ranks: 3)
    together = index_of(tmp_path / "together", source)
    assert np.array_equal(alone.samples, together.samples)
    assert np.array_equal(alone.totals, together.totals)
    assert np.array_equal(alone.images, together.images)
    assert list(alone.skipped()) == list(together.skipped())
    with pytest.raises(UserError, match="`root`"):
        prepare(tmp_path / "wrong", source | {"root": "nowhere"})


@pytest.mark.slow
def test_ranks_share_the_indexing(tmp_path):
    for number in range(5):
        write_source(tmp_path / f"{number}.jsonl", numbered_rows(number + 1, "a.png"))
    source = write_source(tmp_path / "0.jsonl", [row("?", "x")]) | {"annotation": f"{tmp_path}/{{0..4}}.jsonl"}
    launch("torchrun", "train", write_config(tmp_path / "ranks", {"s": source}))
    alone = run(write_config(tmp_path / "alone", {"s": source}))
    assert read_metrics(tmp_path / "ranks" / "run") == [pytest.approx(line, rel=1e-5) for line in read_metrics(alone)]


class TwoRanks:
    """Runs the ranks one after the other, and notes what each measures."""

    world_size = 2

    def __init__(self, measured, before_second=lambda: None):
        self.measured = measured
        self.before_second = before_second
        # How many spans each rank measured in the latest call of `on_each`.
        self.shares = []

    def on_main(self, work):
        return work()

    def on_each(self, work):
        first = work(0, 2)
        measured_by_first = len(self.measured)
        self.before_second()
        second = work(1, 2)
        self.shares = [measured_by_first, len(self.measured) - measured_by_first]
        return [first, second]


def test_each_rank_measures_its_own_share(tmp_path, measured):
    _, reader = prepare(tmp_path, write_source(tmp_path / "rows.jsonl", numbered_rows(40)))
    spans = sorted(measured)
    measured.clear()
    distributed = TwoRanks(measured)
    indexing.index_sources(reader.config.data.sources, reader.chat, tmp_path / "shared", distributed)
    assert distributed.shares == [(len(spans) + 1) // 2, len(spans) // 2]
    assert sorted(measured) == spans


def test_a_cache_that_only_one_node_sees_is_refused(tmp_path, measured):
    _, reader = prepare(tmp_path, write_source(tmp_path / "rows.jsonl", numbered_rows(1)))
    distributed = TwoRanks(measured, before_second=lambda: shutil.rmtree(tmp_path / "local"))
    with pytest.raises(UserError, match="not every node sees"):
        indexing.index_sources(reader.config.data.sources, reader.chat, tmp_path / "local", distributed)


def test_images_that_arrive_after_a_refusal_are_found(tmp_path):
    source = write_source(tmp_path / "rows.jsonl", numbered_rows(1000) + numbered_rows(5, "a.png"), tmp_path)
    with pytest.raises(UserError, match="none of its images"):
        prepare(tmp_path, source)
    Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    assert prepare(tmp_path, source)[0].counts["entries"] == 1005


def test_reused_spans_are_checked_when_a_file_is_added(tmp_path):
    for number, width in enumerate((56, 112)):
        Image.new("RGB", (width, 56)).save(tmp_path / "a.png")
        write_source(tmp_path / f"{number}.jsonl", numbered_rows(number + 1, "a.png"))
        assert set(index_of(tmp_path, {"annotation": f"{tmp_path}/*.jsonl"}).images["width"]) == {width}


def test_a_failing_disk_costs_no_row(tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise OSError(errno.ESTALE, "Stale file handle")

    source = write_source(tmp_path / "rows.jsonl", numbered_rows(1, "a.png") + numbered_rows(1))
    with monkeypatch.context() as patch, pytest.raises(UserError, match=r"a\.png: Stale file handle\. Check the disk"):
        patch.setattr(Image, "open", fail)
        prepare(tmp_path, source)
    assert prepare(tmp_path, source)[0].counts["skipped"] == 0


def test_rows_that_were_skipped_are_read_again_once_their_format_is_known(tmp_path, monkeypatch):
    source = write_source(tmp_path / "rows.jsonl", [*numbered_rows(3), {"ask": "?", "reply": "x"}])
    assert len(prepare(tmp_path, source)[0].index.samples) == 3
    new_format = formats.RowFormat(
        name="ask and reply",
        keys=("ask", "reply"),
        matches=lambda row: "ask" in row.values,
        read=lambda row, reader: reader.read_exchange(row.take("ask"), row.take("reply")),
    )
    monkeypatch.setattr(formats, "ROW_FORMATS", (new_format, *formats.ROW_FORMATS))
    assert len(prepare(tmp_path, source, "seed=1", f"output_dir={tmp_path / 'again'}")[0].index.samples) == 4
