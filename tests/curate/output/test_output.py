"""What is written trains as its source does, and holds all that the source's rows held."""

import json
import shutil
import tarfile
from datetime import datetime
from pathlib import Path

import pytest

from internvl_train.errors import UserError
from tests.builders import REFERENCE, REFERENCE_ROWS, read_lines, row, snapshot, write_source
from tests.curate.curating import LOOP, curated, encoded, kept, photo, rejected, results, run, saved, write_curation
from tests.data.preparing import contents, prepare_all
from tests.data.sources.test_containers import CONTAINERS, SHAPES, as_internvl
from tests.data.writers import serving, write_parquet, write_tar, write_video
from tests.launching import command

IMAGES = REFERENCE / "images"
STORED = Path(__file__).parents[1] / "stored" / "format-1"
REPLACE = {"step": "tests.curate.user_steps:Replace", "old": "e", "new": "3"}


def trained_on(folder, sources):
    """Return all that training would get from the sources."""
    return contents(prepare_all(folder, sources)[1])


def replaced(record):
    """Return the row as the `REPLACE` step should leave it."""

    def text(turn):
        return "<image>".join(piece.replace("e", "3") for piece in turn["value"].split("<image>"))

    return record | {"conversations": [turn | {"value": text(turn)} for turn in record["conversations"]]}


def first_json_member(tar_path):
    with tarfile.open(tar_path) as archive:
        return json.load(archive.extractfile(archive.next()))


