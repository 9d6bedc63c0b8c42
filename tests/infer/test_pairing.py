"""`pairs`, by both methods: through a scripted server, and in process against stock transformers."""

import json
from itertools import cycle

import pytest
import torch
from transformers import AutoProcessor

from internvl_train import api
from internvl_train.errors import UserError
from tests.builders import REFERENCE, read_lines, read_metrics, row, run, snapshot, write_config, write_source
from tests.chat_server import serving
from tests.launching import command, launch
from tests.oracle import stock_inputs
from tests.pairs import stock_model

IMAGES = REFERENCE / "images"
LONG = "The picture has a large red circle on top of some stripes that are blue."


def write_meta(folder, rows, **settings):
    (folder / "meta.json").write_text(json.dumps({"s": write_source(folder / "rows.jsonl", rows, **settings)}))
    return folder / "meta.json"


def pairs_in(folder):
    """Return the question, the chosen and the rejected text of each pair."""
    lines = read_lines(folder / "pairs" / "s.jsonl")
    return [tuple(turn["content"] for turn in line["messages"] + line["chosen"] + line["rejected"]) for line in lines]


def scripted(answers_by_question):
    answers = {question: cycle(texts) for question, texts in answers_by_question.items()}
    return serving(lambda content: next(answers[content if isinstance(content, str) else content[-1]["text"]]))


def test_right_answers_are_set_against_the_commonest_mistakes(tmp_path):
    answers = {
        "Colour?": ["green", "red", "blue", "blue"],
        "Easy?": ["yes"],
        "Hard?": ["no"],
        "Cut?": ["yes…", "no"],
        "Refused?": [400],
    }
    rows = [row("Colour?", "red", image="a.png"), *(row(question, "yes") for question in list(answers)[1:])]
    meta = write_meta(tmp_path, rows, max_dynamic_patch=2)
    with scripted(answers) as server:
        arguments = [
            "pairs",
            "m",
            meta,
            "--output-dir",
            tmp_path / "out",
            "--samples",
            4,
            "--url",
            server.settings["url"],
        ]
        printed = command(*arguments)
        assert len({request["seed"] for request in server.requests[:4]}) > 1
        assert {request["temperature"] for request in server.requests} == {1}
        written = snapshot(tmp_path / "out" / "pairs")
        server.requests.clear()
        assert "An earlier start had answered 4 requests" in command(*arguments)
        assert {request["messages"][0]["content"] for request in server.requests} == {"Refused?"}
    assert snapshot(tmp_path / "out" / "pairs") == written
    assert pairs_in(tmp_path / "out") == [("<image>\nColour?", "red", "blue"), ("<image>\nColour?", "red", "green")]
    assert "2 rows gave none: no sampled answer was right\n  1 row gave none: no sampled answer was wrong" in printed
    assert [line["row"] for line in read_lines(tmp_path / "out" / "skipped.jsonl")] == [5]

    made = str(tmp_path / "out" / "meta.json")
    line = read_metrics(run(write_config(tmp_path, made, train={"objective": "mpo", "packs_per_step": 1})))[0]
    assert line["samples"] == 2
    assert 2 <= line["tiles"] <= 6


def test_an_error_rate_counts_downward(tmp_path):
    with scripted({"Read.": ["abcdefghiX", "abcXXXXXXX"]}) as server:
        meta = write_meta(tmp_path, [row("Read.", "abcdefghij")])
        api.pairs("m", meta, tmp_path / "out", url=server.settings["url"], metric="cer", threshold=0.2, samples=2)
    assert pairs_in(tmp_path / "out") == [("Read.", "abcdefghiX", "abcXXXXXXX")]


def test_a_server_completes_half_an_answer_without_the_picture(tmp_path):
    meta = write_meta(tmp_path, [{"image": "a.png", "question": "Describe."}, {"question": "No picture."}])
    with serving(lambda content: " and a dog." if isinstance(content, str) else "A red circle on stripes.") as server:
        with pytest.raises(UserError, match="does not show that it goes on from half an answer"):
            api.pairs("m", meta, tmp_path / "out", url=server.settings["url"])
        server.continues_answers = True
        result = api.pairs("m", meta, tmp_path / "out", url=server.settings["url"])
    assert pairs_in(tmp_path / "out") == [("<image>\nDescribe.", "A red circle on stripes.", "A red circle and a dog.")]
    assert server.requests[-1]["messages"] == [
        {"role": "user", "content": "Describe."},
        {"role": "assistant", "content": "A red circle"},
    ]
    assert result.unpaired_rows == {"it has no picture to take away": 1}


def test_nothing_is_written_without_a_pair_or_over_other_files(tmp_path):
    meta = write_meta(tmp_path, [row("Easy?", "yes")])
    before = meta.read_bytes()
    with scripted({"Easy?": ["yes"]}) as server:
        with pytest.raises(UserError, match=r"No row gave a pair.*\n  1: no sampled answer was wrong"):
            api.pairs("m", meta, tmp_path / "out", url=server.settings["url"])
        with pytest.raises(UserError, match=r"meta\.json is not as `pairs` wrote it"):
            api.pairs("m", meta, tmp_path, url=server.settings["url"])
    assert meta.read_bytes() == before
    assert not (tmp_path / "out" / "meta.json").exists()


@pytest.fixture(scope="module")
def model(tmp_path_factory, parts):
    """It describes a picture by heart, goes on otherwise without one, and is unsure of a colour."""
    folder = tmp_path_factory.mktemp("trained")
    rows = [row("Describe.", LONG, image="a.png"), row("Describe.", LONG[:40] + " grass.")]
    rows += [row("Colour?", colour, image="b.png") for colour in ("red", "blue")]
    source = {"s": write_source(folder / "rows.jsonl", rows, max_dynamic_patch=1)}
    return run(write_config(folder, source, parts, train={"max_steps": 150, "learning_rate": 8e-3})) / "model"


def test_in_process_both_methods_run_in_one_go_and_ranks_make_the_same(tmp_path, model):
    rows = [row("Describe.", LONG, image="a.png"), row("Colour?", "red", image="b.png")]
    meta = write_meta(tmp_path, rows, max_dynamic_patch=1)
    result = api.pairs(model, meta, tmp_path / "alone", pairs_per_row=1, samples=12)
    assert result.pairs == {"completion": 1, "correctness": 1}
    (_, whole, blind), colours = pairs_in(tmp_path / "alone")
    assert (whole, colours[1:]) == (LONG, ("red", "blue"))

    processor = AutoProcessor.from_pretrained(model)
    start = "The picture has a large red circle on"
    prompt = stock_inputs(processor, row("Describe.", ""), IMAGES, 1, generation=True)["input_ids"]
    ids = torch.cat([prompt, torch.tensor([processor.tokenizer.encode(start, add_special_tokens=False)])], dim=1)
    output = stock_model(model).generate(input_ids=ids, max_new_tokens=80)
    assert blind == processor.decode(output[0, prompt.shape[1] :], skip_special_tokens=True) != whole

    launch("torchrun", "pairs", model, meta, "--output-dir", tmp_path / "ranks", "--pairs-per-row", 1, "--samples", 12)
    assert pairs_in(tmp_path / "ranks") == pairs_in(tmp_path / "alone")
