"""This knows which step the weights are of, and saves them: for the loop, or for any thread when the job has failed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:  # These import the guards, which import this.
    from internvl_train.train.checkpoints.writing import CheckpointWriter
    from internvl_train.train.starting_point import StartingPoint

# When one rank fails, the others may still be in the update that it has finished.
SECONDS_FOR_AN_UPDATE = 30


class TrainingState:
    """The master weights and Adam's moments change only in an update, so a failure anywhere else leaves them sound."""

    def __init__(self, start: StartingPoint, checkpoints: CheckpointWriter, device: torch.device) -> None:
        # A step that is skipped, such as for a gradient that is not finite, is no update.
        self.last_updated_step = start.step
        self.num_updates = start.num_updates
        # This is the last step whose checkpoint is in this run's folder, or is being written.
        self.last_saved_step = start.saved_step
        self.checkpoints = checkpoints
        self._device = device
        self._is_sound = True
        self._lock = threading.Condition()
        self._update_has_run = torch.cuda.Event() if device.type == "cuda" else None

    @contextmanager
    def holding_off_saves(self) -> Iterator[None]:
        """Wrap an update and its line of metrics, so that no other thread saves between or within them."""
        with self._lock:
            try:
                yield
            finally:
                self._lock.notify_all()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Wrap the update itself. If that fails, some weights have changed and others not, so none are saved."""
        self._is_sound = False
        yield
        if self._update_has_run:
            self._update_has_run.record()
        self._is_sound = True

    def count_update(self, step: int) -> None:
        self.last_updated_step = step
        self.num_updates += 1

    def distrust(self) -> None:
        """Keep the weights from being saved when the run now ends. A checkpoint that is under way still finishes."""
        self._is_sound = False
        self.checkpoints.finish()

    def save(self, in_background: bool) -> None:
        """Save the last update, unless it is saved. In the foreground, also wait for a checkpoint that is under way."""
        in_background = in_background and self.checkpoints.has_room_for_a_copy
        self.checkpoints.finish()
        with self._lock:
            self._start_saving(copy=in_background)
        if not in_background:
            self.checkpoints.finish()

    def _start_saving(self, copy: bool) -> None:
        if self.last_saved_step < self.last_updated_step:
            self.checkpoints.start(self.last_updated_step, self.num_updates, copy)
            self.last_saved_step = self.last_updated_step

    def sound_step(self) -> int | None:
        """Return the step that the weights are of, or None if they are not to be saved."""
        with self._trying_to_lock() as is_locked:
            return self.last_updated_step if is_locked and self._is_sound else None

    def rescue(self, step: int, all_agree: Callable[[bool], bool]) -> bool:
        """Save this step if every rank has it, and return whether they do. `all_agree` takes this rank's answer.

        The main thread may be stuck in one of the engine's collectives, none of which a checkpoint needs.
        """
        with self._trying_to_lock() as is_locked:
            if is_locked:
                self._lock.wait_for(lambda: self.last_updated_step >= step or not self._is_sound, SECONDS_FOR_AN_UPDATE)
            if not all_agree(is_locked and self._is_sound and self.last_updated_step == step):
                return False
            with self._beside_stuck_kernels():
                self._start_saving(copy=False)
            self.checkpoints.finish()
            return True

    @contextmanager
    def _trying_to_lock(self) -> Iterator[bool]:
        is_locked = self._lock.acquire(timeout=SECONDS_FOR_AN_UPDATE)
        try:
            yield is_locked
        finally:
            if is_locked:
                self._lock.release()

    @contextmanager
    def _beside_stuck_kernels(self) -> Iterator[None]:
        """Copy on another stream, since the GPU's own may be waiting in a collective that will never end."""
        if self._update_has_run is None:
            yield
            return
        stream = torch.cuda.Stream(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(stream):
            stream.wait_event(self._update_has_run)
            yield
