"""Each metric against its published definition, with values that are worked out from it or by another library."""

import random

import jiwer
import pytest
import torch
from torchvision.ops import box_iou

from internvl_train.errors import BadSample
from internvl_train.infer.chain_of_thought import final_answer
from internvl_train.infer.looping import ends_in_loop
from internvl_train.infer.metrics import METRICS, Truth
from internvl_train.infer.result import EvaluationResult, Prediction
from internvl_train.infer.voting import majority_answer
from internvl_train.infer.vqa_normalization import normalize_vqa_answer

CHOICES = "Which animal?\nA. a cat\nB. dog\nC. I\nAnswer with a letter."


def score(metric, answer, *expected, question=""):
    return METRICS[metric](answer, Truth(question, expected))


@pytest.mark.parametrize(("agreeing", "accuracy"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_vqa_accuracy_of_ten_annotators(agreeing, accuracy):
    answers = ["two dogs"] * agreeing + ["cat"] * (10 - agreeing)
    assert score("vqa_accuracy", "The 2 Dogs.", *answers) == pytest.approx(accuracy)


@pytest.mark.parametrize(
    ("answer", "normalized"),
    [
        ("3.5 m.", "3.5 m"),
        ("1,000", "1000"),
        ("black-and-white", "black and white"),
        ("Dont know!", "don't know"),
        ("None", "0"),
        ("an\tapple\n", "apple"),
        ("10:30", "10:30"),
        ("well, its ill", "well its ill"),
    ],
)
def test_vqa_normalisation(answer, normalized):
    assert normalize_vqa_answer(answer) == normalized


@pytest.mark.parametrize(
    ("answer", "similarity"),
    [("The Coca", 0), ("CocaCola", 8 / 9), ("coca  cola", 1), ("Coca Cola Compan", 16 / 17), ("Cola", 0), ("", 0)],
)
def test_anls_takes_the_nearest_answer(answer, similarity):
    assert score("anls", answer, "Coca Cola", "Coca Cola Company") == pytest.approx(similarity)


def test_anls_is_zero_past_a_distance_of_one_half():
    assert [score("anls", "ab", "ac"), score("anls", "abxyz", "abcde"), score("anls", "", "")] == [0.5, 0, 1]


@pytest.mark.parametrize(
    ("answer", "expected", "right"),
    [
        ("105", "100", 1),
        ("105.1", "100", 0),
        ("95", "100", 1),
        ("100", "95", 0),
        ("-21", "-20", 1),
        ("50%", "0.5", 1),
        ("0.0", "0", 1),
        ("0.01", "0", 0),
        ("YES", "yes", 1),
        ("about 100", "100", 0),
        ("NaN", "nan", 1),
    ],
)
def test_relaxed_accuracy(answer, expected, right):
    assert score("relaxed_accuracy", answer, expected) == right


@pytest.mark.parametrize("expected", ["B", "B. dog", "Dog"])
def test_multiple_choice(expected):
    right = [
        "B",
        "b",
        "(B)",
        "**B**",
        "B. dog",
        "Dog.",
        "The answer is B.",
        "A dog, so (B)",
        "Answer: B",
        "B dog",
        "B, the dog",
    ]
    wrong = ["A", "Both", "A big dog", "I", "(A) or (B)", "", "E", "The answer is Bob"]
    for answer in right:
        assert score("multiple_choice", answer, expected, question=CHOICES) == 1, answer
    for answer in wrong:
        assert score("multiple_choice", answer, expected, question=CHOICES) == 0, answer


@pytest.mark.parametrize("question", ["Which?\nA. cat B. dog", "Q: Which? (A) cat (B) dog", "Which?"])
def test_letters_count_where_the_options_cannot_be_read(question):
    assert [score("multiple_choice", answer, "B", question=question) for answer in "AB"] == [0, 1]


def random_box(rng):
    left = rng.randrange(500)
    top = rng.randrange(500)
    return [left, top, left + rng.randint(1, 500), top + 400]


def test_box_iou_is_torchvisions():
    rng = random.Random(0)
    for _ in range(100):
        box = random_box(rng)
        expected_box = random_box(rng)
        iou = score("box_iou", f"<ref>2 cats</ref><box>[{box}]</box>", str(expected_box))
        assert iou == pytest.approx(box_iou(torch.tensor([box]), torch.tensor([expected_box])).item(), abs=1e-6)


def test_box_accuracy_needs_an_iou_of_one_half():
    answers = ["[[0, 0, 10, 5]]", "[[0, 0, 10, 4]]", "[[10, 10, 0, 0]]", "none"]
    assert [score("box_accuracy", answer, "[[0,0,10,10]]") for answer in answers] == [1, 0, 0, 0]


@pytest.mark.parametrize("metric", ["vqa_accuracy", "multiple_choice", "box_iou", "box_accuracy"])
def test_an_expected_answer_that_a_metric_cannot_use_is_a_bad_row(metric):
    with pytest.raises(BadSample, match="needs"):
        score(metric, "cat", "cat")


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("The answer is maybe 3.\nNo.\n**Final answer:** 4.5.\nI hope that helps.", "4.5"),
        ("So the answer is **B**.", "B"),
        ("Final Answer:\n\\boxed{\\frac{1}{2}}", "\\frac{1}{2}"),
        ("We get \\boxed{7} in all.\nDone", "7"),
        ("所以答案是：猫。", "猫"),
        ("Let me think.\n12\n", "12"),
        ("", ""),
        ("**Final answer:**\n\\[\n\\boxed{42}\n\\]", "42"),
        ("Final answer: 42\n\nI hope this answer is helpful!", "42"),
        ("Final answer: The answer is 42", "42"),
        ("Final answer: $42$.", "42"),
        ("Final answer:\n\\[\n42\n\\]", "42"),
        ("The final answer is \\(x + 1\\)", "x + 1"),
        ("Final answer: $5", "$5"),
    ],
)
def test_the_final_answer(text, answer):
    assert final_answer(text) == answer


