"""The `duplicates` step drops copies and leaks, and keeps what only resembles one."""

import random

import numpy as np
import pytest

from internvl_train.curate.duplicates.exchange import Exchange
from internvl_train.curate.duplicates.fingerprints import NUMBERED_FINGERPRINT
from internvl_train.curate.duplicates.neighbours import MAX_CANDIDATES, near_pairs
from internvl_train.errors import UserError
from tests.builders import read_lines, row, write_source
from tests.curate.curating import curated, disc, encoded, invoice, photo, prose, rejected, saved, stopped
from tests.data.writers import write_parquet, write_tar, write_video

LONG = prose("long", 60)
PASSAGE = prose("passage", 200)
# This is `LONG` with one other word.
EDITED = LONG.replace(LONG.split()[30], "changed")
SIGNS = [
    ("x != 0", "x = 0"),
    ("5! + 1", "5 + 1"),
    ("n! + 1", "n + 1"),
    ("!done", "done"),
    ("x = .5", "x = 5"),
    ("a[1:]", "a[:1]"),
    ("a.b", "a b"),
    ("x := 1", "x = 1"),
    ("if (x); y", "if (x) y"),
    ('print("1")', "print(1)"),
]


def is_duplicate(folder, first, second, **settings):
    return rejected(curated(folder, [first, second], [{"step": "duplicates", **settings}])) == {2: "duplicates"}


@pytest.fixture
def pictures(tmp_path):
    """Save the pictures that the tests' rows name."""
    for name, picture in {
        "a.png": photo(0),
        "a again.bmp": photo(0),
        "a larger.jpg": photo(0).resize((192, 128)),
        "a stretched.png": photo(0).resize((64, 96)),
        "b.png": photo(1),
        "red.png": disc((255, 0, 0)),
        "as bright a green.png": disc((0, 130, 0)),
        "1234.png": invoice(1234),
        "1234 smaller.jpg": invoice(1234).resize((600, 825)),
        "1274.png": invoice(1274),
    }.items():
        saved(tmp_path, name, picture)


