"""Settings, reruns, workers and ranks."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from internvl_train.curate.settings import DEFAULT_STEPS, STEPS, load_curation
from internvl_train.errors import UserError
from tests.builders import row, write_source
from tests.curate.curating import LOOP, curated, kept, photo, prose, rejected, results, run, saved, write_curation
from tests.launching import ROOT, launch, started

OWN = "tests.curate.own_steps"


def seen(log):
    """The rows that the `Logged` step has examined since this was last asked."""
    rows = list(map(int, log.read_text().split())) if log.exists() else []
    log.unlink(missing_ok=True)
    return rows


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"step": ["loops"]}, "step: unknown key. Did you mean `steps`?"),
        ({"steps": ["loop"]}, "no step `loop`. Did you mean `loops`?"),
        ({"steps": [{"loops": {}}]}, "entry 1: must name its `step`"),
        (
            {"steps": [{"step": "length", "max_chars": 5}]},
            "steps.length.max_chars: unknown key. Did you mean `max_characters`?",
        ),
        ({"steps": [{"step": "zeros", "run": "many"}]}, "steps.zeros.run: must be a valid integer"),
        (
            {"steps": [{"step": "defaults", "exempt": "ss"}]},
            "`ss` is neither a source nor a category. Did you mean `s`?",
        ),
        ({"steps": [{"step": "defaults", "without": "blurred"}]}, "`blurred` is not one of length"),
        ({"steps": ["loops", "loops"]}, "the name `loops` is taken"),
        ({"steps": ["quality"]}, "steps.quality.model: is missing"),
        ({"steps": [{"step": "similarity", "model": "other"}]}, "needs `at_least`"),
        ({"steps": [{"step": "classifier", "model": "m"}]}, "needs one of `at_most`"),
        ({"steps": [{"step": "quality", "model": "m", "url": "http://me:SECRET@127.0.0.1"}]}, "with no key in it"),
        ({"steps": [{"step": "quality", "model": "m", "api_key": "SECRET"}]}, "api_key: unknown key"),
        ({"steps": [{"step": "quality", "model": "m", "key_variable": "sk-SECRET"}]}, "key_variable: "),
        ({"steps": ["nowhere:Step"]}, "No module named 'nowhere'"),
        ({"steps": ["json:loads"]}, "must be a subclass"),
    ],
)
def test_a_mistake_names_the_file_the_key_and_the_fix(tmp_path, settings, message):
    with pytest.raises(UserError, match=re.escape(message)) as error:
        load_curation(write_curation(tmp_path, [row("?", "x")], **settings))
    assert "curate.yaml" in str(error.value)
    assert "SECRET" not in str(error.value)


def test_defaults_overrides_and_exempt_sources(tmp_path):
    sources = {
        name: write_source(tmp_path / f"{name}.jsonl", [row(name, LOOP), row(name, "x")], category=name * 2)
        for name in "abc"
    }
    steps = [{"step": "defaults", "without": ["latex"]}, {"step": "loops", "exempt": ["a", "bb"]}]
    config = write_curation(tmp_path, sources, steps)
    assert [step.name for step in load_curation(config).steps] == [
        *(one for one in DEFAULT_STEPS if one not in ("latex", "loops")),
        "loops",
    ]

    def kept_of_each(*overrides):
        return [one["length"] for one in json.loads((run(config, *overrides) / "meta.json").read_text()).values()]

    assert kept_of_each() == [2, 2, 1]
    assert kept_of_each("steps.loops.exempt=[]", "steps.loops.only=b") == [2, 1, 2]


def test_the_manual_has_every_step_and_setting():
    manual = (ROOT / "docs" / "curating.md").read_text(encoding="utf-8") + (ROOT / "docs" / "steps.md").read_text(
        encoding="utf-8"
    )
    words = {*STEPS, *(key for step in STEPS.values() for key in step.model_fields)}
    assert [word for word in words if not re.search(rf"`{word}[`:]", manual)] == []


def test_a_step_of_ones_own_is_found_beside_the_config_and_its_edits_count(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    code = "from internvl_train.curate import Step, drop, keep\nclass Mine(Step):\n def examine(self, item):\n"
    code += "  return drop('no') if item.row == {} else keep()"
    for number in (1, 2):
        (tmp_path / "my_steps.py").write_text(code.format(number))
        monkeypatch.delitem(sys.modules, "my_steps", raising=False)
        assert rejected(curated(tmp_path, [row("?", "x")] * 2, ["my_steps:Mine"])) == {number: "Mine"}


def test_a_faulty_step_names_the_row(tmp_path):
    rows = [row("?", "x"), row("?", "x", image=saved(tmp_path, "a.png", photo(0))) | {"do": "bad"}]
    with pytest.raises(UserError, match=r"step `ByField`, at row 2 of rows\.jsonl .*got True"):
        curated(tmp_path, rows, [f"{OWN}:ByField"])
    with pytest.raises(UserError, match=r"at row 2 .*must keep its <image>"):
        curated(tmp_path, rows, [f"{OWN}:LoseTags"])
    with pytest.raises(KeyError, match=r"In step `ByField`, at row 1 of rows\.jsonl"):
        curated(tmp_path, [row("?", "x") | {"do": "?"}], [f"{OWN}:ByField"])


def test_a_rerun_repeats_only_what_has_changed(tmp_path):
    log, rows = tmp_path / "log", [row("?", "x", image=f"{number}.png") for number in range(2)] + [row("?", LOOP)]
    saved(tmp_path, "0.png", photo(0))
    config = write_curation(tmp_path, rows, ["defaults", {"step": f"{OWN}:Logged", "log": str(log), "size": 2}])
    output = run(config)
    assert (seen(log), rejected(output)) == ([1], {2: "read", 3: "loops"})
    written = (output / "kept" / "s.jsonl").stat().st_ino
    run(config)
    assert (seen(log), (output / "kept" / "s.jsonl").stat().st_ino) == ([], written)
    (output / "kept" / "s.jsonl").unlink()
    assert len(kept(run(config))) == 1
    run(config, "steps.loops.tolerance=9")
    assert (seen(log), rejected(output)) == ([3], {2: "read"})
    saved(tmp_path, "1.png", photo(1))
    assert rejected(run(config)) == {3: "loops"}
    saved(tmp_path, "1.png", photo(1, (2, 2)))
    assert rejected(run(config)) == {2: "tiny", 3: "loops"}


def test_verdicts_outlive_an_edit_to_our_code_but_not_a_new_version(tmp_path):
    package = shutil.copytree(ROOT / "internvl_train", tmp_path / "copy" / "internvl_train")
    config = write_curation(tmp_path, [row("?", "x"), row("?", LOOP)], ["loops"])

    def curate_with_the_copy():
        subprocess.run([sys.executable, "-m", "internvl_train", "curate", config], cwd=package.parent, check=True)
        return rejected(tmp_path / "out")

    assert curate_with_the_copy() == {2: "loops"}
    rule = package / "curate" / "rules" / "loops.py"
    rule.write_text(rule.read_text() + "Loops.examine = lambda self, item: keep()\n")
    assert curate_with_the_copy() == {2: "loops"}
    rule.write_text(rule.read_text() + "Loops.VERSION += 1\n")
    assert curate_with_the_copy() == {}


def test_a_new_file_repeats_no_other_and_a_changed_frame_counts(tmp_path):
    (frames := tmp_path / "frames").mkdir()
    saved(frames, "1.png", photo(0))
    write_source(tmp_path / "b.jsonl", [row("?", "x") | {"video": "frames"}])
    log, sources = tmp_path / "log", {"s": {"annotation": f"{tmp_path}/*.jsonl"}}
    config = write_curation(tmp_path, sources, ["tiny", {"step": f"{OWN}:Logged", "log": str(log)}])
    assert (rejected(run(config)), seen(log)) == ({}, [1])
    write_source(tmp_path / "a.jsonl", ["", row("?", "x")])
    assert (rejected(run(config)), seen(log)) == ({}, [2])
    saved(frames, "1.png", photo(0, (2, 2)))
    assert rejected(run(config)) == {1: "tiny"}


def test_a_stop_at_any_rename_loses_nothing(tmp_path):
    rows = [row("?", "x"), row("?", "X"), row("?", LOOP)]
    config = write_curation(tmp_path, rows)
    expected, replace = results(run(config, f"output_dir={tmp_path / 'whole'}")), os.replace
    for stop in range(1, 99):
        output = tmp_path / str(stop)
        old = results(run(config, f"output_dir={output}", "steps=[]"))
        renames = iter(range(1, 99))

        def stopping(*paths, renames=renames, stop=stop):
            if next(renames) >= stop:
                raise KeyboardInterrupt
            replace(*paths)

        try:
            with patch.object(os, "replace", stopping):
                run(config, f"output_dir={output}")
            break
        except KeyboardInterrupt:
            found = results(output)
            pairs = [[one.get(name) for name in ("meta.json", "kept/s.jsonl")] for one in (found, old, expected)]
            assert "meta.json" not in found or pairs[0] in pairs[1:]
        assert results(run(config, f"output_dir={output}")) == expected
    assert 12 < stop < 98


def test_any_workers_ranks_and_kills_give_the_same_files(tmp_path):
    def answer(number):
        return LOOP if number % 97 == 0 else prose(number % 1100) + " more" * (number % 3 == 0)

    rows = [
        row("?", answer(number)) | {"id": number, "die": number == 1300, "pad": "x" * 400} for number in range(1500)
    ]
    log, source = tmp_path / "log", write_source(tmp_path / "rows.jsonl", [*rows[:700], "", *rows[700:]])
    config = write_curation(tmp_path, {"s": source}, [{"step": f"{OWN}:Logged", "log": str(log)}, "defaults"])
    with started(sys.executable, "-m", "internvl_train", "curate", config, "workers=1") as job:
        assert job.result(check=False).returncode == -9
    assert len(seen(log)) == 1300
    resumed = results(run(config, "workers=2"))
    assert 200 < len(again := seen(log)) < 600
    assert max(again) == 1501

    alone = run(config, "workers=1", f"output_dir={tmp_path / 'alone'}")
    copies = {n + 2 for n in range(1100, 1500) if n % 97 and (n - 1100) % 97}
    assert {number for number, step in rejected(alone).items() if step == "duplicates"} == copies
    assert len(seen(log)) == 1500
    printed = launch("torchrun", "curate", config, f"output_dir={tmp_path / 'ranks'}").stdout
    assert sorted(seen(log)) == [*range(1, 701), *range(702, 1502)]
    assert printed.count("Kept ") == 1
    assert resumed == results(alone) == results(Path(tmp_path / "ranks"))
