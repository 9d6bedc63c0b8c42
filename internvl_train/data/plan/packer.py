"""Groups samples into packs that are nearly full and cost about the same, and keeps them close to their order.

In come each sample's tokens, tiles and, if known, its cost in compute. Out go packs, as lists of sample numbers.

A pack has hard limits on its tokens and tiles. It also has a *budget*, which the packer tries to use up exactly.
A step lasts as long as its costliest pack, so the budget is in compute where that evens the packs. Otherwise it is
simply the token limit again. There are two methods: `_best_fit` is the usual one, and `_fill_in_proportion` takes over
where it does better on the first samples.

Next: `loader/reader.py` loads the stored packs during training.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from internvl_train.data.tables import IntArray, Table, segment_sums

# More open packs hardly fill them better, and move samples further from their position in the shuffle.
OPEN_PACKS = 20
# A pack that nothing fits into would otherwise hold its samples back for thousands of packs.
MAX_AGE_IN_PACKS = 100

# The compute budget is the mean cost of a full pack divided by this, so that nearly every pack can reach it.
_BUDGET_SLACK = 1.02
# Methods are compared on their first packs, as steps of this many ranks. Fewer packs than ranks say too little.
_TRIAL_PACKS = 1024
_TRIAL_RANKS = 64
# What a pack costs whatever it holds is taken as this share of its time.
_FIXED_SHARE_OF_PACK_TIME = 0.25
# Filling in proportion takes four times as long as best fit, so it is tried only below this busy share.
_BUSY_ENOUGH = 0.985

# Filling in proportion chooses among the samples of this many packs, within these bounds on their number.
_WINDOW_IN_PACKS = 24
_MIN_WINDOW = 256
_MAX_WINDOW = 4096
# How much a pack's proportions count against a sample's position in the window. At 8, some samples wait too long.
_WEIGHT_OF_PROPORTION = 2


def plan_packs(
    tokens: ArrayLike, tiles: ArrayLike, *, max_tokens: int, max_tiles: int, cost: ArrayLike | None = None
) -> Iterator[list[int]]:
    """Yield each pack's sample numbers, in training order. Every sample is in exactly one pack.

    With each sample's `cost`, in any unit, the packs also cost about the same.
    """
    tokens = np.asarray(tokens)
    tiles = np.asarray(tiles)
    _check_sizes(tokens, tiles, max_tokens, max_tiles)
    costs = np.zeros(len(tokens)) if cost is None else np.asarray(cost, np.float64)
    _check_costs(costs, len(tokens))

    token_limit = _Limit(tokens, max_tokens)
    tile_limit = _Limit(tiles, max_tiles)
    limits = _Limits(budget=token_limit, tokens=token_limit, tiles=tile_limit)
    if limits.fewest_packs() < _TRIAL_RANKS or not costs.any():
        yield from _best_fit(limits)
    else:
        best = _best_trial(limits, costs)
        yield from best.method(best.limits)


class _Limit(NamedTuple):
    """Something that samples use up, and how much of it a pack has."""

    per_sample: Table  # [samples]
    per_pack: float

    def for_first(self, samples: int) -> "_Limit":
        return _Limit(self.per_sample[:samples], self.per_pack)


class _Limits(NamedTuple):
    """All that a packing method is given."""

    budget: _Limit
    tokens: _Limit
    tiles: _Limit

    def for_first(self, samples: int) -> "_Limits":
        return _Limits(self.budget.for_first(samples), self.tokens.for_first(samples), self.tiles.for_first(samples))

    def fewest_packs(self) -> float:
        return fewest_packs(self.tokens.per_sample, self.tiles.per_sample, self.tokens.per_pack, self.tiles.per_pack)


class _Capacity(NamedTuple):
    """What an empty pack has free."""

    budget: float
    tokens: int
    tiles: int


class _OpenPack(NamedTuple):
    """A pack that can take more samples. As a tuple it sorts by its free budget, which the binary search needs."""

    free_budget: float
    free_tokens: int
    free_tiles: int
    # How many packs were opened before it.
    number: int
    samples: list[int]


_OLDEST_FIRST = attrgetter("number")


def _best_fit(limits: _Limits) -> Iterator[list[int]]:
    """Put each sample into the open pack with the least free budget that has room for it, or else into a new pack.

    A sample that is over the budget by itself gets a pack to itself.
    """
    budget, tokens, tiles = limits
    if not len(tokens.per_sample):
        return
    capacity = _Capacity(float(budget.per_pack), int(tokens.per_pack), int(tiles.per_pack))
    # A pack with less left than one of these can take no further sample.
    least_budget = budget.per_sample.min().item()
    least_tokens = tokens.per_sample.min().item()
    least_tiles = tiles.per_sample.min().item()

    open_packs: list[_OpenPack] = []  # They stay sorted, the fullest first.
    packs_opened = 0
    sizes = zip(budget.per_sample.tolist(), tokens.per_sample.tolist(), tiles.per_sample.tolist(), strict=True)
    for sample, (sample_budget, sample_tokens, sample_tiles) in enumerate(sizes):
        # The search is written out here, since a call for each sample would slow the packer down.
        position = bisect_left(open_packs, (sample_budget,))
        while position < len(open_packs):
            pack = open_packs[position]
            if pack.free_tiles >= sample_tiles and pack.free_tokens >= sample_tokens:
                break
            position += 1
        is_new = position == len(open_packs)
        if is_new:
            free_budget, free_tokens, free_tiles = capacity
            number = packs_opened
            samples: list[int] = []
            packs_opened += 1
        else:
            free_budget, free_tokens, free_tiles, number, samples = open_packs.pop(position)

        samples.append(sample)
        free_budget -= sample_budget
        free_tokens -= sample_tokens
        free_tiles -= sample_tiles
        if free_budget < least_budget or free_tokens < least_tokens or free_tiles < least_tiles:
            yield samples
        else:
            insort(open_packs, _OpenPack(free_budget, free_tokens, free_tiles, number, samples))

        if is_new and open_packs:
            closing = _pack_to_close(open_packs, number, capacity)
            if closing is not None:
                open_packs.remove(closing)
                yield closing.samples

    for pack in sorted(open_packs, key=_OLDEST_FIRST):
        yield pack.samples


def _pack_to_close(open_packs: list[_OpenPack], newest_number: int, capacity: _Capacity) -> _OpenPack | None:
    """Return the oldest pack if it has waited too long, or else the fullest if too many are open."""
    oldest = min(open_packs, key=_OLDEST_FIRST)
    if newest_number - oldest.number > MAX_AGE_IN_PACKS:
        return oldest
    if len(open_packs) <= OPEN_PACKS:
        return None
    max_budget, max_tokens, max_tiles = capacity
    max_tiles = max(1, max_tiles)

    def free_share(pack: _OpenPack) -> float:
        # By the budget alone, packs that have run out of tokens or tiles would stay and crowd out the rest.
        return min(pack.free_budget / max_budget, pack.free_tokens / max_tokens, pack.free_tiles / max_tiles)

    return min(open_packs, key=free_share)


def _fill_in_proportion(limits: _Limits) -> Iterator[list[int]]:
    """Fill one pack at a time from a window of waiting samples, so that its budget and its tokens run out together.

    Where text is much cheaper than images, best fit lets text take all of a pack's tokens long before its budget.
    """
    budget, tokens, _ = limits
    sample_count = len(tokens.per_sample)
    samples_per_pack = sample_count / limits.fewest_packs()
    window = int(np.clip(_WINDOW_IN_PACKS * samples_per_pack, _MIN_WINDOW, _MAX_WINDOW))
    sizes = np.stack([limit.per_sample for limit in limits], dtype=np.float64)  # [3, samples]
    capacity = np.array([[limit.per_pack] for limit in limits], np.float64)  # [3, 1]
    # A sample's imbalance is how much more of a pack's budget than of a pack's tokens it takes.
    imbalances = budget.per_sample / budget.per_pack - tokens.per_sample / tokens.per_pack

    waiting = np.arange(min(window, sample_count))
    next_sample = len(waiting)
    while len(waiting):
        chosen = _choose_balanced_pack(sizes.take(waiting, axis=1), imbalances[waiting], capacity, window)
        yield waiting[chosen].tolist()
        newcomers = np.arange(next_sample, min(next_sample + len(chosen), sample_count))
        next_sample += len(newcomers)
        waiting = np.concatenate([np.delete(waiting, chosen), newcomers])


def _choose_balanced_pack(sizes: Table, imbalances: Table, capacity: Table, window: int) -> list[int]:
    """Return the positions, among the waiting samples, of one pack's samples. `sizes` is [3, waiting].

    Each next sample is one that has waited long and that brings the pack's summed imbalance close to zero.
    """
    free = capacity.copy()  # [3, 1]
    pack_imbalance = 0.0
    is_candidate = np.ones(len(imbalances), bool)
    chosen = []
    position = 0  # Each pack starts with the oldest sample, so none waits for ever.
    while True:
        chosen.append(position)
        free[:, 0] -= sizes[:, position]
        pack_imbalance += imbalances[position]
        is_candidate[position] = False
        is_candidate &= (sizes <= free).all(axis=0)
        candidates = np.flatnonzero(is_candidate)
        if not len(candidates):
            return chosen
        penalties = candidates / window + _WEIGHT_OF_PROPORTION * np.abs(pack_imbalance + imbalances[candidates])
        position = candidates[penalties.argmin()]


_Method = Callable[[_Limits], Iterator[list[int]]]


class _Trial(NamedTuple):
    """How one method under one budget did on the first samples."""

    method: _Method
    limits: _Limits
    busy_share: float
    # It is proportional to the training speed that the packs would give.
    speed: float


def _best_trial(token_budget: _Limits, costs: Table) -> _Trial:
    """Try the methods and budgets on the first samples, and return the trial that would train fastest."""
    fewest = token_budget.fewest_packs()
    trial_samples = int(len(costs) * _TRIAL_PACKS / fewest)
    compute_budget = token_budget._replace(budget=_Limit(costs, costs.sum() / fewest / _BUDGET_SLACK))

    def run_trial(method: _Method, limits: _Limits) -> _Trial:
        packs = list(method(limits.for_first(trial_samples)))
        busy = busy_share(pack_costs(packs, costs), _TRIAL_RANKS)
        # The time that a rank waits is lost whole, while each further pack only adds its fixed cost.
        speed = busy / len(packs) ** _FIXED_SHARE_OF_PACK_TIME
        return _Trial(method, limits, busy, speed)

    # Where a pack holds a few samples that are alike, a compute budget takes one of them out and evens nothing.
    trials = [run_trial(_best_fit, token_budget), run_trial(_best_fit, compute_budget)]
    if max(trial.busy_share for trial in trials) < _BUSY_ENOUGH:
        trials.append(run_trial(_fill_in_proportion, compute_budget))
    return max(trials, key=attrgetter("speed"))


def fewest_packs(tokens: IntArray, tiles: IntArray, max_tokens: float, max_tiles: float) -> float:
    """Return how many packs the samples would take if they filled them perfectly."""
    return float(max(tokens.sum() / max_tokens, tiles.sum() / max(1, max_tiles)))


def flatten_packs(packs: list[list[int]]) -> tuple[IntArray, IntArray]:
    """Return the packs' sample numbers end to end, and how many samples each pack has."""
    samples = np.fromiter(chain.from_iterable(packs), np.int64)
    samples_per_pack = np.fromiter(map(len, packs), np.int64)
    return samples, samples_per_pack


