"""Tests that the loader's worker processes end when they should."""

import multiprocessing

import pytest

from internvl_train.data.loader.reader import PackReader
from internvl_train.data.loader.workers import PackWorkers
from internvl_train.errors import UserError
from tests.builders import row, write_source
from tests.data.preparing import orders_of, prepare


class FailingReader(PackReader):
    """Raises `error_type` for every pack."""

    def __getitem__(self, step_and_slot):
        raise self.error_type("planted")


@pytest.mark.parametrize("error_type", [UserError, ZeroDivisionError])
def test_workers_end_with_an_error_even_while_its_traceback_is_kept(tmp_path, error_type):
    _, reader = prepare(tmp_path, write_source(tmp_path / "rows.jsonl", [row("?", "x")]), "data.workers=1")
    failing_reader = FailingReader(**vars(reader))
    failing_reader.error_type = error_type
    other_children = set(multiprocessing.active_children())
    packs = PackWorkers(failing_reader, orders_of(failing_reader, [1]), pin_memory=False)
    (worker,) = set(multiprocessing.active_children()) - other_children
    try:
        with pytest.raises(error_type, match="planted") as kept_error:
            next(packs)
        assert kept_error.tb is not None
        assert not worker.is_alive()
    finally:
        worker.kill()  # A worker that is left would keep pytest from exiting.
