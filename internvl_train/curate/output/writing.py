"""Writes each part's share of the result, and then joins them."""

import json
import shutil
import tarfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from internvl_train.config.meta import BESIDE_META
from internvl_train.curate.item import Item
from internvl_train.curate.output import folder
from internvl_train.curate.output.folder import KEPT, META, REJECTED, REVIEW_PAGE, SUMMARY, UNDECIDED, WORK, write_json
from internvl_train.curate.output.review import card_of, review_page
from internvl_train.curate.output.rows import Form, add_to_tar, form_of, json_line
from internvl_train.curate.output.summary import summary_of
from internvl_train.curate.output.tally import Tally, tally_part
from internvl_train.curate.runner.ledger import Ledger, with_rows
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.curate.settings import Curation
from internvl_train.data.sources.rows.writing import to_json
from internvl_train.data.webdataset_writer import file_stem_for, shard_name, shard_pattern
from internvl_train.errors import BadSample, UserError
from internvl_train.io.atomic import atomic_file
from internvl_train.io.cache import cache_key
from internvl_train.io.urls import redacted


@dataclass(frozen=True)
class _Draft:
    folder: Path
    ledger: Ledger
    # By source.
    forms: Mapping[str, Form]
    # The keys of the parts that keep any row, and the tars of those that become one.
    filled: set[str]
    tars: Mapping[str, Path]
    # The places on the review page, by the part's key.
    reviewed: Mapping[str, set[int]]
    # Those of test sets too, by their keys.
    parts: Mapping[str, Part]

    def piece(self, part: Part, name: str) -> Path:
        return self.folder / "pieces" / part.key / name


def write_output(
    curation: Curation, ledger: Ledger, parts: Sequence[Part], test_parts: Sequence[Part], workers: PartWorkers
) -> dict[str, Any]:
    output, limit = curation.settings.output_dir.absolute(), curation.settings.review_samples
    count = partial(tally_part, ledger, limit)
    tally = Tally.sum(
        workers.distributed.on_each(lambda *place: Tally.sum(workers.share("Counting", count, parts, *place), limit)),
        limit,
    )
    summary = workers.distributed.on_main(partial(summary_of, curation, ledger, tally))
    key = cache_key(
        summary,
        limit,
        tally.checksum,
        [part.key for part in parts],
        [check.key for checks in ledger.passes for check in checks],
        [source.model_dump() for source in curation.sources.values()],
        [decision.model_dump() for decision in curation.decisions.all],
    )
    path = output / WORK / "drafts" / key
    if not workers.distributed.on_main(partial(folder.holds_result, output, key)):
        if not workers.distributed.on_main(partial(_start_draft, path)):
            by_source = {name: list(own) for name, own in groupby(parts, lambda part: part.source_name)}
            draft, meta = _lay_out(path, curation, ledger, by_source, test_parts, tally)
            workers.map("Writing", partial(_write_part, draft), parts)
            joined = [
                (path / meta[name]["annotation"], by_source[name])
                for name in meta
                if draft.forms[name] is not Form.TARS
            ]
            workers.distributed.on_each(lambda rank, ranks: _join_sources(draft, joined[rank::ranks]))
            workers.distributed.on_main(partial(_finish, draft, parts, meta, summary | {"key": key}, tally, curation))
        workers.distributed.on_main(partial(folder.publish, path, output))
        workers.distributed.on_main(partial(shutil.rmtree, path.parent))
    return summary


def _start_draft(path: Path) -> bool:
    """Whether it is already whole. The drafts of other settings are of no more use."""
    for other in path.parent.glob("*"):
        if other != path or not ((path / KEPT).exists() or (path / SUMMARY).exists()):
            shutil.rmtree(other)
    if not (path / SUMMARY).exists():
        (path / KEPT).mkdir(parents=True, exist_ok=True)
    return (path / SUMMARY).exists()


