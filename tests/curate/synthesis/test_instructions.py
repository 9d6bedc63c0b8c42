"""`instructions`, against a scripted server."""

import pytest
import torch
import transformers

from internvl_train.curate.models.request import Reply
from internvl_train.curate.synthesis.instructions import answers_agree, exchanges_in
from internvl_train.curate.synthesis.scenes import Scene
from tests.builders import jolt, write_source
from tests.chat_server import serving
from tests.curate.curating import curated, exchanges, kept, photo, reasons, saved, trained_on

STEP = {"step": "instructions", "questions": 7}


def written(*pairs):
    return "\n".join(f"Question: {question}\nAnswer: {answer}" for question, answer in pairs)


def test_questions_are_judged_and_their_boxes_must_be_the_rows(tmp_path):
    def answer(prompt):
        if "Score: N" in prompt:
            return "Score: 3" if "purple" in prompt else "Hm." if "How old" in prompt else "Score: 4/5"
        return written(
            ("Where is the cup?", "At (100, 100, 200, 500)."),
            ("Where is the plate?", "<box>[[1, 2, 3, 4]]</box>"),
            ("What colour is it?", "It is purple."),
            ("How old is it?", "New."),
            ("What does the caption say?", "A cup."),
            ("What is written <image> there?", "SALE"),
            ("Where exactly?", "At <bbox>."),
        )

    fields = {"caption": "A cup.", "objects": {"ref": ["cup"], "bbox": [[20, 10, 40, 50]]}}
    ocr = [{"text": "SALE", "box": [5, 6, 7, 8]}]
    rows = [{"image": saved(tmp_path, "a.png", photo(0, (200, 100))), **fields, "ocr": ocr}]
    with serving(answer) as server:
        output = curated(tmp_path, rows, [STEP | server.settings])
    prompt = server.requests[0]["messages"][0]["content"]
    assert 'Caption: A cup.\nObject: cup at [100, 100, 200, 500]\nText: "SALE" at [5, 6, 7, 8]' in prompt
    assert exchanges(output) == [
        ["<image>\nWhere is the cup?", "At <box>[[100, 100, 200, 500]]</box>."],
        ["<image>\nWhat is written  there?", "SALE"],
    ]
    event = kept(output)[1]["curation"][-1]
    assert (event["score"], event["model"], event["prompt"]) == (4, "m", prompt)
    assert reasons(output) == [
        "the box [1, 2, 3, 4] is not among those that the model was given",
        "the judge gives it 3 of 5",
        "it speaks of notes that the trained model will not see",
        "training could not read the new sample: the text has 1 <bbox> tags, and `objects` has 0 for them",
    ]
    assert reasons(output, "undecided.jsonl") == ["the judge's reply has no score: 'Hm.'"]
    assert len(trained_on(output)) == 3


def test_a_vlm_votes_and_like_questions_about_one_image_merge_across_sources(tmp_path):
    replies = [
        written(("What colour is the cat?", "Black."), ("How many cats are there?", "Two.")),
        written(("Which color is this cat?", "It is black."), ("What colour is the dog?", "Black.")),
    ]

    def answer(content):
        assert content[0]["type"] == "image_url"
        prompt = content[-1]["text"]
        return replies["other words" in prompt] if "Use this form" in prompt else "3" if "many" in prompt else "black"

    first, second = (saved(tmp_path, f"{number}.png", photo(number)) for number in range(2))
    sources = {
        "s": write_source(tmp_path / "s.jsonl", [{"image": first}, {"image": second}], tmp_path),
        "t": write_source(tmp_path / "t.jsonl", [{"image": first, "caption": "In other words."}], tmp_path),
    }
    with serving(answer) as server:
        output = curated(tmp_path, sources, [STEP | server.settings | {"sees": "image", "check": "vote"}])
    assert exchanges(output) == [["<image>\nWhat colour is the cat?", "Black."]] * 2
    assert len(kept(output)) == 2
    assert exchanges(output, "t") == [["<image>\nWhat colour is the dog?", "Black."]]
    assert reasons(output) == [
        *["0 of 3 votes agree"] * 2,
        "its question is like that of a sample made of row 1 of s.jsonl (source `s`)",
    ]


