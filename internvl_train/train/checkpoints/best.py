"""This picks the best checkpoint by `train.best_by`, and says when to stop early.

It stores no scores. They are in metrics.jsonl, which a resume rewinds together with the weights.
"""

import json
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from internvl_train.config import Config
from internvl_train.io.atomic import atomic_file, draft_folder
from internvl_train.io.progress import print_line
from internvl_train.model.formats.checkpoints import BEST, MANIFEST, checkpoint_path, linked_step, saved_steps
from internvl_train.train.log_files import METRICS, read_step_lines

# This says which validation data the run has, and from which step on.
_COMPARED_FILE = "plan/compared.json"


@dataclass
class BestCheckpoint:
    """Every rank has one, and gives it the same figures."""

    # This is the figure's key in metrics.jsonl.
    key: str
    lower_is_better: bool
    patience: int | None
    step: int | None = None
    value: float | None = None
    validations_since: int = 0

    @classmethod
    def so_far(cls, config: Config, lower_is_better: bool, data_fingerprint: str, steps_done: int) -> Self:
        """Return the best of the checkpoints that the run has. Only rank 0 calls this."""
        assert config.train.best_by
        best = cls(config.train.best_by, lower_is_better, config.train.early_stopping)
        first_step = _first_comparable_step(config.output_dir, data_fingerprint, steps_done)
        saved = set(saved_steps(config.output_dir))
        for line in read_step_lines(config.output_dir / METRICS, with_key=best.key):
            if line["step"] >= first_step:
                best.add(line["step"], line[best.key], has_weights=line["step"] in saved)
        return best

    def add(self, step: int, value: float | None, has_weights: bool) -> bool:
        """Count a validation, and return whether it is the new best. A tie goes to the earlier step."""
        is_best = has_weights and value is not None and self._beats_the_best(value)
        if is_best:
            self.step = step
            self.value = value
        self.validations_since = 0 if is_best else self.validations_since + 1
        return is_best

    def _beats_the_best(self, value: float) -> bool:
        if self.value is None:
            return True
        return value < self.value if self.lower_is_better else value > self.value

    @property
    def has_run_out_of_patience(self) -> bool:
        return self.patience is not None and self.step is not None and self.validations_since >= self.patience


def _first_comparable_step(folder: Path, data_fingerprint: str, steps_done: int) -> int:
    """Return the first step that was validated on today's data. Figures on other data cannot be compared."""
    file = folder / _COMPARED_FILE
    first_step = 0
    if file.exists():
        stored = json.loads(file.read_bytes())
        first_step = min(stored["first_step"], steps_done + 1)
        if stored["data"] != data_fingerprint:
            print_line(
                "  The samples that train.best_by is measured on have changed, so the next validation starts anew."
            )
            first_step = steps_done + 1
    with atomic_file(file) as output:
        output.write(json.dumps({"data": data_fingerprint, "first_step": first_step}).encode())
    return first_step


def link_best(folder: Path, step: int) -> None:
    """Make `best` lead to this step's checkpoint. Where that cannot be done, say which checkpoint it is."""
    link = folder / BEST
    is_ours = linked_step(folder) is not None
    checkpoint = checkpoint_path(folder, step)
    if not link.is_symlink() and (link / MANIFEST).is_file():  # The run was copied by a program that follows links.
        aside = link.rename(link.with_name(f"earlier-best-{uuid.uuid4().hex[:4]}"))
        print_line(f"{link} was a copy of a checkpoint, and not a link. It is now {aside.name}.")
    if not is_ours and (link.exists() or link.is_symlink()):
        print_line(f"{link} is not this run's link, and stays as it is. The best checkpoint is {checkpoint}")
        return
    try:
        with draft_folder(link) as draft:
            (draft / BEST).symlink_to(checkpoint.relative_to(folder), target_is_directory=True)
            (draft / BEST).replace(link)
    except OSError as error:  # Some file systems have no links, which is no reason to end a run.
        print_line(f"{link} cannot be made ({error.strerror}). The best checkpoint is {checkpoint}")
