"""A folder is a source: captions, classes, a metadata file, a hub data set, `save_to_disk`'s, or COCO."""

import json
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from internvl_train.data.sources.rows.flat import CLASS_PROMPT, DETECTION_PROMPT
from internvl_train.errors import UserError
from tests.builders import REFERENCE
from tests.data.preparing import parse
from tests.data.sources.plain_rows import messages, text
from tests.data.sources.reading_back import exchanges_of, index_of, write_files

PNG = (REFERENCE / "images" / "a.png").read_bytes()
DESCRIBE = "Describe this image."
IN_ROW = "the file in the row"


@pytest.fixture
def read(tmp_path):
    def read_folder(files, inside="", **settings):
        return index_of(write_files(tmp_path / "set", files) / inside, tmp_path / "cache", **settings)

    return read_folder


def test_captions_beside_images(read):
    files = {
        "10.png": None,
        "10.TXT": "Ten.\r\n".encode("utf-8-sig"),
        "2.png": None,
        "2.png.txt": "二".encode("utf-16"),
    }
    files |= {
        "sub/3.PNG": None,
        "sub/3.txt": "Three.",
        "4.png": None,
        "5.txt": "Alone.",
        "._2.png": b"\0",
        "README.md": "",
    }
    index = read(files)
    assert exchanges_of(index) == [
        ("2.png", DESCRIBE, "二"),
        ("10.png", DESCRIBE, "Ten."),
        ("3.PNG", DESCRIBE, "Three."),
    ]
    assert [skip.reason for skip in index.skipped()] == ["4.png has no caption beside it"]
    assert index.notes[0].endswith("1 other file, not read: 5.txt.")
    assert exchanges_of(read({"10.TXT": "Edited."}))[1][-1] == "Edited."


def test_the_name_of_an_image_is_no_split(read):
    assert len(read({"train.png": None, "train.txt": "A train.", "test.png": None, "test.txt": "A test."}).samples) == 2


def test_a_row_beside_its_image(read):
    files = {"x/a.png": None, "x/a.json": json.dumps({"image": "a.png", "question": "?", "answer": "x"})}
    assert exchanges_of(read(files)) == [("a.png", "?", "x")]


def test_a_folder_for_each_class_even_one_called_train(read):
    index = read(dict.fromkeys(["all/bus/1.png", "all/bus/2.png", "all/train/day/3.png"]))
    expected = [("1.png", "bus"), ("3.png", "train"), ("2.png", "bus")]
    assert exchanges_of(index) == [(name, CLASS_PROMPT, label) for name, label in expected]


def test_only_one_split_is_read_and_validation_gets_another(read):
    files = dict.fromkeys(f"{split}/{label}/{split}.png" for split in ("train", "val", "test") for label in "ab")
    index = read(files)
    assert {name for name, *_ in exchanges_of(index)} == {"train.png"}
    assert "`train` is read, and not test, val" in index.notes[0]
    assert {name for name, *_ in exchanges_of(read({}, split="held_out"))} == {"val.png"}
    assert {name for name, *_ in exchanges_of(read({}, split="test"))} == {"test.png"}
    with pytest.raises(UserError, match="has the splits test, train, val"):
        read({}, split="extra")


@pytest.mark.parametrize("splits", [("training_set", "test_set"), ("x/seg_train", "x/seg_test"), ("训练集", "测试集")])
def test_the_folders_of_splits_are_no_classes(read, splits):
    index = read(dict.fromkeys(f"{split}/{label}/1.png" for split in splits for label in ("cat", "dog")))
    assert [label for *_, label in exchanges_of(index)] == ["cat", "dog"]


def test_a_split_is_chosen_by_its_exact_name(read):
    files = {f"{split}.csv": f"question,answer\n?,{split}\n" for split in ("test", "testmini")}
    for wanted, expected in (("testmini", "testmini"), ("test", "test"), ("held_out", "test")):
        assert exchanges_of(read(files, split=wanted)) == [("?", expected)]


def test_a_column_of_splits_is_applied_or_else_noted(read):
    files = {"all.csv": "question,answer,split\n?,a,Training\n" + "?,b,test\n" * 20}
    assert exchanges_of(read(files, split="train")) == [("?", "a")]
    assert "rows whose `split` is test are used too" in read({}).notes[0]


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": "file_name,text\nimages/a.png,A cat.\n", "images/a.png": None, "old.csv": ""},
        {
            "train/metadata.jsonl": '{"file_name": "a.png", "text": "A cat."}',
            "train/a.png": None,
            "test/metadata.jsonl": "{",
        },
        {"labels.csv": "image,caption\na.png,A cat.\n", "a.png": None, "run/run.json": "{}", "run/x.tar": ""},
    ],
)
def test_a_folder_with_a_file_of_rows(read, files):
    assert exchanges_of(read(files)) == [("a.png", DESCRIBE, "A cat.")]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.md": ""}, "holds no images and no file of rows"),
        ({"scans/a.png": None, "scans/b.png": None}, "no answers were found"),
        ({"images/a.png": None, "masks/a.png": None}, "no answers were found"),
        ({"images/train/a.png": None, "images/val/b.png": None}, "no answers were found"),
        ({"a.png": None, "a.txt": "3 0.5 0.5 0.25 0.125\n"}, "YOLO"),
        ({"a.png": None, "a.txt": "A cat.", "labels.csv": ""}, "both captions"),
        ({"labels.csv": "", "labels.xlsx": ""}, "may repeat one another"),
    ],
)
def test_a_folder_that_is_not_clear_is_refused(read, files, message):
    with pytest.raises(UserError, match=message):
        read(files)


