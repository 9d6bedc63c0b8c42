"""Turns a sample into ChatML token ids, and says which of them are supervised.

In comes a `Sample`. Out goes its *outline*: its token ids and labels, with each image or video frame as an empty
`<img></img>`. How many `<IMG_CONTEXT>` tokens belong in there depends on the tiling. So the index measures outlines,
which hold under any limits, and the loader fills them in once it has cut the tiles. Those are InternVL's
tokens, and another family has its own (`picture_markup.py`).

Next: `measuring.py` reduces the outline to a few integers.
"""

import hashlib
import json
import os
from collections.abc import Container, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, Self

from tokenizers import AddedToken, Tokenizer

from internvl_train.data.index.picture_markup import INTERNVL_MARKUP, PictureMarkup
from internvl_train.data.sources.sample import Role, Sample, Turn
from internvl_train.errors import BadSample
from internvl_train.tokens import AFTER_TOOLS, BEFORE_TOOLS, TURN_END, TURN_START, starting_token

# We tokenize in processes, and a thread pool would not survive the fork into a loader worker.
os.environ["TOKENIZERS_PARALLELISM"] = "false"

# The label of a token that is not trained on.
UNSUPERVISED = -100
# An image or a frame takes two tokens in an outline: `<img>` and `</img>`. Neither is ever supervised.
IMAGE_TAG_TOKENS = 2

# Our markup is written with this prefix, and only the prefixed spelling is a token. So a whole turn is
# tokenized at once, as a server would, while a literal `<|im_end|>` in someone's text stays text.
# U+FDD0 is a noncharacter, which Unicode reserves for such use.
_MARK = "\ufdd0"

# System prompts and questions repeat from row to row, so this many turns under this length are cached.
_CACHED_TURNS = 1024
_CACHED_TURN_CHARACTERS = 4096


class TokenizedText(NamedTuple):
    """Token ids, and a label for each."""

    ids: list[int]
    # A label is the id at the same position, or `UNSUPERVISED`. Labels are not shifted.
    labels: list[int]

    @property
    def supervised(self) -> int:
        """Count the supervised tokens."""
        return len(self.labels) - self.labels.count(UNSUPERVISED)


