"""Defines the commands, apart from `eval`, `predict`, `pairs` and `chat`, which are in inference.py.

A command's docstring is its `--help`. Each checks its arguments before it imports anything heavy.
"""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option
from typer.core import TyperGroup

from internvl_train import __version__, api
from internvl_train.cli import inference
from internvl_train.cli.options import AsJson, CacheDir, ConfigFile, Model, Overrides, StageName, WorldSize
from internvl_train.cli.summaries import print_cache, print_curation
from internvl_train.config import load_stages, read_meta
from internvl_train.config.shipped import config_summary, shipped_configs
from internvl_train.config.stages import select_stages
from internvl_train.distributed.ranks import launched_rank
from internvl_train.errors import INTERRUPTED_STATUS, UserError, exit_immediately
from internvl_train.extras import require_extra
from internvl_train.io.cache import cache_folder
from internvl_train.io.cache_usage import measure_cache, prune_cache
from internvl_train.io.location import Location
from internvl_train.io.paths import local_path
from internvl_train.io.progress import print_line
from internvl_train.model.formats.run_states import stage_folders
from internvl_train.process_setup import importing_libraries
from internvl_train.report.pages import AUDIT, COMPARISON, DATA_REPORT, check_page_path
from internvl_train.report.plan_result import PlanResult, StepListing
from internvl_train.safe_text import escaped, without_secrets

_DAYS_UNUSED = 30


class _Commands(TyperGroup):
    """The commands, whose messages about a wrong argument quote it without a URL's secrets."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            if hasattr(error, "format_message"):  # typer does not export the base class of these errors.
                error.message = escaped(without_secrets(error.message))  # type: ignore[attr-defined]
            raise


app = typer.Typer(
    cls=_Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print_line(f"internvl-train {__version__}")
        raise typer.Exit


@app.callback()
def global_options(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
    local_rank: Annotated[int, Option("--local_rank", hidden=True)] = 0,
) -> None:
    """Train InternVL-style vision-language models on packed data, from one config."""
    # DeepSpeed's launcher passes --local_rank, and also sets LOCAL_RANK, which is what we read.


@app.command()
def demo(output_dir: Annotated[Path, Option(help="Where the data, config and models go.")] = Path("runs/demo")) -> None:
    """Train a small real model through the three stages, and score it before and after."""
    with importing_libraries():
        from internvl_train.demo.run import run_demo

    run_demo(output_dir)


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train. The same command resumes, and runs under torchrun and deepspeed."""
    try:
        api.train(config, overrides, owns_process=True)
    except KeyboardInterrupt:
        print_line("\nStopped. The same command goes on from the index and the newest checkpoint.", sys.stderr)
        exit_immediately(INTERRUPTED_STATUS)  # Python would wait for a checkpoint that is being written.


@app.command()
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    world_size: WorldSize = 1,
    gpu_memory: Annotated[float, Option(min=1e-6, max=1e6, metavar="GIB", help="Of each GPU.")] = 80,
    step: Annotated[int | None, Option(min=1, help="List this step's samples instead.")] = None,
    stage: StageName = None,
    as_json: AsJson = False,
) -> None:
    """Index the data and show what training would do. Loads no weights."""
    result: PlanResult | StepListing
    # Progress goes to standard error, so that standard output holds only the result.
    with redirect_stdout(sys.stderr):
        if step is None:
            result = api.plan(config, overrides, world_size=world_size, gpu_memory=gpu_memory, stage=stage)
        else:
            stages = select_stages(load_stages(config, overrides), stage)
            with importing_libraries():
                from internvl_train.report.plan_summary import list_step

            result = list_step(stages, step, world_size)
    from internvl_train.report.plan_tables import print_plan, print_step

    if as_json:
        print(json.dumps(asdict(result), indent=2))  # noqa: T201
    elif isinstance(result, PlanResult):
        print_plan(result)
    else:
        print_step(result)


@app.command()
def report(
    config: Annotated[Path, Argument(metavar="CONFIG|RUN", help="A config, or the folder of a run.")],
    others: Annotated[
        list[str] | None, Argument(metavar="[KEY=VALUE|RUN]...", help="A config's overrides, or more runs.")
    ] = None,
    output: Annotated[
        Path | None,
        Option(dir_okay=False, help="Default: report.html in output_dir, or comparison.html in the first run."),
    ] = None,
    world_size: WorldSize = 1,
    stage: StageName = None,
) -> None:
    """Write one HTML file: a config's mix, packs and samples, or runs' curves and the settings in which they differ."""
    if local_path(config).is_dir() and (
        stage_folders(local_path(config)) or str(config).lower() not in shipped_configs()
    ):
        from internvl_train.report.comparison import write_comparison

        path = local_path(output) if output else local_path(config) / "comparison.html"
        check_page_path(path, COMPARISON)
        write_comparison([local_path(run) for run in (config, *(others or ()))], stage, path)
    else:
        stages = select_stages(load_stages(config, others), stage)
        path = local_path(output) if output else stages[0].run_dir / "report.html"
        check_page_path(path, DATA_REPORT)
        with importing_libraries():
            from internvl_train.report.page import write_report

        write_report(stages, world_size, path)
    print_line(f"Wrote {path}")


