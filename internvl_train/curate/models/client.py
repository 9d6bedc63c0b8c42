"""Asks a generating model, in this process or on a server, for the replies that are not in the cache."""

import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, JsonValue

from internvl_train.config.field_types import Count, Name, NonNegative, Positive, PositiveCount, Section, ServerUrl
from internvl_train.curate.models.loading import model_version
from internvl_train.curate.models.reply_cache import ReplyCache
from internvl_train.curate.models.request import Reply, Request

# These change how requests are sent, and not what comes back.
SETTINGS_OF_SENDING = {"batch_size", "key_variable", "concurrency", "retries", "timeout"}


class ModelSettings(Section):
    """A model that can be prompted: on the server at `url` if there is one, and otherwise with transformers."""

    model: Name
    batch_size: PositiveCount = 8
    max_new_tokens: PositiveCount = 256
    temperature: NonNegative = 0
    # These go to a local model's processor or chat template, or into the body of a server's requests.
    options: dict[str, JsonValue] = Field(default_factory=dict)
    url: ServerUrl | None = None
    # The environment variable that holds the server's API key.
    key_variable: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] = "OPENAI_API_KEY"
    concurrency: Annotated[PositiveCount, Field(le=1024)] = 16
    retries: Count = 5
    timeout: Positive = 300

    def generator_version(self) -> Any:
        return self.model if self.url else model_version(self.model)


class Client:
    """Sends one step's requests to one model. The cache has only the replies that `is_usable` takes."""

    def __init__(
        self, settings: ModelSettings, step_name: str, cache_dir: Path, is_usable: Callable[[Reply], bool]
    ) -> None:
        self.settings = settings
        self._step_name = step_name
        self._is_usable = is_usable
        key = [
            settings.generator_version(),
            settings.url,
            settings.temperature,
            settings.max_new_tokens,
            settings.options,
        ]
        self._cache = ReplyCache(cache_dir, json.dumps(key, sort_keys=True))

    def stored_reply(self, request: Request) -> Reply | None:
        reply = self._cache.load(request)
        return reply if reply and self._is_usable(reply) else None

    def generate(self, requests: Sequence[Request]) -> Iterator[tuple[Request, Reply]]:
        """Yield each request with its new reply, in any order, once that is stored."""
        for request, reply in self._new_replies(list(requests)):
            if self._is_usable(reply):
                self._cache.store(request, reply)
            yield request, reply

    def _new_replies(self, requests: list[Request]) -> Iterator[tuple[Request, Reply]]:
        # One of these modules imports openai and the other torch, so each is imported only when it is used.
        if self.settings.url:
            from internvl_train.curate.models.server import ask_server

            return ask_server(self.settings, self._step_name, requests)

        from internvl_train.curate.models.local_generation import generate

        return generate(self.settings, requests)
