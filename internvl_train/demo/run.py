"""Runs the demo: draws its data, scores the model, trains it, and scores it again."""

import json
import shlex
import shutil
import sys
import time
from importlib.resources import files
from pathlib import Path
from string import Template

from internvl_train import api
from internvl_train.config import load_stages, read_meta
from internvl_train.data.sources.rows import Answers
from internvl_train.demo.shapes_data import QUESTION, write_split
from internvl_train.errors import UserError
from internvl_train.infer.evaluation import EvaluationSettings, evaluate
from internvl_train.infer.generation import AnswerGenerator
from internvl_train.infer.questions import Questions, source_readers
from internvl_train.infer.result import EvaluationResult, join_results
from internvl_train.io.atomic import atomic_folder
from internvl_train.io.cache import cache_folder
from internvl_train.io.paths import local_path
from internvl_train.io.progress import print_line
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats.checkpoints import remove_checkpoint, saved_steps

TRAINING_IMAGES = 1000
HELD_OUT_IMAGES = 64
_ANSWERS_SHOWN = 5
# The untrained model rambles, so only the start of its answer is shown.
_CHARACTERS_SHOWN = 28


def run_demo(folder: Path) -> None:
    """Run the demo in `folder`, and print the results and what to try next."""
    started = time.monotonic()
    folder = local_path(folder).absolute()
    config_file = folder / "demo.yaml"
    data_dir = folder / "data"
    if not config_file.exists():  # A second run keeps the first one's files, which the user may have edited.
        _write_data(data_dir)
        _write_config(config_file, output_dir=folder, sources=data_dir / "train.json")

    before = _evaluate_untrained(config_file, data_dir / "test.json")
    run = api.train(config_file)
    for stage in run.stages:  # Checkpoints take gigabytes, and only a branch of the run would need them.
        for step in saved_steps(stage.folder):
            remove_checkpoint(stage.folder, step)
    after = api.evaluate(run.model, data_dir / "test.json")

    _print_comparison(before, after)
    print_line(f"That took {time.monotonic() - started:.0f} s.")
    print_line(f"Config to copy: {config_file}")
    print_line(f"Data: {data_dir}")
    chat_command = [_program(), "chat", str(run.model), "--image", str(data_dir / "test" / "0.png"), QUESTION]
    print_line(f"Ask the model yourself:\n  {shlex.join(chat_command)}")


def _write_data(data_dir: Path) -> None:
    if data_dir.exists():
        raise UserError(f"{data_dir}: already exists, and the demo would write into it. Give another --output-dir.")
    print_line(f"Drawing {TRAINING_IMAGES + HELD_OUT_IMAGES} pictures of coloured shapes.")
    with atomic_folder(data_dir) as draft:
        write_split(draft, "train", TRAINING_IMAGES)
        write_split(draft, "test", HELD_OUT_IMAGES)


def _write_config(config_file: Path, output_dir: Path, sources: Path) -> None:
    """Write demo.yaml with the two paths filled in."""
    template = Template((files(__package__) / "demo.yaml").read_text())
    # A JSON string is also a quoted YAML one, whatever characters the path has.
    text = template.substitute(
        output_dir=json.dumps(str(output_dir), ensure_ascii=False),
        sources=json.dumps(str(sources), ensure_ascii=False),
    )
    config_file.write_text(text, encoding="utf-8")


def _evaluate_untrained(config_file: Path, meta_file: Path) -> EvaluationResult:
    """Score the model that training starts from. It is still in parts, and `api.evaluate` takes only a whole model."""
    config = load_stages(config_file)[0].config
    sources = read_meta(meta_file)
    print_line("Asking the assembled model, whose projector is new, about the held-out pictures.")
    generator = AnswerGenerator.load(read_blueprint(config.model), seed=config.seed)
    questions = Questions(source_readers(sources, cache_folder(None), Answers.TO_LEARN, limit=None))
    predictions, _ = join_results([evaluate(generator, questions, EvaluationSettings())])
    return EvaluationResult(predictions)


def _print_comparison(before: EvaluationResult, after: EvaluationResult) -> None:
    """Print the first few answers, and the accuracy, from before and after training."""
    print_line(f"\n{'Picture':<9}{'Expected':<18}{'Before':<34}After")
    for untrained, trained in zip(before.predictions[:_ANSWERS_SHOWN], after.predictions[:_ANSWERS_SHOWN], strict=True):
        image_name = f"{trained.row - 1}.png"  # Rows count from 1, and the images from 0.
        untrained_answer = untrained.answer[:_CHARACTERS_SHOWN]
        print_line(f"{image_name:<9}{trained.expected[0]:<18}{untrained_answer!r:<34}{trained.answer!r}")
    print_line(
        f"\nHeld-out accuracy on {len(after.predictions)} pictures: "
        f"{before.scores()['exact_match']:.0%} before, {after.scores()['exact_match']:.0%} after."
    )


def _program() -> str:
    """Return the program's name, or its path if it is not on PATH: `make demo` does not activate its environment."""
    return "internvl-train" if shutil.which("internvl-train") else str(Path(sys.executable).with_name("internvl-train"))
