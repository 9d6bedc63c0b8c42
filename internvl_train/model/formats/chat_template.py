"""This module reads how a model's chat template formats a conversation, and writes the template of a saved model."""

import json
import re
from typing import Any, NamedTuple

from jinja2 import TemplateError

from internvl_train.config.documents import read_mapping
from internvl_train.errors import UserError
from internvl_train.model.formats.pretrained import PretrainedFiles
from internvl_train.tokens import AFTER_TOOLS, BEFORE_TOOLS, IMAGE_CONTEXT, TURN_END, TURN_START, VIDEO, starting_token

_CHATML_SYSTEM_TURN = re.compile(r"<\|im_start\|>system\n(?P<prompt>.*)<\|im_end\|>\s*<\|im_start\|>user\n", re.DOTALL)

# This is ChatML, with reasoning, tools and their calls as `data/sources/rows` writes them. A line break goes between
# two parts of a message, unless white space is there already.
_CHAT_TEMPLATE = r"""{%- macro text_of(content) -%}
    {%- if content is string -%}
        {{- content -}}
    {%- else -%}
        {%- set line = namespace(open=false) -%}
        {%- for part in content or [] if part['type'] != 'text' or part['text'] -%}
            {%- set media = video if part['type'].startswith('video') else image -%}
            {%- set text = part['text'] if part['type'] == 'text' else media -%}
            {%- set may_break = part['type'] == 'text' or breaks_lines_beside_pictures -%}
            {{- ('\n' if may_break and line.open and not text[0].isspace() else '') + text -}}
            {%- set line.open = may_break and not text[-1].isspace() -%}
        {%- endfor -%}
    {%- endif -%}
{%- endmacro -%}
{{- start -}}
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
    {{- turn_end -}}
{%- endif -%}
{%- for message in (messages[1:] if has_system else messages) -%}
    {%- set text = text_of(message['content']) -%}
    {%- if message['role'] == 'tool' -%}
        {{- '<|im_start|>user\n' if loop.first or loop.previtem['role'] != 'tool' else '\n' -}}
        {{- '<tool_response>\n' + text + '\n</tool_response>' -}}
        {{- turn_end if loop.last or loop.nextitem['role'] != 'tool' else '' -}}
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
        {{- turn_end -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<|im_start|>assistant\n' -}}
{%- endif -%}
"""


class ChatStyle(NamedTuple):
    """ChatML models differ in these two ways."""

    # It applies to a conversation that has no system turn.
    system_prompt: str
    # This follows each `<|im_end|>`. InternVL 2 has nothing there.
    after_turn: str = "\n"


def chat_template(
    tokenizer: Any,
    style: ChatStyle,
    image_marker: str = IMAGE_CONTEXT,
    video_marker: str = VIDEO,
    breaks_lines_beside_pictures: bool = True,
) -> str:
    """Return the chat template for a saved model, which formats a conversation as training did.

    A server replaces `image_marker` with an image's tokens, and adds no BOS itself.
    """
    texts = {
        "start": starting_token(tokenizer),
        "turn_end": TURN_END + style.after_turn,
        "image": image_marker,
        "video": video_marker,
        "breaks_lines_beside_pictures": breaks_lines_beside_pictures,
        "default_system": style.system_prompt,
        "before_tools": BEFORE_TOOLS,
        "after_tools": AFTER_TOOLS,
    }
    # A JSON string is also a Jinja string, so each text stays text.
    assignments = [f"{{%- set {name} = {json.dumps(text, ensure_ascii=False)} -%}}\n" for name, text in texts.items()]
    return "".join(assignments) + _CHAT_TEMPLATE


def read_chat_style(files: PretrainedFiles, tokenizer: Any) -> ChatStyle:
    """Return the style of the model's chat template, or refuse a template that is not ChatML."""
    processor_template = files.folder / "chat_template.json"
    template = read_mapping(processor_template)["chat_template"] if processor_template.is_file() else None
    if not (template or tokenizer.chat_template):
        return ChatStyle("")
    # Text models' templates take a string, and some multimodal ones only a list of parts.
    for content in ("?", [{"type": "text", "text": "?"}]):
        messages = [{"role": "user", "content": content}]
        try:
            text = tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=True
            )
        except (TemplateError, TypeError):
            continue
        if f"{TURN_START}user\n?{TURN_END}" in text:
            system_turn = _CHATML_SYSTEM_TURN.search(text)
            after_turn = "" if f"?{TURN_END}{TURN_START}" in text else "\n"
            return ChatStyle(system_turn["prompt"] if system_turn else "", after_turn)
    raise UserError(f"{files.name}: its chat template is not ChatML. Use a ChatML model.")
