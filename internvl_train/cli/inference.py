"""Defines the commands `eval`, `predict`, `pairs` and `chat`. Each checks its arguments before any heavy import."""

import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout, suppress
from io import StringIO
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from internvl_train import api
from internvl_train.cli.options import AsJson, CacheDir, Model
from internvl_train.cli.summaries import print_pairs, print_scores, print_scores_as_json
from internvl_train.config import ModelConfig
from internvl_train.distributed.ranks import launched_rank
from internvl_train.errors import INTERRUPTED_STATUS, BadSample, UserError, exit_immediately
from internvl_train.infer.limits import ANSWERS_TO_SAMPLE, BATCH_SIZE, PAIRS_PER_ROW, PREDICT_TOKEN_LIMIT
from internvl_train.infer.metrics import METRICS
from internvl_train.io.progress import print_line
from internvl_train.process_setup import importing_libraries
from internvl_train.wording import counted

Limit = Annotated[int | None, Option(min=1, metavar="N", help="Take only N rows of each source.")]
Url = Annotated[str | None, Option(help="An OpenAI-compatible server that serves MODEL, as http://HOST:8000/v1.")]
Prompt = Annotated[str | None, Option(help="The question for each image, or row, that has none.")]
BatchSize = Annotated[int, Option(min=1, help="The most answers that are under way at once.")]


