"""Checks that a run which another release started can still follow its plan.

The plan holds each sample's sizes. If a row reads differently now, they are wrong, and so is each step's denominator.
"""

import shlex
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from internvl_train.config import Stage
from internvl_train.data.index.entry_table import SAMPLES_PER_BLOCK, EntryTable
from internvl_train.data.plan.plan import Plan
from internvl_train.data.tables import IntArray, Table
from internvl_train.errors import FILE_FAULTS, UserError
from internvl_train.model.formats.checkpoints import branch_override, saved_steps

_MORE_TOKENS_THAN_ANY_ROW_HAS = 2**26


def refuse_if_rows_read_differently(stage: Stage, plan: Plan, sources: list[EntryTable]) -> None:
    """Refuse to resume if a planned row no longer gives its planned sample, and say how to go on."""
    for source in sources:
        skipped = {(skip.file, skip.row): skip for skip in source.skipped()}
        for row in _changed_rows(plan, source):
            file, row_in_file = source.index.locate(row)
            skip = skipped.get((file, row_in_file))
            if skip and skip.kind in FILE_FAULTS:
                continue  # The loader skips a row whose file has gone, under any release.
            change = f"is skipped now ({skip.reason})" if skip else "gives other tokens or tiles now"
            raise UserError(
                f"{stage.config.output_dir}: the run cannot follow its plan, because this version reads some rows "
                f"differently from the one that started it. Row {row_in_file} of {file} (source `{source.name}`) "
                f"{change}; CHANGELOG.md lists the changes. To go on from its weights and optimizer state under a new "
                f"plan, run\n  {_branch_command(stage)}"
            )


def _changed_rows(plan: Plan, source: EntryTable) -> Iterator[int]:
    """Yield the rows of this source whose entries in the plan are not among those that the source has now."""
    current = source.entries
    # A split document has several entries, which differ in where they start.
    keys = _keys_of(current)
    order = keys.argsort()
    source_number = plan.sources.index(source.name)
    for start in range(0, len(plan.entries), SAMPLES_PER_BLOCK):
        block = plan.entries[start : start + SAMPLES_PER_BLOCK]
        planned = block[block["source"] == source_number]
        positions = np.searchsorted(keys, _keys_of(planned), sorter=order).clip(max=len(keys) - 1)
        yield from planned["row"][~_agree(planned, current[order[positions]], source)].tolist()


def _keys_of(entries: Table) -> IntArray:
    keys: IntArray = entries["row"] * _MORE_TOKENS_THAN_ANY_ROW_HAS + entries["start"]
    return keys


def _agree(planned: Table, current: Table, source: EntryTable) -> Table:
    """Compare entries one by one. The plan may have drawn fewer frames than a video has."""

    def tokens_without_videos(entries: Table) -> Table:
        tokens_per_video = source.video_tokens[entries["timestamps"].astype(int), entries["frames"]]
        tokens: Table = entries["tokens"] - entries["videos"] * tokens_per_video
        return tokens

    fewest_frames = np.minimum(current["frames"], source.frame_limits.fewest)
    agree: Table = (fewest_frames <= planned["frames"]) & (planned["frames"] <= current["frames"])
    for field in ("row", "start", "stop", "supervised", "videos", "tiles_per_image"):
        agree &= planned[field] == current[field]
    agree &= tokens_without_videos(planned) == tokens_without_videos(current)
    return agree


def _branch_command(stage: Stage) -> str:
    """Return the user's own command, with the overrides that make it a branch from the newest checkpoint."""
    folder = stage.config.output_dir
    run_dir = Path(stage.run_dir).absolute()
    config = str(stage.config_file or folder / "config.yaml")
    kept_overrides = [text for text in stage.overrides if not text.startswith(("output_dir=", "branch."))]
    words = ["internvl-train", "train", config, *kept_overrides, f"output_dir={run_dir}-branch"]
    return f"{shlex.join(words)} {branch_override(folder, saved_steps(folder)[-1])}"
