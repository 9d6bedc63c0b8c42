"""Runs the demo and reports on it."""

import json
import shlex
import shutil
import sys
import time
from importlib.resources import files
from pathlib import Path
from string import Template

from internvl_train.config import ModelConfig, Source, load_stages, read_meta
from internvl_train.demo.task import write_split
from internvl_train.errors import UserError
from internvl_train.infer.evaluation import Evaluation, Method, evaluate
from internvl_train.infer.generation import AnswerGenerator
from internvl_train.io.atomic import atomic_folder
from internvl_train.model.blueprint import read_blueprint
from internvl_train.train.checkpoints.stored import CHECKPOINTS
from internvl_train.train.stages import train

TRAINING_PICTURES = 1000
HELD_OUT_PICTURES = 64
ANSWERS_SHOWN = 5


def run_demo(folder: Path) -> None:
    started = time.monotonic()
    folder = folder.expanduser().absolute()
    config = folder / "demo.yaml"
    if not config.exists():  # A second run keeps the first one's files, which the user may have edited.
        _write_inputs(folder, config)
    stages = load_stages(config)
    held_out = read_meta(folder / "data" / "test.json")

    first = stages[0].config
    print("Asking the assembled model, whose projector is new, about the held-out pictures.", flush=True)
    before = _score(first.model, first.seed, held_out)
    train(stages)
    for stage in stages:  # Gigabytes that only a branch would need.
        shutil.rmtree(stage.config.output_dir / CHECKPOINTS, ignore_errors=True)
    model = stages[-1].config.output_dir / "model"
    after = _score(ModelConfig(path=str(model)), first.seed, held_out)

    print(f"\n{'Picture':<9}{'Expected':<18}{'Before':<34}After")
    for old, new in list(zip(before.predictions, after.predictions, strict=True))[:ANSWERS_SHOWN]:
        print(f"{f'{new.row - 1}.png':<9}{new.expected[0]:<18}{old.answer[:28]!r:<34}{new.answer!r}")
    picture = folder / "data" / "test" / "0.png"
    print(
        f"\nHeld-out accuracy on {len(after.predictions)} pictures: "
        f"{before.scores()['exact_match']:.0%} before, {after.scores()['exact_match']:.0%} after."
        f"\nThat took {time.monotonic() - started:.0f} s."
        f"\nConfig to copy: {config}\nData: {folder / 'data'}\nAsk the model yourself:\n  "
        + shlex.join([_program(), "chat", str(model), "--image", str(picture), "What is this?"])
    )


def _program() -> str:
    """`make demo` runs in an environment that is not active."""
    return "internvl-train" if shutil.which("internvl-train") else str(Path(sys.executable).with_name("internvl-train"))


def _write_inputs(folder: Path, config: Path) -> None:
    data = folder / "data"
    if data.exists():
        raise UserError(f"{data}: already exists, and the demo would write into it. Give another --output-dir.")
    print(f"Drawing {TRAINING_PICTURES + HELD_OUT_PICTURES} pictures of coloured shapes.", flush=True)
    with atomic_folder(data) as draft:
        write_split(draft, "train", TRAINING_PICTURES)
        write_split(draft, "test", HELD_OUT_PICTURES)
    paths = {"output_dir": folder, "sources": data / "train.json"}
    quoted = {key: json.dumps(str(path), ensure_ascii=False) for key, path in paths.items()}
    config.write_text(Template((files(__package__) / "demo.yaml").read_text()).substitute(quoted), encoding="utf-8")


def _score(model: ModelConfig, seed: int, sources: dict[str, Source]) -> Evaluation:
    return evaluate(AnswerGenerator(read_blueprint(model), seed), sources, Method(batch_size=32))
