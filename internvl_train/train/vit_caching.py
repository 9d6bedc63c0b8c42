"""This decides whether a stage keeps its frozen ViT's outputs for later epochs, and holds the folder for them."""

import math
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from internvl_train.config import Config
from internvl_train.config.recipe import TrainedParts
from internvl_train.data.index.entry_table import EntryTable
from internvl_train.data.loader.tile_store import TileStore
from internvl_train.data.plan.plan import Plan
from internvl_train.distributed.context import DistributedContext
from internvl_train.io.atomic import draft_folder
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.estimates.flops import vision_flops
from internvl_train.model.vit_cache import VitCache
from internvl_train.train.engines import EngineLayout
from internvl_train.train.planning import flop_cost_of

_GIB = 2**30
# A source's tiles are stored if the run sees each of its samples this often.
_MIN_PASSES = 1.5
# The ViT must take this share of a step, and a tile this many FLOPs, or reading its output would gain too little.
_MIN_SHARE_OF_FLOPS = 0.2
_MIN_FLOPS_PER_TILE = 2e10
# The rest of the disk is left for checkpoints.
_MAX_SHARE_OF_FREE_SPACE = 0.25


@contextmanager
def caching_vit_outputs(
    config: Config,
    blueprint: Blueprint,
    plan: Plan,
    sources: list[EntryTable],
    layout: EngineLayout,
    distributed: DistributedContext,
) -> Iterator[VitCache | None]:
    """Yield this rank's cache, or None where it would not pay. Its files are removed at the end."""
    repeated_sources = _sources_worth_storing(config, blueprint, plan, sources)
    if not (repeated_sources and blueprint.family.has_separate_tiles):
        yield None
        return
    includes_projector = not TrainedParts.of(config).touches("projector")
    sizes = blueprint.sizes
    shape = (
        (sizes.tile.tokens, sizes.llm.width)
        if includes_projector
        else (sizes.vit_shape.positions_per_tile, sizes.vision.width)
    )
    bytes_per_tile = math.prod(shape) * layout.dtype.itemsize
    with ExitStack() as cleanup:
        folder = distributed.on_main(lambda: cleanup.enter_context(draft_folder(config.output_dir / "vit-cache")))
        free_bytes = distributed.on_main(lambda: shutil.disk_usage(folder).free)
        max_bytes = min(config.engine.vit_cache_gib * _GIB, _MAX_SHARE_OF_FREE_SPACE * free_bytes)
        max_tiles = int(max_bytes / bytes_per_tile)
        cache = VitCache(
            store=TileStore(folder, bytes_per_tile, repeated_sources),
            includes_projector=includes_projector,
            shape=shape,
            dtype=layout.dtype,
            room=max_tiles // distributed.world_size,
            in_lockstep=layout.shards_weights,
        )
        yield cleanup.enter_context(closing(cache))


def describe_cache(cache: VitCache, world_size: int) -> str:
    tiles = cache.room * world_size
    return (
        f"The frozen ViT's outputs are kept for later epochs: of at most {tiles:,} tiles, in "
        f"{tiles * cache.store.bytes_per_tile / _GIB:,.1f} GiB of disk (engine.vit_cache_gib)."
    )


def _sources_worth_storing(
    config: Config, blueprint: Blueprint, plan: Plan, sources: list[EntryTable]
) -> frozenset[int]:
    """Return the plan's numbers of the sources whose tiles come again as they are, if those are much of the work."""
    flops_per_tile = vision_flops(blueprint.sizes)
    if (
        TrainedParts.of(config).touches("vision")
        or not config.engine.vit_cache_gib
        or config.engine.sequence_parallel > 1
        or flops_per_tile < _MIN_FLOPS_PER_TILE
    ):
        return frozenset()
    totals = plan.totals
    numbers = set()
    for source in sources:
        number = plan.sources.index(source.name)
        # A pair is also seen once by the reference.
        repeats = config.train.learns_from_pairs or totals["samples"][number] >= _MIN_PASSES * source.counts["entries"]
        if repeats and not source.index.source.data_augment:
            numbers.add(number)
    cost = flop_cost_of(config, blueprint)
    all_flops = cost.per_tile * sum(totals["tiles"]) + cost.per_token * sum(totals["tokens"])
    repeated_flops = flops_per_tile * sum(totals["tiles"][number] for number in numbers)
    return frozenset(numbers if repeated_flops >= _MIN_SHARE_OF_FLOPS * all_flops else ())
