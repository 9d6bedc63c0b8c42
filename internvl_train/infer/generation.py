"""Generates answers from the same token ids and pixels that training gives the model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.loader.rendering import RenderSettings, render
from internvl_train.data.media.tile_grids import TileShape, tiles_per_image
from internvl_train.data.sources.sample import Sample
from internvl_train.distributed.devices import compute_dtype, local_device
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats.loading import load_model
from internvl_train.model.pixel_normalization import Normalize

_SAMPLING_BATCH_SIZE = 8


class Prompt(NamedTuple):
    """A conversation up to the header of the answer that the model is to give."""

    ids: Tensor  # [tokens]
    tiles: list[Tensor]  # [tiles, 3, size, size] in uint8, for each image or frame


class AnswerGenerator:
    """A whole model on this process's device, which answers prompts.

    `seed` initializes the projector of a model that is assembled from parts.
    """

    def __init__(self, blueprint: Blueprint, seed: int = 0) -> None:
        self._blueprint = blueprint
        self._device = local_device()
        self._chat = ChatFormat.of(blueprint.tokenizer, blueprint.system_prompt)
        self._model = load_model(blueprint, compute_dtype("auto", self._device), seed).to(self._device)
        self._normalize = Normalize(blueprint.preprocessing).to(self._device)

    def prompt(self, sample: Sample, max_tiles: int | None = None, frames: int = 0, timestamps: bool = False) -> Prompt:
        """Tokenize and tile a sample that ends in a question. `max_tiles` defaults to the model's training limit."""
        max_tiles = max_tiles or self._blueprint.preprocessing.max_tiles
        rendering = RenderSettings(int(tiles_per_image(max_tiles, len(sample.images))), frames, timestamps)
        tile_shape = TileShape(self._blueprint.tile_size, self._blueprint.tokens_per_tile)
        rendered = render(sample, rendering, self._chat, tile_shape)
        ids = torch.tensor(rendered.text.ids + self._chat.answer_header)
        return Prompt(ids, [picture.tiles for picture in rendered.pictures])

    def count_tokens(self, text: str) -> int:
        return self._chat.count_tokens(text)

    def generate_greedily(self, prompts: Sequence[Prompt], token_limits: Sequence[int]) -> list[str]:
        """Answer the prompts in one batch. Each answer is cut at its own limit, so that no other prompt affects it."""
        new_ids = self._generate(prompts, max_new_tokens=max(token_limits))
        return [self._decode(ids[:limit]) for ids, limit in zip(new_ids, token_limits, strict=True)]

    def sample_answers(self, prompt: Prompt, token_limit: int, count: int, temperature: float, seed: int) -> list[str]:
        """Draw `count` answers to one prompt, from the whole vocabulary."""
        torch.manual_seed(seed)
        answers = []
        for start in range(0, count, _SAMPLING_BATCH_SIZE):
            batch = [prompt] * min(_SAMPLING_BATCH_SIZE, count - start)
            new_ids = self._generate(
                batch, max_new_tokens=token_limit, do_sample=True, temperature=temperature, top_k=0
            )
            answers += [self._decode(ids) for ids in new_ids]
        return answers

    def _generate(self, prompts: Sequence[Prompt], **options: Any) -> list[list[int]]:
        """Run transformers' `generate` on a left-padded batch, and return each prompt's new token ids."""
        prompt_ids = [prompt.ids for prompt in prompts]
        pad_id = self._chat.turn_end_id
        # Both are [batch, tokens of the longest prompt].
        input_ids = pad_sequence(prompt_ids, batch_first=True, padding_value=pad_id, padding_side="left")
        mask = pad_sequence([torch.ones_like(ids) for ids in prompt_ids], batch_first=True, padding_side="left")
        inputs = {"input_ids": input_ids.to(self._device), "attention_mask": mask.to(self._device)}
        tiles = [image_tiles for prompt in prompts for image_tiles in prompt.tiles]
        if tiles:
            inputs["pixel_values"] = self._normalize(torch.cat(tiles).to(self._device))
        output_ids = self._model.generate(**inputs, **options)
        new_ids: list[list[int]] = output_ids[:, input_ids.shape[1] :].tolist()
        return new_ids

    def _decode(self, ids: list[int]) -> str:
        """Return the text up to the end of the turn."""
        if self._chat.turn_end_id in ids:
            ids = ids[: ids.index(self._chat.turn_end_id)]
        # Special tokens are kept: `<ref>` and `<box>` belong to the answer.
        text: str = self._blueprint.tokenizer.decode(ids)
        return text
