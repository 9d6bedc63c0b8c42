"""A tiny model learns four answers by heart; then every way of asking must give them."""

import csv
import json
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor

from internvl_train import api
from internvl_train.config import FrameLimits, ModelConfig
from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.sources.rows.placing import question_sample
from internvl_train.errors import UserError
from internvl_train.infer.answer_log import AnswerLog
from internvl_train.infer.chain_of_thought import INSTRUCTION
from internvl_train.infer.generation import AnswerGenerator
from internvl_train.infer.prompts import build_prompt
from internvl_train.infer.requests import Reply
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.pixel_normalization import Normalize
from tests.builders import REFERENCE, read_lines, row, run, save_llm, tiles_of, write_config, write_source
from tests.data.writers import write_tar, write_video
from tests.launching import command, launch
from tests.report.parsed_page import ParsedPage

IMAGES = REFERENCE / "images"
SYSTEM_PROMPT = 'Say "{{ 1 + 1 }}" \\n {% raw %} it\'s\n条纹.'
ROWS = [
    row("What is this?", "a red circle", image="a.png"),
    row("What is this?", "<ref>stripes</ref> 条纹", image="b.png"),
    row("<image>\nWhat is this?", "blue", image="c.png"),
    row("Describe the picture, if there is one.", "none"),
]
OTHER_ROWS = [
    row("<image>\nWhat is this?", "blue", "And now?", "still blue", image="c.png"),
    row("Count." + INSTRUCTION, "1 2\nAnswer: 2"),
    row("Go on.", "ab" * 30),
    row("Think.", "<think>the answer is blue, or so it seems</think>\n\nred"),
    row("Sum.", "=1+1"),
]


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Predictions go to the working directory.


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def trained(request, tmp_path_factory, parts):
    """Return a folder with rows.jsonl, its meta.json, and run/model, which has learned those rows."""
    folder = tmp_path_factory.mktemp("trained")
    model = parts | {"llm": save_llm(folder / "llm", "llama", request.param), "system_prompt": SYSTEM_PROMPT}
    sources = {"s": write_source(folder / "rows.jsonl", ROWS, max_dynamic_patch=3)}
    (folder / "meta.json").write_text(json.dumps(sources))
    sources["others"] = write_source(folder / "others.jsonl", OTHER_ROWS, max_dynamic_patch=3)
    return run(write_config(folder, sources, model, train={"max_steps": 200, "learning_rate": 5e-3})).parent


def write_meta(folder, rows):
    (folder / "meta.json").write_text(json.dumps({"s": write_source(folder / "rows.jsonl", rows)}))
    return folder / "meta.json"


def test_stock_transformers_gives_the_answers_and_stops(trained):
    script = [sys.executable, Path(__file__).with_name("stock_answers.py")]
    output = subprocess.check_output([*script, trained / "run" / "model", IMAGES, trained / "rows.jsonl"], timeout=300)
    expected = [learned["conversations"][1]["value"] + "<|im_end|>" for learned in ROWS]
    assert json.loads(output.splitlines()[-1]) == expected


@pytest.mark.parametrize("image", ["a.png", "b.png", "c.png"])
def test_the_stock_processor_gives_our_ids_and_pixels(trained, image):
    blueprint = read_blueprint(ModelConfig(path=str(trained / "run" / "model")))
    assert blueprint.system_prompt == SYSTEM_PROMPT
    ours = build_prompt(question_sample("What is this?", [MediaFile(str(IMAGES / image))]), blueprint)
    content = [{"type": "image", "path": str(IMAGES / image)}, {"type": "text", "text": "What is this?"}]
    stock = AutoProcessor.from_pretrained(trained / "run" / "model").apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True, return_dict=True
    )
    assert list(stock["input_ids"][0]) == ours.ids.tolist()
    assert len(tiles_of(ours)) <= 4
    torch.testing.assert_close(
        torch.stack(list(stock["pixel_values"])), Normalize(blueprint.preprocessing)(tiles_of(ours))
    )


