"""Imports the trainer once, and then forks the ranks of one job after another. `launching.launch_runs` uses it.

A real launch spends ten seconds on imports. Tests of the launchers themselves, and of signals, still use real ones.
Each line of input is a job. The answer is a line with its exit status.
"""

import gc
import json
import os
import runpy
import signal
import sys
from importlib import import_module
from pathlib import Path

from tests.launching import HAS_DEEPSPEED, TIMEOUT_SECONDS

PRELOADED = ["tests.faulty", "internvl_train.train.engines.fsdp", "torch._inductor.compile_fx", "peft"]


def become_rank(job, rank):
    for stream, name in ((sys.stdout, "stdout"), (sys.stderr, "stderr")):
        os.dup2(os.open(Path(job["folder"], name), os.O_WRONLY | os.O_APPEND), stream.fileno())
    ranks = str(job["ranks"])
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=job["port"])
    signal.alarm(TIMEOUT_SECONDS)
    sys.argv = ["faulty", job["orders"]]
    runpy.run_path(sys.modules["tests.faulty"].__file__, run_name="__main__")
    sys.exit(0)


def wait_for(ranks):
    """Return the first failure's status, or 0. As a launcher does, end the other ranks when one fails."""
    failure = 0
    while ranks:
        ended, status = os.wait()
        ranks.remove(ended)
        if status and not failure:
            failure = os.waitstatus_to_exitcode(status)
            for other in ranks:
                os.kill(other, signal.SIGKILL)
    return failure


def serve():
    # Libraries print while they are imported, so the answers get standard output to themselves.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    for module in PRELOADED:
        import_module(module)
    if HAS_DEEPSPEED:
        import_module("internvl_train.train.engines.zero")
        import_module("deepspeed.comm.torch").build_shm_op()  # Its first call probes the machine for seconds.
    gc.freeze()
    sys.stdout.flush()
    for job in map(json.loads, sys.stdin):
        ranks = []
        for rank in range(job["ranks"]):
            process = os.fork()
            if process == 0:
                answers.close()
                become_rank(job, rank)
            ranks.append(process)
        print(wait_for(ranks), file=answers, flush=True)


if __name__ == "__main__":
    serve()
