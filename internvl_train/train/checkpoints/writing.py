"""This writes checkpoints. Every rank writes its own file, on another thread, while training goes on."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from internvl_train.data.tables import IntArray
from internvl_train.distributed.context import DistributedContext
from internvl_train.errors import UserError
from internvl_train.io.atomic import atomic_folder, flush_to_disk
from internvl_train.io.progress import print_line
from internvl_train.model.formats.checkpoints import (
    RECORD_FILE,
    Manifest,
    checkpoint_path,
    file_checksum,
    linked_step,
    remove_checkpoint,
    saved_steps,
    shard_file,
    tensor_key,
    write_manifest,
)
from internvl_train.model.formats.trained_weights import StartRecord
from internvl_train.train.checkpoints.best import link_best
from internvl_train.train.engines import Engine
from internvl_train.train.log_files import METRICS
from internvl_train.train.objectives import Objective
from internvl_train.train.run_folder import Run

# A failing rank lets a checkpoint finish for this long. It may be waiting for ranks that will never write theirs.
_SECONDS_TO_FINISH = 60
_READ_AND_WRITE_BITS = 0o666


class _LocalPart(NamedTuple):
    """This is what one rank writes of a checkpoint."""

    # These are flat and on the host, under their keys in the file.
    pieces: dict[str, Tensor]
    # For every trained tensor, this rank's piece has this start and stop in the flattened tensor. It may be empty.
    spans: dict[str, tuple[int, int]]
    # This is the same on every rank.
    objective_state: dict[str, float]


class _WrittenFile(NamedTuple):
    """This is what the manifest needs to know of one rank's file."""

    checksum: str
    spans: IntArray  # [tensors, 2]


