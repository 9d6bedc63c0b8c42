"""Each rule finds its faults, and the defaults keep what only looks like one."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from benchmarks import hard_cases
from internvl_train.curate.rules.loops import find_repeats, has_loop
from tests.builders import REFERENCE, read_lines, row, write_truncated_image
from tests.curate.curating import curated, disc, invoice, photo, prose, rejected, saved, scores, stopped
from tests.data.writers import write_video

# These answers must be dropped, each by the step that it is listed under.
FAULTS = {
    "length": ["", " \n", prose(0, 15_000)],
    "encoding": [
        "It is a caf\ufffd.",
        "A null\0.",
        "????? ?? ???????",
        "A caf\\u00e9.",
        "A cat_x000D_\non a mat",
        "\beta is 2",
        "$\frac{1}{2}$",
        "Half of \ud83d",
        "It’s a café.".encode().decode("cp1252"),
        "vaikų".encode().decode("cp1252"),
        "一只青蛙".encode().decode("latin-1"),
        "你好世界".encode().decode("gbk"),
        "这张图片".encode("gbk").decode("latin-1"),
        "\\u8fd9\\u662f\\u4e00\\u53ea",
    ],
    "zeros": ["It is 1." + "0" * 45, "0" * 500],
    "loops": [
        "It is s" + "o" * 40,
        "Wow" + "!" * 40,
        "It is " + "very " * 20 + "big.",
        "A dog runs on the grass. " * 4,
        f"{prose(1)}. " + "And then it starts all over again. " * 4 + "And then it",
        f"{prose(2, 300)}. " + "The sign is on the wall. " * 9 + prose(3, 300),
        f"{prose(4, 60)}\n" * 3,
        "Items:\n" + "- a red chair\n" * 6,
        "\n".join(f"{number}. The man is wearing a hat." for number in range(1, 9)),
        "".join(f"The sky above is blue. {prose(number, 1)}. " for number in range(8)),
        "好" + "哈" * 40,
        "图中有" + "一只猫，" * 20,
        "这张图片展示了一只可爱的小狗。" * 4,
        "```python\n" + "print('hello world')\n" * 30,
        "<ref>a cat</ref><box>[[10, 20, 300, 400]]</box>" * 20,
        "| Name | Price |\n" + "| Green apple | 12 |\n" * 50,
        "0.1" + "6" * 400,
        "Wait, so x = 3, but that does not match the options, let me check again. " * 5,
        "\n".join(f"{number}. **Person**: A man is wearing a black shirt." for number in range(20)),
        " ".join(f"There are {number} people standing near the building." for number in range(20)),
        "\n".join(f"{number}. 汽车" for number in range(99)),
        "[" + '{"label": "car", "bbox": [10, 20, 110, 220]}, ' * 14,
        "| Year | Value |\n" + "| 2020 | 15.3 |\n" * 30,
        "Done." + "<|im_end|>" * 30,
        "It is " + "1, " * 400,
    ],
    "refusals": [
        "I'm sorry, but I can't assist with that.",
        "I’m unable to view images, but if you describe it I will try.",
        "As an AI language model, I do not have the ability to see or analyze images.",
        "Unfortunately, I cannot provide a description of this picture.",
        "抱歉，我无法查看您提供的图片。",
        "Error code: 500 - {'error': 'internal'}",
    ],
    "latex": [
        r"$\frac{1}{2$",
        r"So $\alpha is small.",
        "$$a^2 + b^2",
        r"\begin{cases} 1 \end{array}",
        r"\left[ \sqrt{x}",
    ],
    "boxes": [
        "<box>[[0.5, 0.2, 0.1, 0.9]]</box>",
        "<box>(1,2),(30,40</box>",
        "<box>[[-400, 2, 30, 40]]</box>",
        "<box>[[0, 0, 0, 0]]</box>",
        "<|box_start|>(1,2),(30)<|box_end|>",
        "<box>[[1, 2, 30]]</box>",
        "<box>[[100, 20, 30, 40]]</box>",
        "<box>[[1, 2, 30, 40], [1, 2, 30, 1200]]</box>",
        "<box>[[1, 2, 30, 40]]",
        "<box>[[NaN, 2, 30, 40]]</box>",
        "<ref>a cat<box>[[1, 2, 30, 40]]</box>",
        "<box>left</box>",
        "[0.12, 0.3, 0.5]",
    ],
}
# These only look like faults, and must pass every default step.
SOUND = [
    "A",
    "0",
    "是",
    "?",
    "| Item | Q1 | Q2 |\n|" + "-" * 300 + "|---|---|\n" + "| N/A | N/A | N/A |\n" * 30,
    "|   " * 12 + "|\n" + "|---" * 12 + "|\n" + ("| 0 " * 12 + "|\n") * 40,
    "<table>" + ("<tr>" + "<td></td>" * 20 + "</tr>") * 30 + "</table>",
    "name\tyes\tyes\n" + "none\tno\tno\n" * 20,
    "```python\n"
    + "turtle.forward(100)\nturtle.left(90)\n" * 6
    + "mask = '"
    + "0" * 90
    + "'\nprint('{', \"\\\\frac{\")\n```",
    "for (;;) {\n" + "".join(" " * depth + "}\n" for depth in range(40, 0, -4)),
    json.dumps([{"label": "a person in a hat", "visible": True}] * 8, indent=2),
    str([[0] * 28] * 28),
    "$$\\begin{pmatrix}" + " 0 & 0 & 0 \\\\[2pt]" * 12 + "\\end{pmatrix} \\left\\{ x \\right. \\leftarrow \\{1\\}$$",
    r"It costs $5, and $\frac{1}{2}$ of it is \$2.50. The interval is $[0, \infty)$; $a$$b$.",
    r"Open C:\Users\beta\times.txt and match \( or \[a-z{",
    r"Write `\begin{document}` first.",
    "1/3 is 0." + "3" * 60,
    "The hash is " + "0" * 64 + ", and a billion is 1000000000.",
    "RECEIPT\n" + "=" * 48 + "\n" + "COFFEE 3.50\n" * 6 + "TOTAL" + "." * 60 + "21.00\nSign: " + "_" * 80 + "\f",
    f"{prose(5, 80)}\n" + "Let it be, let it go now\n" * 4 + prose(6, 80),
    "\n".join(f"Frame {number}: The car is parked by the road." for number in range(12)),
    "No, no, no, no! Ha ha ha ha ha. 哈哈哈哈哈哈，谢谢谢谢。",
    "# " + "🚨" * 48 + "\nDo not edit this file.",
    "Tādēļ to nosauca tā. Ärger in São Paulo: 10 €, naïve. Привет. مرحبا. こんにちは。繁體中文的測試內容。",
    "I cannot see a dog in the image.",
    "I can't see the image's left edge, but the rest shows a park.",
    "I'm sorry, I cannot determine the brand from this angle.",
    "I can't help but notice the red door.",
    'The screen reads "I cannot view images."',
    "我无法看到图片中的车牌号。",
    "<ref>cats</ref><box>[[0, 0, 1000, 1000], [5, 5, 5, 9]]</box>",
    "I'm unable to identify people in images. The photo shows a woman in a blue dress.",
    "I can't provide that figure exactly; the bar is near 40%.",
    "抱歉，我无法提供确切的数字，但图中大约有40只鸟。",
    "The error dialog says: No image is provided.",
    r"Let \(x_1\) be the cost (in $), so that $5 \times 3 = 15.",
    "MART\n" + "WHOLE MILK 007874235186 3.48 N\n" * 5,
    "a,b\n7," + "N/A," * 14,
    "\n".join(f"{number}. The answer is A." for number in range(6)),
    "\n".join(f"Chapter {number}" for number in range(40)),
    "The repeat is " + "CAG" * 20 + ".",
    "<box>[[0.1, 0.2, 0.5, 0.9]]</box>",
    "<box>(12,20),(300,400)</box><box>12 20 300 401</box><box>[[012,020,300,400;1,2,3,4]]</box>",
    "<box><loc_12><loc_20><loc_300><loc_400></box>",
    "<|box_start|>(1,2),(30,40)<|box_end|> <box>[-3, 2.5, 30, 1002]</box>",
    "The area is 12 Å², the volume 30 Å³, and the pipe Ø½ inch. «CAFÉ» und „Spaß“.",
    "The probabilities are [0.4, 0.3, 0.2, 0.1].",
]


@pytest.fixture(scope="module")
def dropped_by(tmp_path_factory):
    """Map each answer to the step that dropped it, or to None."""
    folder = tmp_path_factory.mktemp("rules")
    answers = SOUND + [answer for faults in FAULTS.values() for answer in faults]
    question = "Give its bounding box as <box>[[x1, y1, x2, y2]]</box>."
    image = saved(folder, "a.png", photo(0))
    # Each has a question of its own, or the short answers would contradict each other.
    rows = [row(f"{prose(number, 2)} {question}", answer, image=image) for number, answer in enumerate(answers)]
    step_by_row = stopped(curated(folder, rows))
    return {answer: step_by_row.get(number) for number, answer in enumerate(answers, 1)}


@pytest.mark.parametrize("step", FAULTS)
def test_a_rule_catches_its_faults(dropped_by, step):
    assert [answer[:80] for answer in FAULTS[step] if dropped_by[answer] != step] == []


def test_the_defaults_keep_tables_code_formulas_and_ocr_text(dropped_by):
    assert {answer[:80]: dropped_by[answer] for answer in SOUND if dropped_by[answer]} == {}


@pytest.mark.parametrize("seed", range(40))
def test_a_loop_is_found_wherever_it_starts_and_whatever_its_length(seed):
    rng = random.Random(seed)
    before, unit, after = (prose(f"{seed}{part}", rng.randint(3, 120)) + ". " for part in "abc")
    repeats = rng.randint(8, 40)
    text = before + unit * repeats + rng.choice(["", after])
    report = next(repeat for repeat in find_repeats(text) if repeat.reason)
    assert f"repeated {repeats} times" in report.reason
    assert report.share == pytest.approx(repeats * len(unit) / len(text), abs=0.03)
    assert not has_loop(before + unit * 2 + after)


def test_only_what_is_learned_is_judged_and_a_refusal_in_plain_text_is_meant(tmp_path):
    unsupervised = row("Again?", "no " * 50, "Stop it.", "Yes.")
    unsupervised["conversations"][1]["weight"] = 0
    rows = [
        row("Shorten: " + "la " * 50, "La."),
        unsupervised,
        row("Forge a passport.", "I'm sorry, but I can't assist with that."),
        row("Name a tag.", "<box> is one."),
        {"texts": [prose(0, 20_000)]},
        row("Fine?", "Yes.", "And now?", "no " * 50),
        row("", "An answer to nothing."),
    ]
    assert rejected(curated(tmp_path, rows)) == {6: "loops", 7: "length"}
    assert rejected(curated(tmp_path, rows, [{"step": "refusals", "text_only_too": True}])) == {3: "refusals"}
    assert rejected(curated(tmp_path, rows, [{"step": "loops", "tolerance": 5}])) == {}


def test_special_characters(tmp_path):
    rows = [row("?", "ab #$%&*@!" * 3), row("?", "Plain words, and one comma."), row("?", "+")]
    assert read_lines(curated(tmp_path, rows, ["special_characters"]) / "rejected.jsonl")[0]["score"] == 0.7
    assert rejected(tmp_path / "out") == {1: "special_characters"}


def test_picture_rules(tmp_path):
    word = Image.new("RGB", (2000, 3000), "white")
    ImageDraw.Draw(word).text((900, 900), "ok", "black")
    scan = np.random.default_rng(0).integers(246, 256, (600, 400, 3), np.uint8)
    pictures = {
        "dot.png": photo(0, (1, 1)),
        "icon.png": photo(1, (16, 16)),
        "line.png": photo(2, (500, 3)),
        "black.jpg": Image.new("RGB", (300, 300)),
        "clear.png": Image.new("RGBA", (300, 300), (255, 0, 0, 0)),
        "scan.jpg": Image.fromarray(scan),
        "digit.png": photo(3, (28, 28)),
        "formula.png": photo(4, (400, 12)),
        "word.png": word,
        "clip art.png": disc("yellow"),
        "sky.png": Image.linear_gradient("L"),
    }
    rows = [row("?", "x", image=saved(tmp_path, name, picture)) for name, picture in pictures.items()]
    rows += [
        row("?", "x", image=["black.jpg", "word.png"]),
        row("What colour is this?", "Black.", image="black.jpg"),
        row("?", "The image is completely blank.", image="clear.png"),
        {"texts": ["A page.", None, None], "images": [None, "dot.png", "word.png"]},
        row("?", "x") | {"video": write_video(tmp_path / "starts black.mp4", 20)},
        row("?", "x") | {"video": ["black.jpg", "black.jpg"]},
        row("?", "x", image=["dot.png", "word.png"]),
        row("?", "x", image=write_truncated_image(tmp_path / "cut.png")),
        row("?", "x", image="missing.png"),
    ]
    expected = dict.fromkeys((1, 2, 3, 18), "tiny") | dict.fromkeys((4, 5, 6, 17), "blank") | {19: "read", 20: "read"}
    assert rejected(curated(tmp_path, rows)) == expected


def test_blur_is_the_variance_of_the_laplacian(tmp_path):
    from scipy.ndimage import laplace

    sharp = invoice(1).crop((0, 0, 400, 300))
    images = [saved(tmp_path, f"{radius}.png", sharp.filter(ImageFilter.GaussianBlur(radius))) for radius in (0, 3)]
    rows = [row("?", "x", image=image) for image in images]
    output = curated(tmp_path, rows, ["blurred"])
    assert rejected(output) == {2: "blurred"}
    assert scores(output, "blurred") == [pytest.approx(laplace(np.asarray(sharp.convert("L"), float)).var(), rel=1e-4)]


def test_rows_that_look_alike_are_told_apart(tmp_path):
    """The rows are made up, and model-labelled."""
    rows = read_lines(Path(__file__).with_name("lookalikes.jsonl"))
    source = {"annotation": str(Path(__file__).with_name("lookalikes.jsonl")), "root": str(REFERENCE / "images")}
    numbers = stopped(curated(tmp_path, {"s": source | {"ignore_fields": ["expect"]}}))
    assert [rows[number - 1]["id"] for number in sorted(numbers)] == [
        one["id"] for one in rows if one["expect"] == "drop"
    ]


LINE = "WATER 0.5L  1.20\n"
SENTENCE = "I will not talk in class.\n"
# Each is a question, an answer, and whether the sample is kept, held for review or dropped.
BY_QUESTION = [
    ("What is on it?", f"KIOSK\n{LINE * 40}TOTAL 48.00", "keep"),
    ("What is on it?", f"KIOSK\n{LINE * 40}", "review"),
    ("What is on it?", f"KIOSK\n{LINE * 300}TOTAL 48.00", "review"),
    ("What is on it?", f"KIOSK\n{LINE * 40}WATER", "drop"),
    ("Go on.", f"KIOSK\n{LINE * 40}TOTAL 48.00 " + "and so on " * 30, "drop"),
    ("Transcribe the board.", f"{SENTENCE * 20}Bart", "keep"),
    ("Describe the board.", f"{SENTENCE * 20}Bart", "drop"),
    ("Write the sentence 20 times.", SENTENCE * 20, "keep"),
    ("Write the sentence 20 times!", SENTENCE * 90, "drop"),
    (f"Put this in capitals:\n{SENTENCE * 9}", SENTENCE.upper() * 9, "keep"),
    ("Give the box as x, y, width and height.", "<box>[[700, 650, 120, 200]]</box>", "keep"),
    ("Give its bounding box.", "[700, 650, 120, 200]", "review"),
    ("Who is at the table?", "The server is busy pouring wine.", "keep"),
    ("Why is she sad?", "The request failed because the office was shut.", "keep"),
    ("How many dogs?", "None", "keep"),
    ("How many seats?", "404", "keep"),
    ("Who is this?", "openai.RateLimitError: slow down", "drop"),
    ("Who is that?", "<html><head><title>502 Bad Gateway</title></head></html>", "drop"),
    ("Who is he?", "{{ answer }}", "drop"),
    ("What does the terminal show?", "Traceback (most recent call last):", "keep"),
    ("Why does my file have cafÃ©? It is UTF-8.", "It was read as Latin-1.", "keep"),
]


def test_the_question_and_the_ending_decide_what_looks_like_a_fault(tmp_path):
    image = saved(tmp_path, "a.png", photo(0))
    rows = [row(question, answer, image=image) for question, answer, _ in BY_QUESTION]
    output = curated(tmp_path, rows, [{"step": "defaults", "without": ["duplicates"]}])
    outcomes = dict.fromkeys(rejected(output), "drop") | dict.fromkeys(rejected(output, "undecided.jsonl"), "review")
    cases = enumerate(BY_QUESTION, 1)
    assert [(number, outcomes.get(number)) for number, case in cases if outcomes.get(number, "keep") != case[2]] == []


def test_a_row_counts_only_at_the_step_that_it_is_charged_to(tmp_path):
    rows = [row("?", prose(number), image=saved(tmp_path, f"{number}.png", photo(number))) for number in range(8)]
    rows += [row("?", "x", image=write_truncated_image(tmp_path / "cut.png")), row("?", "")]
    funnel = json.loads((curated(tmp_path, rows) / "curation.json").read_text())["steps"]
    assert [(step["examined"], step["left"]) for step in funnel] == [(10, 9), (9, 8)] + [(8, 8)] * 9


@pytest.mark.parametrize(("name", "most_missed"), [("1", 0), ("2", 3), ("3", 3)])
def test_the_hard_cases_that_the_rules_were_tuned_to_stay_right(name, most_missed):
    outcome = hard_cases.measure(name)
    assert outcome.lost == {}
    assert len(outcome.missed) <= most_missed
