"""Forward passes of the models that score and embed."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image

from internvl_train.config.problems import nearest
from internvl_train.curate.models.loading import load_model, load_processor
from internvl_train.curate.words import encodable
from internvl_train.errors import UserError

# Bounds the logits: at 152,000 words this many are 1.2 GB in bf16.
_TOKENS_AT_ONCE = 4096


def _pixels(name: str, model: Any, pictures: Sequence[Image.Image]) -> Any:
    processor = load_processor("AutoImageProcessor", name)
    return processor(list(pictures), return_tensors="pt").to(model.device, model.dtype)


@torch.inference_mode()
def caption_similarities(name: str, pictures: Sequence[Image.Image], captions: Sequence[str]) -> list[float]:
    model = load_model("AutoModel", name)
    if not (hasattr(model, "get_image_features") and hasattr(model, "get_text_features")):
        raise UserError(f"{name}: does not embed both images and texts. Name a SigLIP or CLIP model.")
    # SigLIP reads its last position, and was trained on lower case that is padded to the full length.
    length = model.config.text_config.max_position_embeddings
    texts = load_processor("AutoTokenizer", name)(
        [encodable(caption).lower() for caption in captions],
        padding="max_length",
        max_length=length,
        truncation=True,
        return_tensors="pt",
    )
    output = model(**texts.to(model.device), **_pixels(name, model, pictures))
    return F.cosine_similarity(output.image_embeds.float(), output.text_embeds.float()).tolist()


@torch.inference_mode()
def picture_similarity(name: str, one: Image.Image, other: Image.Image) -> float:
    model = load_model("AutoModel", name)
    output = getattr(model, "get_image_features", model)(**_pixels(name, model, [one, other]))
    # A ViT's pooler is often not in its checkpoint.
    is_class_token = model.config.model_type in ("vit", "deit")
    first, second = (output.last_hidden_state[:, 0] if is_class_token else output.pooler_output).flatten(1).float()
    return float(F.cosine_similarity(first, second, dim=0))


@torch.inference_mode()
def text_similarity(name: str, one: str, other: str) -> float:
    model, tokenizer = load_model("AutoModel", name), load_processor("AutoTokenizer", name)
    length = min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 512))
    first, second = (
        model(**tokenizer(encodable(text), truncation=True, max_length=length, return_tensors="pt").to(model.device))
        .last_hidden_state[0]
        .float()
        .mean(0)
        for text in (one, other)
    )
    return float(F.cosine_similarity(first, second, dim=0))


@torch.inference_mode()
def label_scores(name: str, labels: Sequence[str], pictures: Sequence[Image.Image]) -> list[float]:
    """The probability of any of the labels, or the output itself of a model that has only one."""
    model = load_model("AutoModelForImageClassification", name)
    known = {number: str(label).lower() for number, label in model.config.id2label.items()}
    if len(known) > 1 and not labels:
        raise UserError(
            f"{name}: has several labels ({', '.join(known.values()):.200}). Name some in the step's `labels`."
        )
    for label in labels:
        if label.lower() not in known.values():
            raise UserError(
                f"{name}: has no label `{label}`. Did you mean `{nearest(label, known.values(), cutoff=0)}`?"
            )
    logits = model(**_pixels(name, model, pictures)).logits.float()
    if len(known) == 1:
        return list(logits[:, 0].tolist())
    chosen = [number for number, label in known.items() if label in map(str.lower, labels)]
    if model.config.problem_type == "multi_label_classification":
        return list(logits[:, chosen].sigmoid().amax(1).tolist())
    return list(logits.softmax(1)[:, chosen].sum(1).tolist())


@torch.inference_mode()
def perplexities(name: str, texts: Sequence[str], min_tokens: int, max_tokens: int) -> list[float | None]:
    """Of every token but the first. None for a text that is too short to judge."""
    model, tokenizer = load_model("AutoModelForCausalLM", name), load_processor("AutoTokenizer", name)
    length = min(max_tokens, getattr(model.config, "max_position_embeddings", max_tokens))
    encoded = tokenizer(list(map(encodable, texts)), truncation=True, max_length=length)["input_ids"]
    waiting = sorted((at for at, ids in enumerate(encoded) if len(ids) >= min_tokens), key=lambda at: -len(encoded[at]))
    results: list[float | None] = [None] * len(texts)
    while waiting:
        count = max(1, _TOKENS_AT_ONCE // len(encoded[waiting[0]]))
        batch, waiting = waiting[:count], waiting[count:]
        # Padding on the right is never attended to.
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(encoded[at]) for at in batch], batch_first=True).to(
            model.device
        )
        for at, own, logits in zip(batch, ids, model(input_ids=ids, use_cache=False).logits, strict=True):
            tokens = len(encoded[at])
            results[at] = float(F.cross_entropy(logits[: tokens - 1].float(), own[1:tokens]).exp())
    return results
