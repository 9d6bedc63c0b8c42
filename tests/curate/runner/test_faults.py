"""Curation under edits, passing errors, damage and other people's files."""

import os
import shutil
import time
from unittest.mock import patch

import pytest

from internvl_train.curate.models import encoders
from internvl_train.curate.rules.error_texts import may_be_error_reply
from internvl_train.errors import UserError
from tests.builders import row, snapshot, write_source
from tests.curate.curating import curated, kept, photo, prose, rejected, results, run, saved, scores, write_curation
from tests.curate.models.test_prompted_steps import serving as serving_model
from tests.data.index.test_cache import flip_a_bit
from tests.data.writers import serving

ROWS = [row("?", prose(seed, 5)) for seed in range(3)]
QUALITY = {"step": "quality", "domains": {"s": "general"}}


def test_an_edit_while_it_runs_stops_it(tmp_path):
    def edit_and_answer(prompt):
        write_source(tmp_path / "rows.jsonl", [row("?", " " * len(prose(0, 5))), *ROWS[1:]])
        return "Score: 9"

    with serving_model(edit_and_answer) as server:
        config = write_curation(tmp_path, ROWS, ["length", QUALITY | server.settings | {"concurrency": 1}])
        with pytest.raises(UserError, match=r"rows\.jsonl: has changed"):
            run(config)
        assert not (tmp_path / "out" / "kept").exists()
        server.answer = lambda prompt: "Score: 9"
        assert list(rejected(run(config))) == [1]


@pytest.mark.parametrize("domains", [{"s": "general"}, {}])
@pytest.mark.parametrize("bad_reply", ["Error: upstream timed out", "", "Score: 1…"])
def test_a_judge_is_asked_again_after_an_unusable_reply(tmp_path, bad_reply, domains):
    with serving_model(lambda prompt: "Score: 8" if prose(0, 5) in prompt else bad_reply) as server:
        config = write_curation(tmp_path, ROWS, [{"step": "quality", "domains": domains, **server.settings}])
        assert list(rejected(run(config), "undecided.jsonl")) == [2, 3]
        server.answer = lambda prompt: "Score: 9"
        server.requests = []
        assert scores(run(config), "quality") == [8, 9, 9]
        assert not [request for request in server.requests if prose(0, 5) in str(request)]


def test_an_errors_text_is_never_a_caption(tmp_path):
    rows = [{"image": saved(tmp_path, "a.png", photo(0)), "caption": "Old."}, *ROWS]
    with (
        serving_model(lambda content: "Internal Server Error") as server,
        patch.object(encoders, "caption_similarities", lambda name, pictures, captions: [1] * len(captions)),
    ):
        config = write_curation(tmp_path, rows, [{"step": "recaption", "at_least": -1, **server.settings}])
        assert rejected(run(config), "undecided.jsonl") == {1: "recaption"}
        server.answer = lambda content: "New."
        assert kept(run(config))[0]["messages"][-1]["content"] == "New."


def test_errors_are_told_from_captions_about_errors():
    errors = [
        "Internal Server Error",
        "502 Bad Gateway",
        "<html><body>nginx</body></html>",
        '{"error": {"message": "No"}}',
        "Request timed out.",
        "RuntimeError: CUDA out of memory",
        "upstream connect error or disconnect/reset before headers",
        "The server is overloaded. Please try again later.",
        "null",
        "The server had an error while processing your request. Sorry about that!",
        "Sorry, the server is busy. Please try again later.",
        "You exceeded your current quota, please check your plan and billing details.",
        "Model is currently loading",
        "This model's maximum context length is 4096 tokens.",
    ]
    captions = [
        'A browser that shows "Internal Server Error".',
        "A dialog asks the user to try again.",
        "Error bars on a line chart.",
        "The server is carrying two plates.",
        "A gateway in a stone wall.",
        "404 written in chalk on a wall.",
        "Conflict between two stags.",
        "None of the three cats is asleep.",
    ]
    assert [text for text in errors + captions if may_be_error_reply(text)] == errors


