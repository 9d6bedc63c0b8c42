"""A row in another trainer's convention gives the same sample as the plain row that its author meant."""

import json
import random

import pytest

from internvl_train.data.index.tokenizing import UNSUPERVISED, ChatFormat
from internvl_train.data.media.files import MediaFile
from internvl_train.data.sources.rows.placing import question_sample
from internvl_train.data.sources.rows.writing import to_json, to_row
from internvl_train.errors import BadSample
from internvl_train.model.formats.chat_template import ChatStyle, chat_template
from internvl_train.model.formats.tokenizer import with_image_tokens
from tests.builders import make_tokenizer
from tests.data.preparing import parse
from tests.data.sources.plain_rows import TOKENIZER, decoded, messages, text, turn

SIGN = messages("<image>\nRead it.", "Exit.", image="a.png")
TWO = messages("Is <image> older than <image>\n?", "No.", images=["a.png", "b.png"])
RETRY = messages("?", turn("assistant", "Wrong.", weight=0), "Again.", "Right.")
THOUGHT = messages("?", "<think>\nHmm.\n</think>\n\nYes.")
CLIP = messages("<video>\n?", "x", video="v.mp4", clip=[1, 4])
CALL = {"name": "weather", "arguments": {"city": "北京"}}
SAID = '<tool_call>\n{"name": "weather", "arguments": {"city": "北京"}}\n</tool_call>'
SENT = {"id": "c1", "type": "function", "function": CALL | {"arguments": json.dumps(CALL["arguments"])}}
TOOL_CHAT = messages("?", SAID, '<tool_response>\n{"degrees": 3}\n</tool_response>', "Cold.")
IMAGE_PART = {"type": "image", "image": "a.png"}

