"""The page of `report` before a run. tests/test_mixed_run.py checks the page of a finished one."""

import re

import pytest

from internvl_train.config import load_stages
from internvl_train.errors import UserError
from internvl_train.report.page import write_report
from tests.builders import REFERENCE_SOURCE, row, run, write_config, write_source, write_truncated_image
from tests.launching import command
from tests.report.parsed_page import ParsedPage


def test_a_report_before_the_run_shows_a_sample_that_will_fail_and_does_not_block_the_run(tmp_path):
    broken = write_source(tmp_path / "rows.jsonl", [row("?", "x", image=write_truncated_image(tmp_path / "cut.png"))])
    config = write_config(tmp_path, {"good": REFERENCE_SOURCE, "broken": broken}, stages=[{"name": "a"}, {"name": "b"}])
    command("report", config, "--stage", "b")
    page = ParsedPage(tmp_path / "run" / "report.html")
    assert page.texts["h2"][0] == "b"
    assert any("truncated" in text for text in page.texts["p"])
    assert "Loss by step" not in page.images()
    assert (run(config) / "model").exists()
    with pytest.raises(UserError, match=r"ends in \.html"):
        command("report", config, "--output", config)


def test_a_samples_boxes_are_drawn_on_its_picture(tmp_path):
    answer = '<ref>"a" & b</ref><box>[[100, 200, 600, 900], [0, 0, 1000, 500]]</box>'
    source = write_source(tmp_path / "rows.jsonl", [row("As <box>[[x1, y1, x2, y2]]</box>?", answer, image="a.png")])
    write_report(load_stages(write_config(tmp_path, {"s": source})), 1, tmp_path / "page.html")
    boxes = re.findall(r'<span class="box" style="(.*?)"><span>(.*?)</span>', (tmp_path / "page.html").read_text())
    assert [(re.findall(r"[\d.]+", style), name) for style, name in boxes] == [
        (["10.0", "20.0", "50.0", "70.0"], "&#34;a&#34; &amp; b"),
        (["0.0", "0.0", "100.0", "50.0"], "&#34;a&#34; &amp; b"),
    ]


def test_a_pair_shows_both_answers(tmp_path):
    pair = {"image": "a.png", "question": "What?", "chosen": "<b>Red</b>", "rejected": "<i>Blue</i>"}
    config = write_config(tmp_path, {"s": write_source(tmp_path / "rows.jsonl", [pair])}, train={"objective": "mpo"})
    run(config, "train.max_steps=2")
    command("report", config, "train.max_steps=2")
    page = ParsedPage(tmp_path / "run" / "report.html")
    assert [text for text in page.texts["mark"] if "im_end" in text] == [
        "<b>Red</b><|im_end|>",
        "<i>Blue</i><|im_end|>",
    ]
    assert any("eward" in name for name in page.images())
