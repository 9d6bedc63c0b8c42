"""The Python API, as a notebook or a script calls it."""

import json
import logging
import multiprocessing
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError, asdict

import pytest
import yaml
from transformers.utils import logging as transformers_logging

from internvl_train import __version__, api
from internvl_train.distributed.workers import available_cores
from internvl_train.train import engine_startup
from tests.builders import (
    REFERENCE,
    REFERENCE_ROWS,
    REFERENCE_SOURCE,
    assert_same_run,
    read_lines,
    row,
    snapshot,
    weights,
    write_config,
    write_source,
)
from tests.data.writers import write_video
from tests.launching import command, program, started

MODEL = REFERENCE / "model"
STEPS = 3
EXTRA_MODULES = ["av", "ftfy", "imagehash", "datasketch", "openai", "timm", "webdataset"]


def write_short_config(folder, **data):
    return write_config(folder, data={"pack_tokens": 260} | data, train={"max_steps": STEPS, "packs_per_step": 1})


def run_script(folder, source, *arguments):
    """Run the source as a script file in a new process, and return the JSON on its last line of output."""
    script = folder / "script.py"
    script.write_text(source)
    with started(sys.executable, script, *arguments) as job:
        return json.loads(job.result().stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
    return write_short_config(tmp_path_factory.mktemp("finished"))


@pytest.fixture(scope="module")
def finished(config_file):
    """Return the result of a run that nothing disturbed."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cuda.is_available", lambda: False)
        return api.train(config_file)


def test_train_returns_the_model_and_the_last_metrics(config_file, finished):
    folder = config_file.parent / "run"
    last_line = read_lines(folder / "metrics.jsonl")[-1]
    assert finished == api.TrainResult(
        folder / "model", [api.StageResult("stage 2", folder, folder / "model", None, last_line)]
    )
    assert last_line["step"] == STEPS


def test_a_dict_and_dict_overrides_give_the_same_run_as_the_file(config_file, finished, tmp_path):
    config = yaml.safe_load(config_file.read_text())
    config["model"] = {"path": MODEL}
    config["train"]["max_steps"] = 100
    result = api.train(config, {"output_dir": tmp_path / "run", "train.max_steps": STEPS})
    assert_same_run(result.stages[0].folder, finished.stages[0].folder)
    assert config["train"]["max_steps"] == 100


def test_a_second_call_returns_the_finished_result(config_file, finished):
    files = snapshot(finished.stages[0].folder)
    reports = []
    assert api.train(str(config_file), on_step=reports.append) == finished
    assert not reports
    assert snapshot(finished.stages[0].folder) == files


def test_on_step_gets_each_step_of_each_stage_with_its_validation(tmp_path):
    config = write_config(
        tmp_path,
        data={"validation": {"held_out": REFERENCE_SOURCE}},
        train={"packs_per_step": 1, "validate_steps": 2},
        stages=[{"name": "a", "train": {"max_steps": 3}}, {"name": "b", "train": {"max_steps": 1}}],
    )
    reports = []
    result = api.train(config, on_step=reports.append)

    positions = [(report.stage, report.step, report.steps) for report in reports]
    assert positions == [("a", 1, 3), ("a", 2, 3), ("a", 3, 3), ("b", 1, 1)]
    lines = [line for stage in result.stages for line in read_lines(stage.folder / "metrics.jsonl")]
    assert [report.metrics for report in reports] == lines
    assert [report.loss for report in reports] == [line["loss"] for line in lines]
    assert ["validation_loss" in report.metrics for report in reports] == [False, True, True, True]
    assert isinstance(reports[0], api.StepReport)
    assert result.model == tmp_path / "run" / "b" / "model"


def test_a_stop_file_raises_stopped_and_the_next_call_resumes(finished, tmp_path):
    config = write_short_config(tmp_path)
    with pytest.raises(api.Stopped, match="the stop file"):
        api.train(config, on_step=lambda _: (tmp_path / "run" / "STOP").touch())

    reports = []
    result = api.train(config, on_step=reports.append)
    assert [report.step for report in reports] == [2, 3]
    assert_same_run(result.stages[0].folder, finished.stages[0].folder)


def test_a_notebooks_interrupt_raises_stopped_and_gives_the_signal_back(tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(api.Stopped, match="SIGINT"):
        api.train(write_short_config(tmp_path), on_step=lambda _: signal.raise_signal(signal.SIGINT))
    assert (tmp_path / "run" / "checkpoints" / "step-1").is_dir()
    assert signal.getsignal(signal.SIGINT) is handler


def test_an_exception_in_on_step_propagates_and_leaves_no_worker(finished, tmp_path):
    config = write_short_config(tmp_path, workers=1)
    other_children = set(multiprocessing.active_children())
    workers = set()

    def fail(_):
        workers.update(set(multiprocessing.active_children()) - other_children)
        raise ZeroDivisionError("planted")

    # The exception is kept, with the frames of its traceback, as a notebook keeps it.
    with pytest.raises(ZeroDivisionError) as raised:
        api.train(config, on_step=fail)
    assert workers
    assert not any(worker.is_alive() for worker in workers)
    assert_same_run(api.train(config).stages[0].folder, finished.stages[0].folder)
    assert str(raised.value) == "planted"


def test_another_thread_can_train(finished, tmp_path):
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(api.train, write_short_config(tmp_path)).result()
    assert_same_run(result.stages[0].folder, finished.stages[0].folder)


def test_plan_returns_frozen_records_of_what_the_command_prints(config_file, finished):
    result = api.plan(config_file, {"train.max_steps": STEPS}, world_size=2, gpu_memory=24)
    assert isinstance(result, api.PlanResult)
    assert asdict(result) == json.loads(command("plan", config_file, "--world-size", 2, "--gpu-memory", 24, "--json"))

    lines = read_lines(finished.stages[0].folder / "metrics.jsonl")
    assert result.steps == STEPS
    assert result.sources["reference"].samples == sum(line["samples"] for line in lines)
    assert result.stages[0].memory.fits
    with pytest.raises(FrozenInstanceError):
        result.steps = 1


def test_evaluate_takes_a_function_as_a_metric_and_sources_as_a_dict(tmp_path, monkeypatch):
    def expected_length(answer: str, truth: api.Truth) -> float:
        if truth.question == "Skip this.":
            raise api.BadSample("it asks to be skipped")
        return len(truth.answers[0])

    sources = {
        "images": write_source(tmp_path / "a.jsonl", [row("?", "red", image="a.png"), row("Skip this.", "no")]),
        "text": {"annotation": tmp_path / "b.jsonl"},
    }
    write_source(tmp_path / "b.jsonl", [row("?", "green")])
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    result = api.evaluate(MODEL, sources, metrics=["anls", expected_length], max_new_tokens=2, output="~/out.jsonl")

    assert isinstance(result, api.EvaluationResult)
    assert list(result.scores()) == ["exact_match", "anls", "expected_length", "looping"]
    assert result.scores()["expected_length"] == 4
    assert {name: result.scores(name)["expected_length"] for name in result.sources} == {"images": 3, "text": 5}
    assert [(skipped.row, skipped.reason) for skipped in result.skipped] == [(2, "it asks to be skipped")]
    assert [api.Prediction(**line) for line in read_lines(tmp_path / "out.jsonl")] == result.predictions
    with pytest.raises(api.UserError, match=r"no source `image`\. They are images, text"):
        result.scores("image")
    assert api.evaluate(MODEL, sources, metrics=expected_length, max_new_tokens=2).scores()["expected_length"] == 4


def test_curate_returns_its_counts_and_a_meta_file_that_trains(tmp_path):
    rows = [row("What is this?", "A red circle.", image="a.png"), row("Go on.", "The cat sat on the mat. " * 9)]
    config = {"sources": {"s": write_source(tmp_path / "rows.jsonl", rows)}, "steps": ["loops"]}
    result = api.curate(config, {"output_dir": tmp_path / "curated"})

    assert isinstance(result, api.CurationResult)
    assert (result.total.rows, result.total.kept, result.total.dropped) == (2, 1, 1)
    assert result.sources == {"s": result.total}
    assert {counts.step: counts.dropped for counts in result.steps}["loops"] == 1
    assert [line["row"] for line in read_lines(result.rejected)] == [2]
    assert result.review_page.is_file()
    assert api.plan(write_config(tmp_path), {"data.sources": result.meta}).samples == 1


def test_export_returns_its_folder(finished, tmp_path):
    whole = api.export(finished.model, tmp_path / "model", precision="bf16")
    assert whole == api.ExportResult(tmp_path / "model", lacks_remote_code=False)
    assert {str(tensor.dtype) for tensor in weights(tmp_path).values()} == {"torch.bfloat16"}
    assert api.export(finished.model, str(tmp_path / "original"), layout="original").lacks_remote_code
    with pytest.raises(api.UserError, match="replaces nothing"):
        api.export(finished.model, whole.folder)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        ("train", {"config": None}, "train: config: must be a path or a dict, not None"),
        ("train", {"config": "nowhere.yaml"}, "nowhere.yaml"),
        ("train", {"config": {"output_dir": object()}}, "cannot be a setting"),
        ("train", {"overrides": [("train.max_steps", 1)]}, "train: overrides: must be a dict, or a list of KEY=VALUE"),
        ("train", {"overrides": {"train.max_step": 1}}, "Did you mean `train.max_steps`"),
        ("train", {"on_step": [print]}, "train: on_step: must be callable"),
        ("plan", {"world_size": 0}, "plan: world_size: must be greater than 0"),
        ("plan", {"gpu_memory": "80GB"}, "plan: gpu_memory: must be a valid number"),
        ("plan", {"stage": "none"}, "there is no `none`"),
        ("evaluate", {"model": None}, "evaluate: model: must be a valid string"),
        ("evaluate", {"sources": [{"image": "a.png"}]}, "evaluate: sources: must be a path or a dict"),
        ("evaluate", {"metrics": None}, "evaluate: metrics: must be a list"),
        ("evaluate", {"metrics": "bleu"}, "there is no `bleu`"),
        ("evaluate", {"metrics": [lambda *_: 0, lambda *_: 1]}, "the name `<lambda>` is taken"),
        ("evaluate", {"votes": 0}, "evaluate: votes: must be greater than or equal to 1"),
        ("evaluate", {"output": REFERENCE}, "something other than predictions"),
        ("curate", {"config": 3}, "curate: config: must be a path or a dict"),
        ("export", {"output": None}, "export: output: must be a path"),
        ("export", {"layout": "orginal"}, "Did you mean `original`"),
        ("export", {"code_from": MODEL}, "only the original layout has code"),
    ],
)
def test_a_wrong_argument_raises_a_user_error_and_writes_nothing(tmp_path, function, arguments, message):
    config = write_config(tmp_path)
    valid_arguments = {
        "train": {"config": config},
        "plan": {"config": config},
        "evaluate": {"model": MODEL, "sources": {"s": REFERENCE_SOURCE}},
        "curate": {"config": config},
        "export": {"model": MODEL, "output": tmp_path / "exported"},
    }
    with pytest.raises(api.UserError) as raised:
        getattr(api, function)(**valid_arguments[function] | arguments)
    assert message in str(raised.value)
    assert list(tmp_path.iterdir()) == [config]


@pytest.mark.parametrize(("before", "after"), [(logging.WARNING, logging.ERROR), (logging.INFO, logging.INFO)])
def test_an_imported_transformers_goes_quiet_unless_its_level_was_chosen(
    config_file, finished, monkeypatch, before, after
):
    monkeypatch.delenv("TRANSFORMERS_VERBOSITY", raising=False)
    original = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity(before)
    try:
        api.train(config_file)
        assert transformers_logging.get_verbosity() == after
    finally:
        transformers_logging.set_verbosity(original)


def test_the_version_is_printed():
    assert command("--version") == f"internvl-train {__version__}\n"


def test_every_public_name_can_be_imported():
    assert all(hasattr(api, name) for name in api.__all__)
    assert not hasattr(api, "NoSuchResult")


def test_importing_the_api_imports_no_heavy_library(tmp_path):
    script = """
import json, sys
import internvl_train.api
print(json.dumps([name for name in ("torch", "transformers", "numpy") if name in sys.modules]))
"""
    assert run_script(tmp_path, script) == []


UNGUARDED_SCRIPT = """
import json, sys
from multiprocessing.context import SpawnProcess
from pathlib import Path
from internvl_train import api

folder = Path(sys.argv[1])
with (folder / "starts.txt").open("a") as starts:
    print(__name__, file=starts)

spawned = []
start = SpawnProcess.start
SpawnProcess.start = lambda process: (spawned.append(process.name), start(process))

curation = {"sources": folder / "meta.json", "output_dir": folder / "curated", "cache_dir": folder / "cache"}
curated = api.curate(curation, {"steps": ["length"], "workers": 2})
curation_workers = len(spawned)
result = api.train(folder / "config.in.yaml", {"data.sources": curated.meta})
workers = {"curation": curation_workers, "indexing": len(spawned) - curation_workers}
print(json.dumps({"workers": workers, "kept": curated.total.kept, "step": result.stages[0].metrics["step"]}))
"""


@pytest.mark.skipif(available_cores() < 2, reason="indexing starts workers only where there are several cores")
def test_a_script_without_a_main_guard_spawns_workers_and_trains(tmp_path):
    # The notes make the file large enough to be split among workers.
    rows = [row("What is this?", f"Image {number}.", image="a.png") | {"notes": "x" * 50_000} for number in range(12)]
    (tmp_path / "meta.json").write_text(json.dumps({"s": write_source(tmp_path / "rows.jsonl", rows)}))
    write_config(tmp_path, train={"max_steps": 1, "packs_per_step": 1})
    outcome = run_script(tmp_path, UNGUARDED_SCRIPT, tmp_path)
    assert min(outcome["workers"].values()) >= 2, outcome
    assert (outcome["kept"], outcome["step"]) == (12, 1)
    assert (tmp_path / "starts.txt").read_text() == "__main__\n"


SCRIPT_WITHOUT_EXTRAS = """
import json, sys

config, video_meta, *hidden_modules = sys.argv[1:]
sys.modules.update(dict.fromkeys(hidden_modules))  # A module that is None there cannot be found or imported.
from internvl_train import api

def refusal(function, *arguments):
    try:
        function(*arguments)
    except api.UserError as error:
        return str(error)

outcome = {
    "planned": api.plan(config).steps,
    "trained": api.train(config).stages[0].metrics["step"],
    "curate": refusal(api.curate, {"sources": video_meta, "output_dir": config + ".curated"}),
    "curation type": refusal(getattr, api, "CurationResult"),
    "video": refusal(api.plan, config, {"data.sources": video_meta}),
}
from internvl_train.api import *  # This must work without the extras too.
print(json.dumps(outcome))
"""


def test_without_the_extras_images_train_and_the_rest_names_its_extra(tmp_path):
    video = write_video(tmp_path / "a.mp4", 5)
    video_source = write_source(tmp_path / "videos.jsonl", [row("<video>", "A clip.") | {"video": video}])
    (tmp_path / "videos.json").write_text(json.dumps({"videos": video_source}))
    arguments = [write_short_config(tmp_path), tmp_path / "videos.json", *EXTRA_MODULES]
    needs_curate = "Curation needs the `curate` extra. Run: pip install 'internvl-train[curate]'"
    assert run_script(tmp_path, SCRIPT_WITHOUT_EXTRAS, *arguments) == {
        "planned": STEPS,
        "trained": STEPS,
        "curate": needs_curate,
        "curation type": needs_curate,
        "video": f"{video}: a video file needs the `video` extra. Run: pip install 'internvl-train[video]'",
    }


def test_one_script_trains_and_then_evaluates_on_two_ranks(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import sys\n"
        "from internvl_train import api\n"
        "model = api.train(sys.argv[1]).model\n"
        f"result = api.evaluate(model, {{'s': {REFERENCE_SOURCE!r}}}, max_new_tokens=2)\n"
        "print(f'answered {len(result.predictions)}')\n"
    )
    with started(*program("torchrun")[:-1], script, write_short_config(tmp_path)) as job:
        assert job.result().stdout.count(f"answered {len(REFERENCE_ROWS)}") == 2


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_run_with_workers_validates_stops_resumes_and_answers(tmp_path, capsys, device):
    """Validation starts its workers while a checkpoint is being written."""
    data = {"pack_tokens": 260, "workers": 2, "validation": {"held": REFERENCE_SOURCE}}
    train = {"max_steps": 6, "save_steps": 2, "packs_per_step": 1, "drop_path": 0.1}
    config = write_config(tmp_path, data=data, train=train, engine={"compile": False})

    def stop_after_step_3(report):
        if report.step == 3:
            (tmp_path / "run" / "STOP").touch()

    with pytest.raises(api.Stopped):
        api.train(config, on_step=stop_after_step_3)
    result = api.train(config)
    printed = capsys.readouterr().out
    assert f"on 1 x {device}" in printed
    assert "Resuming after step 3" in printed
    assert result.stages[0].metrics["validation_loss"] > 0
    answers = api.evaluate(result.model, {"held": REFERENCE_SOURCE}, max_new_tokens=2)
    assert len(answers.predictions) == len(REFERENCE_ROWS)


@pytest.mark.parametrize("ending", [api.Stopped, api.UserError])
def test_a_run_that_ends_early_frees_its_model_even_while_the_error_is_kept(tmp_path, monkeypatch, ending):
    """A notebook keeps its last error. On a GPU, the next call would find the memory taken."""
    build, tensors = engine_startup.build_engine, []

    def watch(*arguments):
        engine = build(*arguments)
        tensors.extend(map(weakref.ref, engine.module.parameters()))
        tensors.extend(weakref.ref(master.grad) for master in engine.optimizer.param_groups[0]["params"])
        return engine

    def end_early(report):
        if ending is api.UserError:
            raise api.UserError("planted")
        (tmp_path / "run" / "STOP").touch()

    monkeypatch.setattr(engine_startup, "build_engine", watch)
    with pytest.raises(ending) as kept_error:
        api.train(write_short_config(tmp_path), on_step=end_early)
    assert kept_error.tb is not None
    assert tensors
    assert sum(tensor() is not None for tensor in tensors) == 0