class CheckpointWriter:
    """This writes one checkpoint at a time, and removes old ones. All ranks make the same calls of `start`."""

    def __init__(
        self,
        run: Run,
        record: StartRecord,
        objective: Objective,
        engine: Engine,
        is_offloaded: bool,
        distributed: DistributedContext,
    ) -> None:
        self._run = run
        self._record = record
        # Once training runs, only the writing thread touches this.
        self._best_step = linked_step(run.folder)
        self._objective = objective
        self._engine = engine
        # An offloaded state fills the host's memory already.
        self.has_room_for_a_copy = not is_offloaded
        self._distributed = distributed.in_background()
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._latest: Future[None] | None = None

    def start(self, step: int, num_updates: int, copy: bool) -> None:
        """Start to write a checkpoint. With `copy`, the weights may change meanwhile, at the cost of host memory."""
        self._latest = self._thread.submit(self._write, step, num_updates, self._local_part(copy))

    def mark_best(self, step: int) -> None:
        """Make this step's checkpoint the best one, as soon as it is written."""
        previous = self._latest

        def link() -> None:
            if previous:
                previous.result()
            self._best_step = step
            if self._distributed.is_main:
                link_best(self._run.folder, step)
                self._remove_old_checkpoints()

        self._latest = self._thread.submit(link)

    def raise_if_failed(self) -> None:
        """Raise the error of a checkpoint that has failed, without waiting for one that is under way."""
        if self._latest and self._latest.done():
            self.finish()

    def finish(self) -> None:
        """Wait for the latest checkpoint, and raise its error if it fails."""
        if self._latest:
            self._latest.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._latest and error_type is not KeyboardInterrupt:
            wait([self._latest], timeout=_SECONDS_TO_FINISH)
        self._thread.shutdown(wait=self._latest is None or self._latest.done())

    def _local_part(self, copy: bool) -> _LocalPart:
        """Return what this rank writes. Replicas hold the same shards, so each takes an equal slice of every shard."""
        replica_rank = self._engine.replica_rank
        num_replicas = self._engine.num_replicas
        part = _LocalPart(pieces={}, spans={}, objective_state=self._objective.running_state)
        for name, shard in self._engine.shards().items():
            low = shard.size * replica_rank // num_replicas
            high = shard.size * (replica_rank + 1) // num_replicas
            part.spans[name] = (shard.start + low, shard.start + high)
            if low < high:
                for kind, flat in shard.state.items():
                    part.pieces[tensor_key(kind, name)] = flat[low:high].to("cpu", copy=copy)
        return part

    def _write(self, step: int, num_updates: int, part: _LocalPart) -> None:
        """Let rank 0 open a draft folder, every rank write its file there, and rank 0 make it the checkpoint."""
        path = checkpoint_path(self._run.folder, step)
        with ExitStack() as open_draft:  # It stays empty on every rank but 0.

            def start_draft() -> Path:
                with _explaining_write_errors(path):
                    return open_draft.enter_context(atomic_folder(path))

            def write_file(rank: int, _world_size: int) -> _WrittenFile:
                with _explaining_write_errors(path):
                    _check_finite(part, path)
                    return _write_shard_file(part, draft / shard_file(rank))

            def commit() -> None:
                with _explaining_write_errors(path):
                    write_manifest(draft, self._manifest(step, num_updates, part, files))
                    (draft / RECORD_FILE).write_text(self._record.model_dump_json(indent=2))
                    # After a power cut, the metrics must reach as far as the checkpoint.
                    flush_to_disk(self._run.folder / METRICS)
                    open_draft.close()  # This gives the draft its final name.
                    self._remove_old_checkpoints()

            draft = self._distributed.on_main(start_draft)
            files = self._distributed.on_each(write_file)
            self._distributed.on_main(commit)

    def _manifest(self, step: int, num_updates: int, part: _LocalPart, files: list[_WrittenFile]) -> Manifest:
        spans = np.stack([file.spans for file in files], axis=1)  # [tensors, ranks, 2]
        tensors = {}
        for name, span_of_each_rank in zip(part.spans, spans.tolist(), strict=True):
            shape = self._objective.model.weights.shapes[name]
            pieces = [[rank, start, stop] for rank, (start, stop) in enumerate(span_of_each_rank) if start < stop]
            # The pieces must cover the tensor exactly once. An engine that lays out its shards otherwise than we
            # think must not get as far as a checkpoint.
            starts = sorted(start for _, start, _ in pieces)
            stops = sorted(stop for _, _, stop in pieces)
            assert [*starts, math.prod(shape)] == [0, *stops], name
            tensors[name] = {"shape": list(shape), "pieces": pieces}
        checksums = {shard_file(rank): file.checksum for rank, file in enumerate(files)}
        return Manifest(
            step=step,
            updates=num_updates,
            identity=self._run.identity,
            files=checksums,
            tensors=tensors,
            objective_state=part.objective_state,
        )

    def _remove_old_checkpoints(self) -> None:
        keep = self._run.config.train.keep_checkpoints
        for step in saved_steps(self._run.folder)[:-keep]:
            if step == self._best_step:
                continue
            if foreign_file := remove_checkpoint(self._run.folder, step):
                print_line(f"The checkpoint of step {step:,} stays, as {foreign_file} is not from this run.")


def _write_shard_file(part: _LocalPart, file: Path) -> _WrittenFile:
    save_file(part.pieces, file)
    part.pieces.clear()  # This frees the host's memory as early as can be.
    # safetensors ignores the umask, and would shut colleagues out.
    file.chmod(file.parent.stat().st_mode & _READ_AND_WRITE_BITS)
    flush_to_disk(file)
    return _WrittenFile(file_checksum(file), np.array(list(part.spans.values())))


def _check_finite(part: _LocalPart, path: Path) -> None:
    for key, piece in part.pieces.items():
        # Unlike `isfinite`, the extremes need no mask as large as the tensor.
        # torch would give this thread a pool of its own, which slows every later step on a CPU.
        values = piece.detach().numpy()
        if not (math.isfinite(values.min()) and math.isfinite(values.max())):
            raise UserError(
                f"{path}: not written, as {key} is not finite. Branch from an earlier checkpoint with a lower "
                "train.learning_rate."
            )


@contextmanager
def _explaining_write_errors(path: Path) -> Iterator[None]:
    """Make any error a `UserError`, which reaches all ranks. Another would leave them waiting for this one."""
    try:
        yield
    except UserError:
        raise
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{path}: could not be written ({getattr(error, 'strerror', None) or error}). No earlier one is "
            "touched. Make room for one more than train.keep_checkpoints, and run the same command again."
        ) from None
    except Exception as error:
        raise UserError(f"{path}: could not be written ({error!r}). No earlier one is touched.") from error
