"""Each row format parses to the right sample, and a bad row gives its reason."""

import random

import pytest

from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.sources.rows import formats
from internvl_train.data.sources.rows.writing import to_row
from internvl_train.errors import BadSample
from internvl_train.model.formats.chat_template import ChatStyle, chat_template
from tests.builders import row
from tests.data.preparing import parse
from tests.data.sources.plain_rows import TOKENIZER, decoded, messages

A = MediaFile("/root/a.png")
B = MediaFile("/root/b.png")


@pytest.mark.parametrize(
    ("fields", "members"),
    [
        ({"image": "a.png", "caption": "A cat."}, {}),
        (row("Describe this image.", "A cat.") | {"image_path": "a.png"}, {}),
        ({"image": "data:image/png;base64,cGl4ZWxz", "caption": "A cat."}, {}),
        ({"image": "a.png", "caption": ["A cat.", "A pet."]}, {}),
        ({"file_name": "a.png", "text": "A cat.\r\n"}, {}),
        ({"images": [{"bytes": None, "path": "a.png"}], "txt": "A cat.", "conversations": None}, {}),
        ({"jpg": b"pixels", "caption": "A cat.", "url": "https://example.com/a.jpg"}, {}),
        ({"caption": "A cat.", "url": "https://example.com/a.jpg", "width": 1}, {"7.jpg": b"pixels", "7.json": b""}),
        (row("<image>\nDescribe this image.", "A cat.", image="coco/7.jpg"), {"7.jpg": b"pixels"}),
    ],
)
def test_a_caption_is_the_answer_to_a_prompt(fields, members):
    sample = parse(fields, members)
    assert decoded(sample) == decoded(parse(row("<image>\nDescribe this image.", "A cat.", image="a.png")))
    assert sample.images == [A] or sample.images[0].content == b"pixels"


def test_a_source_chooses_its_caption_prompt():
    assert parse({"image": "a.png", "caption": "猫"}, caption_prompt="描述 <image>").turns[0].parts == ("描述 ", A)


def test_a_tars_images_are_found_by_name_or_else_in_natural_order():
    members = {f"k.{number}.jpg": bytes([number]) for number in (10, 2, 1)}
    assert [image.content[0] for image in parse(row("?", "x"), members).images] == [1, 2, 10]
    assert [image.content[0] for image in parse(row("?", "x", image=["10.jpg", "k.1.jpg"]), members).images] == [10, 1]


@pytest.mark.parametrize(
    "fields",
    [
        {"texts": [None, "One. Two.", None, "<image> three."], "images": ["a.png", None, "b.png", None]},
        {
            "text_list": ["One.", "Two.", "<image> three."],
            "image_info": [
                {"image_name": "b.png", "matched_text_index": 2},
                {"image_name": "a.png", "matched_text_index": 0},
            ],
        },
    ],
)
def test_a_document_keeps_its_order_and_all_its_text_is_supervised(fields):
    sample = parse(fields)
    assert sample.images == [A, B]
    assert decoded(sample) == (
        "<|im_start|>assistant\n<img></img>\nOne. Two.\n<img></img>\n<image> three.<|im_end|>\n",
        "\nOne. Two.\n\n<image> three.<|im_end|>",
    )


@pytest.mark.parametrize("off", [{"weight": 0}, {"weight": 0.0}, {"loss": False}])
def test_a_turn_can_be_left_unsupervised(off):
    fields = messages("1", "first", "2", "second", "3", "third")
    for number in (1, 5):
        fields["messages"][number] |= off
    fields["messages"][3] |= {"weight": None, "loss": True}
    text, supervised = decoded(parse(fields))
    assert "first" in text
    assert "third" not in text
    assert supervised == "second<|im_end|>"


@pytest.mark.parametrize(
    ("of_row", "of_source", "expected"),
    [("Own", "Source", "Own"), ("", "Source", "Source"), (None, None, "Model"), (None, "", None), ("Own", "", "Own")],
)
def test_the_system_prompt_is_the_samples_or_the_sources_or_the_models(of_row, of_source, expected):
    text, _ = decoded(parse(messages("?", "x", system=of_row), system_prompt=of_source), "Model")
    assert text.partition("<|im_start|>user")[0] == (f"<|im_start|>system\n{expected}<|im_end|>\n" if expected else "")


def test_two_user_turns_in_a_row_stay_two():
    turns = [{"role": role, "content": role} for role in ("developer", "user", "user", "assistant")]
    assert [turn.role for turn in parse({"messages": turns}).turns] == ["system", "user", "user", "assistant"]


