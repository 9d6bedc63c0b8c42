"""Makes samples fit a pack: fewer tiles or frames first; then a chat loses trailing turns, and a document splits."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from internvl_train.config import FrameLimits
from internvl_train.data.index.entries import ENTRY
from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.media.tile_grids import TileShape, tiles_per_image
from internvl_train.data.sources.skipped import SkippedRow
from internvl_train.data.tables import IntArray, Table, concatenated_ranges, segment_sums
from internvl_train.errors import BadSample, RowFault

# An image goes into the next piece of a document unless this much of the text after it can go with it.
_TOKENS_WITH_AN_IMAGE = 64


class Fit(NamedTuple):
    entries: Table
    skipped: list[SkippedRow]
    shrunk: int
    cut: int


@dataclass(frozen=True)
class Fitter:
    index: SourceIndex
    tile: TileShape
    max_tiles: int
    pack_tokens: int
    pack_tiles: int
    frame_limits: FrameLimits
    # See `frames.added_tokens`.
    video_tokens: IntArray

    def fit(self, block: slice) -> Fit:
        samples = np.array(self.index.samples[block])
        whole = self.index.totals[samples["first_total"] + samples["totals"] - 1]
        entries = np.zeros(len(samples), ENTRY)
        entries["row"], entries["stop"] = samples["row"], samples["totals"]
        entries["tiles_per_image"] = tiles_per_image(self.max_tiles, whole["images"])
        entries["frames"] = np.minimum(samples["frames"], self.frame_limits.most)
        entries["timestamps"] = samples["is_timed"] & (samples["frames"] > 0) & self.frame_limits.timestamps
        too_large = np.flatnonzero(~self._cost(entries, samples, np.arange(len(samples))))

        # As many whole turns as fit at one tile an image and one frame a video, then as many frames and tiles as fit.
        turns = self._turns_that_fit(entries[too_large], samples[too_large])
        to_split = samples["is_document"][too_large] & (turns < samples["totals"][too_large])
        reducible = too_large[(turns > 0) & ~to_split]
        entries["stop"][reducible] = turns[(turns > 0) & ~to_split]
        shrunk = self._shrink(entries, samples, reducible)
        cut = int((entries["stop"] < samples["totals"]).sum())

        documents = samples["is_document"]
        entries["start"][documents] = self.index.totals["tokens"][samples["first_total"][documents]]
        entries["stop"][documents] = whole["tokens"][documents]
        kept, pieces, skipped = np.ones(len(samples), bool), [], []
        for number in np.setdiff1d(too_large, reducible).tolist():
            kept[number] = False
            if own := list(self._split(samples[number])) if documents[number] else []:
                pieces += own
                cut += 1
            else:
                skipped.append(self._too_large(samples[number], entries[number]))
        entries = np.concatenate([entries[kept], np.array(pieces, ENTRY)])
        return Fit(entries[entries["row"].argsort(kind="stable")] if pieces else entries, skipped, shrunk, cut)

    def _cost(self, entries: Table, samples: Table, chosen: IntArray) -> Table:
        """Writes the chosen entries' sizes for their `stop`, tile limit and frames, and says which of them fit."""
        own = entries[chosen]
        totals = self.index.totals[samples["first_total"][chosen] + own["stop"] - 1]
        images, videos = totals["images"].astype(np.int64), totals["videos"].astype(np.int64)
        sizes = self.index.images[concatenated_ranges(samples["first_image"][chosen], images)]
        tiles = segment_sums(
            self.tile.count(sizes["width"], sizes["height"], own["tiles_per_image"].repeat(images)), images
        )
        tokens = totals["tokens"] + tiles * self.tile.tokens
        tokens += videos * self.video_tokens[own["timestamps"].astype(int), own["frames"]]
        tiles += videos * own["frames"]
        for field, values in {
            "tokens": tokens,
            "tiles": tiles,
            "supervised": totals["supervised"],
            "videos": videos,
        }.items():
            entries[field][chosen] = values
        fits: Table = (tokens <= self.pack_tokens) & (tiles <= self.pack_tiles)
        return fits

    def _least(self, totals: Table, timestamps: Table) -> tuple[IntArray, IntArray]:
        """Tokens and tiles at one tile an image and one frame a video."""
        images, videos = totals["images"].astype(np.int64), totals["videos"].astype(np.int64)
        frame = self.video_tokens[timestamps.astype(int), 1]
        return totals["tokens"] + images * self.tile.tokens + videos * frame, images + videos

    def _turns_that_fit(self, entries: Table, samples: Table) -> IntArray:
        counts = samples["totals"].astype(np.int64)
        totals = self.index.totals[concatenated_ranges(samples["first_total"], counts)]
        tokens, tiles = self._least(totals, entries["timestamps"].repeat(counts))
        return segment_sums((tokens <= self.pack_tokens) & (tiles <= self.pack_tiles), counts)

    def _shrink(self, entries: Table, samples: Table, chosen: IntArray) -> int:
        """Returns how many had to."""
        chosen = chosen[~self._cost(entries, samples, chosen)]
        limits = entries["tiles_per_image"][chosen]
        entries["tiles_per_image"][chosen] = 1
        for field in ("frames", "tiles_per_image"):
            pending = chosen
            while len(pending := pending[~self._cost(entries, samples, pending)]):
                entries[field][pending] -= 1
            if field == "frames":
                entries["tiles_per_image"][chosen] = limits
        return len(chosen)

    def _split(self, sample: np.void) -> Iterator[tuple[int, ...]]:
        """Entries that together hold each token of a document once, with one tile for each image."""
        (header, *_), *images, (length, supervised, *_) = self.index.totals_of(sample).tolist()
        positions = [image[0] for image in images]
        end = header + supervised + 2 * len(positions)
        image_cost = self.tile.tokens + 2
        if self.pack_tokens - header <= (image_cost if positions else 0):
            return
        # Where each stretch of text stops: at an image, or at the end.
        stops, stop, image = [*positions, length], header, 0
        while stop < end:
            start, first_image, room = stop, image, self.pack_tokens - header
            while True:
                taken = min(room, stops[image] - stop)
                stop, room = stop + taken, room - taken
                if stop < stops[image] or image == len(positions) or image - first_image == self.pack_tiles:
                    break
                following = min(_TOKENS_WITH_AN_IMAGE, stops[image + 1] - stop - 2)
                if stop > start and room < image_cost + following:
                    break
                stop, room, image = stop + 2, room - image_cost, image + 1
            tiles = image - first_image
            sizes = (self.pack_tokens - room, tiles, min(stop, end) - start - 2 * tiles)
            yield 0, sample["row"], *sizes, start, stop, 1, 0, 0, False

    def _too_large(self, sample: np.void, entry: np.void) -> SkippedRow:
        (tokens,), (tiles,) = self._least(self.index.totals_of(sample)[:1], np.array([entry["timestamps"]]))
        need = f"it needs {tokens} tokens and {tiles} tiles up to the end of its first answer"
        problem = "a pack has no room for an image of it" if sample["is_document"] else need
        fix = f"raise data.pack_tokens ({self.pack_tokens}) or data.pack_tiles ({self.pack_tiles})"
        return self.index.skip(int(sample["row"]), BadSample(f"{problem}; {fix}", RowFault.TOO_LARGE_FOR_A_PACK))
