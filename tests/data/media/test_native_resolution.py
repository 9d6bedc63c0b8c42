"""Sizes at native resolution are the stock processor's, and the plan's integers are those of the loaded samples."""

import numpy as np
import pytest
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

from internvl_train.data.media.native_resolution import NativeResolution
from tests.builders import row, write_source
from tests.data.preparing import all_packs, prepare
from tests.qwen import CHATS, FAMILIES, save_qwen, tile_size, write_media


@pytest.mark.parametrize(("size", "min_pixels"), [(28, 56**2), (32, 256**2)])
def test_tokens_are_the_stock_processors_for_any_size(size, min_pixels):
    rng = np.random.default_rng(0)
    widths, heights = np.exp(rng.uniform(3.5, 8.5, (2, 5000))).astype(np.int32)
    # These lie just between two numbers of tokens.
    widths[:500] = size // 2 * rng.integers(3, 99, 500)
    limits = rng.integers(1, 65, 5000).astype(np.int16)
    tiling = NativeResolution(size=size, tokens=1, unit_side=16, min_pixels=min_pixels)
    expected = [
        np.prod(smart_resize(height, width, size, min_pixels, limit * 256 * size**2)) // size**2
        for width, height, limit in zip(widths.tolist(), heights.tolist(), limits.tolist(), strict=True)
    ]
    assert tiling.count(widths, heights, limits).tolist() == expected


@pytest.fixture(scope="module", params=FAMILIES)
def model(request, tmp_path_factory):
    folder = save_qwen(tmp_path_factory.mktemp("qwen"), request.param)
    return {"path": str(folder), "tile_size": tile_size(request.param)}


@pytest.mark.parametrize("frame_sampling", ["uniform", "motion"])
@pytest.mark.parametrize(("pack_tokens", "pack_tiles"), [(2000, 48), (150, 48), (2000, 3)])
def test_every_sample_loads_as_planned_and_within_the_limits(tmp_path, model, pack_tokens, pack_tiles, frame_sampling):
    document = {"texts": ["A red circle. " * 9, None, "Stripes.", None, None, "The end."]}
    document["images"] = [None, "wide.png", None, "tall.png", "odd.png", None]
    two_videos = row("<video><video>Which?", "That.") | {"video": ["24.mkv", "6.mkv"]}
    untimed = row("<video>What happens?", "Nothing.") | {"video": [["wide.png", "tall.png", "odd.png"]]}
    rows = [*(one for one, _ in CHATS), document, document | {"texts": ["x " * 99, *document["texts"][1:]]}]
    source = write_source(
        tmp_path / "rows.jsonl", [*rows, two_videos, untimed], write_media(tmp_path), data_augment=True
    )
    data = {"pack_tokens": pack_tokens, "pack_tiles": pack_tiles, "min_frames": 1, "frame_sampling": frame_sampling}
    table, reader = prepare(tmp_path, source, model=model, data=data, train={"epochs": 3})

    assert not table.counts["skipped"]
    assert bool(table.counts["shrunk"]) == (pack_tokens == 150 or pack_tiles == 3)
    packs = all_packs(reader)
    assert {int(number) for pack in packs for number in pack.entries["row"]} == set(range(1, 11))
    for pack in packs:
        assert len(pack.input_ids) <= pack.entries["tokens"].sum() <= pack_tokens
        assert len(pack.tiles) == len(pack.image_positions) == sum(grid.tiles for grid in pack.grids) <= 9 * pack_tiles
