"""Asks an OpenAI-compatible server."""

import base64
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from io import BytesIO
from threading import Event
from typing import Any

import openai
from PIL import Image

from internvl_train.curate.models.prompted_step import Asker, Reply, Request
from internvl_train.errors import UserError

# These are about one request, such as a prompt that is too long. Any other failure would meet the next one too.
_OF_ONE_REQUEST = (400, 413, 422)
# A shorter one may be a placeholder, such as `anything`, which a caption is free to say.
_SHORTEST_REAL_KEY = 20


def ask_server(step: Asker, requests: list[Request], max_new_tokens: int) -> Iterator[tuple[Request, Reply]]:
    """In the order of the replies, so that each is stored before a failure ends the run."""
    key, failed = os.environ.get(step.key_variable, "").strip(), Event()

    def without_key(text: str) -> str:
        return re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "***", text) if key else text

    def stop(problem: str) -> UserError:
        return UserError(
            f"step `{step.name}`: {step.url}: {without_key(problem):.400}. Check the server, the step's `url` and "
            f"`model`, and ${step.key_variable}. The same command goes on from the replies so far."
        )

    def ask(request: Request) -> Reply | UserError | None:
        if failed.is_set():
            return None
        try:
            completion = client.chat.completions.create(
                model=step.model,
                messages=[{"role": "user", "content": _content(request)}],
                temperature=step.temperature,
                max_tokens=max_new_tokens,
                seed=request.seed,
                extra_body=step.options,
            )
            choice = completion.choices[0]
            text = choice.message.content or ""
            return Reply(
                without_key(text) if len(key) >= _SHORTEST_REAL_KEY else text, choice.finish_reason == "length"
            )
        except openai.APIError as error:
            if getattr(error, "status_code", None) in _OF_ONE_REQUEST:
                return Reply("", refusal=f"{without_key(error.message):.300}")
            problem = error.message.rstrip(".")
        except (AttributeError, TypeError, IndexError, ValueError):  # The client does not check what it is sent.
            problem = "the reply is not a chat completion"
        failed.set()
        return stop(problem)

    # The client wants a key even for a server that does not.
    with openai.OpenAI(
        base_url=step.url, api_key=key or "none", max_retries=step.retries, timeout=step.timeout
    ) as client:
        pool, failure, refusals = ThreadPoolExecutor(step.concurrency), None, []
        try:
            asked = {pool.submit(ask, request): request for request in requests}
            for future in as_completed(asked):
                if isinstance(outcome := future.result(), Reply):
                    refusals += [outcome.refusal] if outcome.refusal else []
                    yield asked[future], outcome
                failure = failure or (outcome if isinstance(outcome, UserError) else None)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        if failure:
            raise failure
        if len(refusals) == len(requests):
            # Either these samples are all too much for it, or the settings are wrong. The smallest request tells.
            trial = ask(Request("Hello.", _plain_jpeg() if requests[0].jpeg else None))
            if not isinstance(trial, Reply) or trial.refusal:
                raise stop(f"it takes no request ({refusals[0]})")


def _plain_jpeg() -> bytes:
    Image.new("RGB", (224, 224), "grey").save(file := BytesIO(), "JPEG")
    return file.getvalue()


def _content(request: Request) -> Any:
    if request.jpeg is None:
        return request.prompt
    url = f"data:image/jpeg;base64,{base64.b64encode(request.jpeg).decode()}"
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": request.prompt}]
