"""Samples that steps make, and images that they change: later steps see them, and the result accounts for them."""

import base64
import json
import re
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import ImageOps

from internvl_train import api
from internvl_train.data.media.images import read_image
from internvl_train.data.webdataset_writer import add_members
from internvl_train.errors import UserError
from tests.builders import read_lines, row, snapshot, write_source
from tests.chat_server import serving
from tests.curate.curating import (
    curated,
    encoded,
    exchanges,
    kept,
    photo,
    prose,
    reasons,
    results,
    run,
    saved,
    trained_on,
    write_curation,
)
from tests.launching import command

STEPS = "tests.curate.user_steps"
QUIZ = {"step": f"{STEPS}:Quiz"}


def picture_rows(folder, *answers):
    return [
        row("<image>\nWords?", answer, image=saved(folder, f"{number}.png", photo(number))) | {"id": f"r{number}"}
        for number, answer in enumerate(answers)
    ]


def test_made_samples_follow_their_row_and_pass_through_later_steps(tmp_path):
    rows = picture_rows(tmp_path, "cat bad cat odd", "dog " + "0" * 60)
    rows[0] |= {"license": "cc0", "answers": ["cat"]}
    steps = ["length", QUIZ, "zeros", "duplicates", {"step": f"{STEPS}:Replace", "old": "Say", "new": "Tell"}]
    result = api.curate(write_curation(tmp_path, rows, steps))
    output = result.meta.parent

    assert [[turn.text for turn in sample.turns] for sample in trained_on(output)] == [
        ["<image>\nWords?", "cat bad cat odd"],
        ["<image>\nTell a word.", "cat"],
        ["<image>\nTell a word.", "dog"],
    ]
    made = kept(output)[1]
    assert (made["id"], made["license"], made["images"], "answers" in made) == ("r0-Quiz-1", "cc0", ["0.png"], False)
    origin = {"source": "s", "file": str(tmp_path / "rows.jsonl"), "row": 1, "id": "r0"}
    assert made["curation"][:2] == [
        {"step": "length", "score": 15},
        {"step": "Quiz", "score": 3, "model": "quizzer", "prompt": "One word", "origin": origin},
    ]
    assert made["curation"][-1]["before"] == ["<image>\nSay a word.", "cat"]

    lines = read_lines(result.rejected)
    assert [(line["row"], line["step"], line.get("made_by")) for line in lines] == [
        (1, "Quiz", "Quiz"),
        (1, "duplicates", "Quiz"),
        (2, "zeros", None),
        (2, "zeros", "Quiz"),
    ]
    assert lines[0]["texts"] == ["<image>\nSay a word.", "bad"]
    assert lines[1]["reason"].startswith("the same as a sample made of row 1")
    assert reasons(output, "undecided.jsonl") == ["it is odd"]
    funnel = {step.step: (step.examined, step.made, step.dropped, step.undecided, step.left) for step in result.steps}
    assert funnel["Quiz"] == (2, 6, 1, 1, 6)
    assert funnel["zeros"] == (6, 0, 2, 0, 4)
    assert (result.total.rows, result.total.made, result.total.kept) == (2, 6, 3)


def test_decisions_reach_made_samples_and_are_never_offered_for_a_replaced_row(tmp_path):
    config = write_curation(tmp_path, picture_rows(tmp_path, "odd bad cat"), [QUIZ | {"replace": True}])
    output = run(config)
    assert (
        [answer for _, answer in exchanges(output)]
        == ["cat"]
        == [row["messages"][1]["content"] for row in kept(output)]
    )
    page = (output / "review.html").read_text()
    offered = [json.loads(text.replace("&#34;", '"')) for text in re.findall(r'data-decision="([^"]+)"', page)]
    assert [decision["reason"] for decision in offered] == ["it is odd", "it is bad", ""]
    assert "Quiz: what is kept" in page

    decisions = [offered[0] | {"decision": "drop"}, offered[1] | {"decision": "keep"}]
    (output / "trial").mkdir()
    (output / "trial" / "decisions.json").write_text(json.dumps({"format": 1, "decisions": decisions}))
    result = api.curate(config)
    assert [answer for _, answer in exchanges(output)] == ["bad", "cat"]
    assert kept(output)[0]["curation"][-1]["model"] == "quizzer"
    assert (result.total.replaced, result.total.dropped, result.total.undecided, result.steps[-1].left) == (1, 1, 0, 2)


def test_a_made_samples_digest_stays_as_decisions_files_have_it(tmp_path):
    output = curated(tmp_path, [row("Words?", "odd")], [QUIZ])
    assert re.findall(r"digest&#34;: &#34;(\w+)", (output / "review.html").read_text()) == ["5cd659775d55ffb9"]


def test_samples_are_made_of_made_ones_alike_by_any_number_of_workers(tmp_path):
    rows = [row("Words?", prose(number, 2)) for number in range(4)]
    sources = {name: write_source(tmp_path / f"{name}.jsonl", rows, tmp_path) for name in "st"}
    steps = [QUIZ | {"replace": True}, QUIZ | {"name": "again", "only": "s"}]
    config = write_curation(tmp_path, sources, steps)
    output = run(config)
    assert [event["step"] for event in kept(output)[1]["curation"]] == ["Quiz", "again"]
    assert (len(kept(output, "s")), len(kept(output, "t"))) == (16, 8)
    assert results(run(config, "workers=2", f"output_dir={tmp_path / 'two'}")) == results(output)


