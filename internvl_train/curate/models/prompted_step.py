"""The base of the steps that prompt a generating model, built-in or a user's."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self, get_args

from pydantic import model_validator

from internvl_train.curate.models.client import SETTINGS_OF_SENDING, Client, ModelSettings
from internvl_train.curate.models.request import Reply, Request
from internvl_train.curate.step import Step
from internvl_train.distributed.workers import map_in_threads
from internvl_train.io.cache import cache_folder

# A batch has this many requests for each concurrent one, so that few idle while it waits for its slowest reply.
_REQUESTS_PER_SLOT = 8


class WouldSend(BaseException):
    """A dry run ends with this, in place of its first requests. A step's `except Exception` must not catch it."""

    def __init__(self, settings: ModelSettings, requests: list[Request]) -> None:
        self.settings = settings
        self.requests = requests


class PromptedStep(ModelSettings, Step):
    """A step with the settings of a model, which it prompts through `ask` in its `examine_all`."""

    SETTINGS_OUTSIDE_KEY: ClassVar[set[str]] = Step.SETTINGS_OUTSIDE_KEY | SETTINGS_OF_SENDING

    _cache_dir: Path | None = None
    _is_dry_run: bool = False

    @model_validator(mode="before")
    @classmethod
    def _share_server(cls, settings: Any) -> Any:
        """Put a second model that names no `url` on the step's own server."""
        if not isinstance(settings, dict) or not settings.get("url"):
            return settings
        server = {name: settings[name] for name in ("url", *SETTINGS_OF_SENDING) if name in settings}
        for name, field in cls.model_fields.items():
            is_a_model = ModelSettings in (field.annotation, *get_args(field.annotation))
            if is_a_model and isinstance(settings.get(name), dict) and "url" not in settings[name]:
                settings = settings | {name: server | settings[name]}
        return settings

    def batch(self) -> int:
        return self.concurrency * _REQUESTS_PER_SLOT if self.url else self.batch_size

    def inputs(self) -> Any:
        _, *other_models = self.models()
        own_version = self.generator_version()
        return [own_version, *(model.generator_version() for model in other_models)] if other_models else own_version

    def models(self) -> list[ModelSettings]:
        """Return the step's own model, and then those of its other settings."""
        return [self, *(value for _, value in self if isinstance(value, ModelSettings))]

    def follow_ups(self) -> int:
        """Return how many more requests may follow each of the first ones, for the estimate of a server's load."""
        return 0

    def bound_to(self, cache_dir: Path, is_dry_run: bool = False) -> Self:
        """Return a copy that keeps its replies in this folder."""
        step = self.model_copy()
        step._cache_dir = cache_dir
        step._is_dry_run = is_dry_run
        return step

    def ask(
        self,
        requests: Sequence[Request | str],
        model: ModelSettings | None = None,
        is_usable: Callable[[Reply], bool] = lambda reply: reply.is_answer,
        **settings: Any,
    ) -> list[Reply]:
        """Return a reply for each request, in order. Only those that are not in the cache are generated, once each.

        `model` is asked in place of the step's own, and `settings` such as `max_new_tokens` replace the model's.
        The cache has only the replies that `is_usable` takes. The next run asks for the others.
        """
        own_settings = {name: getattr(model or self, name) for name in ModelSettings.model_fields}
        ModelSettings.model_validate(own_settings | settings)
        # The values go into the cache's key as they are. Validation would make 0.0 of a default of 0.
        asked = ModelSettings.model_construct(**own_settings | settings)
        client = Client(asked, str(self.name), cache_folder(self._cache_dir), is_usable)
        wrapped = [Request(request) if isinstance(request, str) else request for request in requests]
        sent = map_in_threads(Request.as_sent, wrapped)

        replies = {request: reply for request in set(sent) if (reply := client.stored_reply(request))}
        if missing := [request for request in dict.fromkeys(sent) if request not in replies]:
            if self._is_dry_run:
                raise WouldSend(client.settings, missing)
            replies.update(client.generate(missing))
        return [replies[request] for request in sent]
