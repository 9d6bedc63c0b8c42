"""Defines the commands `eval` and `chat`. Each checks its arguments before it imports anything heavy."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from enum import StrEnum
from io import StringIO
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from internvl_train import api
from internvl_train.cli.options import AsJson, CacheDir, Model
from internvl_train.cli.summaries import print_scores, print_scores_as_json
from internvl_train.config import ModelConfig
from internvl_train.distributed.ranks import launched_rank
from internvl_train.errors import BadSample, UserError
from internvl_train.infer.metrics import METRICS
from internvl_train.io.progress import print_line
from internvl_train.process_setup import importing_libraries

# Typer takes an option's choices from an enum.
MetricName = StrEnum("MetricName", list(METRICS))  # type: ignore[misc]


def evaluate(
    model: Model,
    meta: Annotated[str, Argument(metavar="META", help="A data file or folder, or a meta file.")],
    metric: Annotated[list[MetricName] | None, Option(help="Beside exact match. May be repeated.")] = None,
    cot: Annotated[bool, Option("--cot", help="Ask for a chain of thought, and score its final answer.")] = False,
    votes: Annotated[int, Option(min=1, max=1024, help="Sample this many answers, and score the commonest.")] = 1,
    temperature: Annotated[float, Option(min=0.01, max=100, help="For --votes.")] = 0.7,
    seed: Annotated[int, Option(help="For --votes.")] = 0,
    output: Annotated[Path | None, Option(dir_okay=False, help="Default: runs/predictions/DATE-TIME.jsonl.")] = None,
    batch_size: Annotated[int, Option(min=1)] = 16,
    max_new_tokens: Annotated[int | None, Option(min=1, help="Default: by the expected answer's length.")] = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Generate each sample's last answer, score it, and save it. Under torchrun the ranks share the rows."""
    predictions_path = output or _new_predictions_path()
    is_main = launched_rank() == 0
    # Rank 0's progress goes to standard error, so that standard output holds only the result.
    with redirect_stdout(sys.stderr if is_main else StringIO()):
        result = api.evaluate(
            model,
            meta,
            metrics=metric or (),
            cot=cot,
            votes=votes,
            temperature=temperature,
            seed=seed,
            batch_size=batch_size,
            max_new_tokens=max_new_tokens,
            output=predictions_path,
            cache_dir=cache_dir,
        )
    if not is_main:
        return
    for skipped_row in result.skipped:
        print_line(str(skipped_row), sys.stderr)
    print_line(f"The predictions are in {predictions_path}", sys.stderr)
    if as_json:
        print_scores_as_json(result)
    else:
        print_scores(result)


def _new_predictions_path() -> Path:
    started = time.strftime("%Y%m%d-%H%M%S")
    return Path("runs", "predictions", f"{started}-{os.getpid()}.jsonl")


def chat(
    model: Model,
    prompt: Annotated[
        str | None, Argument(metavar="[PROMPT]", help="Without it, each line of input is a question.")
    ] = None,
    image: Annotated[list[Path] | None, Option(exists=True, dir_okay=False, help="May be repeated.")] = None,
    video: Annotated[list[Path] | None, Option(exists=True, help="A file, or a folder of frames.")] = None,
    frames: Annotated[int, Option(min=1, max=1024, help="The most that are taken from a video.")] = 8,
    max_new_tokens: Annotated[int, Option(min=1)] = 512,
) -> None:
    """Answer one question, or hold a conversation."""
    if not model:
        raise UserError("MODEL is empty. Name a model's folder or its hub name.")
    with importing_libraries():
        from internvl_train.data.media.files import MediaFile, Video
        from internvl_train.infer.conversation import Conversation
        from internvl_train.infer.generation import AnswerGenerator
        from internvl_train.model.blueprint import read_blueprint

    images = [MediaFile(str(path.absolute())) for path in image or []]
    videos = [Video(MediaFile(str(path.absolute()))) for path in video or []]
    generator = AnswerGenerator(read_blueprint(ModelConfig(path=model)))
    conversation = Conversation(generator, [*images, *videos], frames, max_new_tokens)
    questions = _read_questions() if prompt is None else [prompt]
    for question in questions:
        try:
            print_line(conversation.ask(question))
        except BadSample as error:
            if not conversation.turns:  # The fault may be in the media, which no later question would mend.
                raise UserError(f"{error}. Check the question, --image and --video.") from None
            print_line(f"Not asked: {error}.", sys.stderr)


def _read_questions() -> Iterator[str]:
    """Yield each line of standard input that is not blank. Only a terminal gets a prompt."""
    input_prompt = ""
    if sys.stdin.isatty():
        print_line("Ask, one question to a line. Ctrl-D ends the conversation.", sys.stderr)
        input_prompt = "> "
    with suppress(EOFError):
        while True:
            line = input(input_prompt).strip()
            if line:
                yield line
