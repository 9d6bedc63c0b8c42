"""What a step sends to a generating model, and what it gets back."""

from io import BytesIO
from typing import NamedTuple

from PIL import Image

from internvl_train.curate.rules.error_texts import may_be_error_reply


class Request(NamedTuple):
    """One user turn, with at most one picture."""

    prompt: str
    jpeg: bytes | None = None
    seed: int = 0

    def picture(self) -> Image.Image:
        """Decode the picture of a request that has one."""
        return Image.open(BytesIO(self.jpeg or b""))


class Reply(NamedTuple):
    """What the model generated for one request."""

    text: str
    # Whether it ran out of new tokens before it had finished.
    is_cut_off: bool = False
    # Why the model or its server did not take the request. Such a reply is not stored.
    refusal: str | None = None

    @property
    def final_text(self) -> str:
        """The text after a reasoning model's last finished thought."""
        return self.text.rpartition("</think>")[2]

    @property
    def is_answer(self) -> bool:
        """Whether the model has said anything, as opposed to nothing or to a server's error."""
        text = self.final_text.strip()
        return bool(text) and not (self.refusal or self.is_still_thinking or may_be_error_reply(text))

    @property
    def is_still_thinking(self) -> bool:
        return "<think>" in self.final_text