@pytest.mark.parametrize(
    "stored",
    [
        '[{"from": "human", "value": "?"}, {"from": "gpt", "value": "x"}]',
        {"from": ["human", "gpt"], "value": ["?", "x"]},
    ],
)
def test_turns_as_tables_store_them(stored):
    assert parse({"conversations": stored}) == parse(row("?", "x"))


@pytest.mark.parametrize("seed", range(20))
def test_parts_are_joined_as_the_saved_chat_template_joins_them(seed):
    draws = random.Random(seed)
    choices = [{"type": "image"}] * 3 + [{"type": "text", "text": text} for text in ("a", " b", "c\n", "", "\n", "条")]
    content = draws.choices(choices, k=draws.randint(1, 6))
    fields = messages(content, "x", images=["a.png"] * content.count({"type": "image"}))
    served = TOKENIZER.apply_chat_template(
        fields["messages"], chat_template=chat_template(TOKENIZER, ChatStyle("")), tokenize=False
    )
    assert decoded(parse(fields))[0] == served.replace("<IMG_CONTEXT>", "<img></img>")


@pytest.mark.parametrize(
    ("fields", "parts"),
    [
        (row("Watch <video>!", "x") | {"video": "v.mp4"}, ("Watch ", Video(MediaFile("/root/v.mp4")), "\n!")),
        (row("<image>\n?", "x") | {"video": "v.mp4"}, (Video(MediaFile("/root/v.mp4")), "\n?")),
        (row("?", "x") | {"video": "v", "clip": [1, 2.5], "fps": 2}, (Video(MediaFile("/root/v"), (1, 2.5), 2), "\n?")),
        (messages("<video>?", "x", videos=[["a.png", "b.png"]]), (Video((A, B)), "\n?")),
        (messages([{"type": "video", "video": ["a.png", "b.png"]}, "?"], "x"), (Video((A, B)), "\n?")),
        (row("<video>", "x") | {"video": ["a.png", "b.png"]}, (Video((A, B)),)),
        (row("<video><image>", "x", image="a.png") | {"video": "v.gif"}, (Video(MediaFile("/root/v.gif")), "\n", A)),
        (row("What is the <video> tag?", "x"), ("What is the <video> tag?",)),
    ],
)
def test_where_a_video_goes(fields, parts):
    assert parse(fields).turns[0].parts == parts


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ([1], "not an object"),
        ({"image": "a.png", "caption": " \n"}, "caption is empty"),
        ({"image": "a.png", "caption": {"en": "one"}}, "not one text"),
        ({"text": "A cat."}, "no image in its row"),
        (row("?", "x") | {"Scan": "a.png"}, "`Scan` may be an image"),
        (row("?", "x") | {"image_1": {"bytes": b"pixels", "path": None}}, "`image_1` may be an image"),
        (row("?", "x") | {"image_url": "https://example.com/a.png"}, "download it"),
        (row("?", float("nan")), "is nan"),
        ({"texts": [None, "x"], "images": ["https://example.com/a.png", None]}, "download it"),
        ({"texts": ["x"], "images": ["a.png"]}, "at one position"),
        ({"texts": ["x", "y"], "images": [None]}, "lists of one length"),
        ({"texts": [None], "images": ["a.png"]}, "no text to learn from"),
        ({"texts": ["x"], "image": "a.png"}, "no place for"),
        ({"text_list": ["x"], "image_info": [{"image_name": "a.png", "matched_text_index": -1}]}, "is -1"),
        (messages([{"type": "image_url", "image_url": {"url": "http://example.com/a.png"}}], "x"), "download it"),
        (messages([{"type": "image_url", "image_url": "data:image/png;base64,a"}], "x"), "base64"),
        (messages([{"type": "image"}], "x"), "1 <image> placeholders for 0 images"),
        (messages([{"type": "image", "image": "a.png"}], "x", images=["b.png"]), "0 <image> placeholders for 1"),
        (messages([{"type": "image", "index": n} for n in (1, 0)], "x", images=["a.png", "b.png"]), "count up"),
        (messages([{"type": "input_audio"}], "x"), "'input_audio'"),
        (messages("?", "x", audios=["a.wav"]), "audio"),
        (messages("?", [{"type": "video", "video": "v.mp4"}]), "only be in the user's"),
        (messages("<video>", "x", video=None), "1 <video> placeholders for 0 videos"),
        (messages("?", "x", video="v.mp4", clip=[3, 1]), "not \\[start, end\\]"),
        ({"messages": [{"role": "assistant", "content": "x", "weight": 0}]}, "no answer"),
        ({"messages": [{"role": "assistant", "content": "x", "weight": 0.5}]}, "`weight` of the assistant's turn"),
        ({"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "needs a `name`"),
        (row("?", "x" * (formats.MAX_CHARACTERS + 1)), "over 4,000,000 characters"),
        (row("?", "x", image=["a.png"] * 5000), "4,096 images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_rows_have_a_reason(fields, reason):
    with pytest.raises(BadSample, match=reason):
        parse(fields)


def test_a_row_reaches_nothing_remote_outside_its_root():
    def location(path):
        return parse(row("?", "x", image=path), root="s3://bucket/set").images[0].name

    assert location("a.png") == location("s3://bucket/set/a.png") == "s3://bucket/set/a.png"
    for path in ("s3://other/a.png", "../a.png", "a::b", "zip://a.png::http://example.com/b.zip"):
        with pytest.raises(BadSample):
            location(path)


@pytest.mark.parametrize("seed", range(10))
def test_no_json_value_in_any_field_gives_anything_but_a_sample_or_a_reason(seed):
    draws = random.Random(seed)
    keys = [
        *sorted(formats.known_keys()),
        "clip",
        "fps",
        "role",
        "content",
        "from",
        "value",
        "type",
        "path",
        "url",
        "user",
    ]
    keys += ["objects", "ref", "bbox", "bbox_type", "image_id", "tools", "tool_calls", "function", "name", "arguments"]
    keys += ["video_start", "video_end", "reasoning_content", "train", "text", "status", "width", "height"]
    keys += ["assistant", "weight", "index", "image_name", "matched_text_index", "bytes", "image_url"]
    leaves = [None, 0, 1, -2.5, True, "", "user", "assistant", "image", "video", "<image>", "a.png", "[]"]
    leaves += ["tool", "pretrain", "text", "<bbox>", "<ref-object>", "<image1>", "v.mp4", "{1: 2}", [0, 0, 1, 1], b"x"]

    def value(depth):
        if depth and draws.random() < 0.6:
            items = [value(depth - 1) for _ in range(draws.randint(0, 3))]
            return items if draws.random() < 0.5 else dict(zip(draws.choices(keys, k=3), items, strict=False))
        return draws.choice(leaves)

    outcomes = set()
    for _ in range(1500):
        fields = messages(value(2), value(1)) if draws.random() < 0.5 else {}
        try:
            outcomes.add(parse(fields | {key: value(3) for key in draws.choices(keys, k=2)}).turns[-1].supervised)
        except BadSample:
            outcomes.add("bad")
    assert outcomes == {True, "bad"}


def test_a_new_format_needs_only_an_entry_in_the_table(monkeypatch):
    consumed = {"riddle": "What is <image>?", "solution": "A cat.", "image": "a.png", "system": "Be brief."}
    notes = {"id": 7, "mood": "Only a note."}
    with pytest.raises(BadSample, match="no known format"):
        parse(consumed)

    riddle_format = formats.RowFormat(
        name="riddle",
        keys=("riddle", "solution"),
        matches=lambda row: "riddle" in row.values,
        read=lambda row, reader: reader.read_exchange(row.take("riddle"), row.take("solution")),
    )
    monkeypatch.setattr(formats, "ROW_FORMATS", (riddle_format, *formats.ROW_FORMATS))
    sample = parse(consumed | notes)
    assert sample == parse(messages("What is <image>?", "A cat.", images=["a.png"], system="Be brief."))
    assert sample.images == [A]

    written = to_row(sample, name_image=lambda file: file.name, name_video=str)
    assert written == notes | {"messages": written["messages"], "images": [A.name]}
    assert parse(written) == sample


def test_a_fault_in_the_image_is_reported_before_an_unknown_format():
    with pytest.raises(BadSample, match="download it"):
        parse({"image": "https://example.com/a.png", "kind": "cat"})


def test_a_windows_path_and_bare_base64():
    assert parse(row("?", "x", image="set\\a.png")).images == [MediaFile("/root/set/a.png")]
    assert parse(row("?", "x", image="/9j/4AAQ")).images[0].content == b"\xff\xd8\xff\xe0\x00\x10"


def test_notes_about_images_leave_a_text_row_alone():
    assert parse(row("?", "x") | {"id": "7.png", "image_count": 0, "video_title": "Cats"}) == parse(row("?", "x"))
