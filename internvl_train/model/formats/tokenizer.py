"""This module loads a model's tokenizer, and adds InternVL's tokens to it."""

from collections.abc import Sequence
from typing import Any

from tokenizers import AddedToken
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from internvl_train.errors import UserError
from internvl_train.model.formats.internlm2_tokenizer import has_internlm2_tokenizer, load_internlm2_tokenizer
from internvl_train.model.formats.pretrained import PretrainedFiles
from internvl_train.tokens import (
    ADDED_TOKENS,
    IMAGE_CONTEXT,
    IMAGE_END,
    IMAGE_START,
    TURN_END,
    TURN_START,
    VIDEO,
)
from internvl_train.wording import first_line


def load_tokenizer(files: PretrainedFiles) -> Any:
    """Return the model's fast tokenizer without running its code, or refuse one that lacks ChatML's tokens."""
    try:
        if has_internlm2_tokenizer(files):
            tokenizer = load_internlm2_tokenizer(files)
        else:
            tokenizer = AutoTokenizer.from_pretrained(files.folder, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise UserError(
            f"{files.name}: its tokenizer does not load without running its code, or is incomplete "
            f"({first_line(error)}). Put a tokenizer.json beside config.json."
        ) from None
    if not tokenizer.is_fast or not {TURN_START, TURN_END} <= tokenizer.get_added_vocab().keys():
        raise UserError(
            f"{files.name}: its tokenizer has no {TURN_START} and {TURN_END} tokens. "
            "Use a ChatML model, such as Qwen2.5-Instruct or SmolLM2-Instruct."
        )
    return tokenizer


def with_image_tokens(tokenizer: Any, users_tokens: Sequence[str] = ()) -> tuple[Any, list[int]]:
    """Return a tokenizer that InternVL's processor accepts, and the ids of the tokens that are new in it.

    It has InternVL's tokens, and then the user's (`model.new_tokens`).
    """
    new_token_ids = add_tokens(tokenizer, ADDED_TOKENS, users_tokens)
    # The generic class reloads tokenizer.json as it is; a model's own class rebuilds parts of it.
    extended = PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        bos_token=tokenizer.bos_token,
        eos_token=TURN_END,
        pad_token=tokenizer.pad_token or TURN_END,
        model_max_length=tokenizer.model_max_length,
        clean_up_tokenization_spaces=False,
        extra_special_tokens={
            "start_image_token": IMAGE_START,
            "end_image_token": IMAGE_END,
            "context_image_token": IMAGE_CONTEXT,
            "video_token": VIDEO,
        },
    )
    return extended, new_token_ids


def add_tokens(tokenizer: Any, family_tokens: Sequence[str], users_tokens: Sequence[str]) -> list[int]:
    """Add those of the tokens that the tokenizer lacks, and return the ids that are new."""
    backend = tokenizer.backend_tokenizer
    already_added = tokenizer.get_added_vocab()
    family_tokens_to_add = [token for token in family_tokens if token not in already_added]
    user_tokens_to_add = [token for token in users_tokens if token not in already_added]
    for token in user_tokens_to_add:
        if backend.token_to_id(token) is not None:
            raise UserError(
                f"model.new_tokens: `{token}` is in the vocabulary already, and would split words. Remove it."
            )

    new_tokens = [token for token in (*family_tokens, *users_tokens) if backend.token_to_id(token) is None]
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in family_tokens_to_add])
    backend.add_tokens([AddedToken(token, normalized=False) for token in user_tokens_to_add])
    return [backend.token_to_id(token) for token in new_tokens]
