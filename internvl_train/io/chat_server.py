"""Talks to an OpenAI-compatible server, and keeps the key out of all that it returns or raises."""

import base64
import os
import re
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NamedTuple

import openai

from internvl_train.errors import UserError
from internvl_train.io.progress import print_line

# These are about one request, such as a prompt that is too long. Any other failure would meet the next one too.
_REFUSAL_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
# A shorter key may be a placeholder, such as `anything`, which a caption is free to say.
_MIN_REAL_KEY_LENGTH = 20
# A reply with one of these reasons for its end is not the model's whole answer.
_UNFINISHED = ("error", "abort", "content_filter")
# `max_completion_tokens` also counts a model's hidden reasoning, which would leave no room for the reply.
TOKENS_FOR_REASONING = 8192
# vLLM and LMDeploy strip `<ref>` and `<box>` from a reply unless this is false. Other servers refuse it.
_KEEP_TAGS = "skip_special_tokens"

# These are the parameters that a server has rejected, by its URL and the model's name.
_unsupported_parameters: dict[tuple[str, str], set[str]] = {}


@dataclass(frozen=True)
class ServerAddress:
    """This says where requests go, and how long to try."""

    url: str
    model: str
    # The key is in the environment variable of this name.
    key_variable: str
    retries: int
    timeout: float
    # Messages name the asker, such as a step, and the settings that it has for the URL and the model.
    asker: str
    settings_to_check: str
    way_on: str = ""


class Completion(NamedTuple):
    text: str
    # Whether it ran out of new tokens before it had finished.
    is_cut_off: bool = False
    # Why the server did not take this request.
    refusal: str | None = None
    # A server that parses `<think>` blocks gives their text apart.
    reasoning: str = ""
    # The tokens of the prompt, as the server counts them, if it does.
    prompt_tokens: int | None = None


def image_part(image_format: str, content: bytes) -> dict[str, Any]:
    """Return the part of a message that holds an image file."""
    url = f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


class ChatServer:
    """A connection, which several threads may use at once."""

    def __init__(self, address: ServerAddress) -> None:
        self._address = address
        self._key = os.environ.get(address.key_variable, "").strip()
        self._unsupported = _unsupported_parameters.setdefault((address.url, address.model), set())
        # The client wants a key even for a server that does not.
        self._client = openai.OpenAI(
            base_url=address.url, api_key=self._key or "none", max_retries=address.retries, timeout=address.timeout
        )

    def close(self) -> None:
        self._client.close()

    def complete(
        self,
        messages: list[dict[str, Any]],
        max_tokens: int,
        temperature: float,
        seed: int,
        options: dict[str, Any],
        keeps_tags: bool = False,
    ) -> Completion:
        """Return the reply, or the server's reason for refusing this one request. Any other failure raises."""
        try:
            completion = self._create(messages, max_tokens, temperature, seed, options, keeps_tags)
            choice = completion.choices[0]
            if choice.finish_reason in _UNFINISHED:
                return Completion("", refusal=f"its reply ended with `{choice.finish_reason}`")
            message = choice.message
            reasoning = getattr(message, "reasoning_content", None) or getattr(message, "reasoning", None)
            is_cut_off = choice.finish_reason == "length"
            prompt_tokens = getattr(completion.usage, "prompt_tokens", None)
            return Completion(self._as_text(message.content), is_cut_off, None, self._as_text(reasoning), prompt_tokens)
        except openai.APIError as error:
            if getattr(error, "status_code", None) in _REFUSAL_STATUSES:
                return Completion("", refusal=f"{self._redact(_message_of(error)):.300}")
            problem = _message_of(error).rstrip(".")
        except (AttributeError, TypeError, IndexError, ValueError):  # The client does not check what it is sent.
            problem = "the reply is not a chat completion"
        raise self.failure(problem)

    def _create(
        self, messages: Any, max_tokens: int, temperature: float, seed: int, options: dict[str, Any], keeps_tags: bool
    ) -> Any:
        """Ask, and ask again without any parameter that the server says it lacks."""
        while True:
            wanted = {"max_tokens": max_tokens, "temperature": temperature} | (
                {_KEEP_TAGS: False} if keeps_tags else {}
            )
            parameters: dict[str, Any] = {name: wanted[name] for name in wanted if name not in self._unsupported}
            if "max_tokens" not in parameters:
                parameters["max_completion_tokens"] = max_tokens + TOKENS_FOR_REASONING
            try:
                return self._client.chat.completions.create(
                    model=self._address.model, messages=messages, seed=seed, extra_body=parameters | options
                )
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                rejected = _rejected_parameters(error) & parameters.keys()
                if not rejected:
                    raise
                if "temperature" in rejected - self._unsupported:
                    asker = self._address.asker
                    print_line(f"{asker[0].upper()}{asker[1:]}: the model takes no `temperature`, and uses its own.")
                self._unsupported |= rejected

    def _as_text(self, content: object) -> str:
        if not isinstance(content, str | None):
            raise TypeError(content)
        return self._redact(content or "") if len(self._key) >= _MIN_REAL_KEY_LENGTH else content or ""

    def _redact(self, text: str) -> str:
        if not self._key:
            return text
        return re.sub(rf"(?<!\w){re.escape(self._key)}(?!\w)", "***", text)

    def failure(self, problem: str) -> UserError:
        address = self._address
        return UserError(
            f"{address.asker}: {address.url}: {self._redact(problem):.400}. "
            f"Check the server, {address.settings_to_check}, and ${address.key_variable}. {address.way_on}".strip()
        )


def _message_of(error: openai.APIError) -> str:
    """Return the error's text. A server built on FastAPI gives its reason as `detail`, which the client omits."""
    detail = error.body.get("detail") if isinstance(error.body, dict) else None
    return f"{error.message} - {detail}" if detail else error.message


def _rejected_parameters(error: openai.APIStatusError) -> set[str]:
    """Return which of the parameters that we can do without the server says it does not support."""
    # A proxy passes on only the message, without the `code` and the `param`.
    text = f"{error.code} {error.param} {_message_of(error)}".lower()
    names = (_KEEP_TAGS, "max_tokens", "temperature") if "support" in text else (_KEEP_TAGS,)
    return {name for name in names if name in text}