def evaluate(
    model: Model,
    meta: Annotated[
        str | None,
        Argument(metavar="[META]", help="A data file or folder, or a meta file. Default: the run's validation."),
    ] = None,
    metric: Annotated[
        list[str] | None, Option(help=f"Beside exact match: {', '.join(METRICS)}, or MODULE:FUNCTION. May be repeated.")
    ] = None,
    cot: Annotated[bool, Option("--cot", help="Ask for a chain of thought, and score its final answer.")] = False,
    votes: Annotated[int, Option(min=1, max=1024, help="Sample this many answers, and score the commonest.")] = 1,
    temperature: Annotated[float, Option(min=0.01, max=100, help="For --votes.")] = 0.7,
    seed: Annotated[int, Option(help="For --votes.")] = 0,
    output: Annotated[Path | None, Option(dir_okay=False, help="Default: runs/predictions/DATE-TIME.jsonl.")] = None,
    limit: Limit = None,
    url: Url = None,
    batch_size: BatchSize = BATCH_SIZE,
    max_new_tokens: Annotated[int | None, Option(min=1, help="Default: by the expected answer's length.")] = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Generate each sample's last answer, score it, and save it. Under torchrun the ranks share the rows."""
    predictions_path = output or _new_predictions_path()
    with _progress_on_standard_error():
        result = api.evaluate(
            model,
            meta,
            metrics=metric or (),
            cot=cot,
            votes=votes,
            temperature=temperature,
            seed=seed,
            limit=limit,
            url=url,
            batch_size=batch_size,
            max_new_tokens=max_new_tokens,
            output=predictions_path,
            cache_dir=cache_dir,
        )
        _print_what_is_missing(result.skipped, result.cut)
        print_line(f"The predictions are in {predictions_path}, and the worst of them in {result.page}")
    if launched_rank() != 0:
        return
    if as_json:
        print_scores_as_json(result)
    else:
        print_scores(result)


def predict(
    model: Model,
    source: Annotated[str, Argument(metavar="INPUT", help="A folder of images, a data file or a meta file.")],
    output: Annotated[Path, Option(dir_okay=False, metavar="FILE", help="A .jsonl or .csv file.")],
    prompt: Prompt = None,
    limit: Limit = None,
    url: Url = None,
    batch_size: BatchSize = BATCH_SIZE,
    max_new_tokens: Annotated[int | None, Option(min=1, help=f"Default: {PREDICT_TOKEN_LIMIT}.")] = None,
    cache_dir: CacheDir = None,
) -> None:
    """Answer each image or row into a file. The same command resumes, and under torchrun the ranks share the rows."""
    with _progress_on_standard_error():
        with _stopping_at_ctrl_c():
            result = api.predict(
                model,
                source,
                output,
                prompt=prompt,
                limit=limit,
                url=url,
                batch_size=batch_size,
                max_new_tokens=max_new_tokens,
                cache_dir=cache_dir,
            )
        _print_what_is_missing(result.skipped, sum(answer.cut for answer in result.answers))
        if result.reused:
            print_line(f"An earlier start gave {result.reused:,} of the answers. To ask anew, delete {output} first.")
    if launched_rank() == 0:
        skipped = counted(len(result.skipped), "row")
        print_line(f"Wrote {counted(len(result.answers), 'answer')} to {output} ({skipped} skipped)")


def pairs(
    model: Model,
    meta: Annotated[str, Argument(metavar="META", help="A data file or folder, or a meta file.")],
    output_dir: Annotated[Path, Option(file_okay=False, metavar="DIR", help="It gets the pairs and meta.json.")],
    method: Annotated[
        Literal["auto", "correctness", "completion"],
        Option(help="A right answer against a wrong one, or a whole one against one completed without the image."),
    ] = "auto",
    metric: Annotated[str | None, Option(help="What tells right from wrong. Default: exact match.")] = None,
    threshold: Annotated[float, Option(help="A right answer scores this, or has at most this error rate.")] = 0.5,
    samples: Annotated[int, Option(min=2, max=1024, help="Answers to sample for each row.")] = ANSWERS_TO_SAMPLE,
    pairs_per_row: Annotated[int, Option(min=1, help="The most pairs to make of those.")] = PAIRS_PER_ROW,
    temperature: Annotated[float, Option(min=0.01, max=100)] = 1.0,
    seed: Annotated[int, Option()] = 0,
    cot: Annotated[bool, Option("--cot", help="Ask for a chain of thought, and judge its final answer.")] = False,
    prompt: Prompt = None,
    limit: Limit = None,
    url: Url = None,
    batch_size: BatchSize = BATCH_SIZE,
    max_new_tokens: Annotated[int | None, Option(min=1, help="Default: as in `eval`, or else `predict`.")] = None,
    cache_dir: CacheDir = None,
) -> None:
    """Make preference pairs from a model's own answers. The same command resumes, and runs under torchrun."""
    with _progress_on_standard_error(), _stopping_at_ctrl_c():
        result = api.pairs(
            model,
            meta,
            output_dir,
            method=method,
            metric=metric,
            threshold=threshold,
            samples=samples,
            pairs_per_row=pairs_per_row,
            temperature=temperature,
            seed=seed,
            cot=cot,
            prompt=prompt,
            limit=limit,
            url=url,
            batch_size=batch_size,
            max_new_tokens=max_new_tokens,
            cache_dir=cache_dir,
        )
    if launched_rank() == 0:
        print_pairs(result)


@contextmanager
def _stopping_at_ctrl_c() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print_line("\nStopped. The same command goes on from the answers so far.")
        exit_immediately(INTERRUPTED_STATUS)


def _progress_on_standard_error() -> AbstractContextManager[object]:
    """Send what rank 0 prints to standard error, so that standard output holds only the result. Silence the others."""
    return redirect_stdout(sys.stderr if launched_rank() == 0 else StringIO())


def _print_what_is_missing(skipped_rows: Iterable[object], cut_answers: int) -> None:
    for skipped_row in skipped_rows:
        print_line(str(skipped_row))
    if cut_answers:
        print_line(
            f"The token limit cut off {counted(cut_answers, 'answer')}, marked as `cut`. --max-new-tokens raises it."
        )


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
    frames: Annotated[
        int | None, Option(min=1, max=1024, help="The most from a video. Default: 8, or the model's.")
    ] = None,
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
    generator = AnswerGenerator.load(read_blueprint(ModelConfig(path=model)), batch_size=1)
    conversation = Conversation(generator, [*images, *videos], frames, max_new_tokens)
    questions = _read_questions() if prompt is None else [prompt]
    for question in questions:
        try:
            reply = conversation.ask(question)
            print_line(reply.text)
            if reply.is_cut:
                print_line("The token limit cut the answer off. --max-new-tokens raises it.", sys.stderr)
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
