"""One run over every kind of source, and what `plan` and `report` say of it."""

import base64
import json
import re
from collections import Counter
from html.parser import HTMLParser
from io import BytesIO

import numpy as np
import pytest
from PIL import Image

from internvl_train.data.loader.reader import PackReader
from internvl_train.errors import UserError
from tests.builders import (
    REFERENCE,
    REFERENCE_SOURCE,
    read_lines,
    row,
    run,
    write_config,
    write_source,
    write_truncated_image,
)
from tests.data.writers import write_parquet, write_tar, write_video
from tests.launching import command

MARKUP = '<script>alert(1)</script><img src=x onerror="alert(2)">{{ 7*7 }} 条纹'
# Each source's answers start with its own letter, so that what the model got can be counted from tokens alone.
LETTERS = {"tar": "T", "parquet": "P", "videos": "V", MARKUP: "X"}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """The config of a finished run, and the samples that each step's packs held."""
    folder, image = tmp_path_factory.mktemp("mixed"), (REFERENCE / "images" / "a.png").read_bytes()
    members = {f"{n}.{kind}": image if kind == "png" else b"T" * (n + 1) for n in range(12) for kind in ("png", "txt")}
    cauldron = [{"images": [{"bytes": image, "path": None}], "texts": [{"user": "?", "assistant": "P"}]}] * 10
    videos = [row("<video>", "V") | {"video": write_video(folder / "a.mp4", 40)}] * 3
    sources = {
        "tar": {"annotation": write_tar(folder / "0.tar", members), "category": "images", "repeat_time": 1.5},
        "parquet": {
            "annotation": write_parquet(folder / "0.parquet", cauldron),
            "category": "images",
            "repeat_time": 0.5,
        },
        "videos": write_source(folder / "videos.jsonl", videos, repeat_time=2),
        MARKUP: write_source(
            folder / "text.jsonl", [row(MARKUP, "X" + MARKUP)] * 8 + [row("?", "x", image=[{MARKUP: 1}])]
        ),
    }
    data = {"pack_tokens": 700, "curriculum": [{"start": 0.6, "weights": {"images": 0.5}}]}
    config = write_config(folder, sources, data=data, train={"packs_per_step": 3})
    seen, load = [], PackReader.__getitem__

    def watch(reader, place):
        (pack,) = load(reader, place)
        bounds = np.cumsum([0, *pack.lengths])
        owners = np.searchsorted(bounds, pack.predicting_positions.numpy(), "right") - 1
        for number, ids in enumerate(pack.input_ids.split(pack.lengths)):
            letter = reader.chat.decode(pack.targets[owners == number][:1].tolist())
            tiles = int((ids == reader.chat.image_context_id).sum()) // 4
            sizes = {
                "samples": 1,
                "tokens": len(ids),
                "tiles": tiles,
                "weight": float(pack.weights[owners == number].sum()),
            }
            seen.append((place[0], letter, sizes))
        return [pack]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PackReader, "__getitem__", watch)
        patch.setattr("torch.cuda.is_available", lambda: False)
        run(config)
    return config, seen


def test_the_realised_mix_is_the_plans(mixed):
    config, seen = mixed
    planned = json.loads(command("plan", config, "--json"))
    realised = {
        name: sum((Counter(sizes) for _, own, sizes in seen if own == letter), Counter())
        for name, letter in LETTERS.items()
    }
    whole = sum(realised.values(), Counter())
    for name, totals in realised.items():
        source = planned["sources"][name]
        assert [source[key] for key in ("samples", "tokens", "tiles")] == [
            totals[key] for key in ("samples", "tokens", "tiles")
        ]
        shares = [totals[key] / whole[key] for key in ("samples", "tokens", "weight")]
        assert [source[key] for key in ("sample_share", "token_share", "loss_share")] == pytest.approx(shares, rel=1e-5)
    assert (
        planned["stages"][0]["categories"]["images"]["samples"]
        == realised["tar"]["samples"] + realised["parquet"]["samples"]
    )
    assert whole["samples"] == 18 + 5 + 6 + 8
    assert sum(line["tokens"] for line in read_lines(config.parent / "run" / "metrics.jsonl")) == planned["tokens"]


def test_a_step_lists_the_samples_that_it_trained_on(mixed):
    config, seen = mixed
    listed = json.loads(command("plan", config, "--step", 2, "--json"))["samples"]
    expected = [(letter, sizes["tokens"]) for step, letter, sizes in seen if step == 2]
    assert [(LETTERS[sample["source"]], sample["tokens"]) for sample in listed] == expected
    assert re.search(rf"{re.escape(listed[0]['file'])} +{listed[0]['row']} ", command("plan", config, "--step", 2))
    with pytest.raises(UserError, match="no step 99"):
        command("plan", config, "--step", 99)


def test_idle_ranks_are_counted_over_the_whole_run(mixed):
    config, _ = mixed
    packs = [line["packs"] for line in read_lines(config.parent / "run" / "metrics.jsonl")]
    idle = sum(count % 2 for count in packs) / sum(count + count % 2 for count in packs)
    assert f"2 ranks have no pack in {idle:.1%}" in command("plan", config, "--world-size", 2)


def test_the_runs_own_config_is_the_same_run(mixed, capsys):
    run(mixed[0].parent / "run" / "config.yaml")
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"data\.sources\.tar\.curriculum"):
        run(mixed[0], "data.curriculum=null")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], {}
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.setdefault(self.elements[-1][0] if self.elements else "", []).append(text)

    def images(self):
        return {attributes["alt"]: attributes["src"] for tag, attributes in self.elements if tag == "img"}


def test_the_report_is_self_contained_and_keeps_text_as_text(mixed):
    command("report", mixed[0])
    page = Page(mixed[0].parent / "run" / "report.html")
    assert f"X{MARKUP}<|im_end|>" in page.texts["mark"]
    assert "script" not in dict(page.elements)
    links = [attributes[key] for _, attributes in page.elements for key in ("src", "href") if key in attributes]
    assert all(link.startswith(("data:image/", "#")) for link in links)
    assert {"Loss by step", "Each source's share of samples by step", "Thumbnail"} <= page.images().keys()

    shown = Image.open(BytesIO(base64.b64decode(page.images()["3 by 2 tiles"].partition(",")[2])))
    original = Image.open(REFERENCE / "images" / "a.png").convert("RGB").resize((168, 112))
    assert np.abs(np.asarray(shown.convert("L"), int) - np.asarray(original.convert("L"))).mean() < 6


def test_a_report_before_the_run_shows_a_sample_that_will_fail_and_does_not_block_the_run(tmp_path):
    broken = write_source(tmp_path / "rows.jsonl", [row("?", "x", image=write_truncated_image(tmp_path / "cut.png"))])
    config = write_config(tmp_path, {"good": REFERENCE_SOURCE, "broken": broken}, stages=[{"name": "a"}, {"name": "b"}])
    command("report", config, "--stage", "b")
    page = Page(tmp_path / "run" / "report.html")
    assert page.texts["h2"][0] == "b"
    assert any("truncated" in text for text in page.texts["p"])
    assert "Loss by step" not in page.images()
    assert (run(config) / "model").exists()
    with pytest.raises(UserError, match=r"ends in \.html"):
        command("report", config, "--output", config)


def test_a_report_says_when_its_curves_are_another_configs(mixed, tmp_path):
    for overrides, is_other in (((), False), (("train.max_steps=1",), True)):
        command("report", mixed[0], *overrides, "--output", tmp_path / "a.html")
        assert ("had other settings" in (tmp_path / "a.html").read_text(encoding="utf-8")) == is_other