class ChatFormat:
    """Tokenizes samples for one tokenizer and one default system prompt. `ChatFormat.of` builds it."""

    def __init__(
        self,
        tokenizer_json: str,
        prefix_ids: Sequence[int],
        control_tokens: Sequence[str],
        system_prompt: str,
        after_turn: str,
        markup: PictureMarkup,
    ) -> None:
        """Each sample opens with `prefix_ids`, and none of the `control_tokens` ever comes out of its text."""
        self._arguments = (tokenizer_json, tuple(prefix_ids), tuple(control_tokens), system_prompt, after_turn)
        self.markup = markup
        self._empty_image = f"{_MARK}{markup.start}{_MARK}{markup.end}"
        self._prefix_ids = list(prefix_ids)
        self._system_prompt = system_prompt
        self._turn_end = f"{_MARK}{TURN_END}{after_turn}"
        self._tokenizer = _MarkupTokenizer(
            tokenizer_json, control_tokens, (TURN_START, TURN_END, markup.start, markup.end)
        )
        self._encode_turn_cached = lru_cache(_CACHED_TURNS)(self._encode_turn)

        self.turn_end_id = self._tokenizer.added_ids[TURN_END]
        self.image_context_id = self._tokenizer.added_ids[markup.image_context]
        self.video_context_id = self._tokenizer.added_ids[markup.video_context]
        self.context_ids = (self.image_context_id, self.video_context_id)
        self._image_start_id = self._tokenizer.added_ids[markup.start]
        self._image_tag_ids = (self._image_start_id, self._tokenizer.added_ids[markup.end])
        self.answer_header = self._tokenizer.encode(f"{_MARK}{TURN_START}assistant\n")

    def outline(self, sample: Sample) -> TokenizedText:
        """Return the sample's turns end to end, with each image or frame as an empty `<img></img>`."""
        ids: list[int] = []
        labels: list[int] = []
        for _, text in self.outline_turns(sample):
            ids += text.ids
            labels += text.labels
        return TokenizedText(ids, labels)

    def outline_turns(self, sample: Sample) -> Iterator[tuple[Turn, TokenizedText]]:
        """Yield each turn with its part of the outline. A sample without a system turn gets the system prompt first."""
        for number, turn in enumerate(self._with_system_turn(sample)):
            yield turn, self._outline_turn(turn, is_first=number == 0)

    def rejected_branch(self, rejected: Turn) -> TokenizedText:
        """Return what a pair's rejected answer adds to it: its text, after the last token of the answer's header.

        That token is run for each answer, so that each has its own position to predict its first token from.
        """
        ids, labels = self._outline_turn(rejected, is_first=False)
        start = len(self.answer_header) - 1
        return TokenizedText(ids[start:], labels[start:])

    def _outline_turn(self, turn: Turn, is_first: bool) -> TokenizedText:
        pieces = [_refuse_mark(part) if isinstance(part, str) else self._empty_image for part in turn.parts]
        body = "".join(pieces)
        may_repeat = not turn.supervised and len(body) < _CACHED_TURN_CHARACTERS
        encode = self._encode_turn_cached if may_repeat else self._encode_turn
        text = encode(turn.role, body, turn.supervised, is_first)
        return self._mask(text, pieces, turn.masked_parts) if turn.masked_parts else text

    def _with_system_turn(self, sample: Sample) -> tuple[Turn, ...]:
        """Return the turns, after the default system prompt if they have none, and with the sample's tools in that."""
        turns = sample.turns
        if turns[0].role == "system":
            system_parts = turns[0].parts
            turns = turns[1:]
        else:
            system_prompt = self._system_prompt if sample.system_prompt is None else sample.system_prompt
            if not system_prompt and not sample.tools:
                return turns
            system_parts = (system_prompt,) if system_prompt else ()
        if sample.tools:
            tools = BEFORE_TOOLS + "\n".join(sample.tools) + AFTER_TOOLS
            system_parts = (*system_parts, "\n\n", tools) if system_parts else (tools,)
        return (Turn("system", system_parts), *turns)

    def _mask(self, answer: TokenizedText, pieces: list[str], masked_pieces: Sequence[int]) -> TokenizedText:
        """Return an answer in which the tokens of some pieces of its text are unsupervised. No token changes."""
        lead = f"{_MARK}{TURN_START}"
        text = f"{lead}{''.join(pieces)}{self._turn_end}"
        is_masked = [False] * len(lead)  # This is by character.
        for number, piece in enumerate(pieces):
            is_masked += [number in masked_pieces] * len(piece)
        is_masked += [False] * (len(text) - len(is_masked))

        labels = answer.labels.copy()
        # The answer's header is not in `text`, so the tokens are matched from the end.
        offsets = self._tokenizer.offsets(text)[1:]
        for position, (start, stop) in enumerate(offsets, len(labels) - len(offsets)):
            # A token that lies across two pieces, such as a word with the space before it, goes with its visible part.
            visible = [index for index in range(start, stop) if not text[index].isspace()]
            if any(is_masked[index] for index in visible or range(start, max(stop, start + 1))):
                labels[position] = UNSUPERVISED
        return TokenizedText(answer.ids, labels)

    def _encode_turn(self, role: Role, body: str, is_supervised: bool, is_first: bool) -> TokenizedText:
        """Tokenize one turn. Of a supervised one, the text and the `<|im_end|>` are trained on."""
        body_and_end = body + self._turn_end
        ids = self._tokenizer.encode(f"{_MARK}{TURN_START}{role}\n{body_and_end}")
        header = self.answer_header
        if role == "assistant" and ids[: len(header)] != header:
            # The answer's start merged into the header, which no prompt ends with. The token put in front,
            # and dropped again, keeps the tokenizer from prefixing a space as it does at the start of a text.
            ids = header + self._tokenizer.encode(f"{_MARK}{TURN_START}{body_and_end}")[1:]

        labels = [UNSUPERVISED] * len(ids)
        if is_supervised:
            answer = slice(len(header), ids.index(self.turn_end_id) + 1)
            labels[answer] = ids[answer]
            if self._empty_image in body:
                labels = [UNSUPERVISED if label in self._image_tag_ids else label for label in labels]

        prefix = self._prefix_ids if is_first else []
        return TokenizedText(prefix + ids, [UNSUPERVISED] * len(prefix) + labels)

    def fill_images(
        self, outline: TokenizedText, context_tokens: Sequence[int], of_videos: Container[int] = ()
    ) -> TokenizedText:
        """Return the outline with `context_tokens[n]` times `<IMG_CONTEXT>` inside its nth `<img></img>`.

        `of_videos` has each n whose picture is of a video.
        """
        ids: list[int] = []
        labels: list[int] = []
        copied = 0
        for number, (position, count) in enumerate(zip(self.image_positions(outline), context_tokens, strict=True)):
            context_id = self.video_context_id if number in of_videos else self.image_context_id
            ids += outline.ids[copied : position + 1] + [context_id] * count
            labels += outline.labels[copied : position + 1] + [UNSUPERVISED] * count
            copied = position + 1
        return TokenizedText(ids + outline.ids[copied:], labels + outline.labels[copied:])

    def image_positions(self, outline: TokenizedText) -> list[int]:
        """Return the position of each `<img>`."""
        return [position for position, token in enumerate(outline.ids) if token == self._image_start_id]

    def answer_start(self, outline: TokenizedText) -> int:
        """Return the position at which the text of the last turn begins. That turn must be an assistant's."""
        turn_start_id = self.answer_header[0]
        last_turn_start = len(outline.ids) - 1 - outline.ids[::-1].index(turn_start_id)
        return last_turn_start + len(self.answer_header)

    def start_of_answer(self, text: str) -> list[int]:
        """Return the ids with which an answer that begins with this text follows its header."""
        ids = self._outline_turn(Turn("assistant", (text,)), is_first=False).ids
        return ids[len(self.answer_header) : ids.index(self.turn_end_id)]

    def count_tokens(self, text: str) -> int:
        return len(self._tokenizer.encode(text))

    def count_tokens_between_images(self, text: str) -> int:
        """Count a text's tokens without the space that some tokenizers put in front of a text that stands alone."""
        return self.count_tokens(f"{_MARK}{self.markup.end}{text}{_MARK}{self.markup.start}") - IMAGE_TAG_TOKENS

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids)

    @classmethod
    def of(
        cls, tokenizer: Any, system_prompt: str, after_turn: str = "\n", markup: PictureMarkup = INTERNVL_MARKUP
    ) -> Self:
        """Build the format from a transformers tokenizer that has the image tokens. `after_turn` follows a turn."""
        prefix_ids = [tokenizer.bos_token_id] if starting_token(tokenizer) else []
        named_tokens = [token for token in (tokenizer.bos_token, tokenizer.eos_token, tokenizer.pad_token) if token]
        control_tokens = sorted({TURN_START, TURN_END, *markup.control_tokens, *named_tokens})
        return cls(tokenizer.backend_tokenizer.to_str(), prefix_ids, control_tokens, system_prompt, after_turn, markup)

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of all that decides a sample's tokens, for the index's cache keys."""
        tokenizer_json, *settings, after_turn = self._arguments
        if after_turn != "\n":  # Runs store this hash, and most have the usual line break.
            settings.append(after_turn)
        if self.markup != INTERNVL_MARKUP:
            settings.append(self.markup.name)
        description = json.loads(tokenizer_json)
        parts = [description[key] for key in ("added_tokens", "normalizer", "pre_tokenizer", "model")]
        return hashlib.sha256(json.dumps([parts, settings], sort_keys=True).encode()).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled tokenizer forgets `encode_special_tokens`, and spawned loader workers get pickles.
        return type(self), (*self._arguments, self.markup)


class _MarkupTokenizer:
    """A copy of the model's tokenizer that spells control tokens as plain text, unless `_MARK` stands before them."""

    def __init__(self, tokenizer_json: str, control_tokens: Sequence[str], marked_tokens: Sequence[str]) -> None:
        description = json.loads(tokenizer_json) | {"truncation": None, "padding": None}
        added_tokens = {token["content"]: token for token in description["added_tokens"]}
        for content, token in added_tokens.items():
            token["special"] = content in control_tokens
        self._backend = Tokenizer.from_str(json.dumps(description))
        # Despite its name, this makes the tokenizer treat special tokens as plain text.
        self._backend.encode_special_tokens = True
        self._control_ids = {token["id"] for token in added_tokens.values() if token["special"]}
        self.added_ids: dict[str, int] = {content: token["id"] for content, token in added_tokens.items()}

        # Each marked spelling becomes a new token, whose id `encode` replaces with the model's.
        self._model_id_by_marked_id = {}
        for content in marked_tokens:
            token = added_tokens[content]
            marked = AddedToken(_MARK + content, normalized=False, lstrip=token["lstrip"], rstrip=token["rstrip"])
            self._backend.add_tokens([marked])
            self._model_id_by_marked_id[self._backend.token_to_id(_MARK + content)] = token["id"]

    def encode(self, text: str) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadSample("the text holds half of a surrogate pair, as when an emoji is cut in two") from None
        # Only the batch call can leave out the offsets, which take a fifth of the time.
        ids = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        if not self._control_ids.isdisjoint(ids):
            raise BadSample("the text holds a control token that this tokenizer cannot spell as text")
        # This is `get(id, default=id)` for each id, without a loop in Python.
        return list(map(self._model_id_by_marked_id.get, ids, ids))

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Return where each token starts and stops in the text, in characters."""
        offsets: list[tuple[int, int]] = self._backend.encode(text, add_special_tokens=False).offsets
        return offsets

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text


def _refuse_mark(text: str) -> str:
    """Return the text, unless it could pass for our markup."""
    if _MARK in text:
        raise BadSample("the text holds the noncharacter U+FDD0")
    return text
