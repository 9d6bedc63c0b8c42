"""Keeps each answer of `predict` and `pairs` as it comes, in a hidden folder, so that a later start goes on.

An answer is found by what was asked: the text, and the files' names and content. So rows may be added or changed.
"""

import hashlib
import json
import math
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from internvl_train.data.index.media_checksums import check_media
from internvl_train.errors import UserError
from internvl_train.infer.predictions_file import log_folder_of
from internvl_train.infer.questions import Question
from internvl_train.infer.requests import Reply, Request
from internvl_train.io.atomic import append_json_lines, atomic_file
from internvl_train.io.seals import read_checked, write_checked

# It is a part of the logs' names, so a release with another format answers again, and loses nothing.
LOG_FORMAT = 1
# This has the job, the limit and the checksum of each output that we wrote.
_WRITTEN_FILE = "written"


class _Writer(NamedTuple):
    """This is the command that wrote an output."""

    job: str
    limit: float


def question_key(question: Question) -> str:
    """Return a hash of all that decides the prompt. Raise `BadSample` if one of its files cannot be read."""
    sample = question.sample
    return _hash(
        [(turn.role, turn.text) for turn in sample.turns],
        sample.system_prompt,
        sample.tools,
        # Among thousands of files, two may well have the same 32-bit checksum. Under one name it tells a change.
        [file.name for file in sample.files if file.content is None],
        check_media(sample, for_decoding=False).checksum,
        [hashlib.sha256(file.content).hexdigest() for file in sample.files if file.content is not None],
        [(video.clip, video.fps) for video in sample.videos],
        question.max_tiles,
        question.frame_limits[:3],
        *([question.frame_limits.by_motion, question.own_frames] if sample.videos else []),
    )


def vote_keys(request: Request) -> list[str]:
    """Return a key for each of the request's replies, which also covers how it is generated."""
    settings = {name: value for name, value in request._asdict().items() if name not in ("number", "question")}
    key = _hash(question_key(request.question), settings)
    return [f"{key}-{vote}" for vote in range(request.votes)]


def refuse_foreign_output(output: Path) -> None:
    """Refuse to replace a file that is not as `predict` wrote it."""
    if output.is_dir() or (output.exists() and output.stat().st_size and not _writer_of(output)):
        raise UserError(f"--output: {output} is not as `predict` wrote it, and would be replaced. Name a new file.")


class ReplyLog:
    """Replies by their keys, in a folder. `job` is all that decides them beside their keys."""

    def __init__(self, folder: Path, job: Any) -> None:
        self._folder = folder
        self._job = _hash(LOG_FORMAT, job)
        # Each process has a file of its own, so none appends to a line that a killed one left unfinished.
        self._own_file = folder / f"{self._job}-{uuid.uuid4().hex[:8]}.jsonl"

    def read(self) -> dict[str, Reply]:
        """Return the replies so far."""
        replies = {}
        for file in self._folder.glob(f"{self._job}-*.jsonl"):
            for line in file.read_bytes().splitlines():
                with suppress(ValueError):  # A kill may have cut the last line short.
                    record = json.loads(line)
                    replies[record["key"]] = Reply(record["text"], record["cut"])
        return replies

    def add(self, key: str, reply: Reply) -> None:
        append_json_lines(self._own_file, [{"key": key, "text": reply.text, "cut": reply.is_cut}])


class AnswerLog(ReplyLog):
    """The answers for one output file. `job` is all else that decides them: the model, the input and the limits."""

    def __init__(self, output: Path, job: Any, limit: int | None) -> None:
        super().__init__(log_folder_of(output), job)
        self._limit = limit or math.inf
        self._output = output

    def prepare(self) -> None:
        """Refuse an output of another job. If the user has deleted a finished output, forget its answers."""
        writer = _writer_of(self._output)
        if writer and writer.job == self._job and writer.limit > self._limit:
            raise UserError(f"--limit: {self._output} was written for more rows, which it would lose. Name a new file.")
        if writer and writer.job != self._job:
            raise UserError(
                f"--output: {self._output} has the answers of another model, input, prompt or token limit. "
                "Name a new file, or delete that one."
            )
        if not self._output.exists():
            for earlier in _written_outputs(self._output).values():
                for file in self._folder.glob(f"{earlier.job}-*.jsonl"):
                    file.unlink()
            (self._folder / _WRITTEN_FILE).unlink(missing_ok=True)

    def write_output(self, content: bytes) -> None:
        refuse_foreign_output(self._output)  # The user may have saved over it meanwhile.
        written = _written_outputs(self._output) | {
            hashlib.sha256(content).hexdigest(): _Writer(self._job, self._limit)
        }
        with atomic_file(self._output) as file:
            file.write(content)
            write_checked(self._folder / _WRITTEN_FILE, json.dumps(written).encode())


def _written_outputs(output: Path) -> dict[str, _Writer]:
    """Return the writer of each content that we wrote under this name, by its checksum."""
    written = json.loads(read_checked(log_folder_of(output) / _WRITTEN_FILE) or "{}")
    return {checksum: _Writer(*fields) for checksum, fields in written.items()}


def _writer_of(output: Path) -> _Writer | None:
    if not output.is_file():
        return None
    with output.open("rb") as file:
        return _written_outputs(output).get(hashlib.file_digest(file, "sha256").hexdigest())


def _hash(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]