@app.command()
def shard(
    meta: Annotated[str, Argument(metavar="META", help="A data file or folder, or a meta file.")],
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
    limit: Annotated[
        int | None, Option(min=1, metavar="N", help="Try the steps on N rows of each source, in output_dir/trial.")
    ] = None,
) -> None:
    """Filter, rewrite and make data into a meta file that trains as it is. A rerun goes on where it stopped."""
    if limit:
        overrides = [*(overrides or ()), f"limit={limit}"]
    try:
        result = api.curate(config, overrides)
    except KeyboardInterrupt:
        print_line("\nStopped. The same command goes on from here.", sys.stderr)
        exit_immediately(INTERRUPTED_STATUS)
    if launched_rank() == 0:
        print_curation(result)


@app.command()
def audit(
    meta: Annotated[str, Argument(metavar="META", help="A data file or folder, or a meta file.")],
    validation: Annotated[str | None, Option(metavar="META", help="Data to show beside it.")] = None,
    output: Annotated[Path, Option(dir_okay=False)] = Path("audit.html"),
    samples: Annotated[int, Option(min=1, max=20_000, help="They are drawn evenly from the sources.")] = 2000,
    image_model: str = "facebook/dinov2-small",
    text_model: str = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    fonts: Annotated[list[Path] | None, Option(help="A font file or a folder of them. Can be repeated.")] = None,
    min_fonts: Annotated[int, Option(min=1, help="A language with fewer is marked, and rendered.")] = 20,
    render: Annotated[Path | None, Option(help="A new folder, for pictures of text in those languages.")] = None,
    cache_dir: CacheDir = None,
) -> None:
    """Write one HTML file: a map of the data's images and texts, its largest concepts, and its languages' fonts."""
    require_extra("curate", "`audit`")
    path = local_path(output)
    check_page_path(path, AUDIT)
    training_sources = read_meta(meta)
    validation_sources = read_meta(validation) if validation else {}
    with importing_libraries():
        from internvl_train.curate.settings import allowing_bare_folders
        from internvl_train.report.audit import Audit, write_audit

    settings = Audit(
        title=" and ".join(Path(Location(name)).name or name for name in (meta, validation) if name),
        training={name: allowing_bare_folders(source) for name, source in training_sources.items()},
        validation={
            name: allowing_bare_folders(source.for_held_out_data()) for name, source in validation_sources.items()
        },
        samples=samples,
        image_model=image_model,
        text_model=text_model,
        font_paths=[local_path(font) for font in fonts or ()],
        min_fonts=min_fonts,
        render_dir=local_path(render) if render else None,
        cache_dir=cache_folder(cache_dir),
    )
    write_audit(settings, path)
    print_line(f"Wrote {path}")


@app.command()
def export(
    model: Model,
    output: Annotated[Path, Argument(metavar="OUT", help="A new folder.")],
    layout: Annotated[Literal["transformers", "original"], Option()] = "transformers",
    part: Annotated[Literal["all", "vision", "projector"], Option()] = "all",
    precision: Annotated[Literal["bf16", "fp16", "fp32"] | None, Option(help="Default: the source's.")] = None,
    base: Annotated[str | None, Option(metavar="MODEL", help="Where a run's starting model is now.")] = None,
    code_from: Annotated[str | None, Option(metavar="MODEL", help="A released model whose code is copied in.")] = None,
) -> None:
    """Convert a model to either layout, merge a LoRA adapter, or extract the ViT or the projector."""
    result = api.export(model, output, layout=layout, part=part, precision=precision, base=base, code_from=code_from)
    print_line(f"Wrote {result.folder}")
    if result.only_we_follow:
        print_line(
            f"It was trained on {' and on '.join(result.only_we_follow)}. `eval`, `predict` and `chat` follow that, "
            "but transformers, vLLM and other runtimes do not, and its answers there may be worse."
        )
    if result.lacks_remote_code:
        print_line("Its source had no code for the whole of it. For trust_remote_code, export with --code-from.")


@app.command()
def cache(
    cache_dir: CacheDir = None,
    prune: Annotated[bool, Option("--prune", help="Remove what has not been used for --days.")] = False,
    days: Annotated[float | None, Option(min=0, help="Default: 30. With 0, everything goes.")] = None,
    replies: Annotated[bool, Option("--replies", help="Also prune models' replies, which were paid for.")] = False,
) -> None:
    """Show the cache's size, and prune it."""
    if not prune and (days is not None or replies):
        raise UserError("--days and --replies say what to prune. Add --prune.")
    folder = cache_folder(cache_dir)
    if cache_dir and not folder.is_dir():
        raise UserError(f"--cache-dir: there is no folder {folder}. Give your config's data.cache_dir.")
    removed = prune_cache(folder, _DAYS_UNUSED if days is None else days, replies) if prune else None
    print_cache(folder, measure_cache(folder), removed)


@app.command()
def configs(name: Annotated[str | None, Argument(metavar="[NAME]", help="Print this one.")] = None) -> None:
    """List the shipped configs. Each runs by its name, and can be the `base` of yours."""
    shipped = shipped_configs()
    if name is None:
        width = max(len(shipped_name) for shipped_name in shipped)
        for shipped_name, path in shipped.items():
            print_line(f"{shipped_name:<{width}}  {config_summary(path)}")
    elif name.lower() in shipped:
        print(shipped[name.lower()].read_text(encoding="utf-8"), end="")  # noqa: T201
    else:
        raise UserError(f"{name}: is not a shipped config. They are {', '.join(shipped)}.")


app.command(name="eval")(inference.evaluate)
app.command()(inference.predict)
app.command()(inference.pairs)
app.command()(inference.chat)