def test_a_reasoning_model_gets_the_parameters_that_it_takes(tmp_path):
    with serving_model(lambda prompt: "Score: 9") as server:
        server.unsupported = ("max_tokens", "temperature")
        assert scores(curated(tmp_path, ROWS, [QUALITY | server.settings]), "quality") == [9, 9, 9]
    assert server.requests[-1]["max_completion_tokens"] > 1000


@pytest.mark.parametrize("requests_that_work", [0, 1], ids=["while reading", "in a step"])
def test_a_passing_404_is_tried_again(tmp_path, requests_that_work):
    rows = [row("?", "x", image=saved(tmp_path, f"{seed}.png", photo(seed))) for seed in range(2)]
    with serving(tmp_path) as server:
        server.missing_after = {"/1.png": requests_that_work}
        config = write_curation(tmp_path, {"s": write_source(tmp_path / "rows.jsonl", rows, server.url)})
        assert rejected(run(config)) == {2: "read"}
        server.missing_after = {}
        assert len(kept(run(config))) == 2


@pytest.mark.parametrize("first_rows", [["{"], ROWS], ids=["after a failed run", "after a result"])
@pytest.mark.parametrize("name", ["kept/mine.txt", "meta.json", "review.html"])
def test_a_users_file_is_never_replaced(tmp_path, first_rows, name):
    if first_rows is ROWS:
        curated(tmp_path, first_rows)
    else:
        with pytest.raises(UserError, match="none of its rows"):
            curated(tmp_path, first_rows)
    mine = tmp_path / "out" / name
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    with pytest.raises(UserError, match=f"{name}: is not as this program wrote it"):
        curated(tmp_path, ROWS[1:])
    assert mine.read_text() == "mine"
    mine.unlink()
    assert len(kept(curated(tmp_path, ROWS[1:]))) == 2


@pytest.mark.parametrize("name", ["kept/mine.txt", "kept/s.jsonl", "meta.json"])
def test_a_result_without_a_list_of_its_files_is_judged_by_its_summary(tmp_path, name):
    output = curated(tmp_path, ROWS)
    (output / ".written").unlink()
    (output / name).touch()
    os.utime(output / name, (time.time() + 3600,) * 2)
    with pytest.raises(UserError, match=f"{name}: is not as"):
        curated(tmp_path, ROWS[1:])
    (output / name).unlink()
    assert len(kept(curated(tmp_path, ROWS[1:]))) == 2


def test_stale_work_is_pruned(tmp_path):
    def work_files(folder):
        return len(snapshot(folder / "out" / ".work"))

    for tolerance, rows in enumerate((ROWS, ROWS[1:], ROWS[1:]), 1):
        run(write_curation(tmp_path / "used", rows), f"steps.loops.tolerance={tolerance}")
    curated(tmp_path / "fresh", ROWS[1:])
    assert work_files(tmp_path / "used") == work_files(tmp_path / "fresh")


@pytest.mark.slow
def test_damage_to_stored_work_or_to_a_reply_changes_nothing(tmp_path):
    with serving_model(lambda prompt: "Score: 9") as server:
        config = write_curation(tmp_path, [*ROWS, ROWS[0]], ["defaults", QUALITY | server.settings])
        expected = results(run(config))
        for path, content in (snapshot(tmp_path / "out" / ".work") | snapshot(tmp_path / "cache" / "replies")).items():
            if content and path.exists():
                flip_a_bit(path)
                if "replies" in path.parts:
                    path.write_bytes(content.replace(b"9", b"2", 1))
                    shutil.rmtree(tmp_path / "out" / ".work")
                (tmp_path / "out" / "meta.json").unlink()
                assert results(run(config)) == expected, path


def test_an_edit_that_keeps_size_and_time_is_not_replaced(tmp_path):
    flip_a_bit(curated(tmp_path, ROWS) / "kept" / "s.jsonl")
    with pytest.raises(UserError, match=r"s\.jsonl: is not as"):
        curated(tmp_path, ROWS[1:])
