"""Samples of given sizes with random content, for trials, checks, memory traces and benchmarks."""

from collections.abc import Sequence

import numpy as np
import torch

from internvl_train.data.index.entries import ENTRY
from internvl_train.data.index.tokenizing import UNSUPERVISED
from internvl_train.data.loader.pack import LoadedSample, Pack, PackFormat, build_pack
from internvl_train.data.plan.plan import PackSize


def random_samples(
    sizes: Sequence[PackSize], pack_format: PackFormat, vocabulary: int, seed: int = 0
) -> list[LoadedSample]:
    """Each sample is one token, the image tokens, and then text that ends in the targets.

    Tiles and targets that its tokens have no room for are left out.
    """
    random = np.random.default_rng(seed)
    samples = []
    for tokens, tiles, supervised in sizes:
        entry = np.zeros(1, ENTRY)[0]
        entry["tokens"] = tokens = max(2, tokens)
        entry["tiles"] = tiles = min(tiles, (tokens - 1) // pack_format.tile.tokens)
        entry["supervised"] = supervised = max(1, min(supervised, tokens - 1))
        ids = random.integers(vocabulary, size=tokens)
        ids[ids == pack_format.image_token_id] = pack_format.filler_token_id
        ids[1 : 1 + tiles * pack_format.tile.tokens] = pack_format.image_token_id
        labels = ids.copy()
        labels[: tokens - supervised] = UNSUPERVISED
        pixels = random.integers(256, size=(tiles, pack_format.tile.size, pack_format.tile.size, 3), dtype=np.uint8)
        tile_groups = [torch.from_numpy(pixels).permute(0, 3, 1, 2)]
        samples.append(LoadedSample(entry, torch.from_numpy(ids), torch.from_numpy(labels), tile_groups))
    return samples


def random_pack(sizes: Sequence[PackSize], pack_format: PackFormat, vocabulary: int) -> Pack:
    return build_pack(random_samples(sizes, pack_format, vocabulary), pack_format)
