"""ChatML: a sample's token ids, and which of them are supervised."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, NamedTuple, Self

from tokenizers import AddedToken, Tokenizer

from internvl_train.data.sources.sample import Role, Sample, Turn
from internvl_train.errors import BadSample
from internvl_train.tokens import IMAGE_CONTEXT, IMAGE_END, IMAGE_START, TURN_END, TURN_START, VIDEO

# We tokenize in processes, and a thread pool would not survive the fork into a loader worker.
os.environ["TOKENIZERS_PARALLELISM"] = "false"

UNSUPERVISED = -100

# Our markup is written with this prefix, and only the prefixed spelling is a token. So a whole turn is
# tokenized at once, as a server would, while a literal `<|im_end|>` in someone's text stays text.
# U+FDD0 is a noncharacter, which Unicode reserves for such use.
_MARK = "\ufdd0"
_MARKUP = (TURN_START, TURN_END, IMAGE_START, IMAGE_END)
_IMAGE = f"{_MARK}{IMAGE_START}{_MARK}{IMAGE_END}"
_SHORT = 4096


class Encoded(NamedTuple):
    ids: list[int]
    # The token at the same position, or `UNSUPERVISED`.
    labels: list[int]

    @property
    def supervised(self) -> int:
        return len(self.labels) - self.labels.count(UNSUPERVISED)


def _checked(text: str) -> str:
    if _MARK in text:
        raise BadSample("the text holds the noncharacter U+FDD0")
    return text


class ChatFormat:
    def __init__(self, tokenizer_json: str, prefix: Sequence[int], control: Sequence[str], system_prompt: str) -> None:
        """`prefix` opens each sample. A `control` token never comes out of a sample's text."""
        self._arguments = (tokenizer_json, tuple(prefix), tuple(control), system_prompt)
        self._prefix, self._system_prompt = list(prefix), system_prompt
        description = json.loads(tokenizer_json) | {"truncation": None, "padding": None}
        added = {token["content"]: token for token in description["added_tokens"]}
        for content, token in added.items():
            token["special"] = content in control
        self._tokenizer = Tokenizer.from_str(json.dumps(description))
        self._tokenizer.encode_special_tokens = True
        self._control_ids = {token["id"] for token in added.values() if token["special"]}
        self._markup_ids = {}
        for content in _MARKUP:
            spacing = {key: added[content][key] for key in ("lstrip", "rstrip")}
            self._tokenizer.add_tokens([AddedToken(_MARK + content, normalized=False, **spacing)])
            self._markup_ids[self._tokenizer.token_to_id(_MARK + content)] = added[content]["id"]
        self.turn_end_id: int = added[TURN_END]["id"]
        self.image_context_id: int = added[IMAGE_CONTEXT]["id"]
        self._image_start_id = added[IMAGE_START]["id"]
        self._image_ids = (self._image_start_id, added[IMAGE_END]["id"])
        # System prompts and questions repeat from row to row.
        self._encode_prompt_turn = lru_cache(1024)(self._encode_turn)
        self.answer_header = self._tokenize(f"{_MARK}{TURN_START}assistant\n")

    @classmethod
    def of(cls, tokenizer: Any, system_prompt: str) -> Self:
        """From a transformers tokenizer that has the image tokens."""
        prefix = [token for token in tokenizer("").input_ids[:1] if token == tokenizer.bos_token_id]
        named = (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token)
        control = sorted({*_MARKUP, IMAGE_CONTEXT, VIDEO, *filter(None, named)})
        return cls(tokenizer.backend_tokenizer.to_str(), prefix, control, system_prompt)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled tokenizer forgets `encode_special_tokens`, and spawned loader workers get pickles.
        return type(self), self._arguments

    @cached_property
    def fingerprint(self) -> str:
        tokenizer_json, *rest = self._arguments
        description = json.loads(tokenizer_json)
        parts = [description[key] for key in ("added_tokens", "normalizer", "pre_tokenizer", "model")]
        return hashlib.sha256(json.dumps([parts, rest], sort_keys=True).encode()).hexdigest()

    def encode_turns(self, sample: Sample) -> Iterator[tuple[Turn, Encoded]]:
        """Each image or frame is `<img></img>` here, since its context tokens depend on the tiling."""
        prompt = self._system_prompt if sample.system_prompt is None else sample.system_prompt
        turns = sample.turns
        if prompt and turns[0].role != "system":
            turns = (Turn("system", (prompt,)), *turns)
        for number, turn in enumerate(turns):
            body = "".join([_checked(part) if isinstance(part, str) else _IMAGE for part in turn.parts])
            encode = self._encode_prompt_turn if not turn.supervised and len(body) < _SHORT else self._encode_turn
            yield turn, encode(turn.role, body, turn.supervised, number == 0)

    def outline(self, sample: Sample) -> Encoded:
        """The turns end to end, still without context tokens."""
        turns = [encoded for _, encoded in self.encode_turns(sample)]
        return Encoded(*(list(chain.from_iterable(column)) for column in zip(*turns, strict=True)))

    def image_positions(self, outline: Encoded) -> list[int]:
        return [position for position, token in enumerate(outline.ids) if token == self._image_start_id]

    def answer_start(self, outline: Encoded) -> int:
        """Where the text of the last turn, an assistant's, begins."""
        header = self.answer_header
        return len(outline.ids) - outline.ids[::-1].index(header[0]) - 1 + len(header)

    def fill(self, outline: Encoded, image_tokens: Sequence[int]) -> Encoded:
        ids, labels, done = [], [], 0
        for position, count in zip(self.image_positions(outline), image_tokens, strict=True):
            ids += outline.ids[done : position + 1] + [self.image_context_id] * count
            labels += outline.labels[done : position + 1] + [UNSUPERVISED] * count
            done = position + 1
        return Encoded(ids + outline.ids[done:], labels + outline.labels[done:])

    def count_tokens(self, text: str) -> int:
        return len(self._tokenize(text))

    def count_between_images(self, text: str) -> int:
        """Where no space is put in front of it, as some tokenizers do at the start of a text."""
        return len(self._tokenize(f"{_MARK}{IMAGE_END}{text}{_MARK}{IMAGE_START}")) - 2

    def decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def _encode_turn(self, role: Role, body: str, is_supervised: bool, is_first: bool) -> Encoded:
        ended, header = f"{body}{_MARK}{TURN_END}\n", self.answer_header
        ids = self._tokenize(f"{_MARK}{TURN_START}{role}\n{ended}")
        if role == "assistant" and ids[: len(header)] != header:
            # The answer's start merged into the header, which no prompt ends with. The token put in front,
            # and dropped again, keeps the tokenizer from prefixing a space as it does at the start of a text.
            ids = header + self._tokenize(f"{_MARK}{TURN_START}{ended}")[1:]
        labels = [UNSUPERVISED] * len(ids)
        if is_supervised:
            answer = slice(len(header), ids.index(self.turn_end_id) + 1)
            labels[answer] = ids[answer]
            if _IMAGE in body:
                labels = [UNSUPERVISED if label in self._image_ids else label for label in labels]
        prefix = self._prefix if is_first else []
        return Encoded(prefix + ids, [UNSUPERVISED] * len(prefix) + labels)

    def _tokenize(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadSample("the text holds half of a surrogate pair, as when an emoji is cut in two") from None
        # Only the batch call can leave out the offsets, which take a fifth of the time.
        ids = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        if not self._control_ids.isdisjoint(ids):
            raise BadSample("the text holds a control token that this tokenizer cannot spell as text")
        return list(map(self._markup_ids.get, ids, ids))