@torch.no_grad()
def test_a_detector_gives_the_boxes_that_its_pipeline_does(tmp_path):
    torch.manual_seed(0)
    config = transformers.YolosConfig(
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=[32, 32],
        num_detection_tokens=1,
        id2label={0: "cup"},
    )
    model = jolt(transformers.YolosForObjectDetection(config)).eval()
    processor = transformers.YolosImageProcessor(size={"height": 32, "width": 32})
    for part in (model, processor):
        part.save_pretrained(tmp_path / "detector")
    x, y, width, height = model(**processor(photo(0), return_tensors="pt")).pred_boxes[0, 0].tolist()
    box = [
        round(1000 * min(1, max(0, corner)))
        for corner in (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    ]

    with serving(lambda prompt: "Score: 5" if "Score: N" in prompt else written(("Where?", box))) as server:
        step = STEP | server.settings | {"detector": str(tmp_path / "detector"), "detector_at_least": 0}
        output = curated(tmp_path, [{"image": saved(tmp_path, "a.png", photo(0))}], [step])
    assert exchanges(output) == [["<image>\nWhere?", f"<box>[{box}]</box>"]]


@pytest.mark.parametrize(
    ("text", "is_cut_off", "expected"),
    [
        ("Sure!\n1. **Question:** Why?\n   **Answer:** So.\n\nAnything else?", False, [("Why?", "So.")]),
        ("Q1: Why?\nA1: So.\nAnd so.\n\nQ2: How? Answer: Thus.", False, [("Why?", "So.\nAnd so."), ("How?", "Thus.")]),
        (
            "Q: Why?\nA: So.\n\n### Pair 2\nQ: What?\nA: These:\n\n- a\n- b",
            False,
            [("Why?", "So."), ("What?", "These:\n\n- a\n- b")],
        ),
        (
            '1. Why?\n\nAnswer: "So."\n**2. Topic 2**\n2. How?\nAnswer: Thus.\nI hope this helps!',
            False,
            [("Why?", "So."), ("How?", "Thus.")],
        ),
        ("问题：为什么？\n答案：因为。", False, [("为什么？", "因为。")]),
        ("Question: Why?\nAnswer: So.\nQuestion: How?\nAnswer: Th", True, [("Why?", "So.")]),
        ("Question: ...\nAnswer: ...\nQuestion: Alone?", False, []),
    ],
)
def test_replies_are_read_as_models_write_them(text, is_cut_off, expected):
    assert exchanges_in(Reply(text, is_cut_off)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "[1, 2, 3, 5]",
        "(1, 2), (3, 5)",
        "<box>near</box>",
        "[1, 2, 3]",
        "at 9, 8, 7, 6",
        "[[1, 2, 3, 4], [0.1, 0.2, 0.3, 0.4]]",
    ],
)
def test_a_made_up_box_is_found_in_any_notation(text):
    scene = Scene(b"", "Object: cup at [1, 2, 3, 4]", frozenset({(1, 2, 3, 4)}), None)
    assert scene.foreign_box(text)
    assert not scene.foreign_box("<box>[[1, 2, 3, 4]]</box> or (1, 2), (3, 4), for 1,200,300,400 people")


@pytest.mark.parametrize(
    ("question", "first", "second", "agree"),
    [
        ("How many cats are there?", "There are two cats.", "2", True),
        ("How many cats are there?", "There are two cats.", "There are three cats.", False),
        ("Is it red or blue?", "It is red.", "Blue", False),
        ("Is it wet?", "Yes, it is raining.", "Yes.", True),
        ("Is it wet?", "It is wet.", "It is not wet.", False),
        ("Is there a dog?", "There is a dog.", "There is no dog.", False),
        ("Is it black?", "The cat is black.", "The cat isn't black.", False),
        ("Is it wet?", "No, it is dry.", "No.", True),
        ("What is it?", "A cup.", "", False),
    ],
)
def test_votes(question, first, second, agree):
    assert answers_agree(question, first, second) == agree
