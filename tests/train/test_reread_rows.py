"""A run that an earlier release started goes on only if its rows still read as they were planned."""

import json
import shlex
import shutil

import pytest

from internvl_train.errors import UserError
from tests.builders import REFERENCE, assert_same_run, interrupted_copy, row, run, write_config, write_source

FRAMES = row("<video>\n?", "Frames.") | {"video": ["a.png", "b.png", "c.png"] * 4, "fps": 1}


def started_earlier(tmp_path, changed_row, dropped_field):
    """Earlier releases dropped the field, as `ignore_fields` does, and stored neither that nor a cache version."""
    images = shutil.copytree(REFERENCE / "images", tmp_path / "images")
    rows = [row("?", "Stripes.", image="a.png"), changed_row, FRAMES, {"texts": ["Long " * 200]}]
    source = write_source(tmp_path / "rows.jsonl", rows, images, min_frames=4)
    train = {"stage": 1, "max_steps": 6, "save_steps": 2, "packs_per_step": 2}
    config = write_config(tmp_path, {"s": source}, data={"pack_tokens": 600}, train=train)
    finished = run(config, f"data.sources.s.ignore_fields={dropped_field}", f"output_dir={tmp_path / 'finished'}")
    run_json = interrupted_copy(finished, tmp_path / "run") / "run.json"
    record = json.loads(run_json.read_text())
    del record["cache_version"], record["identity"]["data.sources.s.ignore_fields"]
    run_json.write_text(json.dumps(record))
    return config, finished


@pytest.mark.parametrize(
    ("changed_row", "field"),
    [(row("?", "x") | {"system_prompt": "Be brief."}, "system_prompt"), (FRAMES | {"video_end": 2}, "video_end")],
)
def test_it_says_why_it_cannot_go_on_and_the_printed_command_branches(tmp_path, capsys, changed_row, field):
    config, _ = started_earlier(tmp_path, changed_row, field)
    with pytest.raises(UserError, match=r"reads some rows differently.*Row 2 of .*rows.jsonl") as raised:
        run(config, "train.save_steps=3")
    program, command, config_file, *overrides = shlex.split(str(raised.value).splitlines()[-1])
    assert (program, command, overrides[0]) == ("internvl-train", "train", "train.save_steps=3")
    assert (run(config_file, *overrides) / "model").is_dir()
    assert f"Branching from {tmp_path / 'run' / 'checkpoints' / 'step-4'}" in capsys.readouterr().out


def test_it_goes_on_as_it_was_once_the_field_is_ignored(tmp_path):
    config, finished = started_earlier(tmp_path, row("?", "x") | {"label": "maths"}, "label")
    with pytest.raises(UserError, match="ignore_fields"):
        run(config)
    assert_same_run(run(config, "data.sources.s.ignore_fields=label"), finished)


def test_an_image_that_has_gone_is_no_change_in_reading(tmp_path):
    config, _ = started_earlier(tmp_path, row("?", "x", image="b.png"), "none")
    (tmp_path / "images" / "a.png").unlink()
    assert (run(config) / "model").is_dir()
