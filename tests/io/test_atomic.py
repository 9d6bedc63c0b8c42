import json

import pytest

from internvl_train.io.atomic import append_json_lines, atomic_file, atomic_folder, remove_drafts, remove_folder
from internvl_train.io.seals import build_once


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_file_is_replaced_only_once_it_is_complete(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with atomic_file(path) as file:
        file.write(b"new")
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert names_in(tmp_path) == ["file"]


def test_a_folder_appears_only_once_it_is_complete(tmp_path):
    with atomic_folder(tmp_path / "folder") as draft:
        (draft / "file").touch()
        assert not (tmp_path / "folder").exists()
    assert names_in(tmp_path / "folder") == ["file"]
    remove_folder(tmp_path / "folder")
    assert names_in(tmp_path) == []


@pytest.mark.parametrize("write", [atomic_file, atomic_folder])
def test_a_failed_write_leaves_nothing(tmp_path, write):
    with pytest.raises(RuntimeError), write(tmp_path / "target"):
        raise RuntimeError
    assert names_in(tmp_path) == []


def test_two_writers_of_one_file_both_succeed(tmp_path):
    with atomic_file(tmp_path / "file") as slow, atomic_file(tmp_path / "file") as fast:
        slow.write(b"same")
        fast.write(b"same")
    assert (tmp_path / "file").read_bytes() == b"same"


def test_the_first_builder_to_finish_wins(tmp_path):
    folder = tmp_path / "folder"

    def build_slowly(draft):
        build_once(folder, lambda other_draft: (other_draft / "fast").touch())
        (draft / "slow").touch()

    build_once(folder, build_slowly)
    build_once(folder, lambda _: pytest.fail("The folder was built again."))
    assert names_in(folder) == [".seal", "fast"]
    assert names_in(tmp_path) == ["folder"]


def test_drafts_are_removed_by_name_or_all(tmp_path):
    (tmp_path / ".a[1].0123abcd.partial").mkdir()
    (tmp_path / ".b.0123abcd.partial").touch()
    (tmp_path / "kept.partial").touch()
    remove_drafts(tmp_path, "a[1]")
    assert names_in(tmp_path) == [".b.0123abcd.partial", "kept.partial"]
    remove_drafts(tmp_path)
    assert names_in(tmp_path) == ["kept.partial"]


def test_appended_records_survive_a_path_that_is_not_unicode(tmp_path):
    records = [{"text": "猫"}, {"path": "broken\udcff.png"}]
    for record in records:
        append_json_lines(tmp_path / "log.jsonl", [record])
    lines = (tmp_path / "log.jsonl").read_text(encoding="utf-8").splitlines()
    assert [json.loads(line) for line in lines] == records
