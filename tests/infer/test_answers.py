"""A tiny model learns four answers by heart; then every way of asking must give them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoProcessor

from internvl_train.config import ModelConfig
from internvl_train.data.rows.chats import question
from internvl_train.data.sample import File
from internvl_train.errors import UserError
from internvl_train.infer.answering import Answerer
from internvl_train.model.blueprint import describe
from internvl_train.model.pixels import Normalize
from tests.builders import REFERENCE, row, run, save_llm, write_config, write_source
from tests.data.writers import write_tar, write_video
from tests.launching import command

IMAGES = REFERENCE / "images"
SYSTEM_PROMPT = 'Say "{{ 1 + 1 }}" \\n {% raw %} it\'s\n条纹.'
ROWS = [
    row("What is this?", "a red circle", image="a.png"),
    row("What is this?", "<ref>stripes</ref> 条纹", image="b.png"),
    row("<image>\nWhat is this?", "blue", image="c.png"),
    row("Describe the picture, if there is one.", "none"),
]


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def trained(request, tmp_path_factory, parts):
    folder = tmp_path_factory.mktemp("trained")
    model = parts | {"llm": save_llm(folder / "llm", "llama", request.param), "system_prompt": SYSTEM_PROMPT}
    sources = {"s": write_source(folder / "rows.jsonl", ROWS, max_dynamic_patch=3)}
    (folder / "meta.json").write_text(json.dumps(sources))
    return run(write_config(folder, sources, model, train={"max_steps": 150, "learning_rate": 5e-3})).parent


def test_stock_transformers_gives_the_answers_and_stops(trained):
    script = [sys.executable, Path(__file__).with_name("stock_answers.py")]
    output = subprocess.check_output([*script, trained / "run" / "model", IMAGES, trained / "rows.jsonl"], timeout=300)
    assert json.loads(output.splitlines()[-1]) == [one["conversations"][1]["value"] + "<|im_end|>" for one in ROWS]


@pytest.mark.parametrize("image", ["a.png", "b.png", "c.png"])
def test_the_stock_processor_gives_our_ids_and_pixels(trained, image):
    blueprint = describe(ModelConfig(path=str(trained / "run" / "model")))
    assert blueprint.system_prompt == SYSTEM_PROMPT
    ours = Answerer(blueprint).prompt(question("What is this?", [File(str(IMAGES / image))]))
    content = [{"type": "image", "path": str(IMAGES / image)}, {"type": "text", "text": "What is this?"}]
    stock = AutoProcessor.from_pretrained(trained / "run" / "model").apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True, tokenize=True, return_dict=True
    )
    assert list(stock["input_ids"][0]) == ours.ids.tolist()
    assert len(ours.tiles[0]) <= 4
    torch.testing.assert_close(
        torch.stack(list(stock["pixel_values"])), Normalize(blueprint.preprocessing)(ours.tiles[0])
    )


@pytest.mark.parametrize("batch_size", [1, 3])
def test_eval_scores_right_wrong_and_bad_rows(trained, tmp_path, batch_size):
    others = [row("What is this?", " blue\n", image="c.png"), row("What is this?", "Blue", image="c.png"), "{"]
    meta = json.loads((trained / "meta.json").read_text()) | {"t": write_source(tmp_path / "t.jsonl", others)}
    (tmp_path / "meta.json").write_text(json.dumps(meta))
    output = command("eval", trained / "run" / "model", tmp_path / "meta.json", "--json", "--batch-size", batch_size)
    by_source = {"s": {"exact_match": 1}, "t": {"exact_match": 0.5}}
    assert json.loads(output) == {"exact_match": 5 / 6, "samples": 6, "skipped": 1, "sources": by_source}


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
