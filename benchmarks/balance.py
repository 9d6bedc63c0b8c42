"""The ranks' busy share at one pack a rank, without and with the packer's compute budget.

python -m benchmarks.balance [SHAPES.npz ...]

A file has the arrays `tokens` and `tiles`, as OmniBal's published shapes can be saved.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.made_up import COST
from benchmarks.real_shapes import MIXES, model_config, sample_sizes
from internvl_train.config.recipe import TrainedParts
from internvl_train.data.index.entries import ENTRY
from internvl_train.data.plan.packer import busy_share, fewest_packs, pack_costs, plan_packs
from internvl_train.data.tables import Table
from internvl_train.model.estimates.flops import training_cost
from internvl_train.model.estimates.sizes import ModelSizes

TOKENS, TILES = 16384, 48


def read_shapes(path: Path) -> Table:
    arrays = np.load(path)
    entries = np.zeros(len(arrays["tokens"]), ENTRY)
    for key in {"tokens", "tiles", "supervised"} & set(arrays):
        entries[key] = arrays[key]
    return entries


def figures(entries: Table, costs: Table, budgeted: bool) -> str:
    tokens, tiles = entries["tokens"], entries["tiles"]
    packs = list(plan_packs(tokens, tiles, max_tokens=TOKENS, max_tiles=TILES, cost=costs if budgeted else None))
    shares = " / ".join(f"{busy_share(pack_costs(packs, costs), ranks):.3f}" for ranks in (64, 512))
    moved = np.abs(np.concatenate(packs) - np.arange(len(entries))).max()
    return f"{shares} | {len(packs) / fewest_packs(tokens, tiles, TOKENS, TILES):.3f}" + f" | {moved:,}" * budgeted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument(
        "--model", choices=("1B", "2B", "8B"), help="Its stage 2 costs. Default: the 8B's forward pass."
    )
    options = parser.parse_args()
    cost = (
        training_cost(ModelSizes.of(model_config(options.model)), TrainedParts.in_stage(2)) if options.model else COST
    )
    mixes = {mix: sample_sizes(mix, 50_000) for mix in MIXES} | {path.stem: read_shapes(path) for path in options.files}
    print("| Mix | No budget: busy at 64 / 512 | Packs / fewest | Budget: busy | Packs / fewest | Furthest move |")
    print("|---|---|---|---|---|---|")
    for name, entries in mixes.items():
        print(f"| {name} | {figures(entries, cost.of(entries), False)} | {figures(entries, cost.of(entries), True)} |")


if __name__ == "__main__":
    main()
