"""The commands. Each checks its arguments before it imports anything heavy."""

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from internvl_train.cli import inference
from internvl_train.cli.options import AsJson, CacheDir, hide_library_bars, importing, whole_model
from internvl_train.config import Stage, load_stages, read_meta
from internvl_train.config.shipped import shipped_configs, summary_of
from internvl_train.errors import UserError, exit_immediately

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

ConfigFile = Annotated[Path, Argument(metavar="CONFIG", help="A YAML config, or the name of a shipped one.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as train.max_steps=10.")]
WorldSize = Annotated[int, Option(min=1, help="The number of ranks that will train.")]
OneStage = Annotated[str | None, Option(metavar="NAME", help="Only this one of the config's stages.")]


@app.callback()
def options(local_rank: Annotated[int, Option("--local_rank", hidden=True)] = 0) -> None:
    """Train InternVL-style vision-language models on packed data, from one config."""
    # DeepSpeed's launcher passes --local_rank, and also sets LOCAL_RANK, which is what we read.


@app.command()
def demo(output_dir: Annotated[Path, Option(help="Where the data, config and models go.")] = Path("runs/demo")) -> None:
    """Train a small real model through the three stages, and score it before and after."""
    from internvl_train.demo.run import run_demo

    hide_library_bars()
    run_demo(output_dir)


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train. The same command resumes, and runs under torchrun and deepspeed."""
    stages = load_stages(config, overrides or [])
    with importing():
        from internvl_train.train.stages import train

    hide_library_bars()
    try:
        train(stages)
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from the index and the newest checkpoint.", file=sys.stderr)
        exit_immediately(130)  # Python would wait for a checkpoint that is being written.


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
    with importing():
        from internvl_train.report.plan_summary import preview, preview_step
        from internvl_train.report.plan_tables import print_plan, print_step

    hide_library_bars()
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

    hide_library_bars()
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
    from internvl_train.data.webdataset_writer import write_shards

    write_shards(sources, output, samples_per_shard, cache_dir)


@app.command()
def curate(
    config: Annotated[Path, Argument(metavar="CONFIG", help="A YAML file with `sources`, `output_dir` and `steps`.")],
    overrides: Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as workers=8.")] = None,
) -> None:
    """Filter and rewrite data into a meta file that trains as it is. A rerun goes on where it stopped."""
    from internvl_train.curate.settings import load_curation

    curation = load_curation(config, overrides or [])
    from internvl_train.curate.run import curate

    try:
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            curate(curation)
            return
        from internvl_train.distributed.context import join_ranks

        with join_ranks() as distributed:
            curate(curation, distributed)
    except KeyboardInterrupt:
        print("\nStopped. The same command goes on from here.", file=sys.stderr)
        exit_immediately(130)


@app.command()
def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A model's folder or hub name, or a run's adapter folder.")],
    output: Annotated[Path, Argument(metavar="OUT", help="A new folder.")],
    layout: Annotated[Literal["transformers", "original"], Option()] = "transformers",
    part: Annotated[Literal["all", "vision", "projector"], Option()] = "all",
    precision: Annotated[Literal["bf16", "fp16", "fp32"] | None, Option(help="Default: the source's.")] = None,
    base: Annotated[str | None, Option(metavar="MODEL", help="Where an adapter's model is now.")] = None,
    code_from: Annotated[str | None, Option(metavar="MODEL", help="A released model whose code is copied in.")] = None,
) -> None:
    """Convert a model to either layout, merge a LoRA adapter, or extract the ViT or the projector."""
    whole_model(model)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise UserError(f"{output}: exists, and an export replaces nothing. Name a new folder.")
    if code_from and layout != "original":
        raise UserError("--code-from: only the original layout has code. Add --layout original.")
    from internvl_train.model.formats.export.run import export

    hide_library_bars()
    export(model, output.resolve(), layout, part, precision, base, code_from)


@app.command()
def configs(name: Annotated[str | None, Argument(metavar="[NAME]", help="Print this one.")] = None) -> None:
    """List the shipped configs. Each runs by its name, and can be the `base` of yours."""
    shipped = shipped_configs()
    if name is None:
        for own, path in shipped.items():
            print(f"{own:<{max(map(len, shipped))}}  {summary_of(path)}")
    elif name.lower() in shipped:
        print(shipped[name.lower()].read_text(encoding="utf-8"), end="")
    else:
        raise UserError(f"{name}: is not a shipped config. They are {', '.join(shipped)}.")


app.command(name="eval")(inference.evaluate)
app.command()(inference.chat)


def _chosen(stages: list[Stage], name: str | None) -> list[Stage]:
    chosen = [stage for stage in stages if name in (None, stage.name, stage.name.removeprefix("stage").strip())]
    if not chosen:
        raise UserError(f"--stage: there is no `{name}`. The stages are {', '.join(stage.name for stage in stages)}.")
    return chosen