def test_a_changed_image_is_stored_without_loss_and_the_inputs_stay(tmp_path):
    (tmp_path / "in").mkdir()
    names = [saved(tmp_path / "in", f"{number}.png", photo(number)) for number in range(2)]
    rows = [row("<image><image>Same?", "No.", image=names) | {"side": "this"}]
    sources = {"s": write_source(tmp_path / "in" / "rows.jsonl", rows, tmp_path / "in")}
    before = snapshot(tmp_path / "in")
    mirror = {"step": f"{STEPS}:Mirror"}
    config = write_curation(tmp_path, sources, [mirror, mirror | {"name": "back", "adds": True}])
    output = run(config)

    # A stored image that is damaged is made again.
    for stored in output.glob(".work/parts/*/*/images/*"):
        stored.write_bytes(b"damaged")
    (output / "meta.json").unlink()
    mirrored, mirrored_back = trained_on(run(config))
    assert np.array_equal(read_image(mirrored.images[0]), photo(0))
    assert np.array_equal(read_image(mirrored.images[1]), ImageOps.mirror(photo(1)))
    assert np.array_equal(read_image(mirrored_back.images[1]), photo(1))
    (event,) = mirrored.notes["curation"][:1]
    assert (mirrored.notes["side"], event["fields_before"], event["model"]) == ("other", {"side": "this"}, "mirror")
    assert event["origin"]["row"] == 1
    assert snapshot(tmp_path / "in") == before
    with tarfile.open(output / "kept/s/000000.tar") as archive:
        assert len(set(archive.getnames())) == len(archive.getnames()) == 6


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("bare", "must be returned as make"),
        ("unchanged", "each with some change"),
        ("tags", "a tag for each picture"),
        ("empty", "an empty answer"),
        ("position", "positions under 1"),
        ("json", "must be JSON"),
        ("field", "`answer`, which training would read"),
        ("clip", "one video"),
    ],
)
def test_a_steps_mistake_is_named(tmp_path, mistake, message):
    with pytest.raises(UserError, match=f"step `Mistaken`, at row 1 .*{message}"):
        curated(tmp_path, picture_rows(tmp_path, "cat"), [{"step": f"{STEPS}:Mistaken", "mistake": mistake}])


def bare_folder(folder, count):
    (folder / "pictures").mkdir()
    for number in range(count):
        saved(folder / "pictures", f"{number}.png", photo(number, (112, 56)))
    return str(folder / "pictures")


def test_a_bare_folder_is_filtered_by_its_pictures(tmp_path, capsys):
    folder = bare_folder(tmp_path, 2)
    saved(tmp_path / "pictures", "copy.png", photo(0, (112, 56)))
    saved(tmp_path / "pictures", "tiny.png", photo(5, (4, 4)))
    output = curated(tmp_path, folder)
    assert [row["file_name"] for row in kept(output, "pictures")] == ["0.png", "1.png"]
    assert "Kept without any text: 2." in capsys.readouterr().out


def test_a_users_step_gets_the_estimate_the_retries_the_cache_and_a_trial(tmp_path, capsys):
    statuses = [503]
    with serving(lambda content: statuses.pop() if statuses else "A blur.") as server:
        step = {"step": f"{STEPS}:AltText", "max_new_tokens": 50, **server.settings}
        config = write_curation(tmp_path, bare_folder(tmp_path, 5), [step])
        printed = command("curate", config, "--limit", 2)
        # The prompt has 30 bytes, and a picture has 8 patches.
        assert "AltText: 2 requests for 2 samples, with about 31 tokens in and at most 100 out." in printed
        assert len(server.requests) == 3
        assert len(kept(tmp_path / "out" / "trial", "pictures")) == 2
        assert not (tmp_path / "out" / "meta.json").exists()

        assert "AltText: 3 requests for 5 samples" in command("curate", config)
        assert "requests" not in command("curate", config)
        assert len(server.requests) == 6
    assert exchanges(tmp_path / "out", "pictures") == [["<image>\nWrite alt text for this image.", "A blur."]] * 5


def test_a_sample_that_could_not_be_made_is_listed_and_tried_again(tmp_path):
    with serving(lambda content: "") as server:
        config = write_curation(
            tmp_path, picture_rows(tmp_path, "cat"), [{"step": f"{STEPS}:AltText", **server.settings}]
        )
        output = run(config)
        assert (len(kept(output)), reasons(output)) == (1, ["the model's reply is empty or an error: ''"])
        server.answer = lambda content: "A blur."
        assert (len(kept(run(config))), reasons(output)) == (2, [])


def test_no_other_copy_of_a_changed_image_is_kept_and_its_original_can_be_a_leak(tmp_path):
    original = encoded(photo(0))
    table = {"image": [{"bytes": original}], "decoded_image": [{"bytes": original}], "caption": ["A blur."]}
    pq.write_table(pa.table(table), tmp_path / "rows.parquet")
    with tarfile.open(tmp_path / "rows.tar", "w") as archive:
        fields = json.dumps({"image": "png", "caption": "A blur."}).encode()
        add_members(archive, {"a.json": fields, "a.png": original, "a.orig.png": original, "a.cls": b"7"})
    sources = {kind: {"annotation": str(tmp_path / f"rows.{kind}")} for kind in ("parquet", "tar")}
    mirror = {"step": f"{STEPS}:Mirror"}
    output = curated(tmp_path, sources, [mirror])
    assert len(trained_on(output)) == 2
    for kind in sources:
        written = (output / "kept" / kind / "000000.tar").read_bytes()
        assert original not in written and base64.b64encode(original) not in written
        assert b"left out, as a step has changed" in written
    assert b"a.cls" in written

    result = api.curate(write_curation(tmp_path, sources, [mirror, {"step": "duplicates", "test_sets": sources}]))
    assert [line["step"] for line in read_lines(result.rejected)] == ["duplicates.leaks"] * 2
