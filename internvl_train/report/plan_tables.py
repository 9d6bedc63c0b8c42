"""Prints a plan for people."""

import shutil
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from internvl_train.wording import counted

# Heading, key and format.
_MIX_COLUMNS = (
    ("samples", "samples", ","),
    ("share", "sample_share", ".1%"),
    ("tokens", "tokens", ","),
    ("share", "token_share", ".1%"),
    ("loss share", "loss_share", ".1%"),
    ("tiles", "tiles", ","),
    ("skipped", "skipped", ","),
    ("shrunk", "shrunk", ","),
    ("cut", "cut", ","),
)
_STEP_NUMBERS = ("row", "pack", "rank", "tokens", "supervised", "tiles", "frames")


def _table(texts: Sequence[str], numbers: Sequence[str], rows: Iterable[Sequence[str]]) -> Table:
    columns = [*map(Column, texts), *(Column(heading, justify="right") for heading in numbers)]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    return table


def _console() -> Console:
    # Wider than any terminal, or rich would cut the numbers short.
    return Console(markup=False, emoji=False, highlight=False, width=1000)


def _print_mix(heading: str, groups: dict[str, dict[str, Any]]) -> None:
    """In two halves, if the terminal is too narrow for it."""

    def table(columns: Sequence[tuple[str, str, str]]) -> Table:
        rows = ([name, *(format(own[key], style) for _, key, style in columns)] for name, own in groups.items())
        return _table([heading], [column[0] for column in columns], rows)

    console, whole = _console(), table(_MIX_COLUMNS)
    too_wide = console.is_terminal and console.measure(whole).maximum > shutil.get_terminal_size().columns
    for part in (table(_MIX_COLUMNS[:5]), table(_MIX_COLUMNS[5:])) if too_wide else (whole,):
        console.print(part, "")


def _print_memory(memory: dict[str, Any]) -> None:
    def gibibytes(figures: dict[str, Any], key: str = "bytes") -> str:
        return f"{figures[key] / 2**30:,.1f}"

    print(
        f"  A GPU of {memory['gpu_bytes'] / 2**30:g} GiB has room for {gibibytes(memory, 'usable_bytes')} of tensors. "
        f"This {'fits' if memory['fits'] else 'does NOT fit'}: {gibibytes(memory)} GiB with {memory['engine']}, "
        f"{gibibytes(memory, 'state_bytes')} of them for weights and optimizer.\n  A full pack runs {memory['runs']}."
    )
    fitting = memory["settings_that_fit"]
    if not fitting:
        print("  Nothing fits, even with offloading and packs of a quarter of the size. Use larger GPUs.")
    elif len(fitting) > 1 or not memory["fits"]:
        rows = ([one["settings"], one["runs"], gibibytes(one)] for one in fitting)
        _console().print("", _table(["settings that fit", "a full pack runs"], ["GiB"], rows), "")


def print_plan(figures: dict[str, Any]) -> None:
    for stage in figures["stages"]:
        print(stage["name"])
        for heading, key in (("source", "sources"), ("category", "categories")):
            if stage[key]:
                _print_mix(heading, stage[key])
        print(
            f"  {counted(stage['steps'], 'step')}, {counted(stage['packs'], 'pack')}, "
            f"filled to {stage['token_fill']:.0%} in tokens and {stage['tile_fill']:.0%} in tiles"
        )
        if stage["validation_samples"]:
            print(f"  Validation on {counted(stage['validation_samples'], 'sample')}")
        if stage["world_size"] > 1:
            print(
                f"  {stage['world_size']} ranks have no pack in {stage['idle_share']:.1%} of their turns, "
                f"and are busy for {stage['busy_share']:.1%} of a step"
            )
        settings = ("stage", "packs_per_step", "learning_rate", "warmup_steps", "weight_decay", "drop_path")
        print("  " + ", ".join(f"{key} {stage['train'][key]:g}" for key in settings))
        _print_memory(stage["memory"])
        for remark in stage["remarks"] + stage["skipped_examples"]:
            print(f"  {remark}")
        if more := stage["skipped"] - len(stage["skipped_examples"]):
            print(f"  And {more:,} more. `report` shows more of them, and `train` lists all in skipped.jsonl.")
        print()


def print_step(figures: dict[str, Any]) -> None:
    for stage, samples in groupby(figures["samples"], lambda sample: sample["stage"]):
        print(f"{stage}, step {figures['step']:,}")
        rows = ([sample["source"], sample["file"], *(str(sample[key]) for key in _STEP_NUMBERS)] for sample in samples)
        _console().print(_table(["source", "file"], _STEP_NUMBERS, rows), "")
