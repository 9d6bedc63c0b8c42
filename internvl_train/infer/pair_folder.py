"""Writes the folder of `pairs`: a JSONL file for each source, a meta file for them, and the rows that were skipped."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any

from internvl_train.config import Source
from internvl_train.config.meta import PATHS_FROM_META
from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.media.images import content_of
from internvl_train.data.sources.roots import root_of
from internvl_train.data.sources.rows.writing import to_json, to_json_string, to_row
from internvl_train.data.sources.sample import Turn
from internvl_train.data.sources.skipped import SKIPPED_FILE, SkippedRow
from internvl_train.data.webdataset_writer import unique_file_stems
from internvl_train.errors import BadSample, UserError
from internvl_train.infer.pairing import NoPair, PairedRow
from internvl_train.io.atomic import append_json_lines, draft_folder, remove_drafts
from internvl_train.io.location import Location
from internvl_train.io.owned_files import OwnedFiles, files_under
from internvl_train.io.progress import print_line
from internvl_train.io.urls import is_remote, relative

META_FILE = "meta.json"
_ROWS_FOLDER = "pairs"
_OUR_NAMES = (_ROWS_FOLDER, SKIPPED_FILE, META_FILE)
_ADVICE = {
    NoPair.ALL_RIGHT: "Try more --samples, a higher --temperature, or rows that the model has not learned.",
    NoPair.NONE_RIGHT: "Check --metric and --threshold, try more --samples, or fine-tune the model more.",
    NoPair.NO_PICTURE: "Text alone needs an answer, and --method correctness.",
    NoPair.UNFINISHED: "Raise --max-new-tokens.",
    NoPair.TOO_SHORT: "Ask for longer answers, as with --prompt 'Describe this image in detail.'",
    NoPair.SAME: "The model hardly uses the picture there. Fine-tune it more.",
}


@dataclass
class PairsResult:
    """What `pairs` has made."""

    # The meta file to train on.
    meta: Path
    # The pairs, by the method that made them.
    pairs: Counter[str] = field(default_factory=Counter)
    # The rows that gave some, and by the reason, those that were answered and gave none.
    paired_rows: int = 0
    unpaired_rows: Counter[str] = field(default_factory=Counter)
    # The rows that could not be read or answered.
    skipped: list[SkippedRow] = field(default_factory=list)
    # So many requests were answered by an earlier start.
    reused: int = 0


def refuse_foreign_folder(folder: Path, sources: Mapping[str, Source]) -> None:
    """Refuse a folder in which the pairs would replace something else, or their own input."""
    rows_folder = (folder / _ROWS_FOLDER).resolve()
    patterns = chain.from_iterable(source.annotation for source in sources.values())
    if any(not is_remote(pattern) and Path(pattern).resolve().is_relative_to(rows_folder) for pattern in patterns):
        raise UserError(f"--output-dir: {folder} holds the input, which would be replaced. Name a new folder.")
    if file := OwnedFiles(folder).first_foreign(_OUR_NAMES):
        raise UserError(f"--output-dir: {file} is not as `pairs` wrote it, and would be replaced. Name a new folder.")


def write_pairs(
    folder: Path, rows: Iterable[PairedRow], sources: Mapping[str, Source], model: str, unread: list[SkippedRow]
) -> PairsResult:
    """Write the rows' pairs in place of any earlier ones. The rows come source by source."""
    result = PairsResult(folder / META_FILE, skipped=list(unread))
    stems = unique_file_stems(list(sources))
    meta = {}
    remove_drafts(folder)
    with draft_folder(folder / _ROWS_FOLDER) as draft:
        (draft / _ROWS_FOLDER).mkdir()
        for name, source_rows in groupby(rows, lambda row: row.question.source):
            annotation = f"{_ROWS_FOLDER}/{stems[name]}.jsonl"
            if root := _write_source(draft / annotation, source_rows, sources[name], model, result):
                location = {"annotation": annotation, "root": root, PATHS_FROM_META: True}
                meta[name] = location | sources[name].settings_of_a_copy()
            else:
                (draft / annotation).unlink()
        if not meta:
            raise _no_pairs_error(result)
        (draft / META_FILE).write_text(json.dumps(meta, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        append_json_lines(draft / SKIPPED_FILE, map(asdict, result.skipped))
        refuse_foreign_folder(folder, sources)
        _move_into(folder, draft)
    for name in meta:
        if Location(sources[name].root or sources[name].annotation[0]).has_secrets:
            print_line(f"Source `{name}`: {META_FILE} has its root without the login and the query. Add them to train.")
    return result


def _write_source(path: Path, rows: Iterable[PairedRow], source: Source, model: str, result: PairsResult) -> str | None:
    """Write one source's pairs, and count its rows. Return the root that its paths start at, if it has any pair."""
    root = None
    with path.open("wb") as file:
        for row in rows:
            if isinstance(row.outcome, BadSample):
                result.skipped.append(row.question.skipped(row.outcome))
            elif isinstance(row.outcome, NoPair):
                result.unpaired_rows[str(row.outcome)] += 1
            else:
                root = root or str(root_of(source, row.question.file))
                file.writelines(to_json(_pair_row(row, *pair, root, model)) + b"\n" for pair in row.outcome)
                result.paired_rows += 1
                result.pairs[row.method] += len(row.outcome)
    return root


def _pair_row(row: PairedRow, chosen: str, rejected: str, root: str, model: str) -> dict[str, Any]:
    def name_file(file: MediaFile) -> str:
        # A row can name a remote file only if that lies under its root.
        is_out_of_reach = (is_remote(file.name) or is_remote(root)) and not file.name.startswith(f"{root.rstrip('/')}/")
        if file.content is not None or is_out_of_reach:
            return to_json_string(content_of(file))
        return relative(root, file.name)

    def name_video(video: Video) -> str | list[str]:
        return list(map(name_file, video.source)) if isinstance(video.source, tuple) else name_file(video.source)

    question = row.question
    origin = {"file": question.file, "row": question.row, "model": model, "method": row.method}
    notes = {"id": question.id, "metadata": origin | {"expected": list(question.expected)}}
    prompt = (replace(turn, supervised=False, masked_parts=()) for turn in question.sample.turns)
    pair = replace(
        question.sample,
        turns=(*prompt, Turn("assistant", (chosen,), supervised=True)),
        rejected=Turn("assistant", (rejected,), supervised=True),
        notes={key: value for key, value in notes.items() if value is not None},
    )
    return to_row(pair, name_file, name_video)


def _no_pairs_error(result: PairsResult) -> UserError:
    reasons = "".join(
        f"\n  {count:,}: {reason}. {_ADVICE[NoPair(reason)]}" for reason, count in result.unpaired_rows.most_common()
    )
    skipped = "".join(f"\n  {row}" for row in result.skipped[:1])
    return UserError(f"No row gave a pair, so nothing is written.{reasons}{skipped}")


def _move_into(folder: Path, draft: Path) -> None:
    """Replace the folder's files by the draft's. The meta file goes first and comes last, so no mix of both trains."""
    new_files = list(files_under(draft, _OUR_NAMES))
    OwnedFiles(folder).add(draft, new_files)
    for file in list(files_under(folder, reversed(_OUR_NAMES))):
        file.unlink()
    (folder / _ROWS_FOLDER).mkdir(exist_ok=True)
    for file in new_files:
        file.replace(folder / file.relative_to(draft))
