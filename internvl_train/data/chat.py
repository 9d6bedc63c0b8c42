"""ChatML: a sample's token ids, and which of them are supervised."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tokenizers import AddedToken, Tokenizer

from internvl_train.data.sample import Sample, Turn
from internvl_train.errors import BadSample
from internvl_train.tokens import IMAGE_CONTEXT, IMAGE_END, IMAGE_START, TURN_END, TURN_START, VIDEO

UNSUPERVISED = -100

# Our markup is written with this prefix, and only the prefixed spelling is a token. So a whole turn is
# tokenized at once, as a server would, while a literal `<|im_end|>` in someone's text stays text.
# U+FDD0 is a noncharacter, which Unicode reserves for such use.
_MARK = "\ufdd0"
_MARKUP = (TURN_START, TURN_END, IMAGE_START, IMAGE_END)


@dataclass(frozen=True)
class EncodedTurn:
    turn: Turn
    # Each image is `<img></img>` here; its context tokens depend on the tiling.
    ids: list[int]
    supervised: range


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
        self._answer_header = self._tokenize(f"{_MARK}{TURN_START}assistant\n")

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

    @property
    def fingerprint(self) -> str:
        tokenizer_json, *rest = self._arguments
        description = json.loads(tokenizer_json)
        parts = [description[key] for key in ("added_tokens", "normalizer", "pre_tokenizer", "model")]
        return hashlib.sha256(json.dumps([parts, rest], sort_keys=True).encode()).hexdigest()

    def encode_turns(self, sample: Sample) -> Iterator[EncodedTurn]:
        turns = sample.turns
        if self._system_prompt and turns[0].role != "system":
            turns = (Turn("system", (self._system_prompt,)), *turns)
        for number, turn in enumerate(turns):
            yield self._encode_turn(turn, self._prefix if number == 0 else [])

    def encode(self, sample: Sample, image_tokens: Sequence[int]) -> tuple[list[int], list[int]]:
        """Token ids and labels. A label is the token at the same position, or `UNSUPERVISED`."""
        ids: list[int] = []
        labels: list[int] = []
        contexts = iter(image_tokens)
        for encoded in self.encode_turns(sample):
            for position, token in enumerate(encoded.ids):
                ids.append(token)
                labels.append(token if position in encoded.supervised else UNSUPERVISED)
                if token == self._image_start_id:
                    count = next(contexts)
                    ids += [self.image_context_id] * count
                    labels += [UNSUPERVISED] * count
        return ids, labels

    def encode_prompt(self, sample: Sample, image_tokens: Sequence[int]) -> list[int]:
        """The ids that ask for the next answer."""
        return self.encode(sample, image_tokens)[0] + self._answer_header

    def count_tokens(self, text: str) -> int:
        return len(self._tokenize(text))

    def _encode_turn(self, turn: Turn, prefix: list[int]) -> EncodedTurn:
        if any(_MARK in piece for piece in turn.pieces):
            raise BadSample("the text holds the noncharacter U+FDD0")
        body = f"{_MARK}{IMAGE_START}{_MARK}{IMAGE_END}".join(turn.pieces) + f"{_MARK}{TURN_END}\n"
        ids = self._tokenize(f"{_MARK}{TURN_START}{turn.role}\n{body}")
        if turn.role != "assistant":
            return EncodedTurn(turn, prefix + ids, range(0))
        header = self._answer_header
        if ids[: len(header)] != header:
            # The answer's start merged into the header, which no prompt ends with. The token put in front,
            # and dropped again, keeps the tokenizer from prefixing a space as it does at the start of a text.
            ids = header + self._tokenize(f"{_MARK}{TURN_START}{body}")[1:]
        ids = prefix + ids
        start = len(prefix) + len(header)
        return EncodedTurn(turn, ids, range(start, ids.index(self.turn_end_id, start) + 1))

    def _tokenize(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadSample("the text holds half of a surrogate pair, as when an emoji is cut in two") from None
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        if not self._control_ids.isdisjoint(ids):
            raise BadSample("the text holds a control token that this tokenizer cannot spell as text")
        return [self._markup_ids.get(token, token) for token in ids]
