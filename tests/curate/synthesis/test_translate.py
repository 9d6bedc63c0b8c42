"""`translate`, against a scripted server."""

import random
from types import SimpleNamespace

import pytest

from internvl_train.curate.rules.intents import asks_for_text
from internvl_train.curate.synthesis import translate
from internvl_train.curate.synthesis.protected_text import protect
from internvl_train.errors import UserError
from tests.builders import read_lines, row, write_source
from tests.chat_server import serving
from tests.curate.curating import curated, exchanges, kept, photo, reasons, saved

TRANSLATE = {"step": "translate", "language": "German"}
PROTECTED = [
    "<box>[[1, 2, 30, 40]]</box>",
    "`total = a + b`",
    "```python\nprint('the end')\n```",
    "$x^{2} + \\text{rest}$",
    "$$\na = b\n$$",
    "\\(n \\in S\\)",
    "\\begin{align} a &= b \\end{align}",
    "https://example.org/a_page?x=1",
    "[0.1, 0.2, 0.3, 0.4]",
    "{1}",
    '"no entry"',
    '<tool_call>{"name": "find"}</tool_call>',
]


@pytest.fixture
def any_words_will_do(monkeypatch):
    monkeypatch.setattr(translate, "_WORDS_THAT_MUST_CHANGE", 99)


def shouting(prompt):
    """Translate by changing the case, which shows just what was sent."""
    return "Score: 9" if "Score: N" in prompt else prompt.partition("\nText:\n")[2].upper()


def test_protected_parts_come_through_any_mix_unchanged():
    draws = random.Random(0)
    for _ in range(300):
        pieces = draws.choices(
            [*PROTECTED, *["some words", "it costs $5 or $6", "don't, it's"] * 4], k=draws.randint(1, 6)
        )
        text = protect(" and ".join(pieces), [], True, {})
        assert text.damage(text.core.upper()) is None
        expected = " AND ".join(piece if piece in PROTECTED else piece.upper() for piece in pieces)
        assert text.restored(text.core.upper()) == expected


@pytest.mark.parametrize(
    "translation", ["{1}Katze", "{1}Katze{2}{2}", "{2}Katze{1}", "{1}Katze{2}{9}", "<image>{1}a{2}"]
)
def test_a_translation_that_loses_repeats_or_swaps_tags_is_refused(translation):
    assert protect("<ref>cat</ref><box>[[1, 2, 3, 4]]</box>", [], False, {}).damage(translation)


def test_tags_boxes_and_text_off_the_picture_stay(tmp_path, any_words_will_do):
    image = saved(tmp_path, "a.png", photo(0))
    rows = [
        row("<image>\nFind the cat.", "<ref>the cat</ref><box>[[1, 2, 3, 4]]</box>", image=image),
        row("<image>\nWhat does the sign say?", "Keep left", "Sure?", 'It says "Keep left".', image=image),
        row("<image>\nWhich shop?", "It is Corner Books.", image=image) | {"ocr": [{"text": "Corner Books"}]},
        row("Pick one.", "B", "As data?", '{"pick": "second"}'),
        row("Wie spät ist es jetzt in der Stadt?", "Es ist schon kurz nach drei Uhr."),
        {"question": "Which animal?", "chosen": "a bat", "rejected": "a club"},
    ]
    with serving(shouting) as server:
        output = curated(tmp_path, rows, [TRANSLATE | server.settings])
    assert exchanges(output)[:4] == [
        ["<image>\nFIND THE CAT.", "<ref>THE CAT</ref><box>[[1, 2, 3, 4]]</box>"],
        ["<image>\nWHAT DOES THE SIGN SAY?", "Keep left", "SURE?", 'IT SAYS "Keep left".'],
        ["<image>\nWHICH SHOP?", "IT IS Corner Books."],
        ["PICK ONE.", "B", "AS DATA?", '{"pick": "second"}'],
    ]
    *others, pair = kept(output)
    assert len(others) == 10
    assert (pair["chosen"][0]["content"], pair["rejected"][0]["content"]) == ("A BAT", "A CLUB")
    event = pair["curation"][-1]
    assert (event["score"], event["model"], event["before"]) == (0.9, "m", ["Which animal?", "a bat", "a club"])
    prompts = [request["messages"][0]["content"] for request in server.requests]
    assert any("Which animal?" in prompt and prompt.endswith("a bat") for prompt in prompts)


def test_low_scores_go_to_the_second_model_and_then_to_a_person(tmp_path):
    scores = {"FINE": 7, "WEAK": 6, "weak 2": 6, "POOR": 6, "poor 2": 5}

    def first(prompt):
        if "Score: N" in prompt:
            return f"Score: {scores[prompt.split('<translation>')[1].split('</')[0].strip()]}"
        return shouting(prompt)

    rows = [row("1?", answer) for answer in ("fine", "weak", "poor", "fine")]
    with serving(first) as server, serving(lambda prompt: shouting(prompt).lower() + " 2") as second:
        step = (
            TRANSLATE | server.settings | {"keep_original": False, "second_model": second.settings | {"model": "big"}}
        )
        output = curated(tmp_path, rows, [step])
        assert [answer for _, answer in exchanges(output)] == ["FINE", "weak 2", "FINE"]
        assert [row["curation"][-1]["model"] for row in kept(output)] == ["m", "big", "m"]
        assert [line["texts"] for line in read_lines(output / "undecided.jsonl")] == [["1?", "poor 2"]]
        assert (len(server.requests), len(second.requests)) == (8, 2)

        output = curated(tmp_path, rows, [step | {"second_model": None}])
        assert len(reasons(output, "undecided.jsonl")) == 2
        assert len(server.requests) == 8


