"""Sends requests to an OpenAI-compatible server, several at a time."""

import base64
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from http import HTTPStatus
from io import BytesIO
from threading import Event
from typing import Any

import openai
from PIL import Image

from internvl_train.curate.models.request import Reply, Request
from internvl_train.errors import UserError
from internvl_train.io.progress import print_line

# These are about one request, such as a prompt that is too long. Any other failure would meet the next one too.
_REFUSAL_STATUSES = (HTTPStatus.BAD_REQUEST, HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
# A shorter key may be a placeholder, such as `anything`, which a caption is free to say.
_MIN_REAL_KEY_LENGTH = 20
_PROBE_PICTURE_SIZE = (224, 224)
# A reply with one of these reasons for its end is not the model's whole answer.
_UNFINISHED = ("error", "abort", "content_filter")
# `max_completion_tokens` also counts a model's hidden reasoning, which would leave no room for the reply.
TOKENS_FOR_REASONING = 8192

# These are the parameters that a server has rejected, by its URL and the model's name.
_unsupported_parameters: dict[tuple[str, str], set[str]] = {}


@dataclass(frozen=True)
class ServerSettings:
    """The settings of a step that say where and how to send its requests."""

    step_name: str
    url: str
    key_variable: str
    model: str
    max_new_tokens: int
    temperature: float
    options: dict[str, Any]
    concurrency: int
    retries: int
    timeout: float


def ask_server(settings: ServerSettings, requests: list[Request]) -> Iterator[tuple[Request, Reply]]:
    """Yield each request with its reply as that arrives, so that all are stored before a failure ends the run."""
    key = os.environ.get(settings.key_variable, "").strip()
    # The client wants a key even for a server that does not.
    with openai.OpenAI(
        base_url=settings.url, api_key=key or "none", max_retries=settings.retries, timeout=settings.timeout
    ) as client:
        yield from _Connection(client, settings, key).ask_all(requests)


class _Connection:
    """Sends one batch of requests until the first failure, and keeps the key out of all that it returns or raises."""

    def __init__(self, client: openai.OpenAI, settings: ServerSettings, key: str) -> None:
        self._client = client
        self._settings = settings
        self._key = key
        self._has_failed = Event()

    def ask_all(self, requests: list[Request]) -> Iterator[tuple[Request, Reply]]:
        first_failure = None
        refusals = []
        pool = ThreadPoolExecutor(self._settings.concurrency)
        try:
            request_of = {pool.submit(self._ask, request): request for request in requests}
            for future in as_completed(request_of):
                outcome = future.result()
                if isinstance(outcome, Reply):
                    if outcome.refusal:
                        refusals.append(outcome.refusal)
                    yield request_of[future], outcome
                elif first_failure is None:
                    first_failure = outcome
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if first_failure is not None:
            raise first_failure

        if len(refusals) == len(requests):
            # Either these samples are all too much for it, or the settings are wrong. The smallest request tells.
            probe = self._ask(Request("Hello.", _grey_jpeg() if requests[0].jpeg else None))
            if not isinstance(probe, Reply) or probe.refusal:
                raise self._failure(f"it takes no request ({refusals[0]})")

    def _ask(self, request: Request) -> Reply | UserError | None:
        """Return the reply, or the error that must end the run. After such an error, send nothing and return None."""
        if self._has_failed.is_set():
            return None
        try:
            return self._complete(request)
        except openai.APIError as error:
            if getattr(error, "status_code", None) in _REFUSAL_STATUSES:
                return Reply("", refusal=f"{self._redact(error.message):.300}")
            problem = error.message.rstrip(".")
        except (AttributeError, TypeError, IndexError, ValueError):  # The client does not check what it is sent.
            problem = "the reply is not a chat completion"
        self._has_failed.set()
        return self._failure(problem)

    def _complete(self, request: Request) -> Reply:
        unsupported = _unsupported_parameters.setdefault((self._settings.url, self._settings.model), set())
        parameters: dict[str, Any] = {"max_tokens": self._settings.max_new_tokens}
        if "max_tokens" in unsupported:
            parameters = {"max_completion_tokens": self._settings.max_new_tokens + TOKENS_FOR_REASONING}
        if "temperature" not in unsupported:
            parameters["temperature"] = self._settings.temperature
        try:
            completion = self._client.chat.completions.create(
                model=self._settings.model,
                messages=[{"role": "user", "content": _message_content(request)}],
                seed=request.seed,
                extra_body=self._settings.options,
                **parameters,
            )
        except openai.BadRequestError as error:
            rejected = _rejected_parameters(error) & parameters.keys()
            if not rejected:
                raise
            if "temperature" in rejected - unsupported:
                print_line(f"Step `{self._settings.step_name}`: the model takes no `temperature`, and uses its own.")
            unsupported |= rejected
            return self._complete(request)
        choice = completion.choices[0]
        if choice.finish_reason in _UNFINISHED:
            return Reply("", refusal=f"its reply ended with `{choice.finish_reason}`")
        text = choice.message.content or ""
        if len(self._key) >= _MIN_REAL_KEY_LENGTH:
            text = self._redact(text)
        return Reply(text, is_cut_off=choice.finish_reason == "length")

    def _redact(self, text: str) -> str:
        if not self._key:
            return text
        return re.sub(rf"(?<!\w){re.escape(self._key)}(?!\w)", "***", text)

    def _failure(self, problem: str) -> UserError:
        settings = self._settings
        return UserError(
            f"step `{settings.step_name}`: {settings.url}: {self._redact(problem):.400}. "
            f"Check the server, the step's `url` and `model`, and ${settings.key_variable}. "
            "The same command goes on from the replies so far."
        )


def _rejected_parameters(error: openai.BadRequestError) -> set[str]:
    """Return which of the two parameters that reasoning models lack the server says it does not support."""
    # A proxy passes on only the message, without the `code` and the `param`.
    text = f"{error.code} {error.param} {error.message}".lower()
    if "support" not in text:
        return set()
    return {name for name in ("max_tokens", "temperature") if name in text}


def _grey_jpeg() -> bytes:
    file = BytesIO()
    Image.new("RGB", _PROBE_PICTURE_SIZE, "grey").save(file, "JPEG")
    return file.getvalue()


def _message_content(request: Request) -> Any:
    if request.jpeg is None:
        return request.prompt
    url = f"data:image/jpeg;base64,{base64.b64encode(request.jpeg).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": request.prompt}]
