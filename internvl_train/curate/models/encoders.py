"""Runs the forward passes of the models that score and embed. It imports torch, so steps import it only as they run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from internvl_train.config.error_messages import closest_match
from internvl_train.curate.models.loading import load_model, load_processor
from internvl_train.curate.words import replace_surrogates
from internvl_train.errors import UserError

# This bounds the logits: with a vocabulary of 152,000, this many tokens' are 1.2 GB in bf16.
_MAX_TOKENS_PER_FORWARD = 4096
# This is BERT's, for a text encoder whose config gives none.
_DEFAULT_MAX_POSITIONS = 512


def _image_inputs(model_name: str, model: Any, pictures: Sequence[Image.Image]) -> Any:
    processor = load_processor("AutoImageProcessor", model_name)
    return processor(list(pictures), return_tensors="pt").to(model.device, model.dtype)


@torch.inference_mode()
def caption_similarities(model_name: str, pictures: Sequence[Image.Image], captions: Sequence[str]) -> list[float]:
    """Return the cosine of each picture's embedding and its own caption's."""
    model = load_model("AutoModel", model_name)
    if not (hasattr(model, "get_image_features") and hasattr(model, "get_text_features")):
        raise UserError(f"{model_name}: does not embed both images and texts. Name a SigLIP or CLIP model.")
    tokenizer = load_processor("AutoTokenizer", model_name)
    # SigLIP reads its last position, and was trained on lower case that is padded to the full length.
    text_inputs = tokenizer(
        [replace_surrogates(caption).lower() for caption in captions],
        padding="max_length",
        max_length=model.config.text_config.max_position_embeddings,
        truncation=True,
        return_tensors="pt",
    )
    output = model(**text_inputs.to(model.device), **_image_inputs(model_name, model, pictures))
    return F.cosine_similarity(output.image_embeds.float(), output.text_embeds.float()).tolist()


@torch.inference_mode()
def embed_pictures(model_name: str, pictures: Sequence[Image.Image]) -> NDArray[np.float32]:
    """Return unit vectors [pictures, hidden], from a vision model or the vision half of a model like CLIP."""
    model = load_model("AutoModel", model_name)
    encode = getattr(model, "get_image_features", model)
    output = encode(**_image_inputs(model_name, model, pictures))
    # A ViT's pooler is often not in its checkpoint.
    uses_class_token = model.config.model_type in ("vit", "deit")
    pooled = output.last_hidden_state[:, 0] if uses_class_token else output.pooler_output
    return F.normalize(pooled.flatten(1).float()).cpu().numpy()


@torch.inference_mode()
def embed_texts(model_name: str, texts: Sequence[str]) -> NDArray[np.float32]:
    """Return unit vectors [texts, hidden], each from the mean of its tokens' hidden states."""
    model = load_model("AutoModel", model_name)
    tokenizer = load_processor("AutoTokenizer", model_name)
    max_positions = getattr(model.config, "max_position_embeddings", _DEFAULT_MAX_POSITIONS)
    max_length = min(tokenizer.model_max_length, max_positions)
    token_ids = tokenizer(list(map(replace_surrogates, texts)), truncation=True, max_length=max_length)["input_ids"]
    sequences = [torch.tensor(ids, dtype=torch.long) for ids in token_ids]
    input_ids = pad_sequence(sequences, batch_first=True, padding_value=tokenizer.pad_token_id or 0).to(model.device)
    mask = pad_sequence([torch.ones_like(ids) for ids in sequences], batch_first=True).to(model.device)
    hidden_states = model(input_ids=input_ids, attention_mask=mask).last_hidden_state  # [texts, tokens, hidden]
    return F.normalize((hidden_states.float() * mask[..., None]).sum(1)).cpu().numpy()


def picture_similarity(model_name: str, first: Image.Image, second: Image.Image) -> float:
    """Return the cosine of two pictures' embeddings."""
    return float(np.dot(*embed_pictures(model_name, [first, second])))


def text_similarity(model_name: str, first: str, second: str) -> float:
    return float(np.dot(*embed_texts(model_name, [first, second])))