def pack_costs(packs: list[list[int]], costs: NDArray[np.float64]) -> Table:
    """Return each pack's cost, given each sample's."""
    samples, samples_per_pack = flatten_packs(packs)
    return segment_sums(costs[samples], samples_per_pack)


def busy_share(costs: Table, ranks: int) -> float:
    """Return the share of the time that ranks work, if each step gives each rank one of the packs with these costs."""
    costliest_by_step = np.maximum.reduceat(costs, np.arange(0, len(costs), ranks))
    return float(costs.mean() / costliest_by_step.mean())


def _check_sizes(tokens: IntArray, tiles: IntArray, max_tokens: int, max_tiles: int) -> None:
    if tokens.ndim != 1 or tokens.shape != tiles.shape:
        raise ValueError(f"tokens and tiles need one entry per sample, not shapes {tokens.shape} and {tiles.shape}")
    is_out_of_range = (tokens < 1) | (tokens > max_tokens) | (tiles < 0) | (tiles > max_tiles)
    if is_out_of_range.any():
        sample = np.flatnonzero(is_out_of_range)[0]
        raise ValueError(
            f"sample {sample} has {tokens[sample]} tokens and {tiles[sample]} tiles; "
            f"a pack takes 1 to {max_tokens} tokens and at most {max_tiles} tiles"
        )


def _check_costs(costs: Table, sample_count: int) -> None:
    if costs.shape != (sample_count,) or not np.all(np.isfinite(costs) & (costs >= 0)):
        raise ValueError(f"cost needs a finite number of at least 0 for each of the {sample_count} samples")
