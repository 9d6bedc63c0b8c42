"""Writes tools, calls of them and their results as the text that ChatML models use for them."""

import json
from typing import Any

from internvl_train.data.sources.rows.fields import RowFields
from internvl_train.data.sources.rows.messages import Message, Parts, texts_in
from internvl_train.data.sources.rows.values import as_objects, structured
from internvl_train.errors import BadSample
from internvl_train.safe_text import quoted


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _as_list_of_objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = structured(value)
    is_single = isinstance(value, dict) and not all(isinstance(column, list) for column in value.values())
    return as_objects([value] if is_single else value, name)


def take_tools(row: RowFields, messages: list[Message]) -> tuple[str, ...]:
    """Return the JSON of each tool that the row offers to the model, unless its system prompt lists them already."""
    tools = row.take("tools", "functions")
    if tools in (None, "null", "None"):
        return ()
    if any("<tools>" in text for text in texts_in(message for message in messages if message.role == "system")):
        return ()
    return tuple(map(as_json, _as_list_of_objects(tools, "tools")))


def tool_calls_text(calls: Any, row: RowFields) -> str:
    """Return the text for one call or a list of calls. Each has `name` and `arguments`, or a `function` with them."""
    if isinstance(calls, str) and "<tool_call>" in calls:
        return calls
    texts = []
    for stored in _as_list_of_objects(calls, "tool_calls"):
        call = row.nested(stored, "a tool call")
        call.take("type")
        if isinstance(call.values.get("function"), dict):
            call = row.nested(call.take("function"), "a tool call")
        name = call.take("name")
        arguments = structured(call.take("arguments", "parameters", "args") or {})
        if not isinstance(name, str) or not isinstance(arguments, dict):
            raise BadSample(f"a tool call is {quoted(stored, 80)}, and needs a `name` and an object of `arguments`")
        texts.append(f"<tool_call>\n{as_json({'name': name, 'arguments': arguments})}\n</tool_call>")
    return "\n".join(texts)


def tool_result_parts(parts: Parts) -> Parts:
    """Return a result between its tags, unless it has them."""
    if parts and isinstance(parts[0], str) and parts[0].lstrip().startswith("<tool_response>"):
        return parts
    return ["<tool_response>\n", *parts, "\n</tool_response>"]
