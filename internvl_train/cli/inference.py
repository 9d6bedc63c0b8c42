"""`eval` and `chat`. Each checks its arguments before it imports anything heavy."""

import json
import os
import sys
import time
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from enum import StrEnum
from io import StringIO
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from internvl_train.cli.options import AsJson, CacheDir, Model, hide_library_bars, importing, whole_model
from internvl_train.config import read_meta
from internvl_train.errors import BadSample, UserError
from internvl_train.infer.metrics import METRICS
from internvl_train.io.atomic import atomic_file
from internvl_train.wording import counted

Metric = StrEnum("Metric", list(METRICS))  # type: ignore[misc]


def evaluate(
    model: Model,
    meta: Annotated[Path, Argument(metavar="META", help="A meta file of the samples to answer.")],
    metric: Annotated[list[Metric] | None, Option(help="Beside exact match. May be repeated.")] = None,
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
    settings, sources = whole_model(model), read_meta(meta)
    path = output or Path("runs", "predictions", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.jsonl")
    _refuse_unwritable(path)
    with importing():
        from internvl_train.distributed.context import join_ranks
        from internvl_train.infer.evaluation import Evaluation, Method, evaluate
        from internvl_train.infer.generation import AnswerGenerator
        from internvl_train.model.blueprint import read_blueprint

    hide_library_bars()
    method = Method(tuple(map(str, metric or ())), cot, votes, temperature, seed, batch_size, max_new_tokens)
    with join_ranks() as distributed, redirect_stdout(sys.stderr if distributed.is_main else StringIO()):
        shares = distributed.on_each(
            lambda *place: evaluate(AnswerGenerator(read_blueprint(settings)), sources, method, cache_dir, *place)
        )
    if not distributed.is_main:
        return
    result = Evaluation.joined(shares, list(sources))
    with atomic_file(path) as file:
        for prediction in result.predictions:
            line = json.dumps(asdict(prediction), ensure_ascii=False, default=str)
            file.write(line.encode(errors="backslashreplace") + b"\n")
    print(*result.skipped, f"The predictions are in {path}", sep="\n", file=sys.stderr)
    counts, by_source = (
        {"samples": len(result.predictions), "skipped": len(result.skipped)},
        {name: result.scores(name) for name in sources},
    )
    if as_json:
        print(json.dumps(result.scores() | counts | {"sources": by_source}, indent=2))
        return
    samples, skipped = counted(counts["samples"], "sample"), counted(counts["skipped"], "row")
    print(f"{_listed(result.scores()).capitalize()} on {samples} ({skipped} skipped)")
    for name in by_source if len(sources) > 1 else ():
        print(f"  {name}: {_listed(by_source[name])}")


def _listed(scores: dict[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {score:.1%}" for name, score in scores.items())


def _refuse_unwritable(path: Path) -> None:
    """Now, and not after hours of answering."""
    if path.exists():
        with path.open("rb") as file, suppress(ValueError, TypeError):
            if {"generated", "scores"} <= set(json.loads(file.readline(2**24))):
                return
        raise UserError(f"--output: {path} holds something other than predictions. Name a new file.")
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"--output: {path} cannot be written. Name a file in a folder that can.")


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
    settings = whole_model(model)
    from internvl_train.data.sources.sample import File, Video
    from internvl_train.infer.conversation import Conversation
    from internvl_train.infer.generation import AnswerGenerator
    from internvl_train.model.blueprint import read_blueprint

    hide_library_bars()
    media: list[Any] = [File(str(path.absolute())) for path in image or []]
    media += [Video(File(str(path.absolute()))) for path in video or []]
    conversation = Conversation(AnswerGenerator(read_blueprint(settings)), media, frames, max_new_tokens)
    for text in _typed_lines() if prompt is None else [prompt]:
        try:
            print(conversation.ask(text), flush=True)
        except BadSample as error:
            if not conversation.turns:
                raise UserError(f"{error}. Check the question, --image and --video.") from None
            print(f"Not asked: {error}.", file=sys.stderr)


def _typed_lines() -> Iterator[str]:
    if is_terminal := sys.stdin.isatty():
        print("Ask, one question to a line. Ctrl-D ends the conversation.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if line := input("> " * is_terminal).strip():
                yield line
