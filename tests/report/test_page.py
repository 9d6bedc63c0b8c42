"""The page of `report` before a run. tests/test_mixed_run.py checks the page of a finished one."""

import pytest

from internvl_train.errors import UserError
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
