"""The collectives of `DistributedContext`. The ranks run this file as their program."""

import sys
import threading
from contextlib import ExitStack

import pytest
import torch

from internvl_train.distributed.context import DistributedContext, join_ranks
from internvl_train.errors import UserError


def check_collectives(distributed):
    ranks = list(range(distributed.world_size))
    assert distributed.gather(distributed.rank) == ranks
    assert distributed.on_main(lambda: distributed.rank) == 0
    assert distributed.on_each(lambda rank, world_size: rank) == ranks
    assert distributed.start_all_reduce_max(distributed.rank)() == ranks[-1]

    sums = distributed.sum_by_name(count=1, table=[[distributed.rank], [2]])
    assert sums["count"] == len(ranks)
    assert sums["table"].tolist() == [[sum(ranks)], [2 * len(ranks)]]

    def fail_on_last_rank(rank, world_size):
        if rank == world_size - 1:
            raise UserError("refused")

    with pytest.raises(UserError, match="refused"):
        distributed.on_each(fail_on_last_rank)
    with pytest.raises(UserError, match="refused"):
        distributed.on_main(lambda: fail_on_last_rank(rank=0, world_size=1))


def test_one_rank_needs_no_process_group():
    check_collectives(DistributedContext(torch.device("cpu")))


@pytest.mark.slow
def test_two_ranks_agree():
    from tests.launching import ROOT, free_port, started  # The ranks do without these imports.

    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": 2, "PYTHONPATH": ROOT}
    with ExitStack() as stack:
        jobs = [stack.enter_context(started(sys.executable, __file__, RANK=rank, **variables)) for rank in range(2)]
        assert [job.result().stdout for job in jobs] == ["done\n", ""]


def run_rank():
    with join_ranks() as distributed:
        check_collectives(distributed)
        watcher = threading.Thread(target=distributed.wait_for_goodbye)
        watcher.start()
        distributed.say_goodbye()
        watcher.join()
        distributed.barrier()
        distributed.print_on_main("done")


if __name__ == "__main__":
    run_rank()
