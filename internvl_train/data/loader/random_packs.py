"""Makes samples of given sizes with random content, for trials, checks, memory traces and benchmarks."""

from collections.abc import Sequence

import numpy as np
import torch

from internvl_train.data.index.entries import ENTRY
from internvl_train.data.index.tokenizing import UNSUPERVISED
from internvl_train.data.loader.pack import LoadedSample, Pack, PackFormat, SequenceShape, build_pack
from internvl_train.data.plan.plan import PackSize

# A sample needs a target, and a token before it that predicts it.
_FEWEST_TOKENS = 2


def random_pack(sizes: Sequence[PackSize], pack_format: PackFormat, vocabulary: int) -> Pack:
    """Return a pack with one random sample for each size. Its token ids are below `vocabulary`."""
    return build_pack(random_samples(sizes, pack_format, vocabulary), pack_format)


def random_samples(
    sizes: Sequence[PackSize], pack_format: PackFormat, vocabulary: int, seed: int = 0
) -> list[LoadedSample]:
    """Return a sample for each size: one token, the image tokens, and then text that ends in the targets.

    Tiles and targets that a sample's tokens have no room for are left out.
    """
    rng = np.random.default_rng(seed)
    return [_random_sample(size, pack_format, vocabulary, rng) for size in sizes]


def _random_sample(size: PackSize, pack_format: PackFormat, vocabulary: int, rng: np.random.Generator) -> LoadedSample:
    tile = pack_format.tile
    tokens = max(_FEWEST_TOKENS, size.tokens)
    tiles = min(size.tiles, (tokens - 1) // tile.tokens)
    supervised = max(1, min(size.supervised, tokens - 1))
    entry = np.zeros(1, ENTRY)[0]
    entry["tokens"] = tokens
    entry["tiles"] = tiles
    entry["supervised"] = supervised

    ids = rng.integers(vocabulary, size=tokens)
    ids[np.isin(ids, pack_format.context_ids)] = pack_format.filler_token_id
    ids[1 : 1 + tiles * tile.tokens] = pack_format.context_ids[0]
    labels = ids.copy()
    labels[: tokens - supervised] = UNSUPERVISED
    pixels = rng.integers(256, size=(tiles, tile.size, tile.size, 3 * tile.frames_per_tile), dtype=np.uint8)
    tile_tensor = torch.from_numpy(pixels).permute(0, 3, 1, 2)  # [tiles, channels, size, size]
    sample = LoadedSample(
        entry, torch.from_numpy(ids), torch.from_numpy(labels), [tile_tensor], grids=tile.some_grids(tiles)
    )
    return _as_pair(sample) if pack_format.has_pairs else sample


def _as_pair(sample: LoadedSample) -> LoadedSample:
    """Return the sample with the second half of its targets as a rejected answer."""
    supervised = int(sample.entry["supervised"])
    prompt_tokens = len(sample.ids) - supervised
    # The rejected answer starts with a token that is no target, and that is added.
    fork = prompt_tokens + (supervised + 1) // 2
    ids = torch.cat([sample.ids[:fork], sample.ids[:1], sample.ids[fork:]])
    labels = torch.cat([sample.labels[:fork], sample.labels[:1], sample.labels[fork:]])
    rejected = SequenceShape(len(ids) - fork, borrowed=prompt_tokens - 1)
    return sample._replace(ids=ids, labels=labels, rejected=rejected, reference=(0.0, 0.0))
