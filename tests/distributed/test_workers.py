import os
import sys

import pytest

from internvl_train.distributed.workers import map_in_processes, map_in_threads
from internvl_train.errors import UserError
from tests.launching import ROOT, started

UNGUARDED_SCRIPT = """
from internvl_train.distributed.workers import map_in_processes

print("started")
print(list(map_in_processes(abs, [-1, -2, -3], workers=2)))
"""


def test_results_come_in_order():
    items = range(-30, 0)
    expected = [abs(item) for item in items]
    assert map_in_threads(abs, items) == expected
    assert list(map_in_processes(abs, items, workers=2)) == expected


def test_one_worker_runs_in_this_process():
    assert list(map_in_processes(lambda _: os.getpid(), [1, 2], workers=1)) == [os.getpid()] * 2


def test_a_workers_exception_reaches_the_caller():
    with pytest.raises(ValueError, match="two"):
        list(map_in_processes(int, ["1", "two"], workers=2))


def test_a_dead_worker_is_a_user_error():
    with pytest.raises(UserError, match="A worker process died"):
        list(map_in_processes(os._exit, [1, 1], workers=2))


def test_a_script_without_a_main_guard_runs_once(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(UNGUARDED_SCRIPT)
    with started(sys.executable, script, PYTHONPATH=ROOT) as job:
        assert job.result().stdout.splitlines() == ["started", "[1, 2, 3]"]
