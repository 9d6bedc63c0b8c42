"""Reads the questions that a model is to answer: from sources, from a folder of images, or from a run's validation."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from internvl_train.config import DataConfig, FrameLimits, Source
from internvl_train.config.source import HELD_OUT_SPLIT
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.media.files import VIDEO_SUFFIXES, MediaFile, Video
from internvl_train.data.sources.conversions.image_folders import has_answers
from internvl_train.data.sources.folder_listing import list_folder_tree
from internvl_train.data.sources.reading import read_source
from internvl_train.data.sources.roots import root_of
from internvl_train.data.sources.rows import Answers
from internvl_train.data.sources.rows.fields import Fields
from internvl_train.data.sources.rows.flat import CLASS_PROMPT, listed_answers
from internvl_train.data.sources.rows.placing import question_sample
from internvl_train.data.sources.sample import Sample
from internvl_train.data.sources.scanning import ParsedRow
from internvl_train.data.sources.skipped import (
    VALIDATION_PREFIX,
    SkippedRow,
    count_faults,
    refuse_if_nothing_left,
    refuse_if_too_many,
)
from internvl_train.errors import BadSample, UserError
from internvl_train.infer.predictions_file import log_folder_of
from internvl_train.io.location import shown_id
from internvl_train.io.progress import print_line
from internvl_train.io.urls import is_remote, natural_order
from internvl_train.safe_text import without_secrets
from internvl_train.wording import counted, some_of

# Neighbouring rows often ask about one image, which a rank then runs once. So ranks take turns in blocks of rows.
_MAX_ROWS_PER_BLOCK = 8
_MIN_BLOCKS_PER_RANK = 16


@dataclass(frozen=True)
class Question:
    """A row that is ready to be answered."""

    # It ends with the turn that the model is to answer.
    sample: Sample
    frame_limits: FrameLimits
    # With None, it is the limit that the model trained with.
    max_tiles: int | None = None
    # Every answer that is accepted, or each annotator's.
    expected: Sequence[str] = ()
    # The rest says where it comes from. Rows count from 1 in each file, and images are named from the source's root.
    source: str = ""
    file: str = ""
    row: int = 0
    id: object = None
    images: Sequence[str] = ()
    # These are the fewest and the most frames, as far as the user has set them, for a model that has learned from
    # frames by motion. With None, `frame_limits` hold for such a model too.
    own_frames: tuple[int | None, int | None] | None = (None, None)

    def frame_limits_for(self, trained: tuple[int, int] | None) -> FrameLimits:
        """Return the limits for a model with these `frames_by_motion`."""
        if trained is None or self.own_frames is None:
            return self.frame_limits
        fewest, most = (own or model for own, model in zip(self.own_frames, trained, strict=True))
        return FrameLimits(min(fewest, most), most, timestamps=True, by_motion=True)

    @property
    def text(self) -> str:
        return self.sample.turns[-1].text

    @property
    def place(self) -> tuple[str, str, int]:
        return self.source, self.file, self.row

    def skipped(self, error: BadSample) -> SkippedRow:
        return SkippedRow(*self.place, error.reason, error.kind)


# A reader yields one source's questions and its unusable rows. Its argument says whether to keep quiet.
Reader = Callable[[bool], Iterator[Question | SkippedRow]]


class Questions:
    """The questions of some sources. They are read once at the start, so that a mistake does not wait for the model.

    They are read again when they are answered, since rows may hold their images. `check` may raise `BadSample`.
    """

    def __init__(self, readers: Mapping[str, Reader], check: Callable[[Question], None] = lambda _: None) -> None:
        self._readers = readers
        self.skipped: list[SkippedRow] = []
        self.counts = dict.fromkeys(readers, 0)
        for name, read in readers.items():
            for question in read(False):
                if isinstance(question, SkippedRow):
                    self.skipped.append(question)
                    continue
                try:
                    check(question)
                    self.counts[name] += 1
                except BadSample as error:
                    self.skipped.append(question.skipped(error))

    def refuse_if_too_many(self, failed: Sequence[SkippedRow] = ()) -> None:
        """Refuse a source that loses too many rows, as training does. `failed` has those that could not be answered."""
        for name, count in self.counts.items():
            unread = [row for row in self.skipped if row.source == name]
            skipped = unread + [row for row in failed if row.source == name]
            refuse_if_too_many(count_faults(row.kind for row in skipped), count + len(unread), skipped)
            left = count + len(unread) - len(skipped)
            refuse_if_nothing_left(name, left, left, skipped)

    def __len__(self) -> int:
        return sum(self.counts.values())

    def __iter__(self) -> Iterator[Question]:
        skipped_places = {(row.source, row.file, row.row) for row in self.skipped}
        for read in self._readers.values():
            for question in read(True):
                if isinstance(question, Question) and question.place not in skipped_places:
                    yield question

    def share_of(self, rank: int, world_size: int) -> Iterator[tuple[int, Question]]:
        """Yield this rank's questions, each with its number among all."""
        block = min(_MAX_ROWS_PER_BLOCK, max(1, len(self) // (_MIN_BLOCKS_PER_RANK * world_size)))
        return ((number, question) for number, question in enumerate(self) if number // block % world_size == rank)


def source_readers(sources: dict[str, Source], cache: Path, answers: Answers, limit: int | None) -> dict[str, Reader]:
    """Return a reader for the first `limit` usable rows of each source."""
    data = DataConfig(sources=sources)

    def read(name: str, quiet: bool) -> Iterator[Question | SkippedRow]:
        source = sources[name]
        if limit:
            source = source.model_copy(update={"max_samples": min(limit, source.max_samples or limit)})

        def convert(file: str, row: ParsedRow) -> Question:
            return _question_of(name, source, file, row, source.max_dynamic_patch, data.frame_limits_of(name))

        skipped: list[SkippedRow] = []
        yield from read_source("Reading", name, source, cache, convert, skipped, answers, quiet)
        yield from skipped

    return {name: partial(read, name) for name in sources}


def validation_readers(tables: Sequence[EntryTable], data: DataConfig, limit: int | None) -> dict[str, Reader]:
    """Return a reader for each validation source of a run. Of each, the same draw of `limit` rows is read."""

    def read(table: EntryTable, name: str, _quiet: bool) -> Iterator[Question | SkippedRow]:
        index = table.index
        max_tiles = index.source.max_dynamic_patch or data.max_tiles
        rows = np.unique(table.entries["row"])
        for row in np.sort(np.random.default_rng(0).permutation(rows)[:limit]).tolist():
            file, number = index.locate(row)
            try:
                parsed = ParsedRow(number, index.read(row))
                question = _question_of(name, index.source, file, parsed, max_tiles, table.frame_limits)
                yield replace(question, own_frames=None)
            except BadSample as error:
                yield SkippedRow(name, file, number, error.reason, error.kind)

    by_name = {table.name.removeprefix(VALIDATION_PREFIX): table for table in tables}
    return {name: partial(read, table, name) for name, table in by_name.items()}


def folder_readers(
    sources: dict[str, Source], prompt: str | None, limit: int | None, keeps_answers: bool = False
) -> dict[str, Reader] | None:
    """Return a reader for every image and video in a folder, or None if the sources are to be read by their rows.

    A folder that has files of rows, or a caption for each image, is read by those unless there is a `prompt`.
    With `keeps_answers`, so is any folder that has answers, whatever the prompt.
    """
    (name, source), *others = sources.items()
    folder = source.annotation[0]
    if others or len(source.annotation) > 1 or is_remote(folder) or not Path(folder).is_dir():
        return None
    listing = list_folder_tree(folder)
    outputs = [name for name in listing.data_files if log_folder_of(Path(folder, name)).is_dir()]
    all_have_texts = len(listing.captions.keys() | listing.row_files.keys()) == len(listing.media)
    has_rows = len(listing.data_files) > len(outputs) or all_have_texts
    is_read_by_rows = has_answers(listing) if keeps_answers else has_rows and not prompt
    if not listing.media or source.split not in (None, HELD_OUT_SPLIT) or is_read_by_rows:
        if outputs:
            raise UserError(f"{folder}: holds {outputs[0]}, which `predict` wrote. Name the file of rows to answer.")
        return None
    question = prompt or source.prompt or CLASS_PROMPT
    print_line(f"Asking {question!r} about each of the {counted(len(listing.media), 'file')} in {folder}.")
    if unread := sorted(listing.data_files.keys() - outputs) + sorted(listing.other_files):
        print_line(f"It has {counted(len(unread), 'other file')}, not read: {some_of(unread)}.")
    frame_limits = DataConfig(sources=sources).frame_limits_of(name)

    def read(_quiet: bool) -> Iterator[Question]:
        for number, file_name in enumerate(sorted(listing.media, key=natural_order)[:limit], 1):
            file = MediaFile(os.fspath(Path(folder, file_name)))
            try:
                sample = question_sample(
                    question, [Video(file) if file_name.lower().endswith(VIDEO_SUFFIXES) else file]
                )
            except BadSample as error:
                raise UserError(f"--prompt: {error}. Each file is asked about alone.") from None
            row = ParsedRow(number, replace(sample, system_prompt=source.system_prompt))
            yield _question_of(name, source, f"{folder}/", row, source.max_dynamic_patch, frame_limits)

    return {name: read}


def _question_of(
    name: str, source: Source, file: str, row: ParsedRow, max_tiles: int | None, frame_limits: FrameLimits
) -> Question:
    """Split a row into the turns to answer and the expected answers. Raise `BadSample` if it cannot be asked."""
    whole = row.sample
    has_answer = whole.turns[-1].role == "assistant"
    sample = whole.first_turns(len(whole.turns) - 1) if has_answer else whole
    if whole.is_document or not sample.turns or sample.media != whole.media:
        raise BadSample("it is not a question with an answer in text")
    notes = Fields(whole.notes)
    expected = listed_answers(notes.take("answers") or []) or ([whole.turns[-1].text] if has_answer else [])
    root = f"{root_of(source, file).rstrip('/')}/"
    first_files = [part.files[0] if isinstance(part, Video) else part for part in sample.media]
    return Question(
        source=name,
        file=str(file),
        row=row.number,
        id=shown_id(notes.take("id")),
        sample=sample,
        expected=expected,
        images=[without_secrets(str(media.name)).removeprefix(root) for media in first_files],
        max_tiles=max_tiles,
        frame_limits=frame_limits,
        own_frames=None if source.frame_sampling == "uniform" else (source.min_frames, source.max_frames),
    )
