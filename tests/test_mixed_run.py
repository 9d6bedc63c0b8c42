"""One run over every kind of source, and what `plan` and `report` say of it."""

import base64
import json
import re
from collections import Counter
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from internvl_train.data.loader.reader import PackReader
from internvl_train.errors import UserError
from tests.builders import REFERENCE, read_lines, row, run, write_config, write_source
from tests.data.writers import write_parquet, write_tar, write_video
from tests.launching import command
from tests.report.parsed_page import ParsedPage

MARKUP = '<script>alert(1)</script><img src=x onerror="alert(2)">{{ 7*7 }} 条纹'
# Each source's answers start with its own letter, so that what the model got can be counted from tokens alone.
LETTERS = {"tar": "T", "parquet": "P", "videos": "V", MARKUP: "X"}
TOKENS_PER_TILE = 4


class TrainedSample(NamedTuple):
    """A sample as the model got it."""

    step: int
    letter: str
    # Its `samples` (one), `tokens`, `tiles` and loss `weight`.
    sizes: dict[str, float]


class MixedRun(NamedTuple):
    """A finished run, and the samples that its packs held."""

    config: Path
    folder: Path
    samples: list[TrainedSample]


def write_sources(folder):
    """Write a tar, a Parquet file, videos, and text that is full of markup and has one bad row."""
    image = (REFERENCE / "images" / "a.png").read_bytes()
    tar_members = {}
    for number in range(12):
        tar_members[f"{number}.png"] = image
        tar_members[f"{number}.txt"] = b"T" * (number + 1)
    parquet_rows = [{"images": [{"bytes": image, "path": None}], "texts": [{"user": "?", "assistant": "P"}]}] * 10
    video_rows = [row("<video>", "V") | {"video": write_video(folder / "a.mp4", 40)}] * 3
    text_rows = [row(MARKUP, "X" + MARKUP)] * 8 + [row("?", "x", image=[{MARKUP: 1}])]
    tar = write_tar(folder / "0.tar", tar_members)
    parquet = write_parquet(folder / "0.parquet", parquet_rows)
    return {
        "tar": {"annotation": tar, "category": "images", "repeat_time": 1.5},
        "parquet": {"annotation": parquet, "category": "images", "repeat_time": 0.5},
        "videos": write_source(folder / "videos.jsonl", video_rows, repeat_time=2),
        MARKUP: write_source(folder / "text.jsonl", text_rows),
    }


def samples_in(pack, step, chat):
    """Yield a pack's samples, measured from its tensors alone."""
    bounds = np.cumsum([0, *pack.lengths])
    sample_of_target = np.searchsorted(bounds, pack.predicting_positions.numpy(), "right") - 1
    for number, token_ids in enumerate(pack.input_ids.split(pack.lengths)):
        is_its_target = sample_of_target == number
        sizes = {
            "samples": 1,
            "tokens": len(token_ids),
            "tiles": int((token_ids == chat.image_context_id).sum()) // TOKENS_PER_TILE,
            "weight": float(pack.weights[is_its_target].sum()),
        }
        yield TrainedSample(step, chat.decode(pack.targets[is_its_target][:1].tolist()), sizes)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    data = {"pack_tokens": 700, "curriculum": [{"start": 0.6, "weights": {"images": 0.5}}]}
    config = write_config(folder, write_sources(folder), data=data, train={"packs_per_step": 3})
    samples = []
    read_pack = PackReader.__getitem__

    def read_and_record(reader, step_and_slot):
        step, *_ = step_and_slot
        (pack,) = read_pack(reader, step_and_slot)
        samples.extend(samples_in(pack, step, reader.chat))
        return [pack]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PackReader, "__getitem__", read_and_record)
        patch.setattr("torch.cuda.is_available", lambda: False)
        run(config)
    return MixedRun(config, folder / "run", samples)


def test_the_realised_mix_is_the_plans(mixed):
    planned = json.loads(command("plan", mixed.config, "--json"))
    realised = {
        name: sum((Counter(sample.sizes) for sample in mixed.samples if sample.letter == letter), Counter())
        for name, letter in LETTERS.items()
    }
    whole = sum(realised.values(), Counter())
    for name, totals in realised.items():
        source = planned["sources"][name]
        for key in ("samples", "tokens", "tiles"):
            assert source[key] == totals[key]
        shares = [totals[key] / whole[key] for key in ("samples", "tokens", "weight")]
        assert [source[key] for key in ("sample_share", "token_share", "loss_share")] == pytest.approx(shares, rel=1e-5)
    image_category = planned["stages"][0]["categories"]["images"]
    assert image_category["samples"] == realised["tar"]["samples"] + realised["parquet"]["samples"]
    assert whole["samples"] == 18 + 5 + 6 + 8
    assert sum(line["tokens"] for line in read_lines(mixed.folder / "metrics.jsonl")) == planned["tokens"]


def test_a_step_lists_the_samples_that_it_trained_on(mixed):
    listed = json.loads(command("plan", mixed.config, "--step", 2, "--json"))["samples"]
    expected = [(sample.letter, sample.sizes["tokens"]) for sample in mixed.samples if sample.step == 2]
    assert [(LETTERS[sample["source"]], sample["tokens"]) for sample in listed] == expected
    table = command("plan", mixed.config, "--step", 2)
    assert re.search(rf"{re.escape(listed[0]['file'])} +{listed[0]['row']} ", table)
    with pytest.raises(UserError, match="no step 99"):
        command("plan", mixed.config, "--step", 99)


def test_idle_ranks_are_counted_over_the_whole_run(mixed):
    packs_by_step = [line["packs"] for line in read_lines(mixed.folder / "metrics.jsonl")]
    idle_turns = sum(packs % 2 for packs in packs_by_step)
    idle_share = idle_turns / (sum(packs_by_step) + idle_turns)
    assert f"2 ranks have no pack in {idle_share:.1%}" in command("plan", mixed.config, "--world-size", 2)


def test_the_runs_own_config_is_the_same_run(mixed, capsys):
    run(mixed.folder / "config.yaml")
    assert "already finished" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"data\.sources\.tar\.curriculum"):
        run(mixed.config, "data.curriculum=null")


def test_the_report_is_self_contained_and_keeps_text_as_text(mixed):
    command("report", mixed.config)
    page = ParsedPage(mixed.folder / "report.html")
    assert f"X{MARKUP}<|im_end|>" in page.texts["mark"]
    assert "script" not in dict(page.elements)
    links = [attributes[key] for _, attributes in page.elements for key in ("src", "href") if key in attributes]
    assert all(link.startswith(("data:image/", "#")) for link in links)
    assert {"Loss by step", "Each source's share of samples by step", "Thumbnail"} <= page.images().keys()

    _, _, encoded = page.images()["3 by 2 tiles"].partition(",")
    shown = Image.open(BytesIO(base64.b64decode(encoded)))
    original = Image.open(REFERENCE / "images" / "a.png").convert("RGB").resize((168, 112))
    assert np.abs(np.asarray(shown.convert("L"), int) - np.asarray(original.convert("L"))).mean() < 6


@pytest.mark.parametrize(("overrides", "is_other_config"), [([], False), (["train.max_steps=1"], True)])
def test_a_report_says_when_its_curves_are_another_configs(mixed, tmp_path, overrides, is_other_config):
    command("report", mixed.config, *overrides, "--output", tmp_path / "a.html")
    assert ("had other settings" in (tmp_path / "a.html").read_text(encoding="utf-8")) == is_other_config
