"""Paths, URLs and patterns as text. Nothing here is fetched."""

from pathlib import Path

import pytest

from internvl_train.io import urls


@pytest.mark.parametrize(
    ("folder", "name", "url"),
    [
        ("/data", "a b.png", "/data/a b.png"),
        ("s3://bucket/images", "a b.png", "s3://bucket/images/a b.png"),
        ("http://127.0.0.1/images", "a #1.png", "http://127.0.0.1/images/a%20%231.png"),
        ("zip://images::s3://bucket/all.zip", "a.png", "zip://images/a.png::s3://bucket/all.zip"),
    ],
)
def test_relative_and_parent_undo_join(folder, name, url):
    assert urls.join(folder, name) == url
    assert urls.relative(folder, url) == name
    assert urls.parent(url) == folder


def test_an_absolute_name_replaces_only_a_local_folder():
    assert urls.join("/data", "/other/a.png") == "/other/a.png"
    assert urls.join("s3://bucket/", "/other/a.png") == "s3://bucket/other/a.png"


def test_only_local_paths_are_made_absolute():
    assert urls.absolute("rows.jsonl", Path("/data")) == "/data/rows.jsonl"
    assert urls.absolute("file:///other/rows.jsonl", Path("/data")) == "/other/rows.jsonl"
    assert urls.absolute("s3://bucket/rows.jsonl", Path("/data")) == "s3://bucket/rows.jsonl"


def test_numbers_in_names_sort_by_value():
    assert sorted(["a.jpg", "10.jpg", "2.jpg"], key=urls.natural_order) == ["2.jpg", "10.jpg", "a.jpg"]


def test_braces_expand_unless_a_file_has_that_name(tmp_path):
    pattern = f"{tmp_path}/{{09..10}}.tar"
    assert list(urls.expand_braces(pattern, "here")) == [f"{tmp_path}/09.tar", f"{tmp_path}/10.tar"]
    Path(pattern).touch()
    assert list(urls.expand_braces(pattern, "here")) == [pattern]


def test_brackets_in_a_pattern_are_plain_characters(tmp_path):
    (tmp_path / "[a]1.tar").touch()
    (tmp_path / "a1.tar").touch()
    assert list(urls.local_matches(f"{tmp_path}/[a]*.tar")) == [f"{tmp_path}/[a]1.tar"]
