"""Generates answers on this process's device, with the blocks that training uses.

Threads decode the images ahead. `batching.py` keeps the batch full, and `model/kv_cache.py` has the attention.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, replace
from enum import IntEnum
from itertools import islice
from typing import Self

import numpy as np
import torch
from torch import Tensor

from internvl_train.distributed.devices import compute_dtype, free_bytes, has_native_kernels, local_device
from internvl_train.distributed.host_memory import reusing_freed_memory
from internvl_train.distributed.workers import available_cores, map_ahead_in_threads
from internvl_train.errors import BadSample
from internvl_train.infer.batching import RunningBatch, Sequence
from internvl_train.infer.limits import BATCH_SIZE
from internvl_train.infer.prompts import Prompt, build_prompt
from internvl_train.infer.requests import Outcome, Reply, Request
from internvl_train.model.blocks.kernels import Kernels
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats.loading import memory_map_model
from internvl_train.model.kv_cache import GenerationPass
from internvl_train.model.layers import attention_head_size
from internvl_train.model.prepare import build_from_blocks

# Prompts join a pass until it has this many of their tokens. This bounds the activations.
_PROMPT_TOKENS_PER_PASS = {"cuda": 16384, "cpu": 1024}
# The cache may take this share of the memory that is free at the start. The rest is for activations.
_CACHE_SHARE = 0.5
_MAX_LOADING_THREADS = 8


class PassKind(IntEnum):
    """What a rank's next pass must run. Under a sharding engine, all ranks run the highest kind that any needs."""

    NOTHING = 0
    LLM = 1
    VIT_AND_LLM = 2


