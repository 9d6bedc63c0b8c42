"""The commands. Each checks its arguments before it imports anything heavy."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from internvl_train.config import ModelConfig, Stage, load_stages, read_meta
from internvl_train.errors import BadSample, UserError, leave
from internvl_train.wording import counted

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, Argument(metavar="CONFIG", help="A YAML config.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.max_steps=10.")]
Model = Annotated[str, Argument(metavar="MODEL", help="A model's folder or hub name.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]
WorldSize = Annotated[int, Option(min=1, help="The number of ranks that will train.")]
OneStage = Annotated[str | None, Option(metavar="NAME", help="Only this one of the config's stages.")]
CacheDir = Annotated[Path | None, Option(help="Where compressed files are unpacked. Default: the user's cache folder.")]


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
    try:
        train(stages)
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from the index and the newest checkpoint.", file=sys.stderr)
        leave(130)  # Python would wait for a checkpoint that is being written.


@app.command()
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    world_size: WorldSize = 1,
    gpu_memory: Annotated[float, Option(min=1e-6, max=1e6, metavar="GIB", help="Of each GPU.")] = 80,
    step: Annotated[int | None, Option(min=1, help="List this step's samples instead.")] = None,
    stage: OneStage = None,
    as_json: AsJson = False,
) -> None:
    """Index the data and show what training would do. Loads no weights."""
    stages = _chosen(load_stages(config, overrides or []), stage)
    from internvl_train.cli.tables import print_plan, print_step
    from internvl_train.train.preview import preview, preview_step

    _hide_library_bars()
    with redirect_stdout(sys.stderr):
        figures = preview_step(stages, step, world_size) if step else preview(stages, world_size, gpu_memory)
    if as_json:
        print(json.dumps(figures, indent=2))
    else:
        (print_step if step else print_plan)(figures)


@app.command()
def report(
    config: ConfigFile,
    overrides: Overrides = None,
    output: Annotated[Path | None, Option(dir_okay=False, help="Default: report.html in output_dir.")] = None,
    world_size: WorldSize = 1,
    stage: OneStage = None,
) -> None:
    """Write one HTML file: the mix, some packs, samples as the model sees them, and the run's curves."""
    stages = _chosen(load_stages(config, overrides or []), stage)
    path = output or stages[0].run_dir / "report.html"
    if path.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--output: {path} would be replaced by a web page. Give a name that ends in .html.")
    from internvl_train.report.page import write_report

    _hide_library_bars()
    write_report(stages, world_size, path)
    print(f"Wrote {path}")


@app.command()
def shard(
    meta: Annotated[Path, Argument(metavar="META", help="A meta file of the sources to write.")],
    output: Annotated[Path, Argument(metavar="OUTPUT", help="A new folder.")],
    samples_per_shard: Annotated[int, Option(min=1, help="A shard also ends at about 1 GB.")] = 10_000,
    cache_dir: CacheDir = None,
) -> None:
    """Write sources as WebDataset shards, with a meta file that trains as it is."""
    sources = read_meta(meta)
    from internvl_train.data.sharding import write_shards

    write_shards(sources, output, samples_per_shard, cache_dir)


@app.command(name="eval")
def evaluate(
    model: Model,
    meta: Annotated[Path, Argument(metavar="META", help="A meta file of the samples to answer.")],
    batch_size: Annotated[int, Option(min=1)] = 16,
    max_new_tokens: Annotated[int | None, Option(min=1, help="Default: twice the expected answer's, plus 8.")] = None,
    cache_dir: CacheDir = None,
    as_json: AsJson = False,
) -> None:
    """Generate each sample's last answer, and score it by exact match."""
    settings, sources = _whole_model(model), read_meta(meta)
    from internvl_train.infer.answering import Answerer
    from internvl_train.infer.evaluation import evaluate
    from internvl_train.model.blueprint import describe

    _hide_library_bars()
    with redirect_stdout(sys.stderr):
        result = evaluate(Answerer(describe(settings)), sources, batch_size, max_new_tokens, cache_dir)
        for skip in result.skipped:
            print(skip)
    samples, skipped = len(result.predictions), len(result.skipped)
    if as_json:
        by_source = {name: {"exact_match": result.exact_match(name)} for name in sources}
        figures = {"exact_match": result.exact_match(), "samples": samples, "skipped": skipped, "sources": by_source}
        print(json.dumps(figures, indent=2))
        return
    print(f"Exact match {result.exact_match():.1%} on {counted(samples, 'sample')} ({counted(skipped, 'row')} skipped)")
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
    from internvl_train.data.rows.chats import question
    from internvl_train.data.sample import File
    from internvl_train.infer.answering import Answerer
    from internvl_train.model.blueprint import describe

    _hide_library_bars()
    try:
        sample = question(prompt, [File(str(path.absolute())) for path in image or []])
        answerer = Answerer(describe(settings))
        print(answerer.answer([answerer.prompt(sample)], max_new_tokens)[0])
    except BadSample as error:
        raise UserError(f"{error}. Check PROMPT and --image.") from None


def _chosen(stages: list[Stage], name: str | None) -> list[Stage]:
    chosen = [stage for stage in stages if name in (None, stage.name, stage.name.removeprefix("stage").strip())]
    if not chosen:
        raise UserError(f"--stage: there is no `{name}`. The stages are {', '.join(stage.name for stage in stages)}.")
    return chosen


def _whole_model(name: str) -> ModelConfig:
    if not name:
        raise UserError("MODEL is empty. Name a model's folder or its hub name.")
    return ModelConfig(path=name)


def _hide_library_bars() -> None:
    """Those for loading and saving weights would fill a log, once for each rank."""
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
