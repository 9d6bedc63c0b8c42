"""This gets an engine ready for the first step: it loads the weights, tries the heaviest pack, and resumes."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from internvl_train.config.recipe import Optimization
from internvl_train.data.loader.pack import Pack
from internvl_train.data.loader.pack_shares import share_of
from internvl_train.data.loader.random_packs import random_pack
from internvl_train.data.loader.reader import PackReader
from internvl_train.data.plan.plan import PackSize
from internvl_train.data.tables import Table
from internvl_train.distributed.context import DistributedContext
from internvl_train.errors import Stopped
from internvl_train.train.checkpoints.reading import Checkpoint, load_checkpoint
from internvl_train.train.engines import Engine, build_engine
from internvl_train.train.guards.memory_trial import trial_passes, try_passes
from internvl_train.train.guards.out_of_memory import explaining_out_of_memory
from internvl_train.train.guards.stalls import StallWatch
from internvl_train.train.memory_plan import MemoryPlan
from internvl_train.train.objectives import Objective
from internvl_train.train.run_folder import Run
from internvl_train.wording import counted


@contextmanager
def running_engine(
    run: Run,
    objective: Objective,
    memory_plan: MemoryPlan,
    reader: PackReader,
    checkpoint: Checkpoint | None,
    distributed: DistributedContext,
    stalls: StallWatch,
) -> Iterator[Engine]:
    """Yield an engine that holds the starting weights, or the checkpoint's state if there is one. Then close it."""
    config = run.config
    layout = memory_plan.layout
    has_checkpoint = checkpoint is not None

    stalls.begin("reading the weights.", may_be_slow=True)
    with explaining_out_of_memory("while loading the model", config, layout, has_checkpoint):
        weight_decay = Optimization.of(config.train).weight_decay
        engine = build_engine(layout, objective, distributed, weight_decay, config.train.max_grad_norm)
    with _closing_if_safe(engine, distributed):
        distributed.barrier()  # Some nodes read more slowly than others, which is no stall.

        # The trial comes before the checkpoint, as it changes nothing only while Adam's moments are zero.
        entries = reader.plan.entries_of_pack(run.heaviest_pack)
        size = f"{counted(entries['tokens'].sum(), 'token')} and {counted(entries['tiles'].sum(), reader.tile.noun)}"
        distributed.print_on_main(f"  Trying the heaviest pack: {size}.")
        stalls.begin("trying the heaviest pack.")
        with explaining_out_of_memory(f"on the heaviest pack, of {size}", config, layout, has_checkpoint):
            _try_pack(engine, entries, memory_plan, reader, distributed)

        stalls.begin("reading the checkpoint.", may_be_slow=True)
        if checkpoint:
            load_checkpoint(checkpoint, objective.model.weights.shapes, engine)
            objective.restore(checkpoint.manifest.objective_state)
        distributed.barrier()
        yield engine


@contextmanager
def _closing_if_safe(engine: Engine, distributed: DistributedContext) -> Iterator[None]:
    """Close the engine at the end, except after a failure among several ranks: it might wait for the others."""
    try:
        yield
    except BaseException as error:
        if distributed.world_size == 1 or isinstance(error, Stopped):
            with suppress(Exception):  # An engine that failed halfway may not close, and the first error is the cause.
                engine.close()
        raise
    engine.close()


def _try_pack(
    engine: Engine, entries: Table, memory_plan: MemoryPlan, reader: PackReader, distributed: DistributedContext
) -> None:
    """Take a step that changes nothing, on random samples with the sizes of these entries."""

    group = distributed.sequence_group(reader.config.engine.sequence_parallel)

    def random_pass(sample_sizes: list[PackSize]) -> Pack:
        pack = random_pack(sample_sizes, pack_format=reader.pack_format, vocabulary=memory_plan.sizes.vocabulary)
        return share_of(pack, group).to(distributed.device)

    passes = [random_pass(sample_sizes) for sample_sizes in trial_passes(entries, memory_plan)]
    accumulates = reader.plan.packs_per_step > reader.packs_at_once or len(passes) > 1
    # DDP's gradient sums exist from the start. The other engines need an earlier pass to allocate theirs.
    blank_pack = random_pass([]) if accumulates and memory_plan.layout.backend != "ddp" else None
    try_passes(engine, passes, blank_pack)