def test_a_link_back_to_the_folder_is_not_followed(tmp_path, read):
    write_files(tmp_path / "set", {"a/1.png": None})
    (tmp_path / "set" / "a" / "loop").symlink_to(tmp_path / "set")
    (tmp_path / "set" / "b").symlink_to(write_files(tmp_path / "elsewhere", {"2.png": None}))
    assert [label for *_, label in exchanges_of(read({}))] == ["a", "b"]


def labelled_table(labels):
    """Return a table as the `datasets` library lays it out."""
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    table = pa.table({"image": [{"bytes": PNG, "path": None}] * len(labels), "label": labels})
    return table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})


def as_bytes(table, kind):
    sink = pa.BufferOutputStream()
    if kind == "parquet":
        pq.write_table(table, sink)
    else:
        with {"stream": pa.ipc.new_stream, "file": pa.ipc.new_file}[kind](sink, table.schema) as writer:
            writer.write_table(table, max_chunksize=2)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("kind", "train", "test", "others"),
    [
        ("stream", "train/data-00000-of-00001.arrow", "extra/data-00000-of-00001.arrow", {"dataset_dict.json": "{}"}),
        ("file", "set-train.arrow", "set-test.arrow", {"cache-1f.arrow": ""}),
        ("parquet", "data/train-00000-of-00001.parquet", "data/hard-00000-of-00001.parquet", {"README.md": ""}),
        ("parquet", "snapshots/1f/train.parquet", "snapshots/0e/train.parquet", {"refs/main": "1f"}),
    ],
)
def test_a_hub_data_set_gives_its_training_split_with_the_names_of_its_classes(read, kind, train, test, others):
    index = read(
        {train: as_bytes(labelled_table([1, 0, -1, 0, 1]), kind), test: as_bytes(labelled_table([0]), kind)} | others
    )
    assert exchanges_of(index) == [(IN_ROW, CLASS_PROMPT, label) for label in ("dog", "cat", "cat", "dog")]
    assert [skip.row for skip in index.skipped()] == [3]


def test_an_arrow_file_that_is_cut_short_is_refused(read):
    with pytest.raises(UserError, match=r"a.arrow: it is cut short"):
        read({"a.arrow": as_bytes(labelled_table([0] * 5), "stream")[:-100]})


@pytest.mark.parametrize("kind", ["parquet", "stream"])
def test_columns_of_json_dates_and_tools_read_as_in_jsonl(read, kind):
    contents = pa.array([json.dumps([text("?")]), json.dumps("x")], pa.json_())
    turns = pa.StructArray.from_arrays([pa.array(["user", "assistant"]), contents], ["role", "content"])
    tools = [{"name": "f", "parameters": {"a": 1}}, {"name": "g", "parameters": {"b": 2}}]
    chats = pa.table({"messages": pa.ListArray.from_arrays([0, 2], turns), "tools": [tools]})
    dates = pa.table({"question": ["When?"], "answer": [date(2031, 3, 4)]})
    suffix = "parquet" if kind == "parquet" else "arrow"
    index = read({f"1.{suffix}": as_bytes(chats, kind), f"2.{suffix}": as_bytes(dates, kind)})
    assert [index.read(1), index.read(2)] == [
        parse(messages("?", "x", tools=tools)),
        parse(messages("When?", "2031-03-04")),
    ]


@pytest.mark.parametrize("indent", [None, 1])
def test_coco_captions_and_boxes_find_their_images(tmp_path, read, indent):
    (tmp_path / "set" / "train2017").mkdir(parents=True)
    Image.new("RGB", (200, 100)).save(tmp_path / "set" / "train2017" / "1.jpg")
    images = [{"id": number, "file_name": f"{number}.jpg", "width": 200, "height": 100} for number in (1, 2)]
    captions = [{"id": 5, "image_id": 1, "caption": "A cat. "}, {"id": 6, "image_id": 1, "caption": "Pets."}]
    boxes = [
        {"image_id": 1, "category_id": 7, "bbox": [100, 50, 100, 50], "segmentation": [[1, 2]]},
        {"image_id": 1, "category_id": 8, "bbox": [0, 20, 50, 10]},
        {"image_id": 1, "category_id": 7, "bbox": [20, 10, 20.2, 10]},
        {"image_id": 1, "category_id": 7, "bbox": [0, 0, 200, 100], "iscrowd": 1},
    ]
    categories = [{"id": 7, "name": "cat"}, {"id": 8, "name": "dog"}]
    contents = {
        "captions_train2017": {"info": {}, "images": images, "annotations": captions},
        "instances_train2017": {"images": images, "annotations": boxes, "categories": categories},
        "instances_val2017": {},
        "person_keypoints_train2017": {},
    }
    index = read({f"annotations/{name}.json": json.dumps(content, indent=indent) for name, content in contents.items()})
    answer = "<ref>cat</ref><box>[[100, 100, 201, 200], [500, 500, 1000, 1000]]</box>\n"
    answer += "<ref>dog</ref><box>[[0, 200, 250, 300]]</box>"
    assert exchanges_of(index) == [
        ("1.jpg", DESCRIBE, "A cat."),
        ("1.jpg", DESCRIBE, "Pets."),
        ("1.jpg", DETECTION_PROMPT, answer),
    ]
    assert "segmentation, 1 annotation of a crowd, 1 image without a caption or a box" in index.notes[-1]
    assert len(read({}, inside="annotations/captions_train2017.json").samples) == 2
