"""What a run's folder needs of its data, and what it does with files that it did not write."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image

from internvl_train import api
from internvl_train.errors import Stopped, UserError
from internvl_train.model.formats.checkpoints import saved_steps
from tests.builders import (
    REFERENCE,
    REFERENCE_ROWS,
    REFERENCES,
    assert_same_run,
    copy_model,
    interrupted_copy,
    random_config,
    read_metrics,
    row,
    run,
    snapshot,
    write_config,
    write_source,
    write_truncated_image,
)
from tests.curate.curating import photo
from tests.faulty import fault, planted
from tests.launching import command
from tests.train.test_golden_curves import golden_config


def stopped(config, *overrides):
    with pytest.raises(Stopped):
        run(config, "train.time_limit=0.001s", *overrides)


def put(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    return path


@pytest.mark.parametrize("name", ["adapter/mine.txt", "adapter/adapter_config.json", "model/mine.txt"])
def test_a_resume_refuses_to_replace_a_users_file(tmp_path, name):
    config = random_config(tmp_path, llm_lora_rank=2, max_steps=2)
    stopped(config)
    mine = put(tmp_path / "run" / name)
    with pytest.raises(UserError, match=name.partition("/")[0]):
        run(config)
    assert mine.read_text() == "mine"


def test_its_own_adapter_is_replaced_only_while_it_is_unchanged(tmp_path):
    config = random_config(tmp_path, llm_lora_rank=2, max_steps=1)
    folder = run(config)
    shutil.rmtree(folder / "model")
    shutil.rmtree(run(config) / "model")
    put(folder / "adapter" / "adapter_config.json")
    with pytest.raises(UserError, match=r"adapter_config\.json: is not as this program wrote it"):
        run(config)


def test_a_users_files_in_a_checkpoint_and_an_edited_config_stay(tmp_path, capsys):
    config = random_config(tmp_path, keep_checkpoints=1)
    stopped(config)
    mine = [put(tmp_path / "run" / name) for name in ("checkpoints/step-1/scores.txt", "config.yaml")]
    assert saved_steps(run(config)) == [1, 5]
    assert [path.read_text() for path in mine] == ["mine", "mine"]
    printed = capsys.readouterr().out
    assert "step 1 stays" in printed
    assert "config.yaml is not as this run wrote it" in printed


@pytest.mark.parametrize("name", ["metrics.jsonl", "plan/mine.txt"])
def test_a_folder_that_a_failed_start_has_claimed_is_no_licence(tmp_path, name):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "run.json").write_text('{"format": 3}')
    mine = put(tmp_path / "run" / name)
    with pytest.raises(UserError, match=name):
        run(write_config(tmp_path))
    assert mine.read_text() == "mine"


def test_a_report_replaces_only_a_report(tmp_path):
    config = write_config(tmp_path)
    for _ in range(2):
        command("report", config, "--output", tmp_path / "ours.html")
    with pytest.raises(UserError, match="is not a report"):
        command("report", config, "--output", put(tmp_path / "index.html"))


def test_a_finished_stage_needs_none_of_its_data(tmp_path):
    def stage(name):
        shutil.copytree(REFERENCE / "images", tmp_path / name)
        source = write_source(tmp_path / name / "rows.jsonl", REFERENCE_ROWS, tmp_path / name)
        return {"name": name, "data": {"sources": {name: source}}}

    config = write_config(tmp_path, stages=[stage("a"), stage("b")], train={"max_steps": 3})
    expected = run(config, f"output_dir={tmp_path / 'expected'}")
    with planted([fault("SIGTERM", 1, run="b")]), pytest.raises(Stopped):
        run(config)
    shutil.rmtree(tmp_path / "a")
    assert_same_run(run(config), expected)

    write_source(tmp_path / "b" / "rows.jsonl", REFERENCE_ROWS[1:])
    with pytest.raises(UserError, match=r"data\.sources\.b\.content"):
        run(config)
    shutil.rmtree(tmp_path / "b")
    assert api.train(config).model == tmp_path / "run" / "b" / "model"
    with pytest.raises(UserError, match="learning_rate"):
        run(config, "train.learning_rate=1")
    with pytest.raises(UserError, match="its data has gone"):
        api.plan(config)


def test_a_sample_too_long_for_a_later_stage_stops_before_the_first(tmp_path):
    original = REFERENCES / "internlm2_vit6b" / "model"
    llm = json.loads((original / "config.json").read_text())["llm_config"] | {"max_position_embeddings": 200}
    model = {"path": copy_model(original, tmp_path / "model", llm_config=llm)}
    config = write_config(tmp_path, model=model, stages=[{"name": "a", "data": {"pack_tokens": 200}}, {"name": "b"}])
    with pytest.raises(UserError, match=r"run/b has .* Set data\.pack_tokens=200"):
        run(config)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("keeps_cache", [True, False])
def test_one_replaced_image_of_many_keeps_a_run_from_resuming(tmp_path, keeps_cache):
    for number in range(300):
        photo(number).save(tmp_path / f"{number}.png")
    rows = [row("?", "x", image=f"{number}.png") for number in range(300)]
    source = write_source(tmp_path / "rows.jsonl", rows, tmp_path)
    config = write_config(tmp_path, {"s": source}, data={"pack_tiles": 7}, train={"packs_per_step": 1})
    stopped(config)
    photo(999).save(tmp_path / "101.png")
    if not keeps_cache:
        shutil.rmtree(tmp_path / "cache")
    with pytest.raises(UserError, match=r"rows\.jsonl, row 102, has changed\."):
        run(config)


def test_an_image_that_the_run_found_damaged_may_be_repaired(tmp_path):
    rows = [*REFERENCE_ROWS, row("?", "x", image=write_truncated_image(tmp_path / "cut.png"))]
    source = write_source(tmp_path / "rows.jsonl", rows)
    config = write_config(tmp_path, {"s": source}, train={"max_steps": 2, "packs_per_step": 1})
    stopped(config)
    shutil.copyfile(REFERENCE / "images" / "a.png", tmp_path / "cut.png")
    assert [line["samples"] for line in read_metrics(run(config))] == [5, 6]


def test_a_run_of_format_2_checks_its_images_and_becomes_format_3(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("stored") / "4b2fbb9" / "stage-2", tmp_path / "run")
    config = golden_config(tmp_path, "qwen2_vit300m", "stage 2")
    (source_name,) = json.loads((folder / "run.json").read_text())["pictures"]
    images = shutil.copytree(REFERENCE / "images", tmp_path / "images")
    Image.open(images / "a.png").rotate(180).save(images / "a.png")
    for stored_format in (2, 3):
        assert json.loads((folder / "run.json").read_text())["format"] == stored_format
        with pytest.raises(UserError, match="has changed"):
            run(config, f"data.sources.{source_name}.root={images}")
        stopped(config)
    assert len(read_metrics(folder)) == 6


def test_a_damaged_plan_is_refused(tmp_path):
    config = random_config(tmp_path)
    folder = interrupted_copy(run(config), tmp_path / "resumed")
    content = bytearray((folder / "plan" / "entries.bin").read_bytes())
    content[-35] ^= 1
    (folder / "plan" / "entries.bin").write_bytes(content)
    before = snapshot(folder)
    with pytest.raises(UserError, match="plan: damaged"):
        run(config, f"output_dir={folder}")
    assert snapshot(folder) == before
