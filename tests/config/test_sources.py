"""`data.sources` may name the data itself, and overrides may add to it."""

import json
from pathlib import Path

import pytest

from internvl_train.config import load_stages, read_meta
from internvl_train.errors import UserError
from tests.builders import row

ROW = json.dumps(row("?", "x"))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    Path("scans/labels.csv").touch()


def data_of(*overrides):
    config = {"output_dir": "out", "model": {"path": "some/model"}, "data": {"sources": "scans/labels.csv"}}
    return load_stages(config, overrides)[0].config.data


@pytest.mark.parametrize(
    ("location", "name"), [("scans/labels.csv", "labels"), ("scans/", "scans"), ("scans/*.csv", "scans")]
)
def test_a_file_a_folder_or_a_pattern_is_one_source(location, name):
    assert data_of(f"data.sources={location}").sources[name].annotation == [str(Path(location).absolute())]


def test_so_is_a_url():
    assert read_meta("s3://bucket/cc/{00..99}.tar")["cc"].annotation == ["s3://bucket/cc/{00..99}.tar"]


@pytest.mark.parametrize(
    "content", [ROW, f"{ROW}\n{ROW}\n", f"\ufeff [{ROW}]", '{"info": {}, "images": [], "annotations": []}']
)
def test_a_json_file_of_rows_is_no_meta_file(content):
    Path("rows.json").write_text(content, encoding="utf-8")
    assert list(read_meta("rows.json")) == ["rows"]


def test_overrides_add_sources_and_set_single_columns():
    sources = data_of(
        "data.sources.labels.columns.image=Scan",
        "data.sources.labels.columns.answer=Total (€)",
        "data.sources.labels.prompt=[1] What is the total?",
        "data.sources.short=scans",
        "data.sources.v1.2.repeat_time=2",
        "data.sources.v1.2.annotation=scans",
        "data.sources.whole={annotation: scans, max_samples: 5}",
    ).sources
    assert sources["labels"].columns == {"image": ["Scan"], "answer": ["Total (€)"]}
    assert sources["labels"].prompt == "[1] What is the total?"
    assert sources["short"].annotation == sources["v1.2"].annotation == [str(Path("scans").absolute())]
    assert (sources["v1.2"].repeat_time, sources["whole"].max_samples) == (2, 5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.sources.label.root=x", "Did you mean `data.sources.labels.root`"),
        ("data.sources.prompt=What?", "unknown key"),
        ("data.sources.labels.columns.anwser=Total", "Did you mean `answer`"),
        ("data.sources.labels.columns={answer: [A, B]}", "takes one key"),
        ("data.sources.labels.encoding=ansi-ish", "name of a text encoding"),
        ("data.sources.b={annotation: scans, sample_ratio: 0.5}", "sample_ratio: unknown key.*`repeat_time`"),
        ("data.sources.b={annotation: scans, zq: 1}", "zq: unknown key.*`_zq`"),
        ("data.sources.b={annotation: scans, prompt: A, caption_prompt: B}", "Remove `caption_prompt`"),
    ],
)
def test_a_mistake_in_a_source_is_refused(override, message):
    with pytest.raises(UserError, match=message):
        data_of(override)


def test_the_notes_of_public_meta_files_are_known():
    sources = data_of("data.sources.b={annotation: scans, length: 9, task_type: ocr, _owner: kim}").sources
    assert sources["b"] == data_of("data.sources.b=scans").sources["b"]