@dataclass
class AnswerGenerator:
    """An `Answerer` for a model in this process. `run_pass` returns the logits of a pass, without a gradient."""

    blueprint: Blueprint
    run_pass: Callable[[GenerationPass], Tensor]
    device: torch.device
    dtype: torch.dtype
    batch_size: int = BATCH_SIZE
    # This is called before each pass, and returns the kind of pass that all ranks are to run.
    agree: Callable[[int], int] = int
    around_generation: Callable[[], AbstractContextManager[None]] = nullcontext

    @classmethod
    def load(cls, blueprint: Blueprint, batch_size: int = BATCH_SIZE, seed: int = 0, precision: str = "auto") -> Self:
        """Load a whole model. `seed` initializes the projector of one that is assembled from parts."""
        device = local_device()
        dtype = compute_dtype(precision, device)
        vlm = memory_map_model(blueprint, seed).requires_grad_(False)
        model = build_from_blocks(vlm, blueprint.preprocessing, Kernels(native=has_native_kernels(device, dtype)))
        model.load_unsharded(device, dtype)
        return cls(
            blueprint,
            torch.inference_mode()(model.eval().next_token_logits),
            device,
            dtype,
            batch_size,
            around_generation=reusing_freed_memory if device.type == "cpu" else nullcontext,
        )

    def count_tokens(self, text: str) -> int:
        return self.blueprint.chat_format.count_tokens(text)

    def fingerprint(self) -> str:
        blueprint = self.blueprint
        own = blueprint.preprocessing.own
        # Stored answers are found by this text, so it has only the settings that are in use.
        pictures = f"{blueprint.preprocessing} {own}" if own.differences() else str(blueprint.preprocessing)
        if not blueprint.family.has_separate_tiles:  # The weights do not tell its sizes.
            pictures += f" {blueprint.tile_shape}"
        return f"{blueprint.weights_fingerprint()} {blueprint.chat_format.fingerprint} {pictures}"

    def check_continues_answers(self) -> None:
        """It always does."""

    def answer(self, requests: Iterable[Request]) -> Generator[Outcome, None, None]:
        loaded = self._load_ahead(requests)
        # These are the requests that have sequences left, with the replies so far.
        votes: dict[Sequence, tuple[Request, list[Sequence]]] = {}
        failures: list[Outcome] = []

        def sequences() -> Iterator[Sequence]:
            for request, prompt in loaded:
                if isinstance(prompt, BadSample):
                    failures.append((request, prompt))
                    continue
                siblings = _sequences_for(request, prompt)
                votes.update(dict.fromkeys(siblings, (request, siblings)))
                yield from siblings

        with closing(loaded), self.around_generation():
            for sequence in self._generate(sequences()):
                request, siblings = votes.pop(sequence)
                if not any(sibling in votes for sibling in siblings):
                    yield request, [self._reply(sibling) for sibling in siblings]
                while failures:
                    yield failures.pop(0)
        yield from failures

    def _load_ahead(self, requests: Iterable[Request]) -> Generator[tuple[Request, Prompt | BadSample], None, None]:
        """Build the prompts on other threads. Those get no pools of their own, which would slow a model on a CPU."""
        threads = min(_MAX_LOADING_THREADS, available_cores())
        models_threads = torch.get_num_threads()
        try:
            yield from map_ahead_in_threads(self._load, requests, threads, max(threads, self.batch_size), _use_one_core)
        finally:
            torch.set_num_threads(models_threads)  # The setting is each thread's own, but new ones take the latest.

    def _load(self, request: Request) -> tuple[Request, Prompt | BadSample]:
        question = request.question
        try:
            return request, build_prompt(
                question.sample,
                self.blueprint,
                question.max_tiles,
                question.frame_limits_for(self.blueprint.preprocessing.own.frames_by_motion),
                request.answer_start,
            )
        except BadSample as error:
            return request, error

    def _generate(self, sequences: Iterator[Sequence]) -> Iterator[Sequence]:
        """Yield each sequence once it has ended."""
        batch = RunningBatch(self.batch_size, self._cache_tokens(), self.device)
        waiting = deque(islice(sequences, 1))
        while True:
            waiting.extendleft(batch.make_room())
            prompt_tokens = 0
            while (
                waiting and prompt_tokens < _PROMPT_TOKENS_PER_PASS[self.device.type] and batch.try_to_add(waiting[0])
            ):
                prompt_tokens += waiting.popleft().length
                waiting.extend(islice(sequences, 0 if waiting else 1))
            if not batch.sequences:
                break
            inputs, slots = batch.next_pass()
            kind = self.agree(PassKind.LLM if inputs.tiles is None else PassKind.VIT_AND_LLM)
            tokens = _pick_tokens(self._run(inputs, kind), [batch.sequences[slot] for slot in slots])
            for slot, token in zip(slots, tokens, strict=True):
                batch.sequences[slot].new_ids.append(token)
                if self._has_ended(batch.sequences[slot]):
                    yield batch.sequences.pop(slot)
        while kind := self.agree(PassKind.NOTHING):
            self._run(self._idle_pass(), kind)

    def _run(self, inputs: GenerationPass, kind: int) -> Tensor:
        if kind == PassKind.VIT_AND_LLM and inputs.tiles is None:
            inputs = replace(inputs, tiles=self.blueprint.tile_shape.no_tiles().to(self.device))
        return self.run_pass(inputs)

    def _idle_pass(self) -> GenerationPass:
        """Return a pass of one token, with which a rank that has finished keeps in step with the others."""
        ids = np.array([self.blueprint.chat_format.turn_end_id])
        batch = RunningBatch(max_slots=1, max_tokens=1, device=self.device)
        position_ids = self.blueprint.tile_shape.position_ids(torch.arange(1), torch.arange(0), ())
        batch.try_to_add(Sequence(Prompt(ids, position_ids.numpy(), pictures=[], content=ids), token_limit=1))
        return batch.next_pass()[0]

    def _cache_tokens(self) -> int:
        """Return how many tokens' keys and values there is memory for."""
        llm = self.blueprint.config.text_config
        key_heads = getattr(llm, "num_key_value_heads", None) or llm.num_attention_heads
        bytes_per_token = 2 * llm.num_hidden_layers * key_heads * attention_head_size(llm) * self.dtype.itemsize
        return int(_CACHE_SHARE * free_bytes(self.device) / bytes_per_token)

    def _has_ended(self, sequence: Sequence) -> bool:
        """Say whether the sequence is whole or at its limit. One that is thinking first gets its spare tokens."""
        if sequence.new_ids[-1] == self.blueprint.chat_format.turn_end_id:
            return True
        if len(sequence.new_ids) == sequence.token_limit and "<think>" in self._reply(sequence).text:
            sequence.token_limit += sequence.spare_tokens
            sequence.spare_tokens = 0
        return len(sequence.new_ids) == sequence.token_limit

    def _reply(self, sequence: Sequence) -> Reply:
        is_cut = sequence.new_ids[-1] != self.blueprint.chat_format.turn_end_id
        new_ids = sequence.new_ids if is_cut else sequence.new_ids[:-1]
        # Special tokens are kept: `<ref>` and `<box>` belong to the answer.
        return Reply(self.blueprint.tokenizer.decode([*sequence.prompt.started_ids, *new_ids]), is_cut)


def _use_one_core() -> None:
    torch.get_num_threads()  # A thread's first call resets its setting.
    torch.set_num_threads(1)


def _sequences_for(request: Request, prompt: Prompt) -> list[Sequence]:
    """Return a sequence for each vote. Each has its own seed, so that neither batches nor ranks change the draws."""
    return [
        Sequence(
            prompt,
            request.token_limit,
            request.tokens_for_a_thought,
            seed=(request.seed, vote) if request.votes > 1 else None,
            temperature=request.temperature,
        )
        for vote in range(request.votes)
    ]


def _pick_tokens(logits: Tensor, sequences: list[Sequence]) -> list[int]:
    """Return each sequence's next token: the likeliest, or one that is drawn from the whole vocabulary."""
    tokens = logits.argmax(dim=1)
    draws = [
        (row, np.random.default_rng([*sequence.seed, len(sequence.new_ids)]).random(), sequence.temperature)
        for row, sequence in enumerate(sequences)
        if sequence.seed
    ]
    if draws:
        rows, uniforms, temperatures = (
            torch.tensor(column, device=logits.device) for column in zip(*draws, strict=True)
        )
        cumulative = (logits[rows].float() / temperatures[:, None]).softmax(dim=1).cumsum(dim=1)
        tokens[rows] = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:])[:, 0]
    picked: list[int] = tokens.tolist()
    return picked
