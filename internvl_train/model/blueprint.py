"""A blueprint is all that is known of a model before its weights are read. Planning needs no more than this.

A model is either whole (`model.path`: an InternVL, or of another family in `families/`) or an InternVL that is
assembled (`model.vision` and `model.llm`, joined by a new projector).
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, InternVLConfig, InternVLVisionConfig, PreTrainedConfig

from internvl_train.config import DataConfig, ModelConfig
from internvl_train.data.index.tokenizing import ChatFormat
from internvl_train.data.media.tiling import Tiling
from internvl_train.errors import UserError
from internvl_train.model.estimates.sizes import ModelSizes
from internvl_train.model.families import INTERNVL, Family, family_of
from internvl_train.model.formats import internlm2, original_layout, original_reader, readers
from internvl_train.model.formats.chat_template import ChatStyle, read_chat_style
from internvl_train.model.formats.preprocessing import OwnPreprocessing, Preprocessing
from internvl_train.model.formats.pretrained import PretrainedFiles
from internvl_train.model.formats.tokenizer import load_tokenizer
from internvl_train.model.teacher import Teacher, read_teacher
from internvl_train.tokens import TURN_END, TURN_START

_PACKABLE_LAYER_TYPES = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class Blueprint:
    """This holds a model's config and tokenizer as training will use them, and says where its weights are."""

    config: PreTrainedConfig
    tokenizer: Any
    chat_style: ChatStyle
    preprocessing: Preprocessing
    # These are the files of the whole model, or of the model that gives an assembled one its ViT.
    base: PretrainedFiles
    # This is None unless the model is assembled.
    llm: PretrainedFiles | None
    # The stored tokenizer lacks these tokens, so their embeddings are still to be initialised.
    new_token_ids: list[int]
    # In a stage that distils, the ViT learns from this one, and the projector and the LLM do not run.
    teacher: Teacher | None = None
    # In training, `preprocessing` is the stage's, and this is what the starting model had.
    earlier_preprocessing: OwnPreprocessing | None = None

    @property
    def family(self) -> Family:
        return family_of(self.config.model_type)

    @property
    def tile_size(self) -> int:
        return self.family.tile_size(self.config)

    @property
    def tokens_per_tile(self) -> int:
        return self.tile_shape.tokens

    @property
    def system_prompt(self) -> str:
        return self.chat_style.system_prompt

    @property
    def tile_shape(self) -> Tiling:
        return self.family.tiling(self.config, self.preprocessing)

    def with_preprocessing(self, own: OwnPreprocessing) -> Self:
        return replace(self, preprocessing=replace(self.preprocessing, own=own))

    def as_trained_on(self, data: DataConfig, video_sources: Iterable[str] = ()) -> Self:
        """Return the blueprint of the model once it has trained on this data, whatever it was trained on before."""
        all_limits = map(data.frame_limits_of, video_sources)
        # A model has only one way to choose frames. It gets that of the first source that goes by motion.
        frames = next(((limits.fewest, limits.most) for limits in all_limits if limits.by_motion), None)
        overlap = data.tile_overlap if self.family.has_separate_tiles else 0
        trained = self.with_preprocessing(OwnPreprocessing(tile_overlap=overlap, frames_by_motion=frames))
        return replace(trained, earlier_preprocessing=self.earlier_preprocessing or self.preprocessing.own)

    @cached_property
    def chat_format(self) -> ChatFormat:
        return ChatFormat.of(self.tokenizer, *self.chat_style, self.family.markup)

    @property
    def teacher_config(self) -> InternVLVisionConfig | None:
        return self.teacher.config if self.teacher else None

    @cached_property
    def sizes(self) -> ModelSizes:
        return ModelSizes.of(self.config, self.teacher_config)

    def weights_fingerprint(self) -> str:
        """Return a checksum that identifies the pretrained weights. This downloads them if need be."""
        return "+".join(files.fingerprint() for files in (self.base, self.llm) if files)

    def teacher_fingerprint(self) -> str | None:
        """Do the same for the teacher, if there is one."""
        return self.teacher.files.fingerprint() if self.teacher else None


