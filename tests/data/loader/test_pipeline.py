"""Tests the way from files to packs: index, pack limits, plan and loader together."""

import pickle

import pytest
from PIL import Image

from internvl_train.data.loader.workers import PackWorkers
from internvl_train.data.plan import planner
from internvl_train.data.plan.loss_weights import total_weight
from internvl_train.errors import UserError
from tests.builders import REFERENCE, REFERENCE_SOURCE, row, write_source
from tests.data.preparing import assert_upstreams, orders_of, prepare, unpack


def test_token_ids_and_labels_are_upstreams(tmp_path):
    _, reader = prepare(tmp_path, REFERENCE_SOURCE)
    assert_upstreams(reader)


@pytest.mark.parametrize(("average", "totals"), [("square", [2, 10]), ("token", [4, 100]), ("sample", [1, 1])])
def test_answers_of_4_and_100_tokens(tmp_path, average, totals):
    source = write_source(tmp_path / "rows.jsonl", [row("?", "x" * 3), row("?", "x" * 99)])
    _, reader = prepare(tmp_path, source, f"train.loss_average={average}")
    (pack,) = reader[1, 0]
    counts = [4, 100] if pack.lengths[0] < pack.lengths[1] else [100, 4]
    assert sorted(part.sum().item() for part in pack.weights.split(counts)) == pytest.approx(totals)
    assert total_weight(pack.entries, average) == pytest.approx(sum(totals))


@pytest.mark.parametrize(
    ("limit", "tiles", "answers", "shrunk", "cut"),
    [
        ("pack_tokens=200", 7, 2, 0, 0),
        ("pack_tiles=5", 5, 2, 1, 0),
        ("pack_tokens=118", 1, 2, 1, 0),
        ("pack_tokens=100", 7, 1, 0, 1),
        ("pack_tokens=45", 3, 1, 1, 1),
    ],
)
def test_a_long_sample_loses_tiles_first_and_then_whole_turns(tmp_path, limit, tiles, answers, shrunk, cut):
    Image.new("RGB", (300, 200)).save(tmp_path / "a.png")
    source = write_source(tmp_path / "rows.jsonl", [row("<image>", "yes", "more?", "x" * 60, image="a.png")], tmp_path)
    table, reader = prepare(tmp_path, source, f"data.{limit}", "model.system_prompt=")
    pack = reader[1, 0][0]
    ((ids, labels),) = unpack(pack)
    assert (table.counts["shrunk"], table.counts["cut"]) == (shrunk, cut)
    assert len(ids) == pack.size.tokens <= reader.config.data.pack_tokens
    assert len(pack.tiles) * 4 == len(pack.image_positions) == tiles * 4
    assert labels.count(reader.chat.turn_end_id) == answers


def test_a_sources_tile_limit_wins(tmp_path):
    _, reader = prepare(tmp_path, REFERENCE_SOURCE | {"max_dynamic_patch": 1})
    pack = reader[1, 0][0]
    assert pack.size.tiles == 5


def test_bad_rows_are_listed_with_their_line_numbers(tmp_path):
    (tmp_path / "empty.png").touch()
    good = row("?", "yes", image=str(REFERENCE / "images" / "a.png"))
    rows = [good, "", "{broken", row("?", "x", image="gone.png"), row("?", "x", image="empty.png"), row("?", "x" * 999)]
    table, reader = prepare(tmp_path, write_source(tmp_path / "rows.jsonl", rows, tmp_path), "data.pack_tokens=500")
    reasons = {3: "not valid JSON", 4: "gone.png", 5: "empty.png is empty", 6: "raise data.pack_tokens"}
    assert [skip.row for skip in table.skipped()] == list(reasons)
    assert all(reasons[skip.row] in skip.reason for skip in table.skipped())
    assert reader.plan.entries["row"].tolist() == [1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([row("?", "x", image="a.png")] * 50, r"(?s)row 1: no image at .*wrong/a.png.*`root`"),
        ([row("?", "x", image="a.png"), row("?", "x")], "none of its images was found"),
        ([row("?", "x")] * 500 + ["{"] * 11, "over 1%"),
        ([row("?")], "none of its rows is usable"),
        ([], "has no rows"),
        ([{"ask": "?", "reply": "x"}], "(?s)has the keys ask, reply.*data.sources.s.columns="),
        ([{"url": "https://example.com/a.jpg", "caption": "x"}], "Download the images first"),
    ],
)
def test_an_unusable_source_stops_before_training(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        prepare(tmp_path, write_source(tmp_path / "rows.jsonl", rows, tmp_path / "wrong"))


def test_an_image_that_changes_after_planning_is_skipped(tmp_path):
    Image.new("RGB", (56, 56)).save(tmp_path / "a.png")
    _, reader = prepare(tmp_path, write_source(tmp_path / "rows.jsonl", [row("?", "x", image="a.png")], tmp_path))
    Image.new("RGB", (112, 56)).save(tmp_path / "a.png")
    pack = reader[1, 0][0]
    assert (pack.samples, pack.size.tokens, len(pack.targets)) == (0, 0, 0)
    assert "has changed" in pack.skipped[0].reason


@pytest.mark.parametrize(
    ("length", "samples_by_step"),
    [
        ("epochs=1", [4, 4, 2]),
        ("epochs=2", [4, 4, 2, 4, 4, 2]),
        ("epochs=1.5", [4, 4, 2, 4, 1]),
        ("max_steps=2", [4, 4]),
        ("max_steps=4", [4, 4, 2, 4]),
    ],
)
def test_steps_follow_epochs_across_segments(tmp_path, monkeypatch, length, samples_by_step):
    monkeypatch.setattr(planner, "SAMPLES_PER_SEGMENT", 6)
    source = write_source(tmp_path / "rows.jsonl", [row("?", "x", image="b.png")] * 10)
    _, reader = prepare(tmp_path, source, "data.pack_tiles=2", "train.packs_per_step=2", f"train.{length}")
    plan = reader.plan
    assert [len(plan.step_entries(step)) for step in range(1, plan.steps + 1)] == samples_by_step
    first_epoch = plan.entries["row"][:10].tolist()
    assert len(set(first_epoch)) == len(first_epoch)
    assert plan.entries["row"][10:20].tolist() != first_epoch


def test_workers_ranks_and_the_starting_step_only_decide_who_loads_a_pack(tmp_path):
    def contents(packs):
        return sorted((pack.origin.seed, unpack(pack), pack.tiles.numpy().tobytes()) for pack in packs if pack.samples)

    def load(reader, first_step=1, world_size=1):
        steps = range(first_step, reader.plan.steps + 1)
        packs = []
        for rank in range(world_size):
            packs += [
                pack for (pack,) in PackWorkers(reader, orders_of(reader, steps, rank, world_size), pin_memory=False)
            ]
        return contents(packs)

    source = REFERENCE_SOURCE | {"data_augment": True, "repeat_time": 2}
    settings = ("data.pack_tokens=260", "train.packs_per_step=2")
    _, reader = prepare(tmp_path, source, *settings)
    alone = load(reader)
    assert len({seed for seed, *_ in alone}) == reader.plan.packs > 4
    _, with_workers = prepare(tmp_path, source, *settings, "data.workers=2")
    assert load(with_workers) == alone
    assert load(pickle.loads(pickle.dumps(reader)), world_size=3) == alone
    assert sorted(load(reader, first_step=2) + contents([reader[1, 0][0], reader[1, 1][0]])) == alone
    _, unaugmented = prepare(tmp_path, source | {"data_augment": False}, *settings)
    assert load(unaugmented) != alone
