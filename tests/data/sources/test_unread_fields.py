"""Each field of a row is used, known to be a note, listed once, or stops its source."""

import pytest

from internvl_train import api
from internvl_train.config import Source
from internvl_train.data.sources.reading import read_source
from internvl_train.errors import BadSample, RowFault, UserError
from tests.builders import REFERENCE, read_lines, row, run, write_config, write_source
from tests.data.preparing import parse, prepare
from tests.data.sources.plain_rows import messages, text, turn
from tests.data.writers import write_parquet, write_tar

TEXT = messages("?", "x")
PICTURE = messages("?", "x", image="front/1.png")
VIDEO = messages("?", "x", video="v.mp4")
FLAT = {"image": "a.png", "question": "?", "answer": "x"}
CAPTION = {"image": "a.png", "text": "What is it?"}
PNG = (REFERENCE / "images" / "a.png").read_bytes()


@pytest.mark.parametrize(
    ("plain", "key", "value"),
    [
        (TEXT, "Scan", "1.TIFF"),
        (TEXT, "video_id", "walk"),
        (TEXT, "image_id", 7),
        (TEXT, "blob", PNG),
        (TEXT, "meta", {"inputs": [{"still": "a.png"}]}),
        (PICTURE, "back", "back/1.png"),
        (PICTURE, "images", ["b.png"]),
        (messages("?", "x", image=PNG), "image_2", {"bytes": PNG + b"\0", "path": None}),
        (TEXT, "weight", 0.5),
        (TEXT, "Sample Weight", "0"),
        (TEXT, "skip", True),
        (TEXT, "label", False),
        (TEXT, "kto_tag", True),
        (CAPTION, "label", 0),
        (TEXT, "rejected", False),
        (VIDEO, "start_time", 2),
        (VIDEO, "timestamps", [[1, 2]]),
        (TEXT, "sys_prompt", "Be brief."),
        (messages(turn("system", "Own."), turn("user", "?"), turn("assistant", "x")), "system", "Other."),
        (TEXT, "available_tools", [{"name": "f"}]),
        (TEXT, "history", [["a", "b"]]),
        (FLAT | {"question": "Is x or y larger?"}, "options", ["x", "y"]),
        (FLAT, "B", "dog"),
        (FLAT, "question2", "And?"),
        (FLAT | {"image": ""}, "ID", "a.png"),
        (FLAT | {"image": ""}, "Document", "a.pdf"),
        (FLAT, "passage", "Once upon a time."),
        ({"image": "a.png", "label": "people"}, "count", 7),
        (FLAT, "rejected", 0),
        (FLAT, "Rejected", "yes"),
        (TEXT, "should_train", False),
        (TEXT, "reasoning_content", "Hmm."),
        (TEXT, "audio_path", "a.wav"),
        (PICTURE, "second_image", "https://example.com/b.png"),
        (PICTURE, "image2", "scans/0001"),
        (messages("?", "x", image=PNG), "back", "back.png"),
        (FLAT, "instruction", "Answer in French."),
        (CAPTION, "question_id", 3),
        ({"image": "a.png", "label": "cat"}, "bbox", [1, 2, 3, 4]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_field_that_may_change_what_is_learned_stops_until_it_is_ignored(plain, key, value):
    with pytest.raises(BadSample, match=f"(?s)`{key}`.*ignore_fields") as raised:
        parse(plain | {key: value})
    assert raised.value.kind == RowFault.UNREAD_FIELD
    assert parse(plain | {key: value}, ignore_fields=[key]) == parse(plain)


@pytest.mark.parametrize(
    ("turns", "key"),
    [
        (["?", turn("assistant", "x", loss_scale=2)], "loss_scale"),
        (["?", turn("assistant", "x", train_detail=[{"begin_offset": 0}])], "train_detail"),
        (["?", [text("x", weight=0.5)]], "weight"),
        ([turn("user", "?", attachment="a.png"), "x"], "attachment"),
        ([turn("user", "?", train=True), "x"], "train"),
    ],
)
def test_so_does_one_of_a_turn_or_a_part(turns, key):
    with pytest.raises(BadSample, match=f"`{key}` of") as raised:
        parse(messages(*turns))
    assert raised.value.kind == RowFault.UNREAD_FIELD
    assert parse(messages(*turns), ignore_fields=[key]) == parse(TEXT)


@pytest.mark.parametrize(
    ("plain", "notes"),
    [
        (TEXT, {"weight": 1, "label": None, "start": 3, "has_image": "no", "path": "src/main.ts", "score": 0.2}),
        (TEXT, {"operating_system": "Linux", "label_source": "crowd", "weight_kg": 3}),
        (PICTURE, {"filename": "1.png", "image_id": 1, "coco_url": "http://example.com/9.jpg", "old": "/mnt/1.png"}),
        (messages("?", "x", image=PNG), {"file_name": "7.png", "original": "raw/7.tif"}),
    ],
)
def test_other_fields_do_no_harm(plain, notes):
    assert parse(plain | notes) == parse(plain)


def test_ignoring_a_rows_weight_keeps_its_answers_weights():
    fields = messages("?", turn("assistant", "Wrong.", weight=0), "Again.", "Right.")
    assert parse(fields | {"weight": 0.7}, ignore_fields=["weight"]) == parse(fields)
    assert parse(fields, ignore_fields=["assistant.weight"]) == parse(messages("?", "Wrong.", "Again.", "Right."))


def test_a_mapped_column_never_loses_to_another_field():
    with pytest.raises(BadSample, match="answer is empty"):
        parse({"question": "?", "response": "A draft.", "gold": None}, columns={"answer": "gold"})
    with pytest.raises(BadSample, match="no place for it"):
        parse(TEXT | {"gold": "y"}, columns={"answer": "gold"})
    assert parse({"image": "a.png", "q": "?", "caption": "x"}, columns={"question": "q"}) == parse(FLAT)


def test_columns_give_the_users_keys_our_meaning():
    fields = {"Front": "a.png", "Back": "b.png", "Ask": "?", "Total": "1.50", "answer": "draft", "Rules": "Be brief."}
    columns = {"image": ["front", "back"], "question": "Ask", "answer": "Total", "system": "Rules"}
    assert parse(fields, columns=columns) == parse(messages("?", "1.50", images=["a.png", "b.png"], system="Be brief."))
    options = {"Q": "Which?", "A": "up", "B": "down", "C": "", "choices": '["up", "down"]', "answer": "B"}
    for keys, other in ((["Q", "A", "B", "C"], ["choices"]), (["Q", "choices"], ["A", "B"])):
        sample = parse(options, columns={"question": keys}, ignore_fields=other)
        assert sample == parse(messages("Which?\nA. up\nB. down", "B"))
    times = {"video_start": "from", "video_end": "to"}
    assert parse(VIDEO | {"from": 1, "to": 2}, columns=times) == parse(VIDEO | {"clip": [1, 2]})


@pytest.mark.parametrize("container", ["jsonl", "parquet", "tar"])
def test_one_such_row_deep_in_a_file_stops_its_source_with_its_number(tmp_path, monkeypatch, container):
    monkeypatch.setattr("internvl_train.data.sources.containers.record._MIN_SPAN_BYTES", 2000)
    rows = [row(f"{number}?", "x") | {"label": False if number == 177 else None} for number in range(1, 200)]
    if container == "jsonl":
        annotation = write_source(tmp_path / "rows.jsonl", rows)["annotation"]
    elif container == "parquet":
        annotation = write_parquet(tmp_path / "rows.parquet", rows, row_group_size=20)
    else:
        annotation = write_tar(tmp_path / "rows.tar", {f"{number}.json": fields for number, fields in enumerate(rows)})
    message = r"(?s)row 177: `label`.*columns.*data.sources.s.ignore_fields="
    for _ in ("indexing", "from the cache"):
        with pytest.raises(UserError, match=message):
            prepare(tmp_path, {"annotation": annotation})
    with pytest.raises(UserError, match=message):
        list(read_source("Reading", "s", Source(annotation=annotation), tmp_path, lambda *_: None, []))
    assert prepare(tmp_path, {"annotation": annotation, "ignore_fields": "label"})[0].counts["entries"] == 199


def test_plan_and_train_list_each_unknown_field_once(tmp_path, capsys):
    rows = [messages("?", "x", id=number, mood="calm") for number in range(5)]
    rows.append(messages("?", turn("assistant", [text("x", font="bold")], rater="kim")))
    source = write_source(tmp_path / "rows.jsonl", rows, prompt="Unused?")
    config = write_config(tmp_path, {"s": source}, train={"max_steps": 1})
    fields = "`font` of a part of the assistant's turn, `mood`, `rater` of the assistant's turn"
    note, about_prompt = (line for line in api.plan(config).stages[0].remarks if "Source" in line)
    assert note == f"Source `s`: these fields are not used: {fields}."
    assert "`prompt` is not used" in about_prompt
    capsys.readouterr()
    run(config)
    assert capsys.readouterr().out.count(note) == 1


def test_a_column_that_no_row_has_is_refused(tmp_path):
    source = write_source(tmp_path / "rows.jsonl", [FLAT | {"Rules": "Be brief."}], columns={"system": "Rule"})
    with pytest.raises(UserError, match=r"no row has `Rule`. Correct `columns.system`. They have `Rules`"):
        prepare(tmp_path, source)


def test_failed_downloads_are_listed_and_do_not_count_against_the_limit(tmp_path):
    fetched = {"caption": "A cat.", "url": "https://example.com/a.jpg", "status": "success", "jpg": PNG}
    rows = [fetched, fetched | {"status": "failed_to_download", "jpg": None}] * 12
    source = {"annotation": write_parquet(tmp_path / "rows.parquet", rows)}
    folder = run(write_config(tmp_path, {"s": source}, train={"max_steps": 1}))
    assert [line["row"] for line in read_lines(folder / "skipped.jsonl")] == list(range(2, 25, 2))


def test_max_samples_takes_the_first_usable_rows(tmp_path):
    source = write_source(tmp_path / "rows.jsonl", [TEXT, "{", TEXT, TEXT, TEXT], max_samples=3)
    assert sorted(prepare(tmp_path, source)[1].plan.entries["row"]) == [1, 3, 4]
    assert list(read_source("Reading", "s", Source(**source), tmp_path, lambda _, row: row.number, [])) == [1, 3, 4]