@pytest.mark.parametrize("batch_size", [1, 3])
def test_eval_scores_right_wrong_and_bad_rows(trained, tmp_path, batch_size):
    others = [row("What is this?", " blue\n", image="c.png"), row("What is this?", "Blue", image="c.png"), "{"]
    meta = json.loads((trained / "meta.json").read_text()) | {"t": write_source(tmp_path / "t.jsonl", others)}
    (tmp_path / "meta.json").write_text(json.dumps(meta))
    output = command("eval", trained / "run" / "model", tmp_path / "meta.json", "--json", "--batch-size", batch_size)
    by_source = {"s": {"exact_match": 1, "looping": 0}, "t": {"exact_match": 0.5, "looping": 0}}
    assert json.loads(output) == {
        "exact_match": 5 / 6,
        "looping": 0,
        "samples": 6,
        "skipped": 1,
        "cut": 0,
        "sources": by_source,
    }


def test_chat_answers_with_and_without_an_image(trained):
    model = trained / "run" / "model"
    assert command("chat", model, "--image", IMAGES / "b.png", "What is this?") == "<ref>stripes</ref> 条纹\n"
    assert command("chat", model, "Describe the picture, if there is one.") == "none\n"
    with pytest.raises(UserError, match="1 <image> placeholders for 0 images"):
        command("chat", model, "<image>")


def test_eval_reads_other_containers_and_video(trained, tmp_path):
    members = {"0.png": (IMAGES / "c.png").read_bytes(), "0.txt": b"blue", "1.json": {"texts": ["A document."]}}
    members |= {"2.mp4": Path(write_video(tmp_path / "a.mp4", 5)).read_bytes(), "2.txt": b"unseen"}
    source = {"annotation": write_tar(tmp_path / "0.tar", members), "caption_prompt": "What is this?"}
    (tmp_path / "meta.json").write_text(json.dumps({"s": source}))
    figures = json.loads(command("eval", trained / "run" / "model", tmp_path / "meta.json", "--json"))
    assert [figures[key] for key in ("exact_match", "samples", "skipped")] == [0.5, 2, 1]


def test_eval_scores_by_other_metrics_and_saves_its_predictions(trained, tmp_path):
    rows = [
        row("What is this?", "?", image="c.png") | {"answers": ["Blue.", "blue", "red", "red"], "id": 7},
        row("What is this?", "?", image="a.png") | {"answers": [{"answer": "a red circus"}] * 10},
        row("What is this?", "one answer is too few", image="a.png"),
    ]
    arguments = [trained / "run" / "model", write_meta(tmp_path, rows), "--metric", "anls", "--metric", "vqa_accuracy"]
    figures = json.loads(command("eval", *arguments, "--json"))
    expected = {"exact_match": 0.5, "anls": (1 + 10 / 12) / 2, "vqa_accuracy": 0.5 / 2, "skipped": 1}
    assert {key: figures[key] for key in expected} == pytest.approx(expected)
    (saved,) = (tmp_path / "runs" / "predictions").glob("*.jsonl")
    assert [(line["id"], line["row"], line["answer"]) for line in read_lines(saved)] == [
        (7, 1, "blue"),
        (None, 2, "a red circle"),
    ]
    command("eval", *arguments, "--output", saved)
    with pytest.raises(UserError, match="other than predictions"):
        command("eval", *arguments, "--output", tmp_path / "rows.jsonl")


def test_eval_reads_a_chain_of_thought_and_counts_loops(trained, tmp_path):
    model = trained / "run" / "model"
    meta = write_meta(tmp_path, [row("Count.", "2")])
    assert json.loads(command("eval", model, meta, "--cot", "--json"))["exact_match"] == 1
    meta = write_meta(tmp_path, [row("Go on.", "no"), ROWS[0]])
    assert json.loads(command("eval", model, meta, "--max-new-tokens", 40, "--json"))["looping"] == 0.5


@pytest.mark.parametrize("trained", ["bytes"], indirect=True)
def test_votes_are_the_same_on_two_ranks_as_in_one_process(trained, tmp_path):
    rows = [*ROWS, "{", row("?", "lost", image="gone.png"), *ROWS]
    meta = write_meta(tmp_path, rows)
    arguments = ["eval", trained / "run" / "model", meta, "--votes", 9, "--temperature", 1.2, "--json"]
    alone = json.loads(command(*arguments, "--output", "alone.jsonl"))
    assert json.loads(launch("torchrun", *arguments, "--output", tmp_path / "two.jsonl").stdout) == alone
    lines = read_lines(tmp_path / "alone.jsonl")
    assert read_lines(tmp_path / "two.jsonl") == lines
    assert (alone["samples"], alone["skipped"]) == (8, 2)
    assert any(len(set(line["generated"])) > 1 for line in lines)
    for line in lines:
        votes = [text.strip().lower() for text in line["generated"]]
        assert len(votes) == 9
        most_votes = max(votes.count(vote) for vote in votes if vote)
        assert votes.count(line["answer"].strip().lower()) == most_votes


