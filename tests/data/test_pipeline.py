"""From files to packs: index, fitting, plan and loader together."""

import json
import pickle
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from PIL import Image

from internvl_train.config import load_stages
from internvl_train.data import index, plan
from internvl_train.data.loader import PackReader, load_packs
from internvl_train.data.plan import Plan, write_plan
from internvl_train.errors import UserError
from internvl_train.model.blueprint import describe
from internvl_train.train.planning import chat_format, measure_sources, tile_shape
from tests.builders import EXPECTED, REFERENCE, REFERENCE_SOURCE, row, write_config, write_source


def prepare(folder, source, *overrides):
    config = load_stages(write_config(folder, {"s": source}), overrides)[0].config
    blueprint = describe(config.model)
    sources = measure_sources(config, blueprint)
    plan_folder = Path(tempfile.mkdtemp(dir=folder))
    write_plan(plan_folder, sources, config)
    return sources[0], PackReader(Plan(plan_folder), config, chat_format(blueprint), tile_shape(blueprint))


def unpack(pack):
    """Each sample's ids and labels, in upstream's form."""
    tensors = pack.tensors
    labels = torch.full_like(tensors["input_ids"], -100)
    labels[tensors["predicting_positions"] + 1] = tensors["targets"]
    pairs = zip(tensors["input_ids"].split(pack.lengths), labels.split(pack.lengths), strict=True)
    return [(ids.tolist(), labels.tolist()) for ids, labels in pairs]


def assert_upstreams(reader):
    pack = reader[1, 0]
    assert sorted(unpack(pack)) == sorted((sample["input_ids"], sample["labels"]) for sample in EXPECTED["samples"])
    assert pack.tensors["position_ids"].tolist() == [at for length in pack.lengths for at in range(length)]
    assert pack.tensors["tiles"].dtype == torch.uint8
    assert len(pack.tensors["tiles"]) == sum(sample["tiles"] for sample in EXPECTED["samples"][:4])


def test_token_ids_and_labels_are_upstreams(tmp_path):
    assert_upstreams(prepare(tmp_path, REFERENCE_SOURCE)[1])


def test_a_file_as_people_save_it_gives_the_same_samples(tmp_path):
    folder = tmp_path / "我的 data"
    shutil.copytree(REFERENCE / "images", folder)
    text = (REFERENCE / "samples.jsonl").read_text().strip().replace('"human"', '"Human"').replace("\n", "\r\n\r\n")
    (folder / "rows.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert_upstreams(prepare(tmp_path, {"root": str(folder), "annotation": str(folder / "rows.jsonl")})[1])


@pytest.mark.parametrize(("average", "totals"), [("square", [2, 10]), ("token", [4, 100]), ("sample", [1, 1])])
def test_answers_of_4_and_100_tokens(tmp_path, average, totals):
    source = write_source(tmp_path / "rows.jsonl", [row("?", "x" * 3), row("?", "x" * 99)])
    pack = prepare(tmp_path, source, f"train.loss_average={average}")[1][1, 0]
    counts = [4, 100] if pack.lengths[0] < pack.lengths[1] else [100, 4]
    assert sorted(part.sum().item() for part in pack.tensors["weights"].split(counts)) == pytest.approx(totals)
    assert pack.weight == pytest.approx(sum(totals))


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
    fitted, reader = prepare(tmp_path, source, f"data.{limit}", "model.system_prompt=")
    pack = reader[1, 0]
    ((ids, labels),) = unpack(pack)
    assert (fitted.shrunk, fitted.cut) == (shrunk, cut)
    assert len(ids) == pack.tokens <= reader.config.data.pack_tokens
    assert len(pack.tensors["tiles"]) * 4 == len(pack.tensors["image_positions"]) == tiles * 4
    assert labels.count(reader.chat.turn_end_id) == answers


def test_a_sources_tile_limit_wins(tmp_path):
    assert prepare(tmp_path, REFERENCE_SOURCE | {"max_dynamic_patch": 1})[1][1, 0].tiles == 5


def test_bad_rows_are_listed_with_their_line_numbers(tmp_path):
    (tmp_path / "empty.png").touch()
    good = row("?", "yes", image=str(REFERENCE / "images" / "a.png"))
    rows = [good, "", "{broken", row("?", "x", image="gone.png"), row("?", "x", image="empty.png"), row("?", "x" * 999)]
    fitted, reader = prepare(tmp_path, write_source(tmp_path / "rows.jsonl", rows, tmp_path), "data.pack_tokens=500")
    reasons = {3: "not valid JSON", 4: "gone.png", 5: "empty.png is empty", 6: "raise data.pack_tokens"}
    assert [skip.row for skip in fitted.skipped] == list(reasons)
    assert all(reasons[skip.row] in skip.reason for skip in fitted.skipped)
    assert reader.plan.entries["row"].tolist() == [1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([row("?", "x", image="a.png")] * 50, r"(?s)row 1: no image at .*wrong/a.png.*`root`"),
        ([row("?", "x", image="a.png"), row("?", "x")], "none of its images was found"),
        ([row("?", "x")] * 500 + ["{"] * 11, "over 1%"),
        ([row("?")], "none of its rows is usable"),
        ([], "has no rows"),
        ([json.dumps([row("?", "x")])], "a JSON array"),
    ],
)
def test_an_unusable_source_stops_before_training(tmp_path, rows, message):
    with pytest.raises(UserError, match=message):
        prepare(tmp_path, write_source(tmp_path / "rows.jsonl", rows, tmp_path / "wrong"))


