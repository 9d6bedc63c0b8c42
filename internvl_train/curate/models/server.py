"""Sends a step's requests to an OpenAI-compatible server, several at a time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from threading import Event
from typing import Any

from PIL import Image

from internvl_train.curate.models.client import ModelSettings
from internvl_train.curate.models.request import Reply, Request
from internvl_train.errors import UserError
from internvl_train.io.chat_server import ChatServer, ServerAddress, image_part

_PROBE_PICTURE_SIZE = (224, 224)


def ask_server(settings: ModelSettings, step_name: str, requests: list[Request]) -> Iterator[tuple[Request, Reply]]:
    """Yield each request with its reply as that arrives, so that all are stored before a failure ends the run."""
    address = ServerAddress(
        url=str(settings.url),
        model=settings.model,
        key_variable=settings.key_variable,
        retries=settings.retries,
        timeout=settings.timeout,
        asker=f"step `{step_name}`",
        settings_to_check="the step's `url` and `model`",
        way_on="The same command goes on from the replies so far.",
    )
    with closing(ChatServer(address)) as server:
        yield from _Batch(server, settings).ask_all(requests)


class _Batch:
    """Sends one batch of requests until the first failure."""

    def __init__(self, server: ChatServer, settings: ModelSettings) -> None:
        self._server = server
        self._settings = settings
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
            probe = self._ask(
                Request("Hello.", [Image.new("RGB", _PROBE_PICTURE_SIZE, "grey")] if requests[0].pictures else [])
            )
            if not isinstance(probe, Reply) or probe.refusal:
                raise self._server.failure(f"it takes no request ({refusals[0]})")

    def _ask(self, request: Request) -> Reply | UserError | None:
        """Return the reply, or the error that must end the run. After such an error, send nothing and return None."""
        if self._has_failed.is_set():
            return None
        settings = self._settings
        messages = [{"role": "user", "content": _message_content(request)}]
        try:
            completion = self._server.complete(
                messages, settings.max_new_tokens, settings.temperature, request.seed, settings.options
            )
            return Reply(completion.text, completion.is_cut_off, completion.refusal)
        except UserError as failure:
            self._has_failed.set()
            return failure


def _message_content(request: Request) -> Any:
    if not request.pictures:
        return request.prompt
    return [
        {"type": "text", "text": part} if isinstance(part, str) else image_part("jpeg", part)
        for part in request.content()
    ]
