"""Prints the result of `plan` as text and tables."""

import shutil
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Column, Table

from internvl_train.io.progress import print_line
from internvl_train.report.plan_result import MemoryAdvice, MixTotals, PlanResult, StagePlan, StepListing
from internvl_train.safe_text import escaped_line
from internvl_train.wording import counted


class _MixColumn(NamedTuple):
    """A column that shows one field of `MixTotals`."""

    heading: str
    field: str
    format_spec: str


_SHARE_COLUMNS = (
    _MixColumn("samples", "samples", ","),
    _MixColumn("share", "sample_share", ".1%"),
    _MixColumn("tokens", "tokens", ","),
    _MixColumn("share", "token_share", ".1%"),
    _MixColumn("loss share", "loss_share", ".1%"),
)
_COUNT_COLUMNS = (
    _MixColumn("skipped", "skipped", ","),
    _MixColumn("shrunk", "shrunk", ","),
    _MixColumn("cut", "cut", ","),
)
_STEP_SAMPLE_FIELDS = ("row", "pack", "rank", "tokens", "supervised", "tiles", "frames")
_TRAIN_KEYS_SHOWN = ("stage", "packs_per_step", "learning_rate", "warmup_steps", "weight_decay", "drop_path")
# This is wider than any terminal, or rich would cut the numbers short.
_CONSOLE_WIDTH = 1000


def print_plan(result: PlanResult) -> None:
    for stage in result.stages:
        _print_stage(stage)


def print_step(listing: StepListing) -> None:
    """Print one table of the step's samples for each stage."""
    for stage_name, samples in groupby(listing.samples, lambda sample: sample.stage):
        print_line(f"{stage_name}, step {listing.step:,}")
        rows = []
        for sample in samples:
            numbers = [str(getattr(sample, field)) for field in _STEP_SAMPLE_FIELDS]
            rows.append([sample.source, sample.file, *numbers])
        _console().print(_table(["source", "file"], _STEP_SAMPLE_FIELDS, rows), "")


def _print_stage(stage: StagePlan) -> None:
    print_line(stage.name)
    _print_mix("source", stage.sources, stage.tile_noun)
    if stage.categories:
        _print_mix("category", stage.categories, stage.tile_noun)
    print_line(
        f"  {counted(stage.steps, 'step')}, {counted(stage.packs, 'pack')}, "
        f"filled to {stage.token_fill:.0%} in tokens and {stage.tile_fill:.0%} in {stage.tile_noun}s"
    )
    if stage.validation_samples:
        print_line(f"  Validation on {counted(stage.validation_samples, 'sample')}")
    if stage.world_size > 1:
        print_line(
            f"  {stage.world_size} ranks have no pack in {stage.idle_share:.1%} of their turns, "
            f"and are busy for {stage.busy_share:.1%} of a step"
        )
    print_line(
        "  " + ", ".join(f"{key} {stage.train[key]:g}" for key in _TRAIN_KEYS_SHOWN if stage.train[key] is not None)
    )
    _print_memory(stage.memory)
    for line in stage.remarks + stage.skipped_examples:
        print_line(f"  {line}")
    not_shown = stage.skipped - len(stage.skipped_examples)
    if not_shown:
        print_line(f"  And {not_shown:,} more. `report` shows more of them, and `train` lists all in skipped.jsonl.")
    print_line("")


def _print_mix(heading: str, mix: Mapping[str, MixTotals], tile_noun: str) -> None:
    """Print a row for each source or category, in two tables if the terminal is too narrow for one."""
    console = _console()
    count_columns = (_MixColumn(f"{tile_noun}s", "tiles", ","), *_COUNT_COLUMNS)
    whole_table = _mix_table(heading, mix, _SHARE_COLUMNS + count_columns)
    if console.is_terminal and console.measure(whole_table).maximum > shutil.get_terminal_size().columns:
        console.print(_mix_table(heading, mix, _SHARE_COLUMNS), "")
        console.print(_mix_table(heading, mix, count_columns), "")
    else:
        console.print(whole_table, "")


def _mix_table(heading: str, mix: Mapping[str, MixTotals], columns: Sequence[_MixColumn]) -> Table:
    rows = []
    for name, totals in mix.items():
        numbers = [format(getattr(totals, column.field), column.format_spec) for column in columns]
        rows.append([name, *numbers])
    return _table([heading], [column.heading for column in columns], rows)


def _print_memory(memory: MemoryAdvice) -> None:
    verdict = "fits" if memory.fits else "does NOT fit"
    print_line(
        f"  A GPU of {memory.gpu_bytes / 2**30:g} GiB has room for {_gibibytes(memory.usable_bytes)} of tensors. "
        f"This {verdict}: {_gibibytes(memory.bytes)} GiB with {memory.engine}, "
        f"{_gibibytes(memory.state_bytes)} of them for weights and optimizer."
    )
    print_line(f"  A full pack runs {memory.runs}.")
    options = memory.settings_that_fit
    if not options:
        print_line("  Nothing fits, even with offloading and packs of a quarter of the size. Use larger GPUs.")
    elif len(options) > 1 or not memory.fits:
        rows = [[option.settings, option.runs, _gibibytes(option.bytes)] for option in options]
        _console().print("", _table(["settings that fit", "a full pack runs"], ["GiB"], rows), "")


def _gibibytes(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:,.1f}"


def _table(text_headings: Sequence[str], number_headings: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    """Return a table with columns of text, followed by right-aligned columns of numbers."""
    columns = [Column(heading) for heading in text_headings]
    columns += [Column(heading, justify="right") for heading in number_headings]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*map(escaped_line, row))
    return table


def _console() -> Console:
    """Return a console that prints names as they are, whatever markup they hold."""
    return Console(markup=False, emoji=False, highlight=False, width=_CONSOLE_WIDTH)
