"""Turns the verdicts into a result: counts them, writes a draft, and publishes it in the output folder."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from internvl_train.curate.output.counts import VerdictCounts, count_verdicts
from internvl_train.curate.output.draft import Draft, start_draft
from internvl_train.curate.output.folder import (
    META_FILE,
    REVIEW_PAGE,
    SUMMARY_FILE,
    WORK_FOLDER,
    holds_result,
    kept_bytes,
    publish,
    refuse_foreign_files,
    write_json,
)
from internvl_train.curate.output.layout import lay_out_kept_rows
from internvl_train.curate.output.review import render_review_page
from internvl_train.curate.output.summary import build_summary
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.curate.settings import Curation
from internvl_train.io.atomic import atomic_file, remove_folder
from internvl_train.io.cache import cache_key
from internvl_train.io.location import Location
from internvl_train.io.progress import print_line


def write_output(
    curation: Curation, verdict_log: VerdictLog, parts: Sequence[Part], test_parts: Sequence[Part], workers: PartWorkers
) -> dict[str, Any]:
    """Write the result unless the output folder already holds it, and return its summary on every rank."""
    distributed = workers.distributed
    output_dir = curation.settings.output_dir.absolute()
    counts = count_verdicts(verdict_log, parts, curation.settings.review_samples, workers)
    summary = distributed.on_main(partial(build_summary, curation, verdict_log, counts))
    result_key = _result_key(curation, verdict_log, parts, counts, summary)
    if distributed.on_main(partial(holds_result, output_dir, result_key)):
        return summary

    # This spares a draft that could not be published. `publish` reads the old result whole before it replaces that.
    distributed.on_main(partial(refuse_foreign_files, output_dir, read_whole=False))
    drafts_dir = output_dir / WORK_FOLDER / "drafts"
    draft_dir = drafts_dir / result_key
    is_whole = distributed.on_main(partial(start_draft, draft_dir))
    if not is_whole:
        draft = Draft(
            folder=draft_dir,
            verdict_log=verdict_log,
            layout=lay_out_kept_rows(curation.sources, parts, counts),
            rows_to_show=_rows_to_show(counts),
            parts_by_key={part.key: part for part in (*parts, *test_parts)},
        )
        workers.map("Writing", draft.write_part, parts)
        distributed.on_each(partial(draft.join_kept_rows, parts))
        distributed.on_main(partial(_finish_draft, draft, curation, parts, counts, summary | {"key": result_key}))
    distributed.on_main(partial(publish, draft_dir, output_dir))
    distributed.on_main(partial(remove_folder, draft_dir))
    return summary


def _result_key(
    curation: Curation, verdict_log: VerdictLog, parts: Sequence[Part], counts: VerdictCounts, summary: dict[str, Any]
) -> str:
    """Return a key that changes whenever any file of the result would."""
    return cache_key(
        summary,
        curation.settings.review_samples,
        counts.checksum,
        [part.key for part in parts],
        [phase.key for phase in verdict_log.phases],
        [source.model_dump() for source in curation.sources.values()],
        [decision.model_dump() for decision in curation.decisions.all],
    )


def _rows_to_show(counts: VerdictCounts) -> dict[str, set[str]]:
    """Return the names of the samples that the review page shows, by the key of their part."""
    names: dict[str, set[str]] = {}
    for shown_rows in counts.shown_by_section.values():
        for shown_row in shown_rows:
            names.setdefault(shown_row.part_key, set()).add(shown_row.name)
    return names


def _finish_draft(
    draft: Draft, curation: Curation, parts: Sequence[Part], counts: VerdictCounts, summary: dict[str, Any]
) -> None:
    """Write the files that cover all sources. The summary comes last, and marks the draft as whole."""
    draft.join_flagged_rows(parts)
    page = render_review_page(curation, summary, counts, draft.read_cards(parts))
    with atomic_file(draft.folder / REVIEW_PAGE) as file:
        file.write(page.encode(errors="backslashreplace"))
    for name, fields in draft.layout.meta.items():
        if Location(fields.get("root", "")).has_secrets:
            print_line(
                f"Source `{name}`: {META_FILE} has its root without the login and the query. "
                f"Give the whole URL when you train, as data.sources.{name}.root=URL."
            )
    if draft.layout.meta:
        write_json(draft.folder / META_FILE, draft.layout.meta)
    write_json(draft.folder / SUMMARY_FILE, summary | {"kept_bytes": kept_bytes(draft.folder)})
