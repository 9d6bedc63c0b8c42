"""What a rerun repeats, and that stops, workers and ranks do not change the result."""

import os
import shutil
import signal
import subprocess
import sys
from itertools import count
from unittest.mock import patch

import pytest

from tests.builders import row, write_source
from tests.curate.curating import LOOP, kept, photo, prose, rejected, results, run, saved, write_curation
from tests.launching import ROOT, launch, started

LOGGED = "tests.curate.user_steps:Logged"


def take_seen_rows(log):
    """Return the numbers of the rows that the `Logged` step has examined since the last call."""
    rows = list(map(int, log.read_text().split())) if log.exists() else []
    log.unlink(missing_ok=True)
    return rows


def test_a_rerun_repeats_only_what_has_changed(tmp_path):
    log = tmp_path / "log"
    rows = [row("?", "x", image=f"{number}.png") for number in range(2)] + [row("?", LOOP)]
    saved(tmp_path, "0.png", photo(0))
    config = write_curation(tmp_path, rows, ["defaults", {"step": LOGGED, "log": str(log), "batch_size": 2}])
    output = run(config)
    assert take_seen_rows(log) == [1]
    assert rejected(output) == {2: "read", 3: "loops"}

    # With nothing changed, no row is examined and no file is written.
    kept_file = output / "kept" / "s.jsonl"
    first_inode = kept_file.stat().st_ino
    run(config)
    assert take_seen_rows(log) == []
    assert kept_file.stat().st_ino == first_inode

    kept_file.unlink()
    assert len(kept(run(config))) == 1

    # A new setting sends only the row that it lets through on to the later step.
    run(config, "steps.loops.tolerance=9")
    assert take_seen_rows(log) == [3]
    assert rejected(output) == {2: "read"}

    # The missing image turns up, and then changes.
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
    frames = tmp_path / "frames"
    frames.mkdir()
    saved(frames, "1.png", photo(0))
    write_source(tmp_path / "b.jsonl", [row("?", "x") | {"video": "frames"}])
    log = tmp_path / "log"
    sources = {"s": {"annotation": f"{tmp_path}/*.jsonl"}}
    config = write_curation(tmp_path, sources, ["tiny", {"step": LOGGED, "log": str(log)}])
    assert rejected(run(config)) == {}
    assert take_seen_rows(log) == [1]

    write_source(tmp_path / "a.jsonl", ["", row("?", "x")])
    assert rejected(run(config)) == {}
    assert take_seen_rows(log) == [2]

    saved(frames, "1.png", photo(0, (2, 2)))
    assert rejected(run(config)) == {1: "tiny"}


def interrupt_at_rename(stop):
    """Return a context in which the rename of this number, from 1, and all after it raise KeyboardInterrupt."""
    real_replace = os.replace
    rename_numbers = count(1)

    def replace_or_interrupt(source, target):
        if next(rename_numbers) >= stop:
            raise KeyboardInterrupt
        real_replace(source, target)

    return patch.object(os, "replace", replace_or_interrupt)


def test_a_stop_at_any_rename_loses_nothing(tmp_path):
    def training_files(files):
        return files.get("meta.json"), files.get("kept/s.jsonl")

    config = write_curation(tmp_path, [row("?", "x"), row("?", "X"), row("?", LOOP)])
    expected = results(run(config, f"output_dir={tmp_path / 'whole'}"))
    for stop in range(1, 99):
        output = tmp_path / str(stop)
        earlier = results(run(config, f"output_dir={output}", "steps=[]"))
        try:
            with interrupt_at_rename(stop):
                run(config, f"output_dir={output}")
            break
        except KeyboardInterrupt:
            interrupted = results(output)
            # If there is a meta file to train on, it and its data are both the earlier result's, or both the new one's.
            if "meta.json" in interrupted:
                assert training_files(interrupted) in (training_files(earlier), training_files(expected))
        assert results(run(config, f"output_dir={output}")) == expected
    # The loop ended with a run that got through all its renames.
    assert 12 < stop < 98


@pytest.mark.slow
def test_any_workers_ranks_and_kills_give_the_same_files(tmp_path):
    distinct_answers = 1100

    def is_loop(number):
        return number % 97 == 0

    def answer(number):
        if is_loop(number):
            return LOOP
        text = prose(number % distinct_answers)
        return f"{text} more" if number % 3 == 0 else text

    # The padding makes the file large enough for several parts.
    rows = [
        row("?", answer(number)) | {"id": number, "die": number == 1300, "pad": "x" * 400} for number in range(1500)
    ]
    log = tmp_path / "log"
    source = write_source(tmp_path / "rows.jsonl", [*rows[:700], "", *rows[700:]])
    config = write_curation(tmp_path, {"s": source}, [{"step": LOGGED, "log": str(log)}, "defaults"])
    with started(sys.executable, "-m", "internvl_train", "curate", config, "workers=1") as job:
        assert job.result(check=False).returncode == -signal.SIGKILL
    assert len(take_seen_rows(log)) == 1300

    resumed = results(run(config, "workers=2"))
    seen_on_resume = take_seen_rows(log)
    assert 200 < len(seen_on_resume) < 600
    assert max(seen_on_resume) == 1501

    alone = run(config, "workers=1", f"output_dir={tmp_path / 'alone'}")
    # A row's number is two more than its id, since it counts from 1 and includes the blank line.
    copies = {
        number + 2
        for number in range(distinct_answers, 1500)
        if not is_loop(number) and not is_loop(number - distinct_answers)
    }
    assert {number for number, step in rejected(alone).items() if step == "duplicates"} == copies
    assert len(take_seen_rows(log)) == 1500

    printed = launch("torchrun", "curate", config, f"output_dir={tmp_path / 'ranks'}").stdout
    assert sorted(take_seen_rows(log)) == [*range(1, 701), *range(702, 1502)]
    assert printed.count("Kept ") == 1
    assert resumed == results(alone) == results(tmp_path / "ranks")
