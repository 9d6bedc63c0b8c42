"""Runs `curate` on rows in memory."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from benchmarks.made_up import write_jsonl
from internvl_train.config import read_meta
from internvl_train.curate.run import curate
from internvl_train.curate.settings import load_curation
from internvl_train.errors import UserError

Row = dict[str, Any]


def rows_of(meta: Path) -> list[Row]:
    (source,) = read_meta(meta).values()
    rows = map(json.loads, Path(source.annotation[0]).read_bytes().splitlines())
    return [row | {"image": f"{source.root}/{row['image']}"} for row in rows]


def curated(folder: Path, rows: list[Row], steps: list[Any]) -> dict[str, list[Row]]:
    """The kept, rejected and undecided rows."""
    rows_file = write_jsonl(folder / "rows.jsonl", rows)
    config = {"sources": {"all": {"annotation": str(rows_file)}}, "output_dir": f"{folder}/out", "steps": steps}
    (folder / "curate.json").write_text(json.dumps(config | {"cache_dir": f"{folder}/cache"}))
    try:
        with redirect_stdout(sys.stderr):
            curate(load_curation(folder / "curate.json"))
    except UserError as error:
        if not str(error).startswith("Nothing is left"):
            raise
    names = {"kept": "kept/all.jsonl", "rejected": "rejected.jsonl", "undecided": "undecided.jsonl"}
    paths = {key: folder / "out" / name for key, name in names.items()}
    return {
        key: list(map(json.loads, path.read_bytes().splitlines())) if path.exists() else []
        for key, path in paths.items()
    }
