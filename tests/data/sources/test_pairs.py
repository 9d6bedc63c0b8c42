"""Preference pairs, as each project writes them."""

from dataclasses import replace

import pytest

from internvl_train.data.sources.rows.writing import to_row
from internvl_train.errors import BadSample, RowFault
from tests.data.preparing import parse


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def gpt(text):
    return {"from": "gpt", "value": text}


QUESTION = "<image>\nWhat?"
TRL_QUESTION = user([{"type": "image"}, {"type": "text", "text": "What?"}])
ROWS = {
    "MMPR": {"image": "a.png", "question": QUESTION, "chosen": "Red.", "rejected": "Blue."},
    "TRL, texts": {"images": ["a.png"], "prompt": "What?", "chosen": "Red.", "rejected": "Blue."},
    "TRL, turns": {
        "images": ["a.png"],
        "prompt": [TRL_QUESTION],
        "chosen": [assistant([{"type": "text", "text": "Red."}])],
        "rejected": [assistant([{"type": "text", "text": "Blue."}])],
    },
    "TRL, whole chats": {
        "images": ["a.png"],
        "chosen": [user(QUESTION), assistant("Red.")],
        "rejected": [user(QUESTION), assistant("Blue.")],
    },
    "TRL, whole chats and a prompt": {
        "images": ["a.png"],
        "prompt": QUESTION,
        "chosen": [user(QUESTION), assistant("Red.")],
        "rejected": [user(QUESTION), assistant("Blue.")],
    },
    "ms-swift": {"images": ["a.png"], "messages": [user(QUESTION), assistant("Red.")], "rejected_response": "Blue."},
    "ms-swift, whole chats": {
        "images": ["a.png"],
        "messages": [user(QUESTION), assistant("Red.")],
        "rejected_messages": [user(QUESTION), assistant("Blue.")],
    },
    "LLaMA-Factory, ShareGPT": {
        "images": ["a.png"],
        "conversations": [{"from": "human", "value": QUESTION}],
        "chosen": gpt("Red."),
        "rejected": gpt("Blue."),
    },
    "LLaMA-Factory, Alpaca": {
        "images": ["a.png"],
        "instruction": QUESTION,
        "input": "",
        "chosen": "Red.",
        "rejected": "Blue.",
    },
}


def texts_of(sample):
    return [(turn.role, turn.text, turn.supervised) for turn in sample.all_turns]


@pytest.mark.parametrize("name", ROWS)
def test_every_format_gives_the_same_pair(name):
    pair = parse(ROWS[name])
    assert texts_of(pair) == [("user", QUESTION, False), ("assistant", "Red.", True), ("assistant", "Blue.", True)]
    assert [file.name for file in pair.media] == ["/root/a.png"]


def test_columns_name_other_keys():
    pair = parse(
        {"q": "What?", "good": "Red.", "bad": "Blue."}, columns={"question": "q", "chosen": "good", "rejected": "bad"}
    )
    assert [turn.text for turn in pair.all_turns] == ["What?", "Red.", "Blue."]


def test_earlier_answers_are_part_of_the_prompt_and_a_pair_is_written_back_whole():
    chat = [{"role": "system", "content": "Be brief."}, user(QUESTION), assistant("A ball."), user("Its colour?")]
    pair = parse({"images": ["a.png"], "prompt": chat, "chosen": "Red.", "rejected": "Blue.", "id": 7})
    assert [turn.text for turn in pair.all_turns if turn.supervised] == ["Red.", "Blue."]
    again = parse(to_row(pair, lambda file: file.name, None))
    assert replace(again, notes={}) == replace(pair, notes={})
    assert again.notes["id"] == 7


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chosen": None}, "`chosen` is empty"),
        ({"rejected": [user(QUESTION), assistant("")]}, "rejected answer is missing, empty"),
        ({"rejected": [user("<image>\nWhy?"), assistant("Blue.")]}, "differ before their last answer"),
    ],
)
def test_a_broken_pair_is_refused(changes, message):
    with pytest.raises(BadSample, match=message):
        parse(ROWS["TRL, whole chats"] | changes)


@pytest.mark.parametrize("changes", [{"rejected": "Red."}, {"is_tie": True}])
def test_a_pair_without_a_preference_is_skipped(changes):
    with pytest.raises(BadSample) as error:
        parse(ROWS["MMPR"] | changes)
    assert error.value.kind == RowFault.NO_PREFERENCE
