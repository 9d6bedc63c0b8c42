"""All that is known of a model before its weights are read. Planning needs no more than this."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    InternVLConfig,
    PreTrainedConfig,
)

from internvl_train.config import ModelConfig
from internvl_train.errors import UserError
from internvl_train.model.estimates.sizes import Sizes
from internvl_train.model.formats import internlm2, layouts, original
from internvl_train.model.formats.pretrained import PretrainedFiles
from internvl_train.model.formats.tokenizer import load_tokenizer, own_system_prompt, with_image_tokens
from internvl_train.tokens import ADDED_TOKENS, IMAGE_CONTEXT, TURN_END, TURN_START


@dataclass(frozen=True)
class Blueprint:
    config: InternVLConfig
    tokenizer: Any
    system_prompt: str
    preprocessing: layouts.Preprocessing
    # The whole model, or the one that gives the ViT.
    base: PretrainedFiles
    # Set when the model is assembled.
    llm: PretrainedFiles | None
    new_token_ids: list[int]

    @property
    def tile_size(self) -> int:
        return int(self.config.vision_config.image_size[0])

    @property
    def tokens_per_tile(self) -> int:
        return int(self.config.image_seq_length)

    @cached_property
    def sizes(self) -> Sizes:
        return Sizes.of(self.config)

    def weights_fingerprint(self) -> str:
        return "+".join(part.fingerprint() for part in (self.base, self.llm) if part)


def read_blueprint(settings: ModelConfig) -> Blueprint:
    base = PretrainedFiles(settings.path or str(settings.vision))
    llm = PretrainedFiles(settings.llm) if settings.llm else None
    config = _assembled_config(base, llm) if llm else layouts.whole_config(base)
    _refuse_unpackable(config.text_config, llm or base)
    _set_tile_size(config, settings.tile_size)

    stored_tokenizer = load_tokenizer(llm or base)
    if llm is None and base.model_type == original.WHOLE_MODEL_TYPE:
        system_prompt = original.system_prompt(base.config)
    else:
        system_prompt = own_system_prompt(llm or base, stored_tokenizer)
    if llm:  # An LLM's own prompt introduces another assistant, one without eyes.
        system_prompt = ""
    tokenizer, new_token_ids = with_image_tokens(stored_tokenizer, settings.new_tokens)
    _set_token_ids(config, tokenizer, new_token_ids)
    missing = " ".join(token for token in tokenizer.convert_ids_to_tokens(new_token_ids) if token in ADDED_TOKENS)
    if missing and not llm:
        raise UserError(f"{base.name}: its tokenizer lacks {missing}. Restore the model's own tokenizer files.")

    # A checkpoint's config may name an attention kernel to download, which would run its code.
    config._attn_implementation = "sdpa"
    if settings.system_prompt is not None:
        system_prompt = settings.system_prompt
    if any(token in system_prompt for token in (TURN_START, TURN_END, *ADDED_TOKENS[:3])):
        raise UserError("model.system_prompt: holds a control token, which a server would not keep as text. Remove it.")
    return Blueprint(config, tokenizer, system_prompt, layouts.preprocessing(base), base, llm, new_token_ids)


def _assembled_config(vision: PretrainedFiles, llm: PretrainedFiles) -> InternVLConfig:
    vision_config = layouts.vision_config(vision)
    try:
        if llm.model_type == internlm2.MODEL_TYPE:
            text_config = original.llm_config(llm, llm.config)
        else:
            text_config = AutoConfig.from_pretrained(llm.folder, trust_remote_code=False)
    except ValueError:
        text_config = None
    if type(text_config) not in MODEL_FOR_CAUSAL_LM_MAPPING or "text_config" in text_config.sub_configs:
        raise UserError(
            f"{llm.name}: a `{llm.model_type}` model is not a text-only causal LM of transformers. "
            "Set model.llm to one, such as Qwen2.5-Instruct or SmolLM2-Instruct."
        )
    text_config.name_or_path = ""
    return InternVLConfig(
        vision_config=vision_config, text_config=text_config, tie_word_embeddings=text_config.tie_word_embeddings
    )


def _refuse_unpackable(text_config: PreTrainedConfig, model: PretrainedFiles) -> None:
    layer_types = set(getattr(text_config, "layer_types", None) or ())
    if others := layer_types - {"full_attention", "sliding_attention"}:
        raise UserError(
            f"{model.name}: its {', '.join(sorted(others))} layers would carry one packed sample into the next. "
            "Use an LLM with attention layers only."
        )


def _set_tile_size(config: InternVLConfig, tile_size: int | None) -> None:
    vision = config.vision_config
    size = tile_size or vision.image_size[0]
    pixels_per_token = round(vision.patch_size[0] / config.downsample_ratio)
    if size % pixels_per_token:
        nearest = max(1, round(size / pixels_per_token)) * pixels_per_token
        raise UserError(f"model.tile_size: {size} is not a multiple of {pixels_per_token}. Set it to {nearest}.")
    vision.image_size = (size, size)
    config.image_seq_length = (size // pixels_per_token) ** 2


def _set_token_ids(config: InternVLConfig, tokenizer: Any, new_token_ids: list[int]) -> None:
    text = config.text_config
    config.image_token_id = tokenizer.convert_tokens_to_ids(IMAGE_CONTEXT)
    # Many LLMs have spare rows, which the new tokens take first.
    text.vocab_size = max(text.vocab_size, max(tokenizer.convert_tokens_to_ids(list(ADDED_TOKENS)) + new_token_ids) + 1)
    # The padding token's embedding gets no gradient, and some LLMs pad with the token that ends each turn.
    if getattr(text, "pad_token_id", None) in tokenizer.convert_tokens_to_ids([TURN_START, TURN_END]):
        text.pad_token_id = None
