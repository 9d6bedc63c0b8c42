"""Prints a plan for people."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

COLUMNS = ("samples", "tokens", "tiles", "skipped", "shrunk", "cut")


def print_plan(figures: dict[str, Any]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    for stage in figures["stages"]:
        train = stage["train"]
        print(
            f"{stage['name']}: {stage['steps']:,} steps, {stage['packs']:,} packs, "
            f"filled to {stage['token_fill']:.0%} in tokens and {stage['tile_fill']:.0%} in tiles"
        )
        settings = ("stage", "packs_per_step", "learning_rate", "warmup_steps", "weight_decay", "drop_path")
        print("  " + ", ".join(f"{key} {train[key]:g}" for key in settings))
        for remark in stage["remarks"]:
            print(f"  {remark}")
        numbers = (Column(name, justify="right", no_wrap=True) for name in COLUMNS)
        table = Table(Column("source", overflow="fold"), *numbers, box=box.SIMPLE_HEAD)
        for name, source in stage["sources"].items():
            table.add_row(name, *(f"{source[column]:,}" for column in COLUMNS))
        console.print(table)
