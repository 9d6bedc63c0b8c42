"""A VLM writes a new caption. It takes the old one's place only if it fits the picture."""

import hashlib
import re
from io import BytesIO
from typing import Annotated, Any, Literal

from PIL import Image
from pydantic import Field, field_validator, model_validator

from internvl_train.config.schema import Count, Name, NonNegative, OneOrMany
from internvl_train.curate.item import Item
from internvl_train.curate.models.captions import Samples, is_captioned
from internvl_train.curate.models.loading import version_of_model
from internvl_train.curate.models.prompted_step import Asker, Reply, Request
from internvl_train.curate.models.scorers import SIGLIP, on_those, with_threshold
from internvl_train.curate.rules.loops import looping
from internvl_train.curate.rules.refusals import is_refusal
from internvl_train.curate.step import Verdict, review, rewrite
from internvl_train.data.sources.sample import TAGS, File
from internvl_train.distributed.workers import map_in_threads

PROMPTS = [
    "Describe this image.",
    "Describe the picture in detail.",
    "Write a caption for this image.",
    "Give a short, factual description of the picture.",
    "Describe the image, with the things in it, their colours and where they are.",
]
# Stricter than for a filter, since a new caption that fails costs no sample. It stops 99% of swapped ones.
_SIGLIP_THRESHOLD = 0.06
_LONGEST_SIDE = 1344
_WHOLE_SENTENCES = re.compile(r".*(?:[.!?](?=\s)|[。！？])", re.DOTALL)


class Recaption(Asker):
    temperature: NonNegative = 0.7
    prompts: OneOrMany = PROMPTS
    seed: Count = 0
    samples: Samples = "captions"
    # Later turns may build on the old caption. Such a sample is left alone, or loses them.
    later_turns: Literal["skip", "cut"] = "skip"
    similarity_model: Name = SIGLIP
    at_most: Annotated[None, Field(exclude=True)] = None

    @model_validator(mode="before")
    @classmethod
    def _threshold(cls, settings: Any) -> Any:
        return with_threshold(settings, "similarity_model", _SIGLIP_THRESHOLD)

    @field_validator("prompts")
    @classmethod
    def _without_tags(cls, prompts: list[str]) -> list[str]:
        return [re.sub("|".join(TAGS.values()), "", prompt).strip() for prompt in prompts]

    def inputs(self) -> Any:
        return [super().inputs(), version_of_model(self.similarity_model)]

    def examine_all(self, items: list[Item]) -> list[Verdict]:
        def applies(item: Item) -> bool:
            is_alone = sum(turn.role != "system" for turn in item.sample.turns) == 2
            return is_captioned(item, self.samples) and (is_alone or self.later_turns == "cut")

        return on_those(items, applies, self._recaption)

    def decide(self, found: Verdict) -> Verdict:
        """What was found is the old sample, with the new one and its similarity beside it."""
        if found.note is None or found.score is None:
            return found
        if self.at_least is not None and found.score < self.at_least:
            return Verdict("keep", f"the new caption's similarity is under {self.at_least:g}", found.score)
        return rewrite(found.note, "a new caption", found.score)

    def _recaption(self, items: list[Item]) -> list[Verdict]:
        from internvl_train.curate.models.encoders import caption_similarities

        requests = map_in_threads(self._request, items)
        captions = list(map(_caption_in, self.ask(requests, items[0].part.cache)))
        verdicts = {at: caption for at, caption in enumerate(captions) if isinstance(caption, Verdict)}
        usable = [(at, caption) for at, caption in enumerate(captions) if isinstance(caption, str)]
        for start in range(0, len(usable), self.batch_size):
            batch = usable[start : start + self.batch_size]
            pictures = [Image.open(BytesIO(requests[at].jpeg or b"")) for at, _ in batch]
            scores = caption_similarities(self.similarity_model, pictures, [caption for _, caption in batch])
            for (at, caption), score in zip(batch, scores, strict=True):
                # The question changes too, so that a long answer is not taught as the reply to "be brief".
                system = [turn.text for turn in items[at].sample.turns[:1] if turn.role == "system"]
                texts = [*system, f"{TAGS[File]}\n{requests[at].prompt}", caption]
                verdicts[at] = Verdict("keep", score=round(score, 4), note=texts)
        return [verdicts[at] for at in range(len(items))]

    def _request(self, item: Item) -> Request:
        """From the sample alone, so that a row that moves in its file is not paid for again."""
        picture = next(item.pictures())
        picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
        picture.save(file := BytesIO(), "JPEG", quality=95, subsampling=0)
        # Several captions of one picture should not all become the same one.
        seed = (
            int.from_bytes(hashlib.sha256(file.getvalue() + repr([self.seed, item.answers[0]]).encode()).digest()[:4])
            >> 1
        )
        return Request(self.prompts[seed % len(self.prompts)], file.getvalue(), seed)


def _caption_in(reply: Reply) -> str | Verdict:
    if reply.refusal:
        return review(f"the model did not take it: {reply.refusal}")
    text = reply.text.rpartition("</think>")[2].strip()
    if reply.is_cut_off:
        text = whole[0] if (whole := _WHOLE_SENTENCES.match(text + " ")) else ""
    if not text or "<think>" in text:
        return review(f"the model's reply has no whole sentence: {reply.text!r:.200}")
    if is_refusal(text) or looping(reply.text)[1]:
        return Verdict("keep", "the new caption is a refusal or a loop")
    return text
