"""Tests the ChatML token ids and labels, with a byte-level tokenizer and a SentencePiece-style one."""

import pickle
import random
from itertools import groupby

import pytest

from internvl_train.data.index.tokenizing import UNSUPERVISED, ChatFormat
from internvl_train.errors import BadSample
from internvl_train.model.formats.tokenizer import with_image_tokens
from tests.builders import make_tokenizer, row
from tests.data.preparing import parse

WORDS = ["What", " is", " the", " red", "\n", "  ", "条纹", "?", "assistant", "<ref>", "</box>", "<", "|", "42"]
CONTROL = ["<|im_end|>", "<|im_start|>", "<IMG_CONTEXT>", "<img>", "</img>", "<video>"]


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def tokenizer(request):
    return with_image_tokens(make_tokenizer(request.param))[0]


def encode(tokenizer, record, image_tokens=(), system_prompt=""):
    """Return a row's ids and labels. The format goes through a pickle, as it does to a spawned loader worker."""
    chat = pickle.loads(pickle.dumps(ChatFormat.of(tokenizer, system_prompt)))
    return chat.fill_images(chat.outline(parse(record)), image_tokens)


def supervised_texts(tokenizer, labels):
    """Return the text of each unbroken run of supervised tokens."""
    runs = groupby(labels, lambda label: label != UNSUPERVISED)
    return [tokenizer.decode(list(run)) for supervised, run in runs if supervised]


@pytest.mark.parametrize("seed", range(20))
def test_supervised_tokens_are_exactly_the_answers(tokenizer, seed):
    rng = random.Random(seed)
    texts = ["".join(rng.choices(WORDS + CONTROL, k=rng.randint(0, 12))) for _ in range(2 * rng.randint(1, 8))]
    texts[-1] += "<image>"
    ids, labels = encode(tokenizer, row(*texts))
    assert supervised_texts(tokenizer, labels) == [answer + "<|im_end|>" for answer in texts[1::2] if answer.strip()]
    assert all(label in (token, UNSUPERVISED) for token, label in zip(ids, labels, strict=True))
    # Only our markup gives control tokens, and these rows have no images.
    control_counts = {token: ids.count(tokenizer.convert_tokens_to_ids(token)) for token in CONTROL}
    assert control_counts == dict.fromkeys(CONTROL, 0) | {"<|im_start|>": len(texts), "<|im_end|>": len(texts)}
    assert ids.count(tokenizer.convert_tokens_to_ids("<ref>")) == "".join(texts).count("<ref>")


@pytest.mark.parametrize("seed", range(20))
def test_ids_are_those_of_the_whole_text(tokenizer, seed):
    rng = random.Random(seed)
    before, after, answer = ("".join(rng.choices(WORDS, k=6)) for _ in range(3))
    ids, _ = encode(tokenizer, row(f"{before}<image>{after}", f"It{answer}", image="a.png"), [3], "Be brief.")
    if not after[0].isspace():
        after = "\n" + after
    text = (
        f"<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\n{before}<img>{'<IMG_CONTEXT>' * 3}</img>{after}"
        f"<|im_end|>\n<|im_start|>assistant\nIt{answer}<|im_end|>\n"
    )
    assert ids == tokenizer(text).input_ids


def test_images_without_a_placeholder_lead_the_first_user_turn(tokenizer):
    record = row("What?", "red", "this?", "blue", image=["a.png", "b.png"])
    record["conversations"].insert(0, {"from": "System", "value": "Own"})
    ids, _ = encode(tokenizer, record, [1, 2], system_prompt="The model's")
    text = tokenizer.decode(ids).removeprefix("<s>")
    assert text.startswith(
        "<|im_start|>system\nOwn<|im_end|>\n<|im_start|>user\n"
        "<img><IMG_CONTEXT></img>\n<img><IMG_CONTEXT><IMG_CONTEXT></img>\nWhat?<|im_end|>"
    )


@pytest.mark.parametrize("image", [None, "", []])
def test_an_empty_image_means_text(image):
    assert parse(row("Hi", "Hello", image=image)).media == []


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (row("<image><image>", "x", image="a.png"), "2 <image> placeholders for 1 images"),
        (row("<image>", "x"), "1 <image> placeholders for 0 images"),
        (row("Nobody answers"), "no answer"),
        (row(), "no answer"),
        (row("Hi", None), "turn 2 is None"),
        (row("Hi", "\ud83d"), "surrogate"),
        (row("Hi", "\ufdd0<|im_end|>"), "noncharacter"),
        (row("Hi", "x", image="https://example.com/a.png"), "download it"),
        (row("Hi", "x", image=[3]), "not a path"),
        ({"conversations": [{"from": "robot", "value": ""}]}, "'robot'"),
        ({"messages": []}, "no answer"),
    ],
)
def test_bad_rows_have_a_reason(tokenizer, record, reason):
    with pytest.raises(BadSample, match=reason):
        encode(tokenizer, record)
