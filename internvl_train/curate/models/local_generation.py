"""Generates replies with a transformers model in this process."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, LogitsProcessorList

from internvl_train.curate.models.client import ModelSettings
from internvl_train.curate.models.loading import load_model, load_processor
from internvl_train.curate.models.request import Reply, Request
from internvl_train.errors import UserError

_UNLIMITED_POSITIONS = 2**31


class _GumbelNoise:
    """A logits processor under which greedy decoding samples: the largest logit plus Gumbel noise is a sample.

    Each sequence has a generator of its own, so its reply does not depend on the rest of its batch.
    """

    def __init__(self, seeds: list[int], temperature: float, device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self._temperature = temperature

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Add the noise to `scores`, of shape [batch, vocabulary]. It is minus the log of an exponential draw."""
        draws = [torch.empty_like(scores[0]).exponential_(generator=generator) for generator in self._generators]
        return scores / self._temperature - torch.stack(draws).log()


def generate(settings: ModelSettings, requests: list[Request]) -> Iterator[tuple[Request, Reply]]:
    """Yield each request with its reply. Requests of like length share a batch, so that little of it is padding."""
    by_length = sorted(requests, key=lambda request: (len(request.pictures), len(request.prompt)))
    for _, group in groupby(by_length, lambda request: bool(request.pictures)):
        while batch := list(islice(group, settings.batch_size)):
            yield from _generate_batch(settings, batch)


@torch.inference_mode()
def _generate_batch(settings: ModelSettings, requests: list[Request]) -> Iterator[tuple[Request, Reply]]:
    """Either all the requests have pictures or none has. `options` go to a VLM's processor, or an LLM's template."""
    model_name = settings.model
    max_new_tokens = settings.max_new_tokens
    has_pictures = bool(requests[0].pictures)
    is_vlm = has_pictures or _is_only_a_vlm(model_name)
    model = load_model("AutoModelForImageTextToText" if is_vlm else "AutoModelForCausalLM", model_name)
    processor = load_processor("AutoProcessor" if is_vlm else "AutoTokenizer", model_name)
    if not processor.chat_template:
        raise UserError(f"{model_name}: has no chat template. Name an instruction-tuned model.")
    tokenizer = getattr(processor, "tokenizer", processor)
    tokenizer.padding_side = "left"
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    max_positions = getattr(model.config.get_text_config(), "max_position_embeddings", _UNLIMITED_POSITIONS)
    max_prompt_tokens = max_positions - max_new_tokens
    chats = {}
    for request in requests:
        content = [
            _break_special_tokens(part, tokenizer) if isinstance(part, str) else part for part in request.content()
        ]
        chat = _render_chat(processor, content, is_vlm, settings.options)
        prompt_tokens = len(tokenizer(chat, add_special_tokens=False)["input_ids"])
        if prompt_tokens <= max_prompt_tokens:
            chats[request] = chat
        else:
            refusal = f"the prompt has {prompt_tokens:,} tokens, and the model has room for {max_prompt_tokens:,}"
            yield request, Reply("", refusal=refusal)
    if not chats:
        return

    arguments = {"text": list(chats.values()), "padding": True, "add_special_tokens": False, "return_tensors": "pt"}
    if has_pictures:
        picture_arguments = {"images": [request.decoded_pictures() for request in chats], **settings.options}
        inputs = processor(**arguments, **picture_arguments).to(model.device, model.dtype)
    else:
        inputs = processor(**arguments).to(model.device)

    logits_processors = LogitsProcessorList()
    if settings.temperature:
        logits_processors.append(_GumbelNoise([request.seed for request in chats], settings.temperature, model.device))
    stop_ids = _stop_token_ids(model, tokenizer)
    sequences = model.generate(
        **inputs,
        max_new_tokens=max_new_tokens,
        do_sample=False,
        num_beams=1,
        logits_processor=logits_processors,
        eos_token_id=stop_ids,
        pad_token_id=tokenizer.pad_token_id,
    )  # [batch, padded prompt + new tokens]
    prompt_length = inputs["input_ids"].shape[1]
    for request, new_ids in zip(chats, sequences[:, prompt_length:].tolist(), strict=True):
        stop = next((position for position, token_id in enumerate(new_ids) if token_id in stop_ids), None)
        yield request, Reply(tokenizer.decode(new_ids[:stop], skip_special_tokens=True), is_cut_off=stop is None)


def _break_special_tokens(prompt: str, tokenizer: Any) -> str:
    """Put a space into each special token, so that a sample cannot end the user's turn and speak for the model."""
    for token in tokenizer.all_special_tokens:
        prompt = prompt.replace(token, f"{token[0]} {token[1:]}")
    return prompt


def _is_only_a_vlm(model_name: str) -> bool:
    """Return whether even a request without pictures needs the model as a VLM."""
    return type(load_processor("AutoConfig", model_name)) not in MODEL_FOR_CAUSAL_LM_MAPPING


def _render_chat(processor: Any, parts: list[str | bytes], is_vlm: bool, options: dict[str, Any]) -> str:
    typed_parts = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    content = typed_parts if is_vlm else parts[0]
    template_options = {} if is_vlm else options
    messages = [{"role": "user", "content": content}]
    return str(processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **template_options))


def _stop_token_ids(model: Any, tokenizer: Any) -> list[int]:
    """Return the end tokens of both the model, which may have none, one or several, and its tokenizer."""
    model_ids = model.generation_config.eos_token_id
    if not isinstance(model_ids, list):
        model_ids = [model_ids]
    return sorted({*model_ids, tokenizer.eos_token_id} - {None})