def read_blueprint(settings: ModelConfig, teacher: str | None = None) -> Blueprint:
    """Read the config and tokenizer of the model that `settings` names, and refuse a model that cannot train."""
    # An adapter or a checkpoint is read through the blueprint of its starting model, so the imports form a cycle.
    from internvl_train.model.formats.trained_files import open_model_files

    base = open_model_files(settings.path or str(settings.vision))
    llm = PretrainedFiles(settings.llm) if settings.llm else None
    text_files = llm or base

    family = INTERNVL if llm else family_of(base.model_type)
    if teacher and not family.has_separate_tiles:
        raise UserError(f"{base.name}: the ViT of a {family.name} cannot be distilled. Use an InternVL as the model.")
    config = _assembled_config(base, llm) if llm else family.read_config(base)
    _refuse_unpackable(config.text_config, text_files)
    _set_tile_size(config, family, settings.tile_size)

    stored_tokenizer = load_tokenizer(text_files)
    chat_style = _stored_chat_style(base, llm, stored_tokenizer)
    tokenizer, new_token_ids = family.extend_tokenizer(stored_tokenizer, settings.new_tokens)
    _set_token_ids(config, family, tokenizer, new_token_ids)
    if not llm:
        _refuse_missing_image_tokens(base, family, tokenizer.convert_ids_to_tokens(new_token_ids))

    # A checkpoint's config may name an attention kernel to download, which would run its code.
    config._attn_implementation = "sdpa"
    if settings.system_prompt is not None:
        chat_style = chat_style._replace(system_prompt=settings.system_prompt)
    markup = family.markup
    if any(
        token in chat_style.system_prompt
        for token in (TURN_START, TURN_END, markup.start, markup.end, markup.image_context, markup.video_context)
    ):
        raise UserError("model.system_prompt: holds a control token, which a server would not keep as text. Remove it.")
    return Blueprint(
        config=config,
        tokenizer=tokenizer,
        chat_style=chat_style,
        preprocessing=family.read_preprocessing(base, config),
        base=base,
        llm=llm,
        new_token_ids=new_token_ids,
        teacher=read_teacher(open_model_files(teacher), config.vision_config) if teacher else None,
    )


def _assembled_config(vision: PretrainedFiles, llm: PretrainedFiles) -> InternVLConfig:
    """Return the config of an InternVL that is made of this ViT and this LLM."""
    vision_config = readers.vision_config(vision)
    try:
        if llm.model_type == internlm2.MODEL_TYPE:
            text_config = original_reader.llm_config(llm, llm.config)
        else:
            text_config = AutoConfig.from_pretrained(llm.folder, trust_remote_code=False)
    except ValueError:  # transformers does not know this kind of model.
        text_config = None
    is_causal_lm = type(text_config) in MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_causal_lm or "text_config" in text_config.sub_configs:
        raise UserError(
            f"{llm.name}: a `{llm.model_type}` model is not a text-only causal LM of transformers. "
            "Set model.llm to one, such as Qwen2.5-Instruct or SmolLM2-Instruct."
        )
    text_config.name_or_path = ""
    return InternVLConfig(
        vision_config=vision_config, text_config=text_config, tie_word_embeddings=text_config.tie_word_embeddings
    )


def _stored_chat_style(base: PretrainedFiles, llm: PretrainedFiles | None, tokenizer: Any) -> ChatStyle:
    """Return the model's style, whose system prompt applies unless `model.system_prompt` is set."""
    if llm:
        read_chat_style(llm, tokenizer)  # This refuses a template that is not ChatML.
        return ChatStyle("")  # An LLM's prompt introduces another assistant, one that cannot see images.
    if base.model_type == original_layout.WHOLE_MODEL_TYPE:
        return original_reader.chat_style(base.config)
    return read_chat_style(base, tokenizer)


def _refuse_unpackable(text_config: PreTrainedConfig, files: PretrainedFiles) -> None:
    original_reader.refuse_gpt_oss(files, text_config.model_type)
    layer_types = set(getattr(text_config, "layer_types", None) or ())
    unpackable = layer_types - _PACKABLE_LAYER_TYPES
    if unpackable:
        raise UserError(
            f"{files.name}: its {', '.join(sorted(unpackable))} layers would carry one packed sample into the next. "
            "Use an LLM with attention layers only."
        )


def _refuse_missing_image_tokens(files: PretrainedFiles, family: Family, new_tokens: list[str]) -> None:
    """Refuse a whole model whose tokenizer lacks any of the tokens that its family has."""
    missing = " ".join(token for token in new_tokens if token in family.own_tokens)
    if missing:
        raise UserError(f"{files.name}: its tokenizer lacks {missing}. Restore the model's own tokenizer files.")


def _set_tile_size(config: PreTrainedConfig, family: Family, tile_size: int | None) -> None:
    """Set a tile's side in pixels, which is the model's by default."""
    size = tile_size or family.tile_size(config)
    pixels_per_token = family.pixels_per_token(config)
    if size % pixels_per_token:
        nearest = max(1, round(size / pixels_per_token)) * pixels_per_token
        raise UserError(f"model.tile_size: {size} is not a multiple of {pixels_per_token}. Set it to {nearest}.")
    family.set_tile_size(config, size)


def _set_token_ids(config: PreTrainedConfig, family: Family, tokenizer: Any, new_token_ids: list[int]) -> None:
    """Make the config's token ids and vocabulary size agree with the extended tokenizer."""
    text_config = config.text_config
    family.set_picture_token_ids(config, tokenizer)

    # Many LLMs have spare embedding rows, which the new tokens take first.
    highest_id = max(tokenizer.convert_tokens_to_ids(list(family.own_tokens)) + new_token_ids)
    text_config.vocab_size = max(text_config.vocab_size, highest_id + 1)

    # The padding token's embedding gets no gradient, and some LLMs pad with the token that ends each turn.
    turn_token_ids = tokenizer.convert_tokens_to_ids([TURN_START, TURN_END])
    if getattr(text_config, "pad_token_id", None) in turn_token_ids:
        text_config.pad_token_id = None
