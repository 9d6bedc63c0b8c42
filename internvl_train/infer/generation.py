"""Generation, with training's token ids and pixels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.loader.rendering import Rendering, render
from internvl_train.data.media.tile_grids import TileShape, tiles_per_image
from internvl_train.data.sources.sample import Sample
from internvl_train.distributed.devices import compute_dtype, local_device
from internvl_train.model.blueprint import Blueprint
from internvl_train.model.formats.loading import load_model
from internvl_train.model.pixels import Normalize

_SAMPLED_AT_ONCE = 8


class Prompt(NamedTuple):
    ids: Tensor
    tiles: list[Tensor]


class AnswerGenerator:
    def __init__(self, blueprint: Blueprint, seed: int = 0) -> None:
        """`seed` draws the projector of a model that is assembled from parts."""
        self._blueprint, self._device = blueprint, local_device()
        self._chat = ChatFormat.of(blueprint.tokenizer, blueprint.system_prompt)
        self._model = load_model(blueprint, compute_dtype("auto", self._device), seed).to(self._device)
        self._normalize = Normalize(blueprint.preprocessing).to(self._device)

    def prompt(self, sample: Sample, max_tiles: int | None = None, frames: int = 0, timestamps: bool = False) -> Prompt:
        """`max_tiles` defaults to the limit that the model was trained with."""
        limit = tiles_per_image(max_tiles or self._blueprint.preprocessing.max_tiles, len(sample.images))
        tile = TileShape(self._blueprint.tile_size, self._blueprint.tokens_per_tile)
        text, pictures = render(sample, Rendering(int(limit), frames, timestamps), self._chat, tile)
        return Prompt(torch.tensor(text.ids + self._chat.answer_header), [picture.tiles for picture in pictures])

    def count_tokens(self, text: str) -> int:
        return self._chat.count_tokens(text)

    def answer(self, prompts: Sequence[Prompt], token_limits: Sequence[int]) -> list[str]:
        """Greedy. Each is cut at its own limit, so that it does not depend on the others."""
        answers = self._generate(prompts, max_new_tokens=max(token_limits))
        return [self._text(answer[:limit]) for answer, limit in zip(answers, token_limits, strict=True)]

    def sample(self, prompt: Prompt, token_limit: int, count: int, temperature: float, seed: int) -> list[str]:
        torch.manual_seed(seed)
        options = {"max_new_tokens": token_limit, "do_sample": True, "temperature": temperature, "top_k": 0}
        batches = ([prompt] * min(_SAMPLED_AT_ONCE, count - done) for done in range(0, count, _SAMPLED_AT_ONCE))
        return [self._text(answer) for batch in batches for answer in self._generate(batch, **options)]

    def _text(self, ids: list[int]) -> str:
        # Special tokens are kept: `<ref>` and `<box>` belong to the answer.
        text: str = self._blueprint.tokenizer.decode(
            ids[: [*ids, self._chat.turn_end_id].index(self._chat.turn_end_id)]
        )
        return text

    def _generate(self, prompts: Sequence[Prompt], **options: Any) -> list[list[int]]:
        end = self._chat.turn_end_id
        ids = pad_sequence([prompt.ids for prompt in prompts], True, end, "left")
        mask = pad_sequence([torch.ones_like(prompt.ids) for prompt in prompts], True, 0, "left")
        tiles = [image for prompt in prompts for image in prompt.tiles]
        inputs = {"input_ids": ids.to(self._device), "attention_mask": mask.to(self._device)}
        if tiles:
            inputs["pixel_values"] = self._normalize(torch.cat(tiles).to(self._device))
        generated: list[list[int]] = self._model.generate(**inputs, **options)[:, ids.shape[1] :].tolist()
        return generated
