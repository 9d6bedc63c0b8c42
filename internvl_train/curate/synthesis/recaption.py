"""The step in which a VLM writes new captions."""

import hashlib
import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from internvl_train.config.field_types import Count, Name, NonNegative, OneOrMany
from internvl_train.curate.changes import without_tags
from internvl_train.curate.item import Item
from internvl_train.curate.languages import possible_languages
from internvl_train.curate.models.captions import SampleScope, is_captioned
from internvl_train.curate.models.loading import model_version
from internvl_train.curate.models.request import Reply, Request, to_jpeg
from internvl_train.curate.models.scorers import PromptedScorer
from internvl_train.curate.models.siglip import SIGLIP, with_default_threshold
from internvl_train.curate.rules.loops import has_loop
from internvl_train.curate.rules.refusals import is_refusal
from internvl_train.curate.step import examine_where
from internvl_train.curate.verdicts import Verdict, keep, review, rewrite
from internvl_train.data.media.files import MediaFile
from internvl_train.data.sources.sample import MEDIA_TAGS
from internvl_train.distributed.workers import map_in_threads
from internvl_train.safe_text import quoted

PROMPTS = [
    "Describe this image.",
    "Describe the picture in detail.",
    "Write a caption for this image.",
    "Give a short, factual description of the picture.",
    "Describe the image, with the things in it, their colours and where they are.",
]
# This is stricter than for a filter, since a new caption that fails costs no sample. It stops 99% of swapped ones.
_SIGLIP_THRESHOLD = 0.06
_UP_TO_LAST_SENTENCE_END = re.compile(r".*(?:[.!?](?=\s)|[。！？])", re.DOTALL)


class Recaption(PromptedScorer):
    """Replaces a caption with a generated one, if that fits the picture. The score is their similarity.

    It drops nothing: a sample whose new caption fails stays as it was.
    """

    temperature: NonNegative = 0.7
    prompts: OneOrMany = PROMPTS
    seed: Count = 0
    samples: SampleScope = "captions"
    # Later turns may build on the old caption. Such a sample is left alone, or loses them.
    later_turns: Literal["skip", "cut"] = "skip"
    similarity_model: Name = SIGLIP
    # This turns the inherited setting off, since no caption fits too well.
    at_most: Annotated[None, Field(exclude=True)] = None

    VERSION: ClassVar[int] = 2

    @model_validator(mode="before")
    @classmethod
    def _fill_in_threshold(cls, settings: Any) -> Any:
        return with_default_threshold(settings, "similarity_model", _SIGLIP_THRESHOLD)

    @field_validator("prompts")
    @classmethod
    def _remove_media_tags(cls, prompts: list[str]) -> list[str]:
        return list(map(without_tags, prompts))

    def inputs(self) -> Any:
        return [super().inputs(), model_version(self.similarity_model)]

    def examine_all(self, items: list[Item]) -> list[Verdict]:
        """Keep each sample as it is, with its new texts as the verdict's note and their similarity as its score."""
        return examine_where(items, self._applies_to, self._recaption)

    def decide(self, verdict: Verdict) -> Verdict:
        """Rewrite the sample with the texts in the verdict's note, if their similarity is high enough."""
        new_texts = verdict.note
        if new_texts is None or verdict.score is None:
            return verdict
        if self.at_least is not None and verdict.score < self.at_least:
            return Verdict("keep", f"the new caption's similarity is under {self.at_least:g}", verdict.score)
        return rewrite(new_texts, "a new caption", verdict.score, model=self.model, prompt=without_tags(new_texts[-2]))

    def _applies_to(self, item: Item) -> bool:
        turns = [turn for turn in item.sample.turns if turn.role != "system"]
        is_one_exchange = len(turns) == 2
        if item.sample.rejected:  # Nobody has compared a new caption with that answer.
            return False
        if not is_captioned(item, self.samples) or not (is_one_exchange or self.later_turns == "cut"):
            return False
        # A prompt replaces the question, and the model answers in its language.
        own_question = "" if item.questions[0] == item.part.source.caption_prompt else item.questions[0]
        return _may_share_a_language(" ".join(self.prompts), own_question, item.answers[0])

    def _recaption(self, items: list[Item]) -> list[Verdict]:
        from internvl_train.curate.models.encoders import caption_similarities

        requests = map_in_threads(self._request_for, items)
        replies = self.ask(requests, is_usable=lambda reply: reply.is_answer and bool(whole_sentences_of(reply)))
        captions = [whole_sentences_of(reply) for reply in replies]

        verdicts = {}
        usable = []
        for index, (reply, caption) in enumerate(zip(replies, captions, strict=True)):
            if rejection := _rejection(reply, caption):
                verdicts[index] = rejection
            elif not _may_share_a_language(caption, items[index].answers[0]):
                verdicts[index] = Verdict("keep", "the new caption is in another language")
            else:
                usable.append(index)

        # A server's batch is larger than the similarity model's.
        for start in range(0, len(usable), self.batch_size):
            batch = usable[start : start + self.batch_size]
            pictures = [requests[index].decoded_pictures()[0] for index in batch]
            scores = caption_similarities(self.similarity_model, pictures, [captions[index] for index in batch])
            for index, score in zip(batch, scores, strict=True):
                new_texts = _new_texts(items[index], requests[index].prompt, captions[index])
                verdicts[index] = keep(score)._replace(note=new_texts)
        return [verdicts[index] for index in range(len(items))]

    def _request_for(self, item: Item) -> Request:
        """Build the request from the sample alone, so that a row that moves in its file is not paid for again."""
        jpeg = to_jpeg(next(item.pictures()))
        # The old caption is part of the seed, so that several captions of one picture do not all become the same one.
        digest = hashlib.sha256(jpeg + repr([self.seed, item.answers[0]]).encode()).digest()
        seed = int.from_bytes(digest[:4]) >> 1  # It fits a signed 32-bit integer.
        return Request(self.prompts[seed % len(self.prompts)], [jpeg], seed)


def _may_share_a_language(*texts: str) -> bool:
    return bool(set.intersection(*(possible_languages(text) for text in texts if text)))


def whole_sentences_of(reply: Reply) -> str:
    """Return the reply's text, which may be empty. A reply that was cut off ends at its last whole sentence."""
    text = reply.final_text.strip()
    if not reply.is_cut_off:
        return text
    # The space lets a full stop at the very end count.
    whole_sentences = _UP_TO_LAST_SENTENCE_END.match(text + " ")
    return whole_sentences.group() if whole_sentences else ""


def _rejection(reply: Reply, caption: str) -> Verdict | None:
    """Return the sample's verdict if the new caption is of no use, and None if it should be scored."""
    if reply.refusal:
        return review(f"the model did not take it: {reply.refusal}")
    if not caption or "<think>" in caption:
        return review(f"the model's reply has no whole sentence: {quoted(reply.text, 200)}")
    if not reply.is_answer:
        return review(f"the model's reply is an error: {quoted(reply.text, 200)}")
    if is_refusal(caption) or has_loop(reply.text):
        return Verdict("keep", "the new caption is a refusal or a loop")
    return None


def _new_texts(item: Item, prompt: str, caption: str) -> list[str]:
    """Return the texts of the sample's turns with the new exchange, after its system turn if it has one."""
    first_turn = item.sample.turns[0]
    system_texts = [first_turn.text] if first_turn.role == "system" else []
    # The question changes too, so that a long answer is not taught as the reply to "be brief".
    return [*system_texts, f"{MEDIA_TAGS[MediaFile]}\n{prompt}", caption]
