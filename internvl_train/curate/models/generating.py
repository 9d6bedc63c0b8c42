"""Generates with a transformers model in this process."""

from collections.abc import Iterator
from io import BytesIO
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import LogitsProcessorList

from internvl_train.curate.models.loading import load_model, load_processor
from internvl_train.curate.models.prompted_step import Asker, Reply, Request
from internvl_train.errors import UserError


class _OwnNoise:
    """The largest of the logits plus Gumbel noise is a sample. Each row has its own seed, whatever its batch."""

    def __init__(self, seeds: list[int], temperature: float, device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        self._temperature = temperature

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        noise = [torch.empty_like(scores[0]).exponential_(generator=generator) for generator in self._generators]
        return scores / self._temperature - torch.stack(noise).log()


@torch.inference_mode()
def generate(step: Asker, requests: list[Request], max_new_tokens: int) -> Iterator[tuple[Request, Reply]]:
    sees = requests[0].jpeg is not None
    model = load_model("AutoModelForImageTextToText" if sees else "AutoModelForCausalLM", step.model)
    processor = load_processor("AutoProcessor" if sees else "AutoTokenizer", step.model)
    tokenizer = getattr(processor, "tokenizer", processor)
    if not processor.chat_template:
        raise UserError(f"{step.model}: has no chat template. Name an instruction-tuned model.")
    tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token

    def chat(request: Request) -> str:
        # A sample must not end the user's turn and speak for the model.
        prompt = request.prompt
        for token in tokenizer.all_special_tokens:
            prompt = prompt.replace(token, f"{token[0]} {token[1:]}")
        content: Any = [{"type": "image"}, {"type": "text", "text": prompt}] if sees else prompt
        messages, options = [{"role": "user", "content": content}], {} if sees else step.options
        return str(processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options))

    room = getattr(model.config.get_text_config(), "max_position_embeddings", 2**31) - max_new_tokens
    chats = {request: chat(request) for request in requests}
    for request in requests:
        if (tokens := len(tokenizer(chats[request], add_special_tokens=False)["input_ids"])) > room:
            del chats[request]
            yield request, Reply("", refusal=f"the prompt has {tokens:,} tokens, and the model has room for {room:,}")
    if not chats:
        return
    pictures = {"images": [[Image.open(BytesIO(one.jpeg or b""))] for one in chats], **step.options} if sees else {}
    inputs = processor(
        text=list(chats.values()), padding=True, add_special_tokens=False, return_tensors="pt", **pictures
    )
    noise = [_OwnNoise([request.seed for request in chats], step.temperature, model.device)] if step.temperature else []
    stops = model.generation_config.eos_token_id
    stops = sorted({*(stops if isinstance(stops, list) else [stops]), tokenizer.eos_token_id} - {None})
    output = model.generate(
        **(inputs.to(model.device, model.dtype) if sees else inputs.to(model.device)),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        num_beams=1,
        logits_processor=LogitsProcessorList(noise),
        eos_token_id=stops,
        pad_token_id=tokenizer.pad_token_id,
    )
    for request, ids in zip(chats, output[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
        end = next((at for at, token in enumerate(ids) if token in stops), None)
        yield request, Reply(tokenizer.decode(ids[:end], skip_special_tokens=True), end is None)
