"""Gets answers from an OpenAI-compatible server, such as vLLM's. The server tokenizes and tiles by itself."""

import json
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from typing import Any

from PIL import Image

from internvl_train.data.media.files import MediaFile
from internvl_train.data.media.images import content_of, is_plain_jpeg, read_image, reporting_unreadable
from internvl_train.data.sources.sample import Sample
from internvl_train.distributed.workers import map_ahead_in_threads
from internvl_train.errors import BadSample, RowFault, UserError
from internvl_train.infer.requests import Outcome, Reply, Request
from internvl_train.io.chat_server import ChatServer, ServerAddress, image_part

# It is not OpenAI's variable, whose key would go to whatever server the user names.
KEY_VARIABLE = "INTERNVL_SERVER_KEY"
_RETRIES = 5
_TIMEOUT_SECONDS = 600
# Replies are handed on in order, so this many requests for each thread may overtake a slow one.
_AHEAD_PER_THREAD = 4
_CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
# To end a turn and begin another takes at least this many tokens.
_TOKENS_OF_A_TURN = 4


@dataclass(frozen=True)
class ServedModel:
    """An `Answerer` for the model that a server knows by this name."""

    url: str
    name: str
    concurrency: int

    def count_tokens(self, text: str) -> int:
        return len(text.encode(errors="replace"))  # No token is shorter than a byte.

    def fingerprint(self) -> str:
        return self.name  # A server that is started again may well have another address.

    def answer(self, requests: Iterable[Request]) -> Generator[Outcome, None, None]:
        with closing(self._connect()) as server:
            ahead = _AHEAD_PER_THREAD * self.concurrency
            yield from map_ahead_in_threads(partial(_ask, server), requests, self.concurrency, ahead)

    def check_continues_answers(self) -> None:
        """Refuse a server that would take an `answer_start` for a finished turn, and begin another.

        No reply would show that, but the prompt's length does: it would have the markup of a whole turn more.
        """
        question = [{"role": "user", "content": "Name a letter."}]
        with closing(self._connect()) as server:
            plain = server.complete(question, 1, 0, 0, {})
            continued = server.complete([*question, {"role": "assistant", "content": "A"}], 1, 0, 0, _CONTINUE)
        if not (plain.prompt_tokens and continued.prompt_tokens in range(plain.prompt_tokens + _TOKENS_OF_A_TURN)):
            raise UserError(
                f"--url: {self.url} does not show that it goes on from half an answer, as vLLM does for "
                "`continue_final_message`. Use such a server, or leave out --url, or give --method correctness."
            )

    def _connect(self) -> ChatServer:
        address = ServerAddress(
            url=self.url,
            model=self.name,
            key_variable=KEY_VARIABLE,
            retries=_RETRIES,
            timeout=_TIMEOUT_SECONDS,
            asker="--url",
            settings_to_check="that the URL ends in /v1, that it serves MODEL under that name",
        )
        return ChatServer(address)


def _ask(server: ChatServer, request: Request) -> Outcome:
    sample = request.question.sample
    temperature = request.temperature if request.votes > 1 else 0
    # The template lists the tools, and a call stays in the text, as in training.
    options: dict[str, Any] = (
        {"tools": [json.loads(tool) for tool in sample.tools], "tool_choice": "none"} if sample.tools else {}
    )
    try:
        messages = _messages(sample)
        if request.answer_start:
            messages.append({"role": "assistant", "content": request.answer_start})
            options |= _CONTINUE
        replies = []
        for vote in range(request.votes):
            ask = partial(
                server.complete,
                messages,
                temperature=temperature,
                seed=request.seed + vote,
                options=options,
                keeps_tags=True,
            )
            completion = ask(request.token_limit)
            if completion.refusal:
                raise BadSample(f"the server refused it: {completion.refusal}", RowFault.REFUSED_BY_SERVER)
            # A server that parses thoughts gives no text while the model is still thinking.
            is_thinking = "<think>" in completion.text or not completion.text
            if completion.is_cut_off and is_thinking and request.tokens_for_a_thought:
                longer = ask(request.token_limit + request.tokens_for_a_thought)
                completion = completion if longer.refusal else longer
            thought = f"<think>{completion.reasoning}</think>" if completion.reasoning else ""
            # Some servers repeat the start that they were given.
            text = request.answer_start + completion.text.removeprefix(request.answer_start)
            replies.append(Reply(thought + text, completion.is_cut_off))
        return request, replies
    except BadSample as error:
        return request, error


def _messages(sample: Sample) -> list[dict[str, Any]]:
    if sample.videos:
        raise BadSample("a server would pick other frames of its video than training did. Leave out --url")
    messages: list[dict[str, Any]] = []
    if sample.system_prompt is not None and sample.turns[0].role != "system":
        messages.append({"role": "system", "content": sample.system_prompt})
    for turn in sample.turns:
        parts = []
        for part in turn.parts:
            if isinstance(part, MediaFile):
                parts.append(_image_part(part))
            elif isinstance(part, str):
                # Templates and servers put a line break after an image themselves, and some would double ours.
                follows_image = parts and parts[-1]["type"] != "text"
                text = part[1:] if follows_image and part.startswith("\n") and not part[1:2].isspace() else part
                if text:
                    parts.append({"type": "text", "text": text})
        has_images = any(part["type"] != "text" for part in parts)
        messages.append({"role": turn.role, "content": parts if has_images else turn.text})
    return messages


def _image_part(file: MediaFile) -> dict[str, Any]:
    """Return the image as training sees it: upright, on white, in RGB. A JPEG that is so already goes as it is."""
    with reporting_unreadable(file.name, "image"):
        file = MediaFile(file.name, content_of(file))
    pixels = read_image(file)  # A damaged file is refused here, and not by the server.
    if is_plain_jpeg(file):
        return image_part("jpeg", content_of(file))
    png = BytesIO()
    Image.fromarray(pixels).save(png, "PNG", compress_level=1)
    return image_part("png", png.getvalue())