@torch.inference_mode()
def detect_objects(model_name: str, picture: Image.Image, min_score: float) -> list[tuple[str, list[float]]]:
    """Return each object's name and its corners, in fractions of the picture. A batch's padding would change them."""
    model = load_model("AutoModelForObjectDetection", model_name)
    processor = load_processor("AutoImageProcessor", model_name)
    output = model(**_image_inputs(model_name, model, [picture]))
    (found,) = processor.post_process_object_detection(output, threshold=min_score)
    names = [model.config.id2label[label] for label in found["labels"].tolist()]
    return list(zip(names, found["boxes"].float().tolist(), strict=True))


@torch.inference_mode()
def label_scores(model_name: str, labels: Sequence[str], pictures: Sequence[Image.Image]) -> list[float]:
    """Return for each picture the probability of any of the labels, or the output of a model that has only one."""
    model = load_model("AutoModelForImageClassification", model_name)
    label_by_id = {label_id: str(label).lower() for label_id, label in model.config.id2label.items()}
    _check_labels(model_name, labels, list(label_by_id.values()))
    logits = model(**_image_inputs(model_name, model, pictures)).logits.float()  # [pictures, labels]
    if len(label_by_id) == 1:
        return list(logits[:, 0].tolist())
    wanted_labels = {label.lower() for label in labels}
    label_ids = [label_id for label_id, label in label_by_id.items() if label in wanted_labels]
    if model.config.problem_type == "multi_label_classification":
        return list(logits[:, label_ids].sigmoid().amax(1).tolist())
    return list(logits.softmax(1)[:, label_ids].sum(1).tolist())


def _check_labels(model_name: str, labels: Sequence[str], model_labels: list[str]) -> None:
    if len(model_labels) > 1 and not labels:
        raise UserError(
            f"{model_name}: has several labels ({', '.join(model_labels):.200}). Name some in the step's `labels`."
        )
    for label in labels:
        if label.lower() not in model_labels:
            suggestion = closest_match(label, model_labels, cutoff=0)
            raise UserError(f"{model_name}: has no label `{label}`. Did you mean `{suggestion}`?")


@torch.inference_mode()
def perplexities(model_name: str, texts: Sequence[str], min_tokens: int, max_tokens: int) -> list[float | None]:
    """Return each text's perplexity over every token but the first, or None for one that is too short to judge."""
    model = load_model("AutoModelForCausalLM", model_name)
    tokenizer = load_processor("AutoTokenizer", model_name)
    max_length = min(max_tokens, getattr(model.config, "max_position_embeddings", max_tokens))
    token_ids = tokenizer([replace_surrogates(text) for text in texts], truncation=True, max_length=max_length)[
        "input_ids"
    ]
    lengths = [len(ids) for ids in token_ids]

    # The longest go first, so that the first text of a batch gives its padded length.
    waiting = [index for index, length in enumerate(lengths) if length >= min_tokens]
    waiting.sort(key=lambda index: -lengths[index])
    scores: list[float | None] = [None] * len(texts)
    while waiting:
        batch_size = max(1, _MAX_TOKENS_PER_FORWARD // lengths[waiting[0]])
        batch = waiting[:batch_size]
        waiting = waiting[batch_size:]
        # Padding on the right is never attended to, so it needs no mask.
        sequences = [torch.tensor(token_ids[index]) for index in batch]
        input_ids = pad_sequence(sequences, batch_first=True).to(model.device)  # [batch, tokens]
        batch_scores = _batch_perplexities(model, input_ids, [lengths[index] for index in batch])
        for index, score in zip(batch, batch_scores, strict=True):
            scores[index] = score
    return scores


def _batch_perplexities(model: Any, input_ids: Tensor, lengths: list[int]) -> list[float]:
    batch_logits = model(input_ids=input_ids, use_cache=False).logits  # [batch, tokens, vocabulary]
    return [
        float(F.cross_entropy(logits[: length - 1].float(), ids[1:length]).exp())
        for ids, logits, length in zip(input_ids, batch_logits, lengths, strict=True)
    ]