def test_chat_holds_a_conversation(trained):
    typed = "What is this?\n\n<image>\nAnd now?\n"
    assert command("chat", trained / "run" / "model", "--image", IMAGES / "c.png", typed=typed) == "blue\nstill blue\n"


def test_chat_takes_a_video_and_several_images(trained, tmp_path, monkeypatch):
    def answer_with_tile_count(generator, requests):
        for request, prompt in map(generator._load, requests):
            yield request, [Reply(str(len(tiles_of(prompt))), is_cut=False)]

    monkeypatch.setattr(AnswerGenerator, "answer", answer_with_tile_count)
    media = ["--video", write_video(tmp_path / "a.mp4", 9), "--image", IMAGES / "a.png", "--image", IMAGES / "b.png"]
    assert command("chat", trained / "run" / "model", *media, "--frames", 3, "?") == "5\n"


def test_the_stock_processor_on_several_images_and_on_video(trained):
    """It matches ours given the tile limit divided among the images, and frames as labelled images, as the docs say.

    Its own form for a video differs only in the frames' labels.
    """
    folder = trained / "run" / "model"
    blueprint = read_blueprint(ModelConfig(path=str(folder)))
    processor = AutoProcessor.from_pretrained(folder)
    files = [MediaFile(str(IMAGES / name)) for name in ("a.png", "b.png", "c.png")]
    images = [Image.open(file.name) for file in files]

    def chat_text(content):
        return processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    def are_equal(ours, stock):
        pixels = Normalize(blueprint.preprocessing)(tiles_of(ours))
        has_same_ids = stock["input_ids"][0].tolist() == ours.ids.tolist()
        return has_same_ids and torch.allclose(stock["pixel_values"], pixels, atol=1e-5)

    process = partial(processor, add_special_tokens=False, return_tensors="pt")
    several = build_prompt(question_sample("Compare.", files), blueprint, max_tiles=6)
    listed = chat_text([*[{"type": "image"}] * 3, {"type": "text", "text": "Compare."}])
    assert are_equal(several, process(text=listed, images=images, max_patches=6 // 3))
    assert not are_equal(several, process(text=listed, images=images, max_patches=6))

    video = build_prompt(
        question_sample("What happens?", [Video(tuple(files))]), blueprint, frame_limits=FrameLimits(1, 3, False)
    )
    frames = "".join(f"Frame-{number}: <IMG_CONTEXT>\n" for number in (1, 2, 3))
    assert are_equal(video, process(text=chat_text(frames + "What happens?"), images=images, crop_to_patches=False))
    native = process(
        text=chat_text("<video>\nWhat happens?"),
        videos=[[image.resize((56, 56)) for image in images]],
        do_sample_frames=False,
    )
    assert processor.decode(native["input_ids"][0]) == processor.decode(video.ids).replace("Frame-", "Frame")


only_one_tokenizer = pytest.mark.parametrize("trained", ["bytes"], indirect=True)


@only_one_tokenizer
def test_a_thought_gets_room_and_is_not_scored_and_a_cut_answer_is_marked(trained, tmp_path):
    rows = [{"question": "Think.", "answers": ["red"]}, {"question": "Go on.", "answers": ["ab"]}, "never read"]
    arguments = ["eval", trained / "run", write_meta(tmp_path, rows), "--limit", 2, "--json", "--output", "out.jsonl"]
    figures = json.loads(command(*arguments))
    assert [figures[key] for key in ("exact_match", "cut", "samples", "skipped")] == [0.5, 1, 2, 0]
    thinking, endless = read_lines(tmp_path / "out.jsonl")
    assert (thinking["answer"], thinking["cut"], endless["cut"]) == ("red", False, True)
    assert json.loads(command(*arguments, "--max-new-tokens", 5))["cut"] == 2
    assert read_lines(tmp_path / "out.jsonl")[0]["answer"] == ""


@only_one_tokenizer
def test_the_page_has_the_worst_answers_first_and_users_text_as_text(trained, tmp_path):
    (tmp_path / "my_metrics.py").write_text("def length(answer, truth):\n    return len(answer)\n")
    labels = ["blue", "blues", "<script>x</script>"]
    meta = write_meta(tmp_path, [row("What is this?", label, image="c.png") for label in labels])
    result = api.evaluate(trained / "run", meta, metrics=["cer", "my_metrics:length"], output="out.jsonl")
    assert result.scores()["length"] == 4
    page = ParsedPage(result.page)
    assert [text.split(", ")[1][:5] for text in page.texts["p"] if ", row " in text] == ["row 3", "row 2"]
    tags = [tag for tag, _ in page.elements]
    assert (tags.count("img"), tags.count("script")) == (2, 0)
    result.page.write_text("mine")
    with pytest.raises(UserError, match="would be replaced"):
        api.evaluate(trained / "run", meta, output="out.jsonl")


@only_one_tokenizer
def test_predict_answers_a_folder_and_rows_without_answers(trained, tmp_path):
    folder = Path(shutil.copytree(IMAGES, tmp_path / "pictures"))
    (folder / "deep").mkdir()
    (folder / "c.png").rename(folder / "deep" / "c.png")
    (folder / "broken.png").write_text("no picture")
    for _ in range(2):  # The second time, the folder has a table in it.
        printed = command(
            "predict", trained / "run", folder, "--output", folder / "out.csv", "--prompt", "What is this?"
        )
        assert "3 answers" in printed
        assert "1 row skipped" in printed
    table = list(csv.DictReader((folder / "out.csv").read_text(encoding="utf-8-sig").splitlines()))
    expected = [("a.png", "a red circle"), ("b.png", "<ref>stripes</ref> 条纹"), ("deep/c.png", "blue")]
    assert [(line["image"], line["answer"]) for line in table] == expected

    (folder / "rows.csv").write_text("id,image,question,answer\n7,a.png,What is this?,\n8,,Sum.,\n9,,Think.,old\n")
    answers = api.predict(trained / "run", folder / "rows.csv", "rows.csv").answers
    assert [(answer.id, answer.answer) for answer in answers] == [("7", "a red circle"), ("8", "=1+1"), ("9", "red")]
    assert answers[2].reasoning.startswith("the answer is")
    assert ",'=1+1," in (tmp_path / "rows.csv").read_text(encoding="utf-8-sig")

    chat = {"image": "c.png", "conversations": OTHER_ROWS[0]["conversations"][:3]}
    meta = write_meta(tmp_path, [{"image": "a.png"}, chat])
    answers = api.predict(trained / "run", meta, prompt="What is this?").answers
    assert [answer.answer for answer in answers] == ["a red circle", "still blue"]
    assert "--prompt" in api.predict(trained / "run", meta).skipped[0].reason


@only_one_tokenizer
def test_predict_goes_on_after_a_stop_on_two_ranks_and_replaces_only_its_own_file(trained, tmp_path, monkeypatch):
    output = tmp_path / "out.jsonl"
    meta = write_meta(tmp_path, ROWS)
    expected = [learned["conversations"][1]["value"] for learned in ROWS]
    add = AnswerLog.add

    def add_and_die(log, key, reply):
        add(log, key, reply)
        with log._own_file.open("a") as file:
            file.write('{"key": "half a li')
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(AnswerLog, "add", add_and_die)
        api.predict(trained / "run", meta, output)
    assert not output.exists()
    assert "gave 1 of the answers" in launch("torchrun", "predict", trained / "run", meta, "--output", output).stderr
    assert [line["answer"] for line in read_lines(output)] == expected

    write_meta(tmp_path, [row("Sum.", "?"), *ROWS[:2], ROWS[2] | {"image": "a.png"}])
    result = api.predict(trained / "run", meta, output)
    assert [answer.answer for answer in result.answers] == ["=1+1", *expected[:2], expected[0]]
    assert result.reused == 3
    with pytest.raises(UserError, match="written for more rows"):
        api.predict(trained / "run", meta, output, limit=1)
    with pytest.raises(UserError, match="another model"):
        api.predict(REFERENCE / "model", meta, output)
    output.write_text(output.read_text() + "a note\n")
    with pytest.raises(UserError, match="not as `predict` wrote it"):
        api.predict(trained / "run", meta, output)
    output.unlink()
    assert api.predict(trained / "run", meta, output).reused == 0