def test_the_index_is_reused_until_rows_images_or_chat_format_change(tmp_path, monkeypatch):
    builds = []
    build = index._build
    monkeypatch.setattr(index, "_build", lambda *arguments: builds.append(1) or build(*arguments))
    Image.new("RGB", (56, 56)).save(tmp_path / "a.png")
    rows = [row("?", "yes", image="a.png"), row("?", "yes", image="late.png")]

    def totals(*overrides):
        entries = prepare(tmp_path, write_source(tmp_path / "rows.jsonl", rows, tmp_path), *overrides)[0].entries
        return len(builds), entries["tiles"].sum(), entries["supervised"].sum()

    assert totals() == totals("seed=3", "data.pack_tokens=999", "data.max_tiles=2", "model.tile_size=112") == (1, 1, 4)
    Image.new("RGB", (112, 56)).save(tmp_path / "a.png")
    assert totals() == (2, 3, 4)
    Image.new("RGB", (56, 56)).save(tmp_path / "late.png")
    assert totals() == (3, 4, 8)
    rows[0] = row("y?", "es", image="a.png")
    assert totals() == (4, 4, 7)
    assert totals("model.system_prompt=Other")[0] == 5


def test_an_image_that_changes_after_planning_is_skipped(tmp_path):
    Image.new("RGB", (56, 56)).save(tmp_path / "a.png")
    _, reader = prepare(tmp_path, write_source(tmp_path / "rows.jsonl", [row("?", "x", image="a.png")], tmp_path))
    Image.new("RGB", (112, 56)).save(tmp_path / "a.png")
    pack = reader[1, 0]
    assert (pack.samples, pack.weight, len(pack.tensors["targets"])) == (0, 0, 0)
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
    monkeypatch.setattr(plan, "SAMPLES_PER_SEGMENT", 6)
    source = write_source(tmp_path / "rows.jsonl", [row("?", "x", image="b.png")] * 10)
    planned = prepare(tmp_path, source, "data.pack_tiles=2", "train.packs_per_step=2", f"train.{length}")[1].plan
    assert [len(planned.step_entries(step + 1)) for step in range(planned.steps)] == samples_by_step
    first_epoch = planned.entries["row"][:10].tolist()
    assert len(set(first_epoch)) == len(first_epoch)
    assert planned.entries["row"][10:20].tolist() != first_epoch


def test_workers_ranks_and_the_starting_step_only_decide_who_loads_a_pack(tmp_path):
    def contents(packs):
        return sorted((p.seed, unpack(p), p.tensors["tiles"].numpy().tobytes()) for p in packs if p.samples)

    def load(reader, first_step=1, world_size=1):
        return contents(
            p for rank in range(world_size) for p in load_packs(reader, first_step, rank, world_size, False)
        )

    source = REFERENCE_SOURCE | {"data_augment": True, "repeat_time": 2}
    settings = ("data.pack_tokens=260", "train.packs_per_step=2")
    _, reader = prepare(tmp_path, source, *settings)
    alone = load(reader)
    assert len({seed for seed, *_ in alone}) == reader.plan.packs > 4
    assert load(prepare(tmp_path, source, *settings, "data.workers=2")[1]) == alone
    assert load(pickle.loads(pickle.dumps(reader)), world_size=3) == alone
    assert sorted(load(reader, first_step=2) + contents([reader[1, 0], reader[1, 1]])) == alone
    assert load(prepare(tmp_path, source | {"data_augment": False}, *settings)[1]) != alone
