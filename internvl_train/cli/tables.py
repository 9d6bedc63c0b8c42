"""Prints a plan for people."""

import shutil
from collections.abc import Sequence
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


def _print_table(texts: Sequence[str], numbers: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """A table that is too wide for the terminal is printed in two halves."""
    columns = [*map(Column, texts), *(Column(heading, justify="right") for heading in numbers)]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*row)
    # Wider than any terminal, or rich would cut the numbers short.
    console = Console(markup=False, emoji=False, highlight=False, width=1000)
    too_wide = console.is_terminal and console.measure(table).maximum > shutil.get_terminal_size().columns
    if too_wide and len(numbers) == len(_MIX_COLUMNS):
        _print_table(texts, numbers[:5], [row[:6] for row in rows])
        _print_table(texts, numbers[5:], [[row[0], *row[6:]] for row in rows])
    else:
        console.print(table, "")


def print_plan(figures: dict[str, Any]) -> None:
    for stage in figures["stages"]:
        print(stage["name"])
        for heading, key in (("source", "sources"), ("category", "categories")):
            rows = [
                [name, *(format(values[key], style) for _, key, style in _MIX_COLUMNS)]
                for name, values in stage[key].items()
            ]
            if rows:
                _print_table([heading], [column[0] for column in _MIX_COLUMNS], rows)
        print(
            f"  {counted(stage['steps'], 'step')}, {counted(stage['packs'], 'pack')}, "
            f"filled to {stage['token_fill']:.0%} in tokens and {stage['tile_fill']:.0%} in tiles"
        )
        if stage["world_size"] > 1:
            print(f"  {stage['world_size']} ranks have no pack in {stage['idle_share']:.1%} of their turns")
        settings = ("stage", "packs_per_step", "learning_rate", "warmup_steps", "weight_decay", "drop_path")
        print("  " + ", ".join(f"{key} {stage['train'][key]:g}" for key in settings))
        for remark in stage["remarks"] + stage["skipped_examples"]:
            print(f"  {remark}")
        if more := stage["skipped"] - len(stage["skipped_examples"]):
            print(f"  And {more:,} more. `report` shows more of them, and `train` lists all in skipped.jsonl.")
        print()


def print_step(figures: dict[str, Any]) -> None:
    for stage, samples in groupby(figures["samples"], lambda sample: sample["stage"]):
        print(f"{stage}, step {figures['step']:,}")
        rows = ([sample["source"], sample["file"], *(str(sample[key]) for key in _STEP_NUMBERS)] for sample in samples)
        _print_table(["source", "file"], _STEP_NUMBERS, list(rows))
