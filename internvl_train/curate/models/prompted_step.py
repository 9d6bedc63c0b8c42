"""The base of the steps that prompt a generating model, in this process or on a server."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import Field, JsonValue

from internvl_train.config.field_types import Count, NonNegative, Positive, PositiveCount, ServerUrl
from internvl_train.curate.models.loading import model_version
from internvl_train.curate.models.reply_cache import ReplyCache
from internvl_train.curate.models.request import Reply, Request
from internvl_train.curate.models.scorers import Scorer
from internvl_train.curate.words import replace_surrogates

# A batch has this many requests for each concurrent one, so that few idle while it waits for its slowest reply.
_REQUESTS_PER_SLOT = 8


class PromptedStep(Scorer):
    """A step that prompts `model`: on the server at `url` if there is one, and otherwise with transformers."""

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

    SETTINGS_OUTSIDE_KEY: ClassVar[set[str]] = Scorer.SETTINGS_OUTSIDE_KEY | {
        "key_variable",
        "concurrency",
        "retries",
        "timeout",
    }

    def batch(self) -> int:
        return self.concurrency * _REQUESTS_PER_SLOT if self.url else self.batch_size

    def inputs(self) -> Any:
        return self._generator_version()

    def ask(
        self,
        requests: list[Request],
        cache_dir: Path,
        max_new_tokens: int | None = None,
        is_usable: Callable[[Reply], bool] = lambda reply: reply.is_answer,
    ) -> list[Reply]:
        """Return a reply for each request, in order. Only those that are not in the cache are generated, once each.

        The cache has only the replies that `is_usable` takes. The next run asks for the others.
        """
        requests = [request._replace(prompt=replace_surrogates(request.prompt)) for request in requests]
        max_new_tokens = max_new_tokens or self.max_new_tokens
        # This is not `inputs()`, to which a subclass may add what has no bearing on a reply.
        settings = [self._generator_version(), self.url, self.temperature, max_new_tokens, self.options]
        cache = ReplyCache(cache_dir, json.dumps(settings, sort_keys=True))

        replies = {}
        missing = []
        for request in dict.fromkeys(requests):
            stored_reply = cache.load(request)
            if stored_reply is None or not is_usable(stored_reply):
                missing.append(request)
            else:
                replies[request] = stored_reply
        if missing:
            for request, reply in self._generate(missing, max_new_tokens):
                replies[request] = reply
                if is_usable(reply):
                    cache.store(request, reply)
        return [replies[request] for request in requests]

    def _generator_version(self) -> Any:
        return self.model if self.url else model_version(self.model)

    def _generate(self, requests: list[Request], max_new_tokens: int) -> Iterator[tuple[Request, Reply]]:
        # One of these modules imports openai and the other torch, so each is imported only when it is used.
        if self.url:
            from internvl_train.curate.models.server import ServerSettings, ask_server

            settings = ServerSettings(
                step_name=str(self.name),
                url=self.url,
                key_variable=self.key_variable,
                model=self.model,
                max_new_tokens=max_new_tokens,
                temperature=self.temperature,
                options=self.options,
                concurrency=self.concurrency,
                retries=self.retries,
                timeout=self.timeout,
            )
            return ask_server(settings, requests)

        from internvl_train.curate.models.local_generation import generate

        return generate(
            self.model, requests, max_new_tokens=max_new_tokens, temperature=self.temperature, options=self.options
        )
