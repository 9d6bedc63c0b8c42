"""What a step sends to a generating model, and what it gets back."""

from collections.abc import Sequence
from io import BytesIO
from typing import NamedTuple

from PIL import Image

from internvl_train.curate.rules.error_texts import may_be_error_reply
from internvl_train.curate.words import replace_surrogates
from internvl_train.safe_text import quoted

# A larger picture is scaled down before it is sent.
_MAX_PICTURE_SIDE = 1344


class Request(NamedTuple):
    """One user turn: its pictures, and then its prompt."""

    prompt: str
    # Each is a PIL image, or the bytes of a JPEG file.
    pictures: Sequence[Image.Image | bytes] = ()
    seed: int = 0
    # If there are any, each picture has one before it, such as a frame's time.
    labels: Sequence[str] = ()

    def as_sent(self) -> "Request":
        """Return the request with JPEG files, and with a prompt that any tokenizer takes. It can then be hashed."""
        return Request(replace_surrogates(self.prompt), tuple(self.jpegs()), self.seed, tuple(self.labels))

    def jpegs(self) -> list[bytes]:
        return [picture if isinstance(picture, bytes) else to_jpeg(picture) for picture in self.pictures]

    def decoded_pictures(self) -> list[Image.Image]:
        """Return the pictures as the model gets them."""
        return [Image.open(BytesIO(jpeg)) for jpeg in self.jpegs()]

    def content(self) -> list[str | bytes]:
        """Return the texts and the JPEG files, in the order in which the model is to see them."""
        if not self.labels:
            return [*self.jpegs(), self.prompt]
        labelled = zip(self.labels, self.jpegs(), strict=True)
        return [*(part for label_and_jpeg in labelled for part in label_and_jpeg), self.prompt]


def to_jpeg(picture: Image.Image, max_side: int = _MAX_PICTURE_SIDE) -> bytes:
    picture = picture.convert("RGB")  # This is a copy, so the caller's keeps its size.
    picture.thumbnail((max_side, max_side))
    file = BytesIO()
    picture.save(file, "JPEG", quality=95, subsampling=0)
    return file.getvalue()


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
    def failure(self) -> str | None:
        """Why this is no answer, or None if it is one."""
        if self.is_answer:
            return None
        if self.refusal:
            return f"the model did not take it: {self.refusal}"
        return f"the model's reply is empty or an error: {quoted(self.text, 200)}"

    @property
    def is_still_thinking(self) -> bool:
        return "<think>" in self.final_text