def test_a_copy_is_dropped_whatever_its_shape_case_or_picture_size(tmp_path, pictures):
    pairs = [
        (
            row("Q?", "A.") | {"id": 1},
            {"messages": [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": "A."}]},
        ),
        (row("What is it?", "A dog."), row("what  is it", "A DOG")),
        (row("Tell me.", LONG), row("Tell me.", EDITED)),
        (row(PASSAGE, LONG), row(f"Please: {PASSAGE}", EDITED)),
        (
            row("介绍一下。", "长城是中国古代的军事防御工程，始建于西周时期，秦朝连接各段，今天看到的多为明代所修。"),
            row("介绍一下", "长城是中国古代的军事防御工程，始建于西周时期，秦朝连接各段，今天看到的多为明代所建。"),
        ),
        ({"texts": [PASSAGE]}, {"texts": [f"{PASSAGE} Share this page"]}),
        (row("Q?", "A.", image="a.png"), row("<image>\nQ?", "A.", image="a again.bmp")),
        (row("Q?", LONG, image="a.png"), row("Q?", EDITED, image="a larger.jpg")),
        (
            row("Signed?", "No.", image=["b.png", "1234.png"]),
            row("Signed?", "No.", image=["b.png", "1234 smaller.jpg"]),
        ),
        (row("Q?", "A.", image="a.png"), row("Q?", "A.", image="a stretched.png")),
    ]
    assert [is_duplicate(tmp_path, *pair) for pair in pairs] == [True] * len(pairs)
    assert [number for number, pair in enumerate(pairs) if is_duplicate(tmp_path, *pair, near=False)] == [0, 6]
    assert not is_duplicate(tmp_path, *pairs[2], text_similarity=0.95)


def test_a_sample_that_only_resembles_another_is_kept(tmp_path, pictures):
    video = {"video": write_video(tmp_path / "a.mp4", 40)}
    pairs = [
        (row("What is it?", "A.", image="a.png"), row("Where is it?", "A.", image="a.png")),
        (row(f"{PASSAGE} Left?", LONG, image="a.png"), row(f"{PASSAGE} Right?", LONG, image="a.png")),
        (row("Q?", "A.", image="a.png"), row("Q?", "A.", image="b.png")),
        (row("Q?", LONG, image="a.png"), row("Q?", LONG)),
        (row("What is f'(0)?", "1"), row("What is f(0)?", "1")),
        (row(f"{PASSAGE} Ascending.", LONG), row(f"{PASSAGE} Descending.", EDITED)),
        (row("Shape?", "Round.", image="red.png"), row("Shape?", "Round.", image="as bright a green.png")),
        (row("Signed?", "No.", image="1234.png"), row("Signed?", "No.", image="1274.png")),
        (row("Which?", "The first.", image=["a.png", "b.png"]), row("Which?", "The first.", image=["b.png", "a.png"])),
        (row("Q?", "A.") | video | {"clip": [0, 2]}, row("Q?", "A.") | video | {"clip": [2, 4]}),
        (row(f"{PASSAGE} Is it red?", "Yes."), row(f"{PASSAGE} Is it big?", "Yes.")),
        (row(f"{PASSAGE} Add 17.", LONG), row(f"{PASSAGE} Add 18.", EDITED)),
        (row("5*1", "5"), row("5/1", "5")),
        *((row(f"Is {one} valid?", "It is."), row(f"Is {other} valid?", "It is.")) for one, other in SIGNS),
        (row("Tell me.", LONG), row("Tell me.", PASSAGE)),
        (row("Tell me.", PASSAGE), row("Tell me.", PASSAGE, "Sure?", "Yes.")),
        (row("Q?", "A.") | {"system": "Lie."}, row("Q?", "A.")),
    ]
    assert [number for number, pair in enumerate(pairs) if is_duplicate(tmp_path, *pair)] == []


def test_copies_are_found_across_sources_and_containers_and_an_exempt_source_wins(tmp_path):
    def caption(number):
        return f"Picture {number}."

    small = {number: encoded(photo(number).resize((72, 48)), "JPEG") for number in range(5)}
    members = {}
    for number in (1, 2):
        members[f"{number}.jpg"] = small[number]
        members[f"{number}.txt"] = caption(number).encode()
    files = [{"image": saved(tmp_path, f"{n}.png", photo(n)), "caption": caption(n)} for n in (2, 3, 4, 4)]
    sources = {
        "table": {
            "annotation": write_parquet(
                tmp_path / "0.parquet", [{"image": encoded(photo(n)), "caption": caption(n)} for n in (0, 1, 3)]
            )
        },
        "tar": {"annotation": write_tar(tmp_path / "0.tar", members)},
        "files": write_source(tmp_path / "rows.jsonl", files, tmp_path, category="trusted"),
    }

    def drop_reasons(**settings):
        lines = read_lines(curated(tmp_path, sources, [{"step": "duplicates", **settings}]) / "rejected.jsonl")
        return {(line["source"], line["row"]): line["reason"] for line in lines}

    assert drop_reasons() == {
        ("tar", 1): "nearly the same as row 2 of 0.parquet (source `table`)",
        ("files", 1): "nearly the same as row 2 of 0.tar (source `tar`)",
        ("files", 2): "the same as row 3 of 0.parquet (source `table`)",
        ("files", 4): "the same as row 3 of rows.jsonl (source `files`)",
    }
    assert drop_reasons(exempt="trusted").keys() == {("table", 3), ("tar", 1), ("tar", 2)}


def test_a_dropped_sample_takes_no_copy_with_it_and_rewritten_ones_are_compared_as_they_are_now(tmp_path):
    rows = [row("Q?", "A.") | {"do": "drop"}, row("Q?", "A."), row("Tell.", "LONG"), row("Tell.", EDITED)]
    steps = [
        "tests.curate.user_steps:ByField",
        {"step": "tests.curate.user_steps:Replace", "old": "LONG", "new": LONG},
        "duplicates",
    ]
    assert rejected(curated(tmp_path, rows, steps)) == {1: "ByField", 4: "duplicates"}


@pytest.mark.parametrize("seed", range(3))
def test_planted_copies_are_found_among_samples_that_share_a_template(tmp_path, seed):
    rng = random.Random(seed)
    rows = [row(f"{PASSAGE} {prose(f'q{seed}{n}', 5)}", prose(f"a{seed}{n}", rng.choice([2, 60]))) for n in range(500)]
    for original in rng.sample(rows, 60):
        question, answer = (turn["value"] for turn in original["conversations"])
        is_long = len(answer) > 99
        copied_answer = answer.replace(answer.split()[9], "x") if is_long else answer.upper()
        rows.append(row(question, copied_answer))
    assert rejected(curated(tmp_path, rows, ["duplicates"], workers=1)).keys() == set(range(501, 561))


def test_a_crowd_of_lookalikes_gives_few_pairs_and_hides_no_copy():
    rng = np.random.default_rng(0)
    crowd_size = 5000
    copy_count = 200
    shared_bits = rng.random(256) < 0.5
    crowd = shared_bits ^ (rng.random((crowd_size, 256)) < 0.12)
    copies = crowd[:copy_count] ^ (rng.random((copy_count, 256)) < 0.02)
    fingerprints = np.zeros(crowd_size + copy_count, NUMBERED_FINGERPRINT)
    fingerprints["sample"] = np.arange(len(fingerprints))
    fingerprints["phash"] = np.packbits(np.concatenate([crowd, copies]), axis=1)

    pairs = near_pairs(fingerprints, 0.8, Exchange())
    assert (pairs["other"] < pairs["sample"]).all()
    assert np.bincount(pairs["sample"]).max() == MAX_CANDIDATES
    planted_pairs = {(crowd_size + original, original) for original in range(copy_count)}
    assert len(planted_pairs - set(zip(pairs["sample"], pairs["other"], strict=True))) <= 2


def test_a_sample_with_a_test_sets_picture_or_question_is_dropped(tmp_path, pictures):
    template = "Answer the following multiple choice question with the letter of the right option and nothing else."
    questions = [prose(f"test {number}", 30) for number in range(5)]
    tests = [row(f"{template} {question}", "A") for question in questions]
    tests += [
        row("Capital of Peru?", "Lima"),
        row("What is it?", image="a.png"),
        row("Total?", "1234", image="1234.png"),
    ]
    rows = [
        row(f"{template} {questions[0]}", "B"),
        row("Hi.", "Hello.", f"Question: {questions[1]} Think first.", LONG),
        {"texts": [f"{PASSAGE} {questions[2]} {LONG}"]},
        row("**capital** of peru? Be brief.", "It is Lima."),
        row("Where?", "Here.", "What is it?", "Noise.", image="a larger.jpg"),
        row("Who sent it?", "Nobody.", image=["b.png", "1234 smaller.jpg"]),
        row("Describe it.", "Noise.", image="a again.bmp"),
        row(f"{template} {prose('other', 30)}", "A"),
        row("What is it?", "Noise.", image="b.png"),
        row("What is it?", "A question."),
        row("Capital of Peru?", "Lima", image="b.png"),
        row("Total?", "1274", image="1274.png"),
    ]
    step = {"step": "duplicates", "test_sets": {"exam": write_source(tmp_path / "test.jsonl", tests, tmp_path)}}
    output = curated(tmp_path, rows, [step])
    assert rejected(output) == dict.fromkeys(range(1, 8), "duplicates.leaks")
    assert "row 2 of test.jsonl (source `exam`)" in read_lines(output / "rejected.jsonl")[1]["reason"]
    assert rejected(curated(tmp_path, rows, [step | {"leaks": "question"}])).keys() == set(range(1, 6))

    write_source(tmp_path / "test.jsonl", [row("What is it?", image="gone.png")])
    with pytest.raises(UserError, match="source `exam`: none of its rows is usable"):
        curated(tmp_path, rows, [step])


def test_short_answers_that_contradict_each_other_are_held_for_review(tmp_path, pictures):
    contradictions = [("Yes", "No."), ("Yes, it is open.", "no"), ("3", "Four"), ("2 doors", "3"), ("B", "(C) a dog")]
    contradictions += [("left", "On the right."), ("是的", "不是")]
    agreements = [("Yes", "Yes, it is."), ("3", "Three."), ("2 m", "200 cm"), ("sofa", "couch"), ("A dog.", "B")]
    rows = [
        row(f"Doors, {prose(number, 2)}?", answer, image=image)
        for number, answers in enumerate(contradictions + agreements)
        for answer, image in zip(answers, ["a.png", "a again.bmp"], strict=True)
    ]
    rows += [row("Open?", "Yes", image="a.png"), row("Open?", "No", image="b.png")]
    rows += [row("Pick a number.", "3"), row("Pick a number.", "7"), rows[0]]
    output = curated(tmp_path, rows, ["duplicates"])
    assert list(rejected(output, "undecided.jsonl")) == list(range(1, 2 * len(contradictions) + 1))
    assert read_lines(output / "undecided.jsonl")[0]["reason"].startswith("its answer contradicts that of row 2 ")
    assert list(rejected(output)) == [len(rows)]


def test_a_leak_asks_the_same_question_however_it_is_framed(tmp_path):
    problem = (
        f"{prose('start', 12)} has 14 crates, and the largest {prose('end', 12)} sells 3 of them. How many are left?"
    )
    follow_up = f"{prose('second turn', 16)}?"
    tests = [row(text, "?") for text in ("What is the output?", "Solve x = 0 for the set of x.", problem)]
    tests += [row("Who wrote Dune?", "Herbert", follow_up, "So.", "Why?", "So.")]
    others = [
        "What is the output?\nprint(2 ** 8)",
        "Solve x != 0 for the set of x.",
        problem.replace("sells 3", "sells 5"),
        "Who wrote Dune? And who filmed it first?",
        "Why?",
    ]
    leaks = ["Question: Who wrote Dune?", "Answer briefly. Who wrote Dune?", follow_up, f"Help me, Sam! {problem} Go."]
    unclear = [problem.replace("largest", "smallest")]
    step = {"step": "duplicates", "test_sets": {"exam": write_source(tmp_path / "test.jsonl", tests, tmp_path)}}
    output = curated(tmp_path, [row(text, prose(text, 3)) for text in others + leaks + unclear], [step])
    assert (list(stopped(output)), list(rejected(output))) == ([6, 7, 8, 9, 10], [6, 7, 8, 9])


@pytest.mark.parametrize("kind", ["table", "folder"])
def test_a_test_set_needs_no_answers(tmp_path, pictures, kind):
    (tmp_path / "exam").mkdir()
    saved(tmp_path / "exam", "0.png", photo(0))
    if kind == "table":
        (tmp_path / "exam" / "test.csv").write_text("image,question\n0.png,What?\n")
    rows = [row("Where?", "Here.", image=image) for image in ("b.png", "a.png")]
    step = {"step": "duplicates", "test_sets": str(tmp_path / "exam")}
    assert rejected(curated(tmp_path, rows, [step])) == {2: "duplicates.leaks"}
