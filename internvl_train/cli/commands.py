"""The commands. Each checks its arguments before it imports anything heavy."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from internvl_train.config import ModelConfig, load_stages, read_meta
from internvl_train.errors import BadSample, UserError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, Argument(metavar="CONFIG", help="A YAML config.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.max_steps=10.")]
Model = Annotated[str, Argument(metavar="MODEL", help="A model's folder or hub name.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]


@app.callback()
def options(local_rank: Annotated[int, Option("--local_rank", hidden=True)] = 0) -> None:
    """Train InternVL-style vision-language models on packed data, from one config."""
    # DeepSpeed's launcher passes --local_rank, and also sets LOCAL_RANK, which is what we read.


@app.command()
def demo(output_dir: Annotated[Path, Option(help="Where the data, config and models go.")] = Path("runs/demo")) -> None:
    """Train a small real model through the three stages, and score it before and after."""
    from internvl_train.demo.run import run_demo

    _hide_library_bars()
    run_demo(output_dir)


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train. The same command resumes, and runs under torchrun and deepspeed."""
    stages = load_stages(config, overrides or [])
    from internvl_train.train.stages import train

    _hide_library_bars()
    train(stages)


@app.command()
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    world_size: Annotated[int, Option(min=1, help="The number of ranks that will train.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Index the data and show what training would do. Loads no weights."""
    stages = load_stages(config, overrides or [])
    from internvl_train.cli.tables import print_plan
    from internvl_train.train.preview import preview

    _hide_library_bars()
    with redirect_stdout(sys.stderr):
        figures = preview(stages, world_size)
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        print_plan(figures)


@app.command(name="eval")
def evaluate(
    model: Model,
    meta: Annotated[Path, Argument(metavar="META", help="A meta file of the samples to answer.")],
    batch_size: Annotated[int, Option(min=1)] = 16,
    max_new_tokens: Annotated[int | None, Option(min=1, help="Default: twice the expected answer's, plus 8.")] = None,
    as_json: AsJson = False,
) -> None:
    """Generate each sample's last answer, and score it by exact match."""
    settings, sources = _whole_model(model), read_meta(meta)
    from internvl_train.infer.answering import Answerer
    from internvl_train.infer.evaluation import evaluate
    from internvl_train.model.blueprint import describe

    _hide_library_bars()
    with redirect_stdout(sys.stderr):
        result = evaluate(Answerer(describe(settings)), sources, batch_size, max_new_tokens)
        for skip in result.skipped:
            print(skip)
    samples, skipped = len(result.predictions), len(result.skipped)
    if as_json:
        by_source = {name: {"exact_match": result.exact_match(name)} for name in sources}
        figures = {"exact_match": result.exact_match(), "samples": samples, "skipped": skipped, "sources": by_source}
        print(json.dumps(figures, indent=2))
        return
    print(f"Exact match {result.exact_match():.1%} on {samples:,} samples ({skipped:,} rows skipped)")
    if len(sources) > 1:
        for name in sources:
            print(f"  {name}: {result.exact_match(name):.1%}")


@app.command()
def chat(
    model: Model,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="Images go first, unless <image> marks their places.")],
    image: Annotated[list[Path] | None, Option(exists=True, dir_okay=False, help="May be repeated.")] = None,
    max_new_tokens: Annotated[int, Option(min=1)] = 512,
) -> None:
    """Answer one question."""
    settings = _whole_model(model)
    from internvl_train.data.sample import Sample
    from internvl_train.infer.answering import Answerer
    from internvl_train.model.blueprint import describe

    _hide_library_bars()
    try:
        sample = Sample.of([("user", prompt)], [str(path) for path in image or []])
        answerer = Answerer(describe(settings))
        print(answerer.answer([answerer.prompt(sample, Path())], max_new_tokens)[0])
    except BadSample as error:
        raise UserError(f"{error}. Check PROMPT and --image.") from None


def _whole_model(name: str) -> ModelConfig:
    if not name:
        raise UserError("MODEL is empty. Name a model's folder or its hub name.")
    return ModelConfig(path=name)


def _hide_library_bars() -> None:
    """Those for loading and saving weights would fill a log, once for each rank. Downloads keep theirs."""
    from huggingface_hub.utils import enable_progress_bars
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    if sys.stderr.isatty():
        enable_progress_bars()
