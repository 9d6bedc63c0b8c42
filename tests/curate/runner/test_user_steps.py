"""Steps that users write: how they are found, and how their mistakes are reported."""

import sys

import pytest

from internvl_train.errors import UserError
from tests.builders import row
from tests.curate.curating import curated, photo, rejected, saved

USER_STEPS = "tests.curate.user_steps"
STEP_THAT_DROPS_ONE_ROW = """
from internvl_train.curate import Step, drop, keep

class Mine(Step):
    def examine(self, item):
        return drop("no") if item.row == {number} else keep()
"""


def test_a_users_step_is_found_beside_the_config_and_its_edits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for number in (1, 2):
        (tmp_path / "my_steps.py").write_text(STEP_THAT_DROPS_ONE_ROW.format(number=number))
        monkeypatch.delitem(sys.modules, "my_steps", raising=False)
        assert rejected(curated(tmp_path, [row("?", "x")] * 2, ["my_steps:Mine"])) == {number: "Mine"}


def test_a_faulty_step_names_the_row(tmp_path):
    rows = [row("?", "x"), row("?", "x", image=saved(tmp_path, "a.png", photo(0))) | {"do": "bad"}]
    with pytest.raises(UserError, match=r"step `ByField`, at row 2 of rows\.jsonl .*got True"):
        curated(tmp_path, rows, [f"{USER_STEPS}:ByField"])
    with pytest.raises(UserError, match=r"at row 2 .*must keep its <image>"):
        curated(tmp_path, rows, [f"{USER_STEPS}:LoseTags"])
    with pytest.raises(KeyError, match=r"In step `ByField`, at row 1 of rows\.jsonl"):
        curated(tmp_path, [row("?", "x") | {"do": "?"}], [f"{USER_STEPS}:ByField"])
