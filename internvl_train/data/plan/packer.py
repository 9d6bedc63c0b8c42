"""The buffered packer: best fit under limits on tokens, tiles and compute."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from itertools import chain, count
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from internvl_train.data.tables import IntArray, Table, segment_sums

# More open packs hardly fill them better, and move samples further from their place in the shuffle.
OPEN_PACKS = 20
# A pack that nothing fits into would otherwise hold its samples back for thousands of packs.
MAX_AGE_IN_PACKS = 100
# The budget lies this far under the cost of a full pack, so that nearly every pack can reach it.
_SLACK = 1.02
# Packings are compared on their first packs, as steps of this many ranks. Fewer packs than ranks say too little.
_RANKS, _COMPARED_PACKS = 64, 1024
# Filling in proportion takes four times as long as best fit, so it is tried only below this busy share.
_BUSY_ENOUGH = 0.985
# It chooses among the samples of so many packs, within these bounds.
_WINDOW_IN_PACKS, _WINDOW_BOUNDS = 24, (256, 4096)
# How much a pack's proportions count against a sample's place in the window. At 8, some samples wait too long.
_WEIGHT_OF_PROPORTION = 2


class _OpenPack(NamedTuple):
    """Sorts by free budget, for the binary search."""

    free_budget: float
    free_tokens: int
    free_tiles: int
    # How many packs were opened before it.
    number: int
    samples: list[int]


class _Limit(NamedTuple):
    # Of each sample.
    sizes: Table
    most: float


# Takes the budget, the tokens and the tiles, and yields packs.
_Method = Callable[[_Limit, _Limit, _Limit], Iterator[list[int]]]


class _Attempt(NamedTuple):
    method: _Method
    budget: _Limit
    busy_share: float
    merit: float


def plan_packs(
    tokens: ArrayLike, tiles: ArrayLike, *, max_tokens: int, max_tiles: int, cost: ArrayLike | None = None
) -> Iterator[list[int]]:
    """Yields each pack's sample numbers, in training order. Every sample is in exactly one pack.

    With each sample's `cost`, in any unit, the packs also cost about the same.
    """
    tokens, tiles = np.asarray(tokens), np.asarray(tiles)
    if tokens.ndim != 1 or tokens.shape != tiles.shape:
        raise ValueError(f"tokens and tiles need one entry per sample, not shapes {tokens.shape} and {tiles.shape}")
    for sample in np.flatnonzero((tokens < 1) | (tokens > max_tokens) | (tiles < 0) | (tiles > max_tiles)).tolist():
        raise ValueError(
            f"sample {sample} has {tokens[sample]} tokens and {tiles[sample]} tiles; "
            f"a pack takes 1 to {max_tokens} tokens and at most {max_tiles} tiles"
        )
    costs = np.zeros(len(tokens)) if cost is None else np.asarray(cost, np.float64)
    if costs.shape != tokens.shape or not np.all(np.isfinite(costs) & (costs >= 0)):
        raise ValueError(f"cost needs a finite number of at least 0 for each of the {len(tokens)} samples")

    limits = _Limit(tokens, max_tokens), _Limit(tiles, max_tiles)
    fewest = fewest_packs(tokens, tiles, max_tokens, max_tiles)
    method: _Method = _best_fit
    budget = limits[0]
    if fewest >= _RANKS and costs.any():
        method, budget = _choose_packing(costs, fewest, *limits)
    yield from method(budget, *limits)


def _choose_packing(costs: Table, fewest: float, tokens: _Limit, tiles: _Limit) -> tuple[_Method, _Limit]:
    """Try ways to pack on the first samples. Return the best method, and the budget that it packs under."""
    first = slice(int(len(costs) * _COMPARED_PACKS / fewest))

    def attempt(method: _Method, budget: _Limit) -> _Attempt:
        packs = list(method(*(_Limit(sizes[first], most) for sizes, most in (budget, tokens, tiles))))
        busy = busy_share(pack_costs(packs, costs), _RANKS)
        # A waiting rank is lost whole. What a pack costs whatever it holds is taken as a quarter of its time.
        return _Attempt(method, budget, busy, merit=busy / len(packs) ** 0.25)

    compute = _Limit(costs, costs.sum() / fewest / _SLACK)
    # Where a pack holds a few samples that are alike, a compute budget takes one of them out and evens nothing.
    attempts = [attempt(_best_fit, tokens), attempt(_best_fit, compute)]
    if max(one.busy_share for one in attempts) < _BUSY_ENOUGH:
        attempts.append(attempt(_fill_in_proportion, compute))
    best = max(attempts, key=attrgetter("merit"))
    return best.method, best.budget


def fewest_packs(tokens: IntArray, tiles: IntArray, max_tokens: int, max_tiles: int) -> float:
    return float(max(tokens.sum() / max_tokens, tiles.sum() / max(1, max_tiles)))


def pack_costs(packs: list[list[int]], costs: NDArray[np.float64]) -> Table:
    return segment_sums(
        costs[np.fromiter(chain.from_iterable(packs), np.int64)], np.fromiter(map(len, packs), np.int64)
    )


def busy_share(costs: Table, ranks: int) -> float:
    """At one pack a rank, a step lasts as long as its costliest pack."""
    return float(costs.mean() / np.maximum.reduceat(costs, np.arange(0, len(costs), ranks)).mean())


def _best_fit(budget: _Limit, tokens: _Limit, tiles: _Limit) -> Iterator[list[int]]:
    """A sample that is over the budget by itself gets a pack of its own."""
    if not len(tokens.sizes):
        return
    least_budget, fewest_tokens, fewest_tiles = (limit.sizes.min().item() for limit in (budget, tokens, tiles))
    empty = float(budget.most), int(tokens.most), int(tiles.most)

    def room(pack: _OpenPack) -> float:
        # By the budget alone, packs that have run out of tokens or tiles would stay and crowd out the rest.
        return min(pack.free_budget / empty[0], pack.free_tokens / empty[1], pack.free_tiles / max(1, empty[2]))

    buffer: list[_OpenPack] = []
    numbers, by_age = count(), attrgetter("number")
    sizes = zip(budget.sizes.tolist(), tokens.sizes.tolist(), tiles.sizes.tolist(), strict=True)
    for sample, (own_budget, own_tokens, own_tiles) in enumerate(sizes):
        place = bisect_left(buffer, (own_budget,))
        while place < len(buffer) and (buffer[place].free_tiles < own_tiles or buffer[place].free_tokens < own_tokens):
            place += 1
        is_new = place == len(buffer)
        free_budget, free_tokens, free_tiles, number, samples = (
            (*empty, next(numbers), []) if is_new else buffer.pop(place)
        )
        samples.append(sample)
        pack = _OpenPack(free_budget - own_budget, free_tokens - own_tokens, free_tiles - own_tiles, number, samples)
        if pack.free_budget < least_budget or pack.free_tokens < fewest_tokens or pack.free_tiles < fewest_tiles:
            yield samples
        else:
            insort(buffer, pack)
        if is_new and buffer:
            oldest = min(buffer, key=by_age)
            if (is_old := number - oldest.number > MAX_AGE_IN_PACKS) or len(buffer) > OPEN_PACKS:
                leaving = oldest if is_old else min(buffer, key=room)
                buffer.remove(leaving)
                yield leaving.samples
    for pack in sorted(buffer, key=by_age):
        yield pack.samples


def _fill_in_proportion(budget: _Limit, tokens: _Limit, tiles: _Limit) -> Iterator[list[int]]:
    """Fill one pack at a time from a window of samples, so that its budget and its tokens run out together.

    Where text is much cheaper than images, best fit lets text take all of a pack's tokens long before its budget.
    """
    samples = len(tokens.sizes)
    samples_per_pack = samples / fewest_packs(tokens.sizes, tiles.sizes, int(tokens.most), int(tiles.most))
    window = int(np.clip(_WINDOW_IN_PACKS * samples_per_pack, *_WINDOW_BOUNDS))
    sizes = np.stack([budget.sizes, tokens.sizes, tiles.sizes], dtype=np.float64)  # [3, samples]
    # How much more of a pack's budget than of its tokens each sample takes.
    tilts = budget.sizes / budget.most - tokens.sizes / tokens.most
    waiting = np.arange(min(window, samples))
    arrived = len(waiting)
    while len(waiting):
        waiting_sizes = sizes.take(waiting, axis=1)
        waiting_tilts = tilts[waiting]
        free = np.array([[budget.most], [tokens.most], [tiles.most]], np.float64)
        fits = np.ones(len(waiting), bool)
        tilt = 0.0
        taken = [0]  # Each pack starts with the oldest sample, so none waits for ever.
        while True:
            free[:, 0] -= waiting_sizes[:, taken[-1]]
            tilt += waiting_tilts[taken[-1]]
            fits[taken[-1]] = False
            fits &= (waiting_sizes <= free).all(axis=0)
            candidates = np.flatnonzero(fits)
            if not len(candidates):
                break
            scores = candidates / window + _WEIGHT_OF_PROPORTION * np.abs(tilt + waiting_tilts[candidates])
            taken.append(candidates[scores.argmin()])
        yield waiting[taken].tolist()
        newcomers = np.arange(arrived, min(arrived + len(taken), samples))
        arrived += len(newcomers)
        waiting = np.concatenate([np.delete(waiting, taken), newcomers])
