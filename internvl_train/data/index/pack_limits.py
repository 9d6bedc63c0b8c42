"""Makes each sample fit into a pack, and works out the tokens and tiles that it then takes.

In come records of the index (see `measuring.py`). They hold each sample's image sizes and its *totals*: running counts
of tokens, images and videos, taken at the end of each answer of a chat, or around each image of a document.
Out go *entries* (see `entries.py`): the integers that say how a sample trains. No row or image is read here.

An image's size decides its tiles. For InternVL they are the grid of at most `max_tiles` whose shape is nearest to its
own, and a thumbnail. A sample's tokens are those of its text, plus a fixed number a tile (256 at 448 pixels).

A sample that is over `data.pack_tokens` or `data.pack_tiles` is made to fit like this:

1. It is *shrunk*: it gets fewer tiles and frames, down to its smallest size, with one for each image and each video.
2. If even that is too large it is *cut*. A chat loses trailing turns, and a document is split into several entries.
3. If that does not help either, it is skipped.

Next: `plan/planner.py` draws these entries in the order of the run.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from internvl_train.config import FrameLimits
from internvl_train.data.index.entries import ENTRY
from internvl_train.data.index.source_index import SourceIndex
from internvl_train.data.index.tokenizing import IMAGE_TAG_TOKENS
from internvl_train.data.media.tile_grids import tiles_per_image
from internvl_train.data.media.tiling import Tiling
from internvl_train.data.sources.skipped import SkippedRow, refuse_unread_fields
from internvl_train.data.tables import IntArray, Table, concatenated_ranges, segment_sums
from internvl_train.errors import BadSample, RowFault

# An image goes into the next piece of a document unless this much of the text after it can go with it.
_TOKENS_WITH_AN_IMAGE = 64


class FittedBlock(NamedTuple):
    """What became of a block of samples."""

    # They are in the order of their rows.
    entries: Table
    skipped: list[SkippedRow]
    # These count samples. A chat can be both shrunk and cut.
    shrunk: int
    cut: int


class _Piece(NamedTuple):
    """A part of a document that was split. The fields are those of `ENTRY`."""

    row: int
    tokens: int
    tiles: int
    supervised: int
    start: int
    stop: int


@dataclass(frozen=True)
class SampleFitter:
    """Turns one source's samples into entries, under one stage's limits.

    Its methods work on many samples at once. `entries[n]` belongs to `samples[n]`, and `numbers` picks some such n.
    """

    index: SourceIndex
    tile: Tiling
    # A sample's images share this many tiles.
    max_tiles: int
    pack_tokens: int
    # This counts tiles, which `data.pack_tiles` need not.
    pack_tiles: int
    frame_limits: FrameLimits
    # At `[timestamps, frames]` it has the tokens that a video's labels add to a total. See `video_token_table`.
    video_tokens: IntArray
    # A stage learns either from preference pairs or from other samples.
    needs_pairs: bool = False

    def fit(self, block: slice) -> FittedBlock:
        """Return the entries for a slice of the index's samples."""
        samples = np.array(self.index.samples[block])
        skipped = self._skip_other_kind(samples["row"][samples["is_pair"] != self.needs_pairs].tolist())
        samples = samples[samples["is_pair"] == self.needs_pairs]
        entries = self._full_size_entries(samples)
        too_large = self._update_sizes(entries, samples, np.arange(len(samples)))

        # Text comes before pixels: keep all the answers that fit at the smallest size, then shrink only as needed.
        fitting_totals = self._count_fitting_totals(entries[too_large], samples[too_large])
        fits_whole = fitting_totals == samples["totals"][too_large]
        loses_turns = ~fits_whole & ~samples["is_document"][too_large] & (fitting_totals > 0)
        entries["stop"][too_large[loses_turns]] = fitting_totals[loses_turns]
        cut = int(loses_turns.sum())
        can_fit = fits_whole | loses_turns
        shrunk = self._shrink(entries, samples, too_large[can_fit])

        # What remains are documents to split, and chats whose first answer is already too much.
        still_too_large = too_large[~can_fit]
        pieces: list[_Piece] = []
        for number in still_too_large.tolist():
            sample = samples[number]
            document_pieces = self._split_document(sample) if sample["is_document"] else []
            if document_pieces:
                pieces += document_pieces
                cut += 1
            else:
                skipped.append(self._skip_as_too_large(sample, entries[number]))
        entries = _with_pieces(np.delete(entries, still_too_large), pieces)
        return FittedBlock(entries, skipped, shrunk, cut)

    def _skip_other_kind(self, rows: list[int]) -> list[SkippedRow]:
        """Skip rows with one answer in a stage that needs pairs. In any other stage, a single pair stops the source."""
        if rows and not self.needs_pairs:
            reason = (
                "it has a rejected answer, so it is for train.objective=mpo or dpo. To learn its chosen answer alone, "
                "put the rejected one's key in `ignore_fields`"
            )
            refuse_unread_fields([self.index.skip(rows[0], BadSample(reason, RowFault.UNREAD_FIELD))])
        return [self.index.skip(row, BadSample("it has no rejected answer", RowFault.NOT_A_PAIR)) for row in rows]

    def _full_size_entries(self, samples: Table) -> Table:
        """Return entries that keep all of each sample, with all the tiles and frames that its source allows."""
        first_totals = self.index.totals[samples["first_total"]]
        last_totals = self.index.totals[samples["first_total"] + samples["totals"] - 1]
        entries = np.zeros(len(samples), ENTRY)
        entries["row"] = samples["row"]
        # A document's part is a range of tokens. A chat's is a number of answers, and each answer has one total.
        entries["start"] = np.where(samples["is_document"], first_totals["tokens"], 0)
        entries["stop"] = np.where(samples["is_document"], last_totals["tokens"], samples["totals"])
        entries["tiles_per_image"] = tiles_per_image(self.max_tiles, last_totals["images"])
        entries["frames"] = np.minimum(samples["frames"], self.frame_limits.most)
        entries["timestamps"] = samples["is_timed"] & (samples["frames"] > 0) & self.frame_limits.timestamps
        return entries

    def _update_sizes(self, entries: Table, samples: Table, numbers: IntArray) -> IntArray:
        """Work out these entries' sizes from their answers, tile limit and frames. Return those that are too large."""
        kept_totals = np.where(samples["is_document"][numbers], samples["totals"][numbers], entries["stop"][numbers])
        totals = self.index.totals[samples["first_total"][numbers] + kept_totals - 1]
        tokens, tiles = self._sizes(entries[numbers], samples[numbers], totals)
        entries["tokens"][numbers] = tokens
        entries["tiles"][numbers] = tiles
        entries["supervised"][numbers] = totals["supervised"]
        entries["videos"][numbers] = totals["videos"]
        too_large: IntArray = numbers[~self._fits_a_pack(tokens, tiles)]
        return too_large

    def _sizes(self, entries: Table, samples: Table, totals: Table) -> tuple[IntArray, IntArray]:
        """Return the tokens and the tiles of one total of each sample, under its entry's tile limit and frames."""
        images = totals["images"].astype(np.int64)
        image_sizes = self.index.images[concatenated_ranges(samples["first_image"], images)]
        tile_limits = entries["tiles_per_image"].repeat(images)
        tiles_by_image = self.tile.count(image_sizes["width"], image_sizes["height"], tile_limits)

        videos = totals["videos"].astype(np.int64)
        frames = entries["frames"]
        video_tiles = tiles_per_frame(self.index, self.tile, entries["row"], videos) * self.tile.frame_groups(frames)
        label_tokens = videos * self.video_tokens[entries["timestamps"].astype(int), frames]

        tiles = segment_sums(tiles_by_image, images) + video_tiles
        return totals["tokens"] + label_tokens + tiles * self.tile.tokens, tiles

    def _fits_a_pack(self, tokens: IntArray, tiles: IntArray) -> Table:
        return (tokens <= self.pack_tokens) & (tiles <= self.pack_tiles)

    def _count_fitting_totals(self, entries: Table, samples: Table) -> IntArray:
        """Count each sample's totals that fit at the smallest size. For a chat, that is the answers it can keep."""
        totals_per_sample = samples["totals"].astype(np.int64)
        totals = self.index.totals[concatenated_ranges(samples["first_total"], totals_per_sample)]
        tokens, tiles = self._smallest_size(
            entries.repeat(totals_per_sample), samples.repeat(totals_per_sample), totals
        )
        return segment_sums(self._fits_a_pack(tokens, tiles), totals_per_sample)

    def _smallest_size(self, entries: Table, samples: Table, totals: Table) -> tuple[IntArray, IntArray]:
        """Do what `_sizes` does, with a limit of 1 for each image, and one frame for each video."""
        smallest = entries.copy()
        smallest["tiles_per_image"] = 1
        smallest["frames"] = 1
        return self._sizes(smallest, samples, totals)

    def _shrink(self, entries: Table, samples: Table, numbers: IntArray) -> int:
        """Give these entries the most frames, and then the most tiles, that fit. Return how many had to lose some.

        Each of them must fit at its smallest size.
        """
        too_large = self._update_sizes(entries, samples, numbers)
        tile_limits = entries["tiles_per_image"][too_large]
        # Frames have the first claim on the room, so they are settled while each image has a single tile.
        entries["tiles_per_image"][too_large] = 1
        self._lower_until_fit("frames", entries, samples, too_large)
        entries["tiles_per_image"][too_large] = tile_limits
        self._lower_until_fit("tiles_per_image", entries, samples, too_large)
        return len(too_large)

    def _lower_until_fit(self, field: str, entries: Table, samples: Table, numbers: IntArray) -> None:
        """Count that field of each of these entries down until the entry fits."""
        too_large = self._update_sizes(entries, samples, numbers)
        while len(too_large):
            entries[field][too_large] -= 1
            too_large = self._update_sizes(entries, samples, too_large)

    def _split_document(self, sample: np.void) -> list[_Piece]:
        """Return pieces that together hold each token of a document once, or none if a pack is too small for that.

        Each piece repeats the header, which is all that comes before the text, and gives each image a limit of 1.
        """
        totals = self.index.totals_of(sample)
        # The text is in runs between the images. Each run stops at an `<img>`, and the last at the document's end.
        header_tokens, *text_stops = totals["tokens"].tolist()
        images = len(text_stops) - 1
        room = self.pack_tokens - header_tokens
        image_sizes = self.index.images_of(sample)
        image_tiles = self.tile.count(image_sizes["width"], image_sizes["height"], np.ones(images, np.int64)).tolist()
        most_tiles = max(image_tiles, default=0)
        if room <= (self._tokens_of_image(most_tiles) if images else 0) or most_tiles > self.pack_tiles:
            return []
        # The line break after `<|im_end|>` is not supervised, so it must not become a piece by itself.
        supervised_stop = header_tokens + int(totals["supervised"][-1]) + IMAGE_TAG_TOKENS * images

        row = int(sample["row"])
        pieces = []
        start = header_tokens
        first_image = 0
        while start < supervised_stop:
            stop, piece_images = self._longest_piece(start, first_image, text_stops, image_tiles, room)
            tiles = sum(image_tiles[first_image : first_image + piece_images])
            tokens = header_tokens + stop - start + tiles * self.tile.tokens
            supervised = min(stop, supervised_stop) - start - IMAGE_TAG_TOKENS * piece_images
            pieces.append(_Piece(row, tokens, tiles, supervised, start, stop))
            start = stop
            first_image += piece_images
        return pieces

    def _longest_piece(
        self, start: int, first_image: int, text_stops: Sequence[int], image_tiles: Sequence[int], room: int
    ) -> tuple[int, int]:
        """Take text and images in turn from `start`, within `room` tokens. Return the stop, and the number of images.

        `text_stops[n]` is the position of the document's nth image, and the last is the document's end.
        """
        stop = start
        next_image = first_image
        room_in_tiles = self.pack_tiles
        while True:
            text_tokens = min(room, text_stops[next_image] - stop)
            stop += text_tokens
            room -= text_tokens
            is_at_an_image = stop == text_stops[next_image] and next_image < len(text_stops) - 1
            if not is_at_an_image or image_tiles[next_image] > room_in_tiles:
                break
            text_after_image = text_stops[next_image + 1] - stop - IMAGE_TAG_TOKENS
            image_tokens = self._tokens_of_image(image_tiles[next_image])
            room_needed = image_tokens + min(_TOKENS_WITH_AN_IMAGE, text_after_image)
            # A piece that is still empty takes the image anyway, since the next would have no more room.
            if room < room_needed and stop > start:
                break
            stop += IMAGE_TAG_TOKENS
            room -= image_tokens
            room_in_tiles -= image_tiles[next_image]
            next_image += 1
        return stop, next_image - first_image

    def _tokens_of_image(self, tiles: int) -> int:
        """Return what an image of so many tiles takes, with its tags."""
        return tiles * self.tile.tokens + IMAGE_TAG_TOKENS

    def _skip_as_too_large(self, sample: np.void, entry: np.void) -> SkippedRow:
        if sample["is_document"]:
            problem = "a pack has no room for an image of it"
        else:
            first_answer = self.index.totals_of(sample)[:1]
            tokens, tiles = self._smallest_size(np.array([entry]), np.array([sample]), first_answer)
            part = "for its question and both answers" if sample["is_pair"] else "up to the end of its first answer"
            problem = f"it needs {tokens[0]} tokens and {tiles[0]} {self.tile.noun}s {part}"
        fix = (
            f"raise data.pack_tokens ({self.pack_tokens}) or data.pack_tiles ({self.pack_tiles // self.tile.per_unit})"
        )
        return self.index.skip(int(sample["row"]), BadSample(f"{problem}; {fix}", RowFault.TOO_LARGE_FOR_A_PACK))


def tiles_per_frame(index: SourceIndex, tile: Tiling, rows: IntArray, videos: IntArray) -> IntArray:
    """Return, for each of these rows, the tiles of one frame of each of its first so many videos."""
    if not (tile.frames_keep_shape and videos.any()):
        return videos
    samples = index.samples[np.searchsorted(index.samples["row"], rows)]
    sizes = index.frame_sizes(samples, videos)
    return segment_sums(tile.count_frame(sizes["width"], sizes["height"]), videos)


def _with_pieces(entries: Table, pieces: Sequence[_Piece]) -> Table:
    """Return the entries, and one more for each piece, in the order of their rows."""
    if not pieces:
        return entries
    piece_entries = np.zeros(len(pieces), ENTRY)
    piece_entries[list(_Piece._fields)] = pieces
    piece_entries["tiles_per_image"] = 1
    entries = np.concatenate([entries, piece_entries])
    return entries[entries["row"].argsort(kind="stable")]
