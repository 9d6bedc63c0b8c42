"""Makes each sample fit into a pack, and works out the tokens and tiles that it then takes.

In come records of the index (see `measuring.py`). They hold each sample's image sizes and its *totals*: running counts
of tokens, images and videos, taken at the end of each answer of a chat, or around each image of a document.
Out go *entries* (see `entries.py`): the integers that say how a sample trains. No row or image is read here.

An image's size decides its tiles: the grid of at most `max_tiles` whose shape is nearest to its own, and a thumbnail
if that grid has several. A sample's tokens are those of its text, plus a fixed number a tile (256 at 448 pixels).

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
from internvl_train.data.media.tile_grids import TileShape, tiles_per_image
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
    tile: TileShape
    # A sample's images share this many tiles.
    max_tiles: int
    pack_tokens: int
    pack_tiles: int
    frame_limits: FrameLimits
    # At `[timestamps, frames]` it has the tokens that a video adds to a total. See `video_token_table`.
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

        images = totals["images"].astype(np.int64)
        image_sizes = self.index.images[concatenated_ranges(samples["first_image"][numbers], images)]
        tile_limits = entries["tiles_per_image"][numbers].repeat(images)
        tiles_by_image = self.tile.count(image_sizes["width"], image_sizes["height"], tile_limits)
        image_tiles = segment_sums(tiles_by_image, images)

        videos = totals["videos"].astype(np.int64)
        frames = entries["frames"][numbers]
        tokens_per_video = self.video_tokens[entries["timestamps"][numbers].astype(int), frames]

        tokens = totals["tokens"] + image_tiles * self.tile.tokens + videos * tokens_per_video
        tiles = image_tiles + videos * frames
        entries["tokens"][numbers] = tokens
        entries["tiles"][numbers] = tiles
        entries["supervised"][numbers] = totals["supervised"]
        entries["videos"][numbers] = videos
        too_large: IntArray = numbers[~self._fits_a_pack(tokens, tiles)]
        return too_large

    def _fits_a_pack(self, tokens: IntArray, tiles: IntArray) -> Table:
        return (tokens <= self.pack_tokens) & (tiles <= self.pack_tiles)

    def _count_fitting_totals(self, entries: Table, samples: Table) -> IntArray:
        """Count each sample's totals that fit at the smallest size. For a chat, that is the answers it can keep."""
        totals_per_sample = samples["totals"].astype(np.int64)
        totals = self.index.totals[concatenated_ranges(samples["first_total"], totals_per_sample)]
        tokens, tiles = self._smallest_size(totals, entries["timestamps"].repeat(totals_per_sample))
        return segment_sums(self._fits_a_pack(tokens, tiles), totals_per_sample)

    def _smallest_size(self, totals: Table, timestamps: Table) -> tuple[IntArray, IntArray]:
        """Return each total's tokens and tiles, with one tile for each image and one frame for each video."""
        images = totals["images"].astype(np.int64)
        videos = totals["videos"].astype(np.int64)
        tokens_per_video = self.video_tokens[timestamps.astype(int), 1]
        tokens = totals["tokens"] + images * self.tile.tokens + videos * tokens_per_video
        return tokens, images + videos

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

        Each piece repeats the header, which is all that comes before the text, and gives each image one tile.
        """
        totals = self.index.totals_of(sample)
        # The text is in runs between the images. Each run stops at an `<img>`, and the last at the document's end.
        header_tokens, *text_stops = totals["tokens"].tolist()
        images = len(text_stops) - 1
        room = self.pack_tokens - header_tokens
        if room <= (self._tokens_per_image if images else 0):
            return []
        # The line break after `<|im_end|>` is not supervised, so it must not become a piece by itself.
        supervised_stop = header_tokens + int(totals["supervised"][-1]) + IMAGE_TAG_TOKENS * images

        row = int(sample["row"])
        pieces = []
        start = header_tokens
        first_image = 0
        while start < supervised_stop:
            stop, piece_images = self._longest_piece(start, first_image, text_stops, room)
            tokens = header_tokens + stop - start + piece_images * self.tile.tokens
            supervised = min(stop, supervised_stop) - start - IMAGE_TAG_TOKENS * piece_images
            pieces.append(_Piece(row, tokens, piece_images, supervised, start, stop))
            start = stop
            first_image += piece_images
        return pieces

    def _longest_piece(self, start: int, first_image: int, text_stops: Sequence[int], room: int) -> tuple[int, int]:
        """Take text and images in turn from `start`, within `room` tokens. Return the stop, and the number of images.

        `text_stops[n]` is the position of the document's nth image, and the last is the document's end.
        """
        stop = start
        next_image = first_image
        while True:
            text_tokens = min(room, text_stops[next_image] - stop)
            stop += text_tokens
            room -= text_tokens
            is_at_an_image = stop == text_stops[next_image] and next_image < len(text_stops) - 1
            if not is_at_an_image or next_image - first_image == self.pack_tiles:
                break
            text_after_image = text_stops[next_image + 1] - stop - IMAGE_TAG_TOKENS
            room_needed = self._tokens_per_image + min(_TOKENS_WITH_AN_IMAGE, text_after_image)
            # A piece that is still empty takes the image anyway, since the next would have no more room.
            if room < room_needed and stop > start:
                break
            stop += IMAGE_TAG_TOKENS
            room -= self._tokens_per_image
            next_image += 1
        return stop, next_image - first_image

    @property
    def _tokens_per_image(self) -> int:
        """Return what an image of one tile takes, with its tags."""
        return self.tile.tokens + IMAGE_TAG_TOKENS

    def _skip_as_too_large(self, sample: np.void, entry: np.void) -> SkippedRow:
        if sample["is_document"]:
            problem = "a pack has no room for an image of it"
        else:
            first_answer = self.index.totals_of(sample)[:1]
            tokens, tiles = self._smallest_size(first_answer, np.array([entry["timestamps"]]))
            part = "for its question and both answers" if sample["is_pair"] else "up to the end of its first answer"
            problem = f"it needs {tokens[0]} tokens and {tiles[0]} tiles {part}"
        fix = f"raise data.pack_tokens ({self.pack_tokens}) or data.pack_tiles ({self.pack_tiles})"
        return self.index.skip(int(sample["row"]), BadSample(f"{problem}; {fix}", RowFault.TOO_LARGE_FOR_A_PACK))


def _with_pieces(entries: Table, pieces: Sequence[_Piece]) -> Table:
    """Return the entries, and one more for each piece, in the order of their rows."""
    if not pieces:
        return entries
    piece_entries = np.zeros(len(pieces), ENTRY)
    piece_entries[list(_Piece._fields)] = pieces
    piece_entries["tiles_per_image"] = 1
    entries = np.concatenate([entries, piece_entries])
    return entries[entries["row"].argsort(kind="stable")]