SAME = [
    # Flat rows.
    ({"image": "a.png", "question": "Read it.", "answer": "Exit."}, SIGN),
    ({"File Name": " a.png", "QUESTION": "Read it.", "Answer": ["Exit."]}, SIGN),
    ({"image": "a.png", "text": "Read it.", "answer": "Exit."}, SIGN),
    ({"images": "['a.png']", "query": "<image>Read it.", "response": "Exit."}, SIGN),
    ({"image": "a.png", "instruction": "Read it.", "input": "", "output": "Exit."}, SIGN),
    ({"image": "a.png", "query": "Read it.", "label": ["Exit."]}, SIGN),
    ({"image": "a.png", "question": "Read it.", "answers": ["EXIT", "Exit.", "Exit."]}, SIGN),
    ({"image": "a.png", "prompt": [turn("user", "Read it.")], "completion": [turn("assistant", "Exit.")]}, SIGN),
    (messages("Read it.", image="a.png", answer="Exit."), SIGN),
    ({"instruction": "Add.", "input": "1 2", "output": 3}, messages("Add.\n1 2", "3")),
    ({"query": "c", "response": "d", "history": '[["a", "b"]]'}, messages("a", "b", "c", "d")),
    ({"question": "A. up B) down", "options": ["up", "down"], "answer": "A"}, messages("A. up B) down", "A")),
    ({"prompt": "?", "completion": messages("?", "x")["messages"]}, messages("?", "x")),
    ({"question": "?", "answers": {"text": ["x"], "answer_start": [3]}}, messages("?", "x")),
    ({"instruction": "Rename.", "input": "my cat.jpg", "output": "x"}, messages("Rename.\nmy cat.jpg", "x")),
    ({"image": "a.png", "text": "A cat.", "question": None, "answer": None}, {"image": "a.png", "caption": "A cat."}),
    ({"Messages": [{"Role": "user", "Content": "?"}, turn("assistant", "x", lossScale=1)]}, messages("?", "x")),
    (
        messages(
            [{"type": "image", "image_url": {"url": None}}, text("Read it.", image_url={"url": None})],
            turn("assistant", "Exit.", function_call={"name": None, "arguments": None}),
            images=["a.png"],
            tools="null",
        ),
        SIGN,
    ),
    (messages("?", turn("assistant", "Hmm.", channel="analysis"), turn("assistant", "Yes.", channel="final")), THOUGHT),
    (messages("Is <Image> React?", "x", image="a.png"), messages("<image>\nIs <Image> React?", "x", image="a.png")),
    (messages("?", "x", system="<tools>f</tools>", tools=[CALL]), messages("?", "x", system="<tools>f</tools>")),
    ({"images": "a.png; b.png", "question": "Is <image> older than <image>?", "answer": "No."}, TWO),
    # Where the images are named, and where they go.
    (messages("<image>Read it.", "Exit.", image="a.png"), SIGN),
    (messages("Read it.", "Exit.", filename="a.png"), SIGN),
    (messages("<img>a.png</img>\nRead it.", "Exit."), SIGN),
    (messages("<img>a.png</img>Read it.", "Exit.", image="a.png"), SIGN),
    (messages(turn("user", "Read it.", images=["a.png"]), "Exit."), SIGN),
    (messages(turn("user", "<image>\nRead it.", image_path="a.png"), "Exit."), SIGN),
    (messages([{"image": "a.png"}, {"text": "Read it."}], "Exit."), SIGN),
    (
        messages([{"type": "input_image", "image_url": "a.png"}, text("Read it.") | {"type": "input_text"}], "Exit."),
        SIGN,
    ),
    (messages([{"type": "image_url", "value": "a.png"}, {"type": "text", "value": "Read it."}], "Exit."), SIGN),
    (messages([IMAGE_PART, text("<IMG_CONTEXT>\nRead it.")], "Exit."), SIGN),
    (messages("<|vision_start|><|image_pad|><|vision_end|>Read it.", "Exit.", image="a.png"), SIGN),
    (messages("Is <image 2> older than <image 1>?", "No.", images=["b.png", "a.png"]), TWO),
    (messages("Is <|image_0|> older than <|image_1|>?", "No.", images=["a.png", "b.png"]), TWO),
    (
        messages("<image1> Is <image1> red?", "No.", image="a.png"),
        messages("<image> Is <image1> red?", "No.", image="a.png"),
    ),
    (messages("?", "See:<image>", image="a.png"), messages("?", [text("See:"), IMAGE_PART])),
    (
        {"image": "a.png", "conversations": [{"from": "pretrain", "value": "Up.<image>Down."}]},
        {"texts": ["Up.", None, "Down."], "images": [None, "a.png", None]},
    ),
    # Time ranges.
    (messages("<video>\n?", "x", video="v.mp4", video_start="1", video_end="4"), CLIP),
    (messages([{"type": "video", "video": "v.mp4", "video_start": 1, "video_end": 4}, text("?")], "x"), CLIP),
    ({"file_name": "v.mp4", "clip": "[1, 4]", "question": "?", "answer": "x"}, CLIP),
    (messages("<video>\n?", "x", video="v.mp4", video_end=4), CLIP | {"clip": [0, 4]}),
    # Weights, and answers in pieces.
    *(
        (messages("?", turn("assistant", "Wrong.", **{key: value}), "Again.", "Right."), RETRY)
        for key, value in [("train", False), ("loss_scale", 0), ("loss_weight", 0.0), ("Loss", "FALSE")]
    ),
    (messages("?", [text("Wrong.", train=False)], "Again.", "Right."), RETRY),
    (messages("<image>\nRead it.", "Ex", turn("assistant", "it."), image="a.png"), SIGN),
    (messages("?", " \n", "Again.", "Right."), messages("?", turn("assistant", " \n", weight=0), "Again.", "Right.")),
    # Reasoning, system prompts and tools.
    *((messages("?", turn("assistant", "Yes.", **{key: "Hmm.\n"})), THOUGHT) for key in ("thinking", "reasoning")),
    (messages("?", [{"type": "thinking", "thinking": "Hmm."}, text("Yes.")]), THOUGHT),
    (messages("?", THOUGHT["messages"][1] | {"reasoning_content": "Hmm."}), THOUGHT),
    ({"question": "?", "answer": "Yes.", "reasoning_content": "Hmm."}, THOUGHT),
    (
        messages("?", "x", system_prompt="Be kind."),
        messages(turn("system", "Be kind."), turn("user", "?"), turn("assistant", "x")),
    ),
    (messages("?", turn("assistant", None, tool_calls=[SENT]), turn("tool", {"degrees": 3}), "Cold."), TOOL_CHAT),
    (messages("?", turn("assistant", "", function_call=CALL), turn("function", '{"degrees": 3}'), "Cold."), TOOL_CHAT),
    (messages("?", turn("tool_call", json.dumps(CALL)), turn("tool_response", '{"degrees": 3}'), "Cold."), TOOL_CHAT),
    (
        messages(
            "?",
            "Wait.",
            turn("tool_call", CALL),
            turn("tool_call", CALL),
            turn("tool", "1"),
            turn("tool", "2"),
            turn("assistant", "x"),
        ),
        messages(
            "?",
            f"Wait.\n{SAID}\n{SAID}",
            "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>",
            "x",
        ),
    ),
]
OTHERS = [
    messages("?", "x", "<image>\nAnd this?", image="a.png", image_path="a.png", image_id=7),
    messages("?", [text("No.", weight=0), text(" Yes."), IMAGE_PART, text("Or?", weight=0)]),
    messages("?", "Ex", turn("assistant", "it", loss=False), turn("assistant", ".")),
    messages("?", "x", tools=json.dumps([{"name": "weather"}]), id=4),
    messages(
        [{"type": "video", "video": name, "video_start": start} for name, start in (("v.mp4", 1), ("w.mp4", 2))], "x"
    ),
    {"image": "a.png", "caption": "The <image> tag."},
]