def test_the_majority_counts_keys_and_the_first_wins_a_tie():
    assert majority_answer(["x", "", "", "", "Cat", "cat"], str.lower) == "Cat"
    assert majority_answer(["b", "a", "a", "b"], str.lower) == "b"


def test_only_a_long_repetition_at_the_end_is_a_loop():
    looping = ["Well: " + "it is red, and " * 5 + "it is", "的" * 30, "1. x\n" + "- same line\n" * 4]
    not_looping = [
        "",
        "1000000000",
        "ha ha ha ha",
        "".join(f"| row {row} | 0 |\n" for row in range(30)),
        "yes " * 9 + "or no",
    ]
    for text in looping:
        assert ends_in_loop(text), text
    for text in not_looping:
        assert not ends_in_loop(text), text


@pytest.mark.parametrize(
    ("left", "right", "are_equal"),
    [
        ("mcdonald 's", "mcdonald's", True),
        ("red,white", "redwhite", True),
        ("1,000-2,000", "1000 2000", True),
        ("red,white", "red white", False),
        ("hes", "he's", False),
    ],
)
def test_textvqa_normalises_otherwise_than_vqav2(left, right, are_equal):
    assert score("textvqa_accuracy", left, *[right] * 10) == are_equal
    assert score("vqa_accuracy", left, *[right] * 10) == (not are_equal)


@pytest.mark.parametrize("name", ["cer", "wer"])
def test_error_rates_are_jiwers_over_all_the_text(name):
    draws = random.Random(0)
    words = ["a", "cat", "Cat", "sat", "猫", "42,"]
    pairs = [[" ".join(draws.choices(words, k=draws.randint(low, 9))) for low in (0, 1)] for _ in range(50)]
    predictions = [
        Prediction("s", "", 1, None, "", [expected], answer, [], {name: score(name, answer, expected)}, False, [])
        for answer, expected in pairs
    ]
    answers, references = map(list, zip(*pairs, strict=True))
    assert EvaluationResult(predictions).scores()[name] == pytest.approx(getattr(jiwer, name)(references, answers))


@pytest.mark.parametrize(
    ("answer", "f1"),
    [
        ('{"items": [{"name": "jam"}, {"name": "tea"}], "total": 12.50, "paid": true}', 1),
        (
            'Here:\n```json\n{"total":"12.50", "paid": true, "items": [{"name": " tea"}, {"name": "jam"}], "x":""}```',
            1,
        ),
        ('{"total": 12.5}', 2 * 1 / (1 + 4)),
        ('{"total": 125, "name": "tea", "items": [{"name": "tea"}, {"name": "tea"}]}', 2 * 1 / (4 + 4)),
        ('{"total": 12.5, "items": [', 0),
        ("[" * 100_000, 0),
        ("12.5", 0),
    ],
    ids=range(7),
)
def test_json_f1_counts_fields(answer, f1):
    expected = '{"total": 12.5, "paid": true, "note": null, "items": [{"name": "tea"}, {"name": "jam"}]}'
    assert score("json_f1", answer, expected) == pytest.approx(f1)
    with pytest.raises(BadSample, match="JSON"):
        score("json_f1", answer, "no object")
