"""Steps that ask a generating model, in this process or on a server. Each reply is paid for once."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple
from urllib.parse import urlsplit

from pydantic import Field, JsonValue, field_validator

from internvl_train.config.schema import Count, Name, NonNegative, Positive, PositiveCount
from internvl_train.curate.models.loading import version_of_model
from internvl_train.curate.models.scorers import Scorer
from internvl_train.curate.words import encodable
from internvl_train.io.atomic import atomic_file

# So that few of a server's slots idle while a batch waits for its slowest reply.
_REQUESTS_FOR_EACH_SLOT = 8


class Request(NamedTuple):
    prompt: str
    jpeg: bytes | None = None
    seed: int = 0


class Reply(NamedTuple):
    text: str
    is_cut_off: bool = False
    # Why the model did not take the request. Such a reply is not stored.
    refusal: str | None = None


class Asker(Scorer):
    batch_size: PositiveCount = 8
    max_new_tokens: PositiveCount = 256
    temperature: NonNegative = 0
    # For a local model's processor and chat template, or for the body of a server's requests.
    options: dict[str, JsonValue] = Field(default_factory=dict)
    url: Name | None = None
    key_variable: Annotated[str, Field(pattern=r"^[A-Z_][A-Z0-9_]*$")] = "OPENAI_API_KEY"
    concurrency: Annotated[PositiveCount, Field(le=1024)] = 16
    retries: Count = 5
    timeout: Positive = 300

    NOT_EXAMINED: ClassVar[set[str]] = Scorer.NOT_EXAMINED | {"key_variable", "concurrency", "retries", "timeout"}

    @field_validator("url")
    @classmethod
    def _plain_url(cls, url: str | None) -> str | None:
        parts = urlsplit(url or "http://host")
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
            raise ValueError("must look like http://HOST:8000/v1, with no key in it: that comes from the environment")
        return url

    def batch(self) -> int:
        return self.concurrency * _REQUESTS_FOR_EACH_SLOT if self.url else self.batch_size

    def inputs(self) -> Any:
        return self.model if self.url else version_of_model(self.model)

    def ask(self, requests: list[Request], cache: Path, max_new_tokens: int | None = None) -> list[Reply]:
        requests = [request._replace(prompt=encodable(request.prompt)) for request in requests]
        tokens = max_new_tokens or self.max_new_tokens
        settings = json.dumps([Asker.inputs(self), self.url, self.temperature, tokens, self.options], sort_keys=True)
        paths = {request: _path_of(settings, request, cache) for request in requests}
        replies = {request: Reply(*json.loads(path.read_bytes())) for request, path in paths.items() if path.exists()}
        for request, reply in self._generate([request for request in paths if request not in replies], tokens):
            replies[request] = reply
            if not reply.refusal:
                with atomic_file(paths[request]) as file:
                    file.write(json.dumps(reply[:2]).encode())
        return [replies[request] for request in requests]

    def _generate(self, requests: list[Request], tokens: int) -> Iterator[tuple[Request, Reply]]:
        if requests and self.url:
            from internvl_train.curate.models.server import ask_server

            yield from ask_server(self, requests, tokens)
        elif requests:
            from internvl_train.curate.models.generating import generate

            yield from generate(self, requests, tokens)


def _path_of(settings: str, request: Request, cache: Path) -> Path:
    digest = hashlib.sha256(
        json.dumps([settings, request.prompt, request.seed]).encode() + (request.jpeg or b"")
    ).hexdigest()
    return cache / "replies" / digest[:3] / f"{digest[3:32]}.json"