@pytest.mark.parametrize("store", CONTAINERS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.slow
def test_any_source_trains_as_before_or_as_it_was_rewritten(tmp_path, shape, store):
    rows = [*REFERENCE_ROWS[:2], row("?", LOOP, image="a.png"), *REFERENCE_ROWS[2:]]
    source = {"root": str(IMAGES), "annotation": str(tmp_path / store(tmp_path, list(map(shape, rows))))}
    for steps, expected in (([], REFERENCE_ROWS), ([REPLACE], map(replaced, REFERENCE_ROWS))):
        output = curated(tmp_path, {"s": source}, ["defaults", *steps])
        assert list(rejected(output).values()) == ["loops"]
        plain = {"s": write_source(tmp_path / "plain.jsonl", map(as_internvl, expected))}
        assert trained_on(tmp_path, str(output / "meta.json")) == trained_on(tmp_path, plain)


def test_kept_rows_gain_only_their_history_and_every_other_row_is_listed(tmp_path):
    first = row("你好?", "Hello.", image=saved(tmp_path, "a.png", photo(0))) | {"id": "x", "meta": {"n": [1.5, None]}}
    first["conversations"][1]["by"] = "a model"
    rows = [first, "", row("?", LOOP) | {"id": 7}, "{broken", {"id": 9}, row("?", "x") | {"do": "review"}]
    source = write_source(tmp_path / "rows.jsonl", rows, tmp_path, repeat_time=2, max_dynamic_patch=6, category="c")
    config = write_curation(
        tmp_path, {"s": source}, ["length", "loops", REPLACE | {"old": "ll"}, "tests.curate.user_steps:ByField"]
    )
    before = snapshot(tmp_path)
    assert "Kept 1 of 5 rows" in command("curate", config)
    assert before.items() <= snapshot(tmp_path).items()

    output = tmp_path / "out"
    texts = ["<image>\n你好?", "He3o."]
    history = [
        {"step": "length", "score": 6},
        {"step": "loops", "score": 0},
        {"step": "Replace", "note": "replaced", "before": ["<image>\n你好?", "Hello."]},
    ]
    turns = [turn | {"value": text} for turn, text in zip(first["conversations"], texts, strict=True)]
    assert kept(output) == [first | {"conversations": turns, "curation": history}]
    lines = read_lines(output / "rejected.jsonl")
    assert [(line["source"], line["row"], line["id"], line["step"]) for line in lines] == [
        ("s", 3, 7, "loops"),
        ("s", 4, None, "read"),
        ("s", 5, 9, "read"),
    ]
    assert "repeated 9 times" in lines[0]["reason"]
    assert rejected(output, "undecided.jsonl") == {6: "ByField"}
    settings = {"length": 1, "repeat_time": 2, "max_dynamic_patch": 6, "category": "c", "root": str(tmp_path)}
    assert settings.items() <= json.loads((output / "meta.json").read_text())["s"].items()
    funnel = json.loads((output / "curation.json").read_text())["steps"]
    assert [(step["examined"], step["left"]) for step in funnel] == [(5, 3), (3, 3), (3, 2), (2, 2), (1, 1)]

    again = curated(tmp_path / "again", str(output / "meta.json"), ["zeros"])
    assert kept(again)[0]["curation"] == [*history, {"step": "zeros"}]


def test_tars_and_tables_keep_their_other_members_and_columns(tmp_path):
    png = encoded(photo(0))
    members = {"a/1.png": png, "a/1.txt": b"One.", "a/1.cls": b"7", "2.png": png, "2.txt": LOOP.encode()}
    members |= {"a/1.jpg": encoded(photo(1), "JPEG"), "a/1.json": {"caption": "Three.", "url": "u"}, "a/1.npy": b"\1"}
    columns = {
        "image": png,
        "file_name": "old.png",
        "caption": "Four.",
        "text": "A note.",
        "seen": datetime(2020, 1, 2),
    }
    sources = {
        "tar": {"annotation": write_tar(tmp_path / "0.tar", members)},
        "table": {"annotation": write_parquet(tmp_path / "0.parquet", [columns])},
    }
    output = curated(tmp_path, sources, ["loops", REPLACE | {"old": "Three"}])
    with tarfile.open(output / "kept" / "tar" / "000000.tar") as archive:
        written = [(member.name, archive.extractfile(member).read()) for member in archive]
    suffixes = ("json", "png", "txt", "cls", "json", "npy", "jpg")
    assert [name for name, _ in written] == [f"a/1.{suffix}" for suffix in suffixes]
    assert all(content == members[name] for name, content in written if not name.endswith("json"))
    _, second_json = (content for name, content in written if name.endswith("json"))
    assert json.loads(second_json)["url"] == "u"
    fields = first_json_member(output / "kept" / "table" / "000000.tar")
    assert fields | {"curation": 0} == columns | {"image": "png", "seen": "2020-01-02 00:00:00.000000", "curation": 0}
    assert len(prepare_all(tmp_path, str(output / "meta.json"))[1].indexes["tar"].samples) == 2


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("folders", [["a b"], ["a b", "c"]])
@pytest.mark.slow
def test_paths_still_lead_to_their_files(tmp_path, is_remote, folders):
    for number, name in enumerate(folders):
        folder = tmp_path / name
        folder.mkdir()
        image = saved(folder, "图 1%.png", photo(number))
        write_video(folder / "v.mp4", 3 + number)
        chat = row("<image>One?", "Yes.", "<image>Two?", "No.", image=[image, image])
        for file, turns in {"rows": chat, "cut": row("<image>One?", "Yes.", image=image)}.items():
            write_source(folder / f"{file}.jsonl", [turns, row("?", "x") | {"video": "v.mp4"}])
    with serving(tmp_path) as server:
        roots = [f"{server.url}/{name.replace(' ', '%20')}" if is_remote else tmp_path / name for name in folders]
        whole = {"s": {"annotation": [f"{root}/rows.jsonl" for root in roots]}}
        cut = {"s": {"annotation": [f"{root}/cut.jsonl" for root in roots]}}
        for steps, expected in (([], whole), (["tests.curate.user_steps:FirstExchange"], cut)):
            output = curated(tmp_path, whole, steps)
            assert trained_on(tmp_path, str(output / "meta.json")) == trained_on(tmp_path, expected)


def test_rows_keep_their_shape_where_it_can_say_the_same(tmp_path):
    png = encoded(photo(0))
    exchange = {"user": "Q?", "assistant": "A.", "source": "a book"}
    chat = row("<image>Q?", "A.", image=saved(tmp_path, "a.png", photo(0)))
    chat["conversations"][1]["rating"] = 5
    (tmp_path / "sub").mkdir()
    saved(tmp_path / "sub", "a.png", photo(1))
    table = write_parquet(tmp_path / "0.parquet", [{"images": [{"bytes": png, "path": "x.png"}], "texts": [exchange]}])
    members = {"k.json": chat | {"image": str(tmp_path / "a.png")}, "k.npy": b"1"}
    members |= {"cut.json": row("Hi.", "Hello.", "<image>And?", "Noise."), "cut.png": png}
    turns = [{"role": "user", "content": "Q?"}, {"role": "assistant", "content": "Hello."}]
    files = [write_source(folder / "r.jsonl", [chat])["annotation"] for folder in (tmp_path, tmp_path / "sub")]
    sources = {
        "table": {"annotation": table},
        "tar": {"annotation": write_tar(tmp_path / "0.tar", members)},
        "roots": {"annotation": files},
        "s": write_source(tmp_path / "s.jsonl", [{"conversations": [], "messages": turns}]),
    }
    output = curated(tmp_path, sources, ["tests.curate.user_steps:FirstExchange", REPLACE | {"old": "ll"}])
    chat_with_whole_path = chat | {"image": str(tmp_path / "sub" / "a.png")}
    assert kept(output, "roots")[1] | {"curation": 0} == chat_with_whole_path | {"curation": 0}
    assert kept(output)[0]["messages"][1]["content"] == "He3o."
    fields = first_json_member(output / "kept" / "table" / "000000.tar")
    assert (fields["texts"], fields["images"]) == ([exchange], [{"bytes": "png", "path": "x.png"}])
    with tarfile.open(output / "kept" / "tar" / "000000.tar") as archive:
        assert archive.getnames() == ["k.json", "k.npy", "k.png", "cut.json"]


def test_inputs_and_strangers_files_are_never_replaced(tmp_path):
    output = curated(tmp_path, [row("?", "x")])
    with pytest.raises(UserError, match=r"would replace .*s\.jsonl, of source `s`"):
        curated(tmp_path, {"s": {"annotation": str(output / "kept" / "s.jsonl")}})
    (tmp_path / "meta.json").write_text(json.dumps({"s": {"annotation": "rows.jsonl"}}))
    with pytest.raises(UserError, match=r"meta\.json is not an earlier result"):
        curated(tmp_path, [row("?", "x")], output_dir=str(tmp_path))
    with pytest.raises(UserError, match="source `s` would then include the result"):
        curated(tmp_path, {"s": {"annotation": f"{tmp_path}/**/*.jsonl"}}, output_dir=str(tmp_path / "new"))
    shutil.copy(tmp_path / "rows.jsonl", output / "mine.jsonl")
    (output / "meta.json").write_text(json.dumps({"s": {"annotation": "mine.jsonl"}}))
    with pytest.raises(UserError, match=r"would replace .*meta\.json, which the config reads"):
        curated(tmp_path, str(output / "meta.json"))
    (output / "curation.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="has format 2"):
        curated(tmp_path, "meta.json")


def test_sources_that_lose_everything(tmp_path, capsys):
    sources = {
        "a/b": write_source(tmp_path / "0.jsonl", [row("?", "x")]),
        "A b": write_source(tmp_path / "1.jsonl", [row("?", "y")]),
        "loops": write_source(tmp_path / "2.jsonl", [row("?", LOOP)]),
    }
    output = curated(tmp_path, sources)
    meta = json.loads((output / "meta.json").read_text())
    assert len({source["annotation"].lower() for source in meta.values()}) == 2
    assert "`loops` keeps 0 of 1 row, and is not in meta.json" in capsys.readouterr().out
    with pytest.raises(UserError, match="Nothing is left"):
        curated(tmp_path, {"loops": sources["loops"]})
    assert results(output).keys() == {"curation.json", "rejected.jsonl", "undecided.jsonl", "review.html"}
    with pytest.raises(UserError, match="Check the source's `root`"):
        curated(tmp_path, [row("?", "x"), row("?", "x", image="a.png")])


@pytest.mark.parametrize("result", [STORED / "out", STORED.with_name("4b2fbb9")], ids=["27ca18b", "4b2fbb9"])
def test_a_stored_result_of_format_1_trains_and_its_decisions_apply(tmp_path, monkeypatch, result):
    """Two releases wrote these results, from the same inputs."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored", ignore=shutil.ignore_patterns("out")))
    shutil.copytree(result, "out")
    expected = trained_on(tmp_path, "expected.json")
    assert trained_on(tmp_path, "out/meta.json") == expected
    output = run(Path("curate.yaml"))
    assert json.loads((output / "curation.json").read_text())["decisions"] == {"applied": 3, "unmatched": 0}
    assert trained_on(tmp_path, "out/meta.json") == expected