def _lay_out(
    path: Path,
    curation: Curation,
    ledger: Ledger,
    by_source: Mapping[str, Sequence[Part]],
    test_parts: Sequence[Part],
    tally: Tally,
) -> tuple[_Draft, dict[str, Any]]:
    forms, files, meta, stems = dict[str, Form](), dict[str, Path](), dict[str, Any](), set[str]()
    for name, parts in by_source.items():
        forms[name], filled = form_of(parts), [part for part in parts if tally.kept[part.key]]
        stem = file_stem_for(name)
        stem += f".{len(stems)}" if stem.lower() in stems else ""
        stems.add(stem.lower())
        if forms[name] is Form.TARS:
            files |= {part.key: path / KEPT / stem / shard_name(number) for number, part in enumerate(filled)}
            place = {"annotation": f"{KEPT}/{stem}/{shard_pattern(len(filled))}"}
        else:
            root = next((part.root for part in parts if part.names_files), ".")
            place = {"annotation": f"{KEPT}/{stem}.jsonl", "root": root if forms[name] is Form.JSONL else "."}
        source = curation.sources[name]
        # Upstream wants these three in any case.
        settings = {"length": sum(tally.kept[part.key] for part in filled), "data_augment": False, "repeat_time": 1}
        settings |= source.model_dump(exclude={"annotation", "root"}, exclude_defaults=True)
        meta |= {name: {**place, BESIDE_META: True, **settings}} if filled else {}
    reviewed: dict[str, set[int]] = {}
    for _, _, key, number in (one for flagged in tally.flagged.values() for one in flagged):
        reviewed.setdefault(key, set()).add(number)
    everywhere = {part.key: part for parts in (*by_source.values(), test_parts) for part in parts}
    return _Draft(path, ledger, forms, set(+tally.kept), files, reviewed, everywhere), meta


def _write_part(draft: _Draft, part: Part) -> None:
    """Its cards are written last, and mark it as done."""
    if draft.piece(part, "cards").exists():
        return
    form, cards = draft.forms[part.source_name], []
    with ExitStack() as files:
        lists = {"drop": REJECTED, "review": UNDECIDED}
        left_out = {action: files.enter_context(atomic_file(draft.piece(part, name))) for action, name in lists.items()}
        if part.key in draft.filled:
            kept = files.enter_context(atomic_file(draft.piece(part, KEPT)))
            archive = files.enter_context(tarfile.open(fileobj=kept, mode="w")) if form is Form.TARS else None
        for entry, row in with_rows(part, draft.ledger.entries(part)):
            item = row and Item(part, entry.place, row, entry.texts)
            if step := entry.stopped_by:
                verdict, fields = entry.verdicts[step], row.fields if row and isinstance(row.fields, dict) else {}
                line = {"source": part.source_name, "file": redacted(part.file.url), "row": part.row(entry.place)}
                line |= {"id": fields.get("id"), "step": step, "reason": verdict.reason, "score": verdict.score}
                left_out[verdict.action].write(to_json(line) + b"\n")
                if entry.place in draft.reviewed.get(part.key, ()):
                    cards.append(card_of(line, part, entry, item, draft.parts))
            elif item:
                try:
                    add_to_tar(archive, item, entry) if archive else kept.write(json_line(item, entry, form))
                except BadSample as error:
                    raise UserError(
                        f"{part.named(entry.place)}: cannot be written: {error}. Mend or remove it."
                    ) from None
    if tar := draft.tars.get(part.key):
        tar.parent.mkdir(exist_ok=True)
        draft.piece(part, KEPT).replace(tar)
    with atomic_file(draft.piece(part, "cards")) as file:
        file.write(json.dumps(cards).encode())


def _join_sources(draft: _Draft, sources: Sequence[tuple[Path, Sequence[Part]]]) -> None:
    for path, parts in sources:
        _join(path, (draft.piece(part, KEPT) for part in parts if part.key in draft.filled))


def _join(path: Path, pieces: Iterable[Path]) -> None:
    if not path.exists():
        with atomic_file(path) as whole:
            for piece in pieces:
                with piece.open("rb") as file:
                    shutil.copyfileobj(file, whole, 2**22)


def _finish(
    draft: _Draft,
    parts: Sequence[Part],
    meta: dict[str, Any],
    summary: dict[str, Any],
    tally: Tally,
    curation: Curation,
) -> None:
    for name in (REJECTED, UNDECIDED):
        _join(draft.folder / name, (draft.piece(part, name) for part in parts))
    cards = [
        card
        for part in parts
        if part.key in draft.reviewed
        for card in json.loads(draft.piece(part, "cards").read_bytes())
    ]
    with atomic_file(draft.folder / REVIEW_PAGE) as file:
        file.write(review_page(summary, tally, cards, curation).encode(errors="backslashreplace"))
    if meta:
        write_json(draft.folder / META, meta)
    write_json(draft.folder / SUMMARY, summary | {"kept_bytes": folder.kept_bytes(draft.folder)})
