"""This module loads a model's tokenizer, adds InternVL's tokens to it, and reads and writes chat templates."""

import json
import re
from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from tokenizers import AddedToken
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from internvl_train.config.documents import read_mapping
from internvl_train.errors import UserError
from internvl_train.model.formats.internlm2_tokenizer import has_internlm2_tokenizer, load_internlm2_tokenizer
from internvl_train.model.formats.pretrained import PretrainedFiles
from internvl_train.tokens import (
    ADDED_TOKENS,
    AFTER_TOOLS,
    BEFORE_TOOLS,
    IMAGE_CONTEXT,
    IMAGE_END,
    IMAGE_START,
    TURN_END,
    TURN_START,
    VIDEO,
)
from internvl_train.wording import first_line

_CHATML_SYSTEM_TURN = re.compile(r"<\|im_start\|>system\n(?P<prompt>.*)<\|im_end\|>\s*<\|im_start\|>user\n", re.DOTALL)

# This is ChatML, with reasoning, tools and their calls as `data/sources/rows` writes them. A line break goes between
# two parts of a message, unless white space is there already.
_CHAT_TEMPLATE = r"""{%- macro text_of(content) -%}
    {%- if content is string -%}
        {{- content -}}
    {%- else -%}
        {%- set line = namespace(open=false) -%}
        {%- for part in content or [] if part['type'] != 'text' or part['text'] -%}
            {%- set media = '<video>' if part['type'].startswith('video') else '<IMG_CONTEXT>' -%}
            {%- set text = part['text'] if part['type'] == 'text' else media -%}
            {{- ('\n' if line.open and not text[0].isspace() else '') + text -}}
            {%- set line.open = not text[-1].isspace() -%}
        {%- endfor -%}
    {%- endif -%}
{%- endmacro -%}
{%- set has_system = messages[0]['role'] == 'system' -%}
{%- set system = text_of(messages[0]['content']) if has_system else default_system -%}
{%- if has_system or system or tools -%}
    {{- '<|im_start|>system\n' + system -}}
    {%- if tools -%}
        {{- ('\n\n' if system else '') + before_tools -}}
        {%- for tool in tools -%}
            {{- tool | tojson -}}{{- '' if loop.last else '\n' -}}
        {%- endfor -%}
        {{- after_tools -}}
    {%- endif -%}
    {{- '<|im_end|>\n' -}}
{%- endif -%}
{%- for message in (messages[1:] if has_system else messages) -%}
    {%- set text = text_of(message['content']) -%}
    {%- if message['role'] == 'tool' -%}
        {{- '<|im_start|>user\n' if loop.first or loop.previtem['role'] != 'tool' else '\n' -}}
        {{- '<tool_response>\n' + text + '\n</tool_response>' -}}
        {{- '<|im_end|>\n' if loop.last or loop.nextitem['role'] != 'tool' else '' -}}
    {%- else -%}
        {{- '<|im_start|>' + message['role'] + '\n' -}}
        {%- if message['reasoning_content'] and '</think>' not in text -%}
            {{- '<think>\n' + message['reasoning_content'].strip() + '\n</think>\n\n' -}}
        {%- endif -%}
        {{- text -}}
        {%- for call in message['tool_calls'] or [] -%}
            {%- set function = call['function'] or call -%}
            {%- set arguments = function['arguments'] or {} -%}
            {{- '\n' if not loop.first or (text and not text[-1].isspace()) else '' -}}
            {{- '<tool_call>\n{"name": ' -}}{{- function['name'] | tojson -}}{{- ', "arguments": ' -}}
            {{- arguments if arguments is string else arguments | tojson -}}{{- '}\n</tool_call>' -}}
        {%- endfor -%}
        {{- '<|im_end|>\n' -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<|im_start|>assistant\n' -}}
{%- endif -%}
"""


def chat_template(system_prompt: str) -> str:
    """Return the chat template for a saved model, which formats a conversation as training did."""
    texts = {"default_system": system_prompt, "before_tools": BEFORE_TOOLS, "after_tools": AFTER_TOOLS}
    # A JSON string is also a Jinja string, so each text stays text.
    assignments = [f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} -%}}\n" for name, text in texts.items()]
    return "".join(assignments) + _CHAT_TEMPLATE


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


def template_system_prompt(files: PretrainedFiles, tokenizer: Any) -> str:
    """Return the system prompt that the model's chat template adds, or refuse a template that is not ChatML."""
    processor_template = files.folder / "chat_template.json"
    template = read_mapping(processor_template)["chat_template"] if processor_template.is_file() else None
    if not (template or tokenizer.chat_template):
        return ""
    # Text models' templates take a string, and some multimodal ones only a list of parts.
    for content in ("?", [{"type": "text", "text": "?"}]):
        messages = [{"role": "user", "content": content}]
        try:
            text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
        except (TemplateError, TypeError):
            continue
        if f"{TURN_START}user\n?{TURN_END}" in text:
            system_turn = _CHATML_SYSTEM_TURN.search(text)
            return system_turn["prompt"] if system_turn else ""
    raise UserError(f"{files.name}: its chat template is not ChatML. Use a ChatML model.")


def with_image_tokens(tokenizer: Any, users_tokens: Sequence[str] = ()) -> tuple[Any, list[int]]:
    """Return a tokenizer that InternVL's processor accepts, and the ids of the tokens that are new in it.

    It has InternVL's tokens, and then the user's (`model.new_tokens`).
    """
    backend = tokenizer.backend_tokenizer
    already_added = tokenizer.get_added_vocab()
    image_tokens_to_add = [token for token in ADDED_TOKENS if token not in already_added]
    user_tokens_to_add = [token for token in users_tokens if token not in already_added]
    for token in user_tokens_to_add:
        if backend.token_to_id(token) is not None:
            raise UserError(
                f"model.new_tokens: `{token}` is in the vocabulary already, and would split words. Remove it."
            )

    new_tokens = [token for token in (*ADDED_TOKENS, *users_tokens) if backend.token_to_id(token) is None]
    backend.add_special_tokens([AddedToken(token, normalized=False) for token in image_tokens_to_add])
    backend.add_tokens([AddedToken(token, normalized=False) for token in user_tokens_to_add])
    # The generic class reloads tokenizer.json as it is; a model's own class rebuilds parts of it.
    extended = PreTrainedTokenizerFast(
        tokenizer_object=backend,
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
    return extended, extended.convert_tokens_to_ids(new_tokens)