@pytest.mark.parametrize(("fields", "plain"), SAME)
def test_a_row_reads_as_its_author_meant_it(fields, plain):
    assert parse(fields) == parse(plain)


@pytest.mark.parametrize("fields", [fields for fields, _ in SAME] + OTHERS)
def test_a_sample_that_is_written_as_a_row_reads_the_same_again(fields):
    sample = parse(fields)
    written = to_row(sample, lambda file: file.name, lambda video: video.source.name)
    assert parse(json.loads(to_json(written))) == sample


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        (messages("?", ""), "empty"),
        (messages("?", turn("assistant", "", reasoning_content="It was cut off")), "empty"),
        ({"image": "a.png", "text": "A question?", "answer": ""}, "empty"),
        ({"image": "a.png", "Frage": "Was?", "answer": "x"}, "no question"),
        (messages("<image1> or <image3>?", "x", images=["a.png", "b.png"]), "markers <image1>, <image3> do not fit"),
        (messages("?", "<image> and <image>", image="a.png"), "2 <image> placeholders for 1"),
        (messages("?", turn("function_call", "weather(3)")), "not a list of objects"),
        (messages("?", turn("assistant", "<think>A</think>x", thinking="B")), "another in its text"),
        (messages(turn("pretrain", "A text."), "x"), "only turn"),
    ],
)
def test_a_row_that_cannot_be_read_as_meant_is_bad(fields, reason):
    with pytest.raises(BadSample, match=reason):
        parse(fields)


def test_markers_and_tags_stay_text_where_the_images_have_their_places():
    sample = parse(messages("<image> Is <IMG_CONTEXT> in <image1>?", "<image> is a tag.", image="a.png"))
    assert [turn.text for turn in sample.turns] == ["<image> Is <IMG_CONTEXT> in <image1>?", "<image> is a tag."]
    assert len(sample.images) == 1


def test_a_question_typed_into_chat_gets_the_same_line_break():
    asked = question_sample("<image>Read it.", [MediaFile("/root/a.png")])
    assert asked.turns == parse(SIGN).turns[:1]


def test_a_source_gives_the_question_that_a_row_lacks():
    for fields in ({"answer": "Exit."}, {"label": "Exit."}, {"caption": "Exit."}, {"question": "", "answer": "Exit."}):
        assert parse(fields | {"image": "a.png"}, prompt="Read it.") == parse(SIGN)
    assert parse({"image": "a.png", "question": "Read it.", "answer": "Exit."}, prompt="Other") == parse(SIGN)
    with pytest.raises(BadSample, match="no image"):
        parse({"image": "", "answer": "The sum of all bills"}, prompt="Read it.")


@pytest.mark.parametrize("style", ["bytes", "pieces"])
@pytest.mark.parametrize("seed", range(10))
def test_a_weight_on_a_part_changes_no_token_and_unsupervises_just_that_part(style, seed):
    tokenizer = with_image_tokens(make_tokenizer(style))[0]
    draws = random.Random(seed)
    words = draws.choices([" the", " red", " stripes", " 条纹", " <ref>", " 42"], k=8)
    weights = [1, *draws.choices([0, 1], k=7)]
    draws.shuffle(weights)
    chat = ChatFormat.of(tokenizer, "Be brief.")
    parts = [text(word, weight=weight) for word, weight in zip(words, weights, strict=True)]
    ids, labels = chat.outline(parse(messages("?", parts)))
    assert ids == chat.outline(parse(messages("?", "".join(words)))).ids
    learned = "".join(word for word, weight in zip(words, weights, strict=True) if weight)
    assert tokenizer.decode([label for label in labels if label != UNSUPERVISED]) == learned + "<|im_end|>"


@pytest.mark.parametrize("model_prompt", ["", "Be brief."])
@pytest.mark.parametrize("system", [[], [turn("system", "Own.")]])
def test_the_saved_chat_template_writes_tools_and_reasoning_as_training_does(model_prompt, system):
    tools = [
        {"type": "function", "function": {"name": name, "description": "天气 <b>"}} for name in ("weather", "time")
    ]
    turns = [
        *system,
        turn("user", "?"),
        turn("assistant", "Wait.", reasoning_content="Hmm.", tool_calls=[{"type": "function", "function": CALL}] * 2),
        turn("tool", "1"),
        turn("tool", "2"),
        turn("assistant", "Cold."),
    ]
    whole, learned = decoded(parse({"messages": turns, "tools": tools}), model_prompt)
    template = chat_template(TOKENIZER, ChatStyle(model_prompt))
    assert whole == TOKENIZER.apply_chat_template(turns, tools=tools, chat_template=template, tokenize=False)
    assert json.dumps(tools[1], ensure_ascii=False) in whole.partition("<|im_end|>")[0]
    assert learned == f"<think>\nHmm.\n</think>\n\nWait.\n{SAID}\n{SAID}<|im_end|>Cold.<|im_end|>"
