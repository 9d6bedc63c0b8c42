"""`data.validation: SHARE` splits by what a row shows, and so keeps a picture on one side."""

import random

import pytest
from PIL import Image

from internvl_train.config import load_stages
from internvl_train.errors import UserError
from internvl_train.model.blueprint import read_blueprint
from internvl_train.train.planning import measure_data
from tests.builders import row, run, write_config, write_source
from tests.data.writers import write_parquet

PICTURES = 300


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for number in range(PICTURES):
        for name in (f"{number}.png", f"copy-{number}.png"):
            Image.new("RGB", (4, 4), (number % 256, number // 256, 0)).save(folder / name)
    return folder


def sides(folder, sources, share=0.2):
    """Return the answers of the rows that train, and of those that validate."""
    config = load_stages(write_config(folder, sources, data={"validation": share}))[0].config
    return [
        {table.index.read(int(number)).turns[-1].text for table in tables for number in table.entries["row"]}
        for tables in measure_data(config, read_blueprint(config.model))
    ]


@pytest.mark.parametrize("seed", range(2))
def test_no_picture_is_on_both_sides_and_added_rows_move_none(tmp_path, pictures, seed):
    draws = random.Random(seed)
    shown = [draws.sample(range(PICTURES), draws.choice([1] * 16 + [2, 3])) for _ in range(300)]
    rows = [
        row("What?", str(number), image=[f"{draws.choice(['', 'copy-'])}{picture}.png" for picture in group])
        for number, group in enumerate(shown)
    ]
    stored = [
        {"jpg": (pictures / f"{picture}.png").read_bytes(), "caption": str(300 + picture)} for picture in range(50)
    ]
    shown += [[picture] for picture in range(50)]
    sources = {
        "a": write_source(tmp_path / "a.jsonl", rows[:150], pictures),
        "b": write_source(tmp_path / "b.jsonl", rows[150:], pictures),
        "c": {"annotation": write_parquet(tmp_path / "c.parquet", stored)},
    }
    training, validation = sides(tmp_path, sources)
    assert sorted(map(int, [*training, *validation])) == list(range(350))
    assert 0.1 < len(validation) / 350 < 0.35
    seen = [{picture for number in side for picture in shown[int(number)]} for side in (training, validation)]
    assert not seen[0] & seen[1]

    added = [row("And?", f"new {picture}", image=f"{picture}.png") for picture in range(PICTURES)]
    sources["c2"] = write_source(tmp_path / "more.jsonl", added, pictures)
    later_training, later_validation = sides(tmp_path, sources)
    assert training < later_training
    assert validation < later_validation


def test_rows_without_images_go_by_their_question_in_any_order(tmp_path):
    rows = [
        row(text, f"{number} {text}") for number in range(500) for text in (f"Is {number} odd?", f"is  {number} odd?")
    ]
    _, validation = sides(tmp_path, {"s": write_source(tmp_path / "rows.jsonl", rows)})
    assert len(validation) == 2 * len({answer.split()[0] for answer in validation}) == pytest.approx(200, rel=0.25)
    _, of_fewer = sides(tmp_path, {"s": write_source(tmp_path / "rows.jsonl", rows[:300:-1])}, "20%")
    assert of_fewer == validation & {one["conversations"][1]["value"] for one in rows[301:]}


def test_a_started_run_keeps_its_share(tmp_path):
    source = write_source(tmp_path / "rows.jsonl", [row(f"{number}?", "Yes.") for number in range(20)])
    config = write_config(tmp_path, {"s": source}, train={"stage": 1, "max_steps": 1})
    run(config)
    with pytest.raises(UserError, match=r"data\.validation: was None, is 0\.3"):
        run(config, "data.validation=0.3")


@pytest.mark.parametrize("logo", range(4))
def test_a_picture_that_ties_most_rows_never_takes_them_from_training(tmp_path, pictures, logo):
    rows = [row("Same?", f"tied {number}", image=[f"{logo}.png", f"{number}.png"]) for number in range(1, 200)]
    rows += [row("What?", f"alone {number}", image=f"{number}.png") for number in range(200, 300)]
    training, _ = sides(tmp_path, {"s": write_source(tmp_path / "rows.jsonl", rows, pictures)}, 0.6)
    assert sum(answer.startswith("tied") for answer in training) == 199
