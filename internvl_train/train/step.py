"""One step: this rank's packs, and the sums over all ranks."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from internvl_train.data.cost import Cost
from internvl_train.data.loader import Pack
from internvl_train.data.skipped import Skipped
from internvl_train.data.tables import Table
from internvl_train.data.weights import sample_weights, total_weight
from internvl_train.train.engines import Engine
from internvl_train.train.feed import Feed
from internvl_train.train.world import World


@dataclass(frozen=True)
class Tally:
    # Over all ranks: the weighted loss sum and the weight of each source, and the counts.
    losses: NDArray[np.float64]
    weights: NDArray[np.float64]
    samples: int
    tokens: int
    tiles: int
    skipped: list[Skipped]
    flops: float
    # Of the rank that waited longest for its packs.
    seconds_waited: float
    # This rank's samples, and the mean loss of each one's tokens.
    own_entries: Table
    own_losses: NDArray[np.float64]

    @property
    def loss(self) -> float:
        """Zero if nothing loaded."""
        return float(self.losses.sum() / (self.weights.sum() or 1))

    def loss_by_source(self, names: list[str]) -> dict[str, float]:
        sums = zip(names, self.losses.tolist(), self.weights.tolist(), strict=True)
        return {name: loss / weight for name, loss, weight in sums if weight}


def tally(results: Iterable[tuple[Pack, Tensor]], feed: Feed, cost: Cost, world: World) -> Tally:
    """Takes each pack with its targets' losses, which stay on the device until the last pack has run."""
    sources, average = len(feed.reader.plan.sources), feed.reader.config.train.loss_average
    packs, pack_terms, not_run = [], [], 0
    for pack, own_terms in results:
        not_run += len(pack.tensors["input_ids"]) - len(pack.tensors.get("run_positions", pack.tensors["input_ids"]))
        packs.append(pack._replace(tensors={}))  # Its pixels are not kept for the whole step.
        pack_terms.append(own_terms)
    entries, skipped = (
        np.concatenate([pack.entries for pack in packs]),
        [skip for pack in packs for skip in pack.skipped],
    )
    terms = torch.cat(pack_terms).cpu().numpy()
    losses = np.bincount(np.arange(len(entries)).repeat(entries["supervised"]), terms, len(entries))
    weights = sample_weights(entries, average)

    counts = np.sum([(pack.samples, pack.tokens, pack.tiles, len(pack.skipped)) for pack in packs], axis=0)
    waited = feed.seconds_waited * (np.arange(world.size) == world.rank)  # So that one sum serves for all.
    by_source = [np.bincount(entries["source"], values, sources) for values in (losses, weights)]
    own = np.concatenate([*by_source, waited, [*counts, cost.of(entries).sum() - cost.per_token * not_run]])
    sums = world.sum(torch.tensor(own, dtype=torch.float64, device=world.device)).cpu().numpy()
    all_losses, all_weights, waited, totals = np.split(sums, np.cumsum([sources, sources, world.size]))
    samples, tokens, tiles, failures, flops = map(int, totals)
    if failures:
        skipped = [skip for of_rank in world.gather(skipped) for skip in of_rank]
    return Tally(
        all_losses, all_weights, samples, tokens, tiles, skipped, flops, float(waited.max()), entries, losses / weights
    )


def take_step(engine: Engine, feed: Feed, step: int, cost: Cost, world: World) -> tuple[Tally, float]:
    """Runs the step's packs under its one denominator, and updates the weights. Also returns the gradient's norm."""
    plan, average = feed.reader.plan, feed.reader.config.train.loss_average
    planned_weight = total_weight(plan.step_entries(step), average)

    def run(pack: Pack, last: bool) -> tuple[Pack, Tensor]:
        torch.manual_seed(pack.seed)
        return pack, engine.backward(pack, scale=1 / planned_weight, last=last)

    sums = tally((run(pack, last) for pack, last in feed.packs_of(step)), feed, cost, world)
    # Samples that failed to load were in the planned denominator, and must leave it.
    rescale = planned_weight / float(sums.weights.sum()) if sums.skipped and sums.samples else 1
    return sums, engine.step(rescale)
