"""Decides what each forward pass of generation runs. A sequence that ends gives its slot to the next prompt at once."""

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray

from internvl_train.data.media.tiles import join_tiles
from internvl_train.infer.prompts import Prompt
from internvl_train.model.kv_cache import CachedAttention, GenerationPass, KeyValueCache, StartingPrompt

# The cache's length is a multiple of this, so that it seldom has to be copied to grow.
_LENGTH_MULTIPLE = 256


@dataclass(eq=False)
class Sequence:
    """One answer in the making."""

    prompt: Prompt
    token_limit: int
    # The token limit may yet rise by this much.
    spare_tokens: int = 0
    # Without a seed, the sequence is greedy.
    seed: tuple[int, ...] | None = None
    temperature: float = 1
    new_ids: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.new_ids)

    @property
    def newest_position_id(self) -> NDArray[np.int64]:
        """Return the newest token's rotary position, as an array of one. Pictures may take fewer than their tokens."""
        return self.prompt.position_ids[-1:] + len(self.new_ids)

    @property
    def final_length(self) -> int:
        return len(self.prompt.ids) + self.token_limit


class RunningBatch:
    """The sequences that have a slot in the cache. It holds at most `max_slots` of them, and `max_tokens` places."""

    def __init__(self, max_slots: int, max_tokens: int, device: torch.device) -> None:
        self.sequences: dict[int, Sequence] = {}
        self._max_slots = max_slots
        self._max_tokens = max_tokens
        self._device = device
        self._cache = KeyValueCache()
        # This is the prompt that each slot holds. One that has ended can still be copied from.
        self._contents: dict[int, NDArray[np.int64]] = {}

    def try_to_add(self, sequence: Sequence) -> bool:
        """Give the sequence the lowest free slot, if there is room for it and for all others until they end."""
        slot = next(slot for slot in range(len(self.sequences) + 1) if slot not in self.sequences)
        extended = self.sequences | {slot: sequence}
        if self.sequences and (slot >= self._max_slots or _places_needed(extended) > self._max_tokens):
            return False
        self.sequences = extended
        return True

    def make_room(self) -> list[Sequence]:
        """After token limits have risen, give up the highest slots, and return their sequences to be started again."""
        removed = []
        while max(self.sequences, default=0) > 0 and _places_needed(self.sequences) > self._max_tokens:
            sequence = self.sequences.pop(max(self.sequences))
            sequence.new_ids.clear()
            removed.append(sequence)
        return removed

    def next_pass(self) -> tuple[GenerationPass, list[int]]:
        """Return the inputs for one more token of every sequence, and their slots in the order of the logits."""
        self._fit_cache()
        running = {slot: sequence for slot, sequence in self.sequences.items() if sequence.new_ids}
        starting = {slot: sequence.prompt for slot, sequence in self.sequences.items() if not sequence.new_ids}
        newest_positions = [sequence.length - 1 for sequence in running.values()]
        ids = [np.array([sequence.new_ids[-1] for sequence in running.values()], np.int64)]
        positions = [sequence.newest_position_id for sequence in running.values()]
        is_image = [np.zeros(len(running), bool)]
        pictures = []
        placed_prompts = []
        for slot, prompt in starting.items():
            placed = self._place(slot, prompt)
            placed_prompts.append(placed)
            ids.append(prompt.ids[placed.shared :])
            positions.append(prompt.position_ids[placed.shared :])
            is_image.append(prompt.content[placed.shared :] < 0)
            # All tokens of a picture have one content, so it is shared whole or not at all.
            pictures += prompt.pictures_from(placed.shared)

        rows_by_sequence = [1] * len(running) + [placed.length - placed.shared for placed in placed_prompts]
        inputs = GenerationPass(
            input_ids=self._to_device(np.concatenate(ids)),
            position_ids=self._to_device(np.concatenate(positions)),
            tiles=join_tiles([picture.tiles for picture in pictures]).to(self._device) if pictures else None,
            grids=tuple(picture.grid for picture in pictures if picture.grid),
            image_positions=self._to_device(np.flatnonzero(np.concatenate(is_image))),
            last_rows=self._to_device(np.cumsum(rows_by_sequence) - 1),
            attention=CachedAttention(self._cache, list(running), newest_positions, placed_prompts),
        )
        return inputs, [*running, *starting]

    def _place(self, slot: int, prompt: Prompt) -> StartingPrompt:
        """Find the slot that starts most like the prompt. The last token always runs, as it gives the logits."""
        shared_by_slot = {
            other: _common_length(prompt.content[:-1], content) for other, content in self._contents.items()
        }
        donor = max(shared_by_slot, key=shared_by_slot.__getitem__, default=slot)
        self._contents[slot] = prompt.content
        return StartingPrompt(slot, len(prompt.ids), shared_by_slot.get(donor, 0), donor)

    def _fit_cache(self) -> None:
        """Grow the cache for the next pass. It shrinks only where it would otherwise pass its limit."""
        cache = self._cache
        slots = max(self.sequences) + 1
        longest = max(sequence.length for sequence in self.sequences.values())
        length = math.ceil(longest / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE
        if slots <= cache.slots and length <= cache.length:
            return
        roomy_slots = cache.slots if slots <= cache.slots else min(self._max_slots, 2 * slots)
        if roomy_slots * max(length, cache.length) <= self._max_tokens:
            slots = roomy_slots
            length = max(length, cache.length)
        cache.slots = slots
        cache.length = length
        self._contents = {
            slot: content for slot, content in self._contents.items() if slot < slots and len(content) <= length
        }

    def _to_device(self, numbers: NDArray[np.int64]) -> torch.Tensor:
        return torch.from_numpy(numbers).to(self._device)


def _places_needed(sequences: dict[int, Sequence]) -> int:
    """Return the size of a cache that holds these sequences, in their slots, until all have ended."""
    return (max(sequences) + 1) * max(sequence.final_length for sequence in sequences.values())


def _common_length(left: NDArray[np.int64], right: NDArray[np.int64]) -> int:
    length = min(len(left), len(right))
    differences = np.flatnonzero(left[:length] != right[:length])
    return int(differences[0]) if len(differences) else length
