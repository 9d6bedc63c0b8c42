"""Gathers all parts' fingerprints on one rank, and tells each part which of its samples to compare with which."""

import hashlib
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from internvl_train.curate.duplicates.neighbours import PRINT, first_copies, near_pairs
from internvl_train.curate.duplicates.step import Duplicates
from internvl_train.curate.runner.ledger import Ledger
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.io.atomic import build_once
from internvl_train.io.cache import cache_key


def find_suspects(
    step: Duplicates, sources: frozenset[str], ledger: Ledger, parts: Sequence[Part], work: Path, workers: PartWorkers
) -> Path:
    """The folder holds, for each part, [place, [[other part, other place, is exact, its rewritten texts], ...]]."""
    # Of two copies the earlier stays, so the sources that cannot lose any come first.
    ordered = sorted(parts, key=lambda part: part.source_name in sources)
    exports = workers.map(f"{step.name}: gathering", partial(_export, ledger, str(step.name)), ordered)
    settings = [step.VERSION, step.near, step.text_similarity]
    folder = work / "suspects" / cache_key(list(map(str, exports)), [part.key for part in ordered], settings)
    workers.distributed.on_main(lambda: build_once(folder, partial(_write_suspects, step, ordered, exports)))
    return folder


def _export(ledger: Ledger, name: str, part: Part) -> Path:
    entries = [entry for entry in ledger.entries(part) if not entry.stopped_by]
    contents = {
        "prints": bytes.fromhex("".join(entry.verdicts[name].note for entry in entries)),
        "places": np.array([entry.place for entry in entries], "<i4").tobytes(),
        "texts": json.dumps([(entry.place, entry.texts) for entry in entries if entry.texts]).encode(),
    }
    folder = part.folder / hashlib.sha256(b"".join(contents.values())).hexdigest()[:32]

    def write(draft: Path) -> None:
        for file, content in contents.items():
            (draft / file).write_bytes(content)

    build_once(folder, write)
    return folder


def _write_suspects(step: Duplicates, parts: Sequence[Part], exports: Sequence[Path], folder: Path) -> None:
    own_places = [np.fromfile(export / "places", "<i4") for export in exports]
    places, bounds = np.concatenate(own_places), np.cumsum([0, *map(len, own_places)])
    prints = np.empty(len(places), PRINT)
    for export, start, stop in zip(exports, bounds, bounds[1:], strict=False):
        prints[start:stop] = np.fromfile(export / "prints", PRINT)
    first = first_copies(prints)
    is_first = first == np.arange(len(first))
    later, earlier = np.flatnonzero(~is_first), first[~is_first]
    if step.near:
        prints, firsts = prints[is_first], np.flatnonzero(is_first)
        near_later, near_earlier = near_pairs(prints, step.text_similarity)
        later, earlier = np.concatenate([later, firsts[near_later]]), np.concatenate([earlier, firsts[near_earlier]])
    order = np.argsort(later, kind="stable")
    later, earlier = later[order], earlier[order]
    owners = np.searchsorted(bounds, earlier, "right") - 1

    texts = {}
    needed = np.zeros(len(places), bool)
    needed[earlier[is_first[later]]] = True
    for export, start, stop in zip(exports, bounds, bounds[1:], strict=False):
        wanted = set(places[start:stop][needed[start:stop]].tolist())
        rewritten = json.loads((export / "texts").read_bytes()) if wanted else []
        texts[export] = {place: own for place, own in rewritten if place in wanted}

    cuts = np.searchsorted(later, bounds)
    for part, start, stop in zip(parts, cuts, cuts[1:], strict=False):
        suspects: dict[int, list[object]] = {}
        columns = (
            places[later[start:stop]],
            owners[start:stop],
            places[earlier[start:stop]],
            is_first[later[start:stop]],
        )
        for place, owner, other, is_near in zip(*(column.tolist() for column in columns), strict=True):
            suspects.setdefault(place, []).append(
                [parts[owner].key, other, not is_near, texts[exports[owner]].get(other)]
            )
        (folder / f"{part.key}.json").write_text(json.dumps(list(suspects.items())))