@pytest.mark.parametrize(
    ("reply", "file", "reason"),
    [
        ("Die Bank ist neu.", "undecided.jsonl", "lacks the glossary's `Sitzbank`"),
        ("The Sitzbank in the park is very new and green.", "undecided.jsonl", "not in German"),
        ("Die Sitzbank ist…", "rejected.jsonl", "cut off"),
        ("The Sitzbank is new.", "undecided.jsonl", "only the original's words"),
        ("Die Sitzbank ist neu.\n\nOder auch nicht.", "undecided.jsonl", "more paragraphs"),
        ("Die Sitzbank ist neu.", None, None),
    ],
)
def test_rules_overrule_a_generous_judge(tmp_path, reply, file, reason):
    with serving(lambda prompt: "Score: 10" if "Score: N" in prompt else reply) as server:
        step = TRANSLATE | server.settings | {"glossary": {"bench": "Sitzbank", "ben": "X"}}
        output = curated(tmp_path, [row("1?", "The Bench is new.")], [step])
    assert server.requests[0]["messages"][0]["content"].endswith("The Sitzbank is new.")
    assert len(kept(output)) == (1 if file else 2)
    assert not file or reason in reasons(output, file)[0]


def test_an_unknown_language_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"steps\.translate\.language: .*such as German"):
        curated(tmp_path, [row("Q", "A")], [TRANSLATE | {"model": "m", "language": "Germn"}])


@pytest.mark.parametrize(
    ("question", "is_read_off"),
    [
        ("What color is the bus?\nAnswer the question using a single word or phrase.", False),
        ("Describe the image in 50 words.", False),
        ("What would you say is the mood?", False),
        ("Suggest a title for it.", False),
        ("What word best describes it?", False),
        ("What does the red sign say?", True),
        ("What is written on it?", True),
        ("Extract all the text.", True),
        ("Convert the page to Markdown.", True),
        ("What is the title of this book?", True),
        ("牌子上写着什么？", True),
    ],
)
def test_only_an_answer_that_is_read_off_the_picture_stays_whole(question, is_read_off):
    assert asks_for_text(SimpleNamespace(has_media=True), question) == is_read_off


def test_a_translation_that_is_no_sample_is_listed_and_that_of_a_leak_is_a_leak(tmp_path, any_words_will_do):
    leaked = row("Which river runs through the old town?", "The long one.")
    rows = [{"question": "What is it?", "chosen": "A sofa", "rejected": "A Sofa"}, leaked]
    test_sets = {"test": write_source(tmp_path / "test.jsonl", [leaked])}
    with serving(
        lambda prompt: shouting(prompt).replace("WHICH RIVER RUNS THROUGH THE OLD TOWN", "Welcher Fluss")
    ) as server:
        output = curated(tmp_path, rows, [TRANSLATE | server.settings, {"step": "duplicates", "test_sets": test_sets}])
    assert [line["step"] for line in read_lines(output / "rejected.jsonl")] == ["translate", *["duplicates.leaks"] * 2]
    assert len(kept(output)) == 1


@pytest.mark.parametrize(
    "reply",
    [
        "Hier ist die Übersetzung:\n\nJa",
        'The German translation is: "Ja"',
        "**Translation:** Ja",
        "Text:\nJa",
        "„Ja“",
        "**Ja**",
        "```\nJa\n```",
        "Sure! Here is the German translation:\n\nJa\n\n(Note: this is formal.)\nLet me know if that helps!",
    ],
)
def test_what_a_chat_model_puts_around_a_translation_goes(reply):
    assert translate._bare_translation(reply, "Yes") == "Ja"


@pytest.mark.parametrize(
    ("original", "reply"), [("Steps:\nGo.", "Schritte:\nGeh."), ('"Yes"', "„Ja“"), ("He said, go.", "Er sagte: Geh.")]
)
def test_what_belongs_to_a_translation_stays(original, reply):
    assert translate._bare_translation(reply, original) == reply


def test_each_language_is_translated_from_the_original_and_a_judge_shares_the_server(tmp_path):
    with serving(
        lambda prompt: "Score: 9" if "Score: N" in prompt else "Oui" if "French" in prompt else "Ja"
    ) as server:
        step = TRANSLATE | server.settings | {"judge": {"model": "big"}}
        output = curated(tmp_path, [row("1?", "Yes")], [step, step | {"name": "french", "language": "fr"}])
    assert [answer for _, answer in exchanges(output)] == ["Oui", "Ja"]
    assert [request["model"] for request in server.requests] == ["m", "big"] * 2
