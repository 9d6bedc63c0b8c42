"""Writes checkpoints: every rank its own file, while training goes on."""

import math
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from internvl_train.data.tables import IntArray
from internvl_train.distributed.context import DistributedContext
from internvl_train.errors import UserError
from internvl_train.io.atomic import atomic_folder, flush_to_disk, remove_folder
from internvl_train.model.weight_map import Shapes
from internvl_train.train.checkpoints.stored import (
    Manifest,
    checkpoint_path,
    file_checksum,
    saved_steps,
    shard_file,
    write_manifest,
)
from internvl_train.train.engines import Engine
from internvl_train.train.logs import METRICS
from internvl_train.train.run_folder import Run

# How long a failing rank lets a checkpoint finish. It may be waiting for ranks that will never write theirs.
_SECONDS_TO_FINISH = 60


class CheckpointWriter:
    """All ranks make the same calls of `save`. Only one checkpoint is under way at a time."""

    def __init__(
        self, run: Run, shapes: Shapes, engine: Engine, offloaded: bool, distributed: DistributedContext
    ) -> None:
        self._run_folder, self._identity, self._keep = run.folder, run.identity, run.config.train.keep_checkpoints
        self._shapes, self._engine, self._offloaded, self._distributed = (
            shapes,
            engine,
            offloaded,
            distributed.in_background(),
        )
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def save(self, step: int, updates: int, in_background: bool) -> None:
        """In the background, it holds a copy of this rank's part in host memory until that is written."""
        self.finish()
        in_background &= not self._offloaded  # The state fills the host's memory already.
        number, replicas = self._engine.replica
        pieces, spans = {}, {}
        for name, shard in self._engine.shards().items():
            size = len(shard.state["weights"])
            low, high = size * number // replicas, size * (number + 1) // replicas
            spans[name] = (shard.start + low, shard.start + high)
            for kind, value in shard.state.items() if low < high else ():
                pieces[f"{kind}/{name}"] = value[low:high].to("cpu", copy=in_background)
        self._pending = self._thread.submit(self._write, step, updates, pieces, spans)
        if not in_background:
            self.finish()

    def check(self) -> None:
        """Raises the failure of a checkpoint that has ended."""
        if self._pending and self._pending.done():
            self.finish()

    def finish(self) -> None:
        if self._pending:
            self._pending.result()
            self._pending = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if self._pending and failure is not KeyboardInterrupt:
            wait([self._pending], timeout=_SECONDS_TO_FINISH)
        self._thread.shutdown(wait=False)

    def _write(self, step: int, updates: int, pieces: dict[str, Tensor], spans: dict[str, tuple[int, int]]) -> None:
        distributed, path = self._distributed, checkpoint_path(self._run_folder, step)
        with ExitStack() as on_main_only:

            def start() -> Path:
                with _explaining(path):
                    return on_main_only.enter_context(atomic_folder(path))

            def write_own(rank: int, _: int) -> tuple[str, IntArray]:
                if bad := next((key for key, piece in pieces.items() if not _is_finite(piece)), None):
                    raise UserError(
                        f"{path}: not written, as {bad} is not finite. Branch from an earlier checkpoint with a lower "
                        "train.learning_rate."
                    )
                with _explaining(path):
                    file = draft / shard_file(rank)
                    save_file(pieces, file)
                    pieces.clear()
                    file.chmod(draft.stat().st_mode & 0o666)  # safetensors ignores the umask, and shuts colleagues out.
                    flush_to_disk(file)
                    return file_checksum(file), np.array(list(spans.values()))

            def commit() -> None:
                with _explaining(path):
                    write_manifest(draft, self._manifest(step, updates, list(spans), written))
                    # After a power cut, the metrics must reach as far as the checkpoint.
                    flush_to_disk(self._run_folder / METRICS)
                    on_main_only.close()
                    for old in saved_steps(self._run_folder)[: -self._keep]:
                        remove_folder(checkpoint_path(self._run_folder, old))

            draft = distributed.on_main(start)
            written = distributed.on_each(write_own)
            distributed.on_main(commit)

    def _manifest(self, step: int, updates: int, names: list[str], written: list[tuple[str, IntArray]]) -> Manifest:
        tensors = {}
        for name, spans in zip(names, np.stack([spans for _, spans in written], axis=1).tolist(), strict=True):
            pieces = [[rank, start, stop] for rank, (start, stop) in enumerate(spans) if start < stop]
            # An engine that lays out its shards otherwise than we think must not get as far as a checkpoint.
            starts, stops = sorted(piece[1] for piece in pieces), sorted(piece[2] for piece in pieces)
            assert [*starts, math.prod(self._shapes[name])] == [0, *stops], name
            tensors[name] = {"shape": list(self._shapes[name]), "pieces": pieces}
        files = {shard_file(rank): checksum for rank, (checksum, _) in enumerate(written)}
        return Manifest(step, updates, self._identity, files, tensors)


def _is_finite(tensor: Tensor) -> bool:
    """Without a mask as large as the tensor."""
    return all(math.isfinite(extreme) for extreme in tensor.aminmax())


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"{path}: could not be written ({getattr(error, 'strerror', None) or error}). No earlier one is "
            "touched. Make room for one more than train.keep_checkpoints, and run the same command again."
        ) from None
