"""Steps that keep a sample if a model's score is within a bound."""

import re
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from internvl_train.config.schema import Name, PositiveCount
from internvl_train.curate.item import Item
from internvl_train.curate.models.captions import Samples, is_captioned
from internvl_train.curate.models.loading import version_of_model
from internvl_train.curate.step import SKIP, Names, Step, Verdict, drop, keep
from internvl_train.distributed.workers import map_in_threads

SIGLIP = "google/siglip-base-patch16-224"
# Loses 1% of true captions: see docs/results.md.
_SIGLIP_THRESHOLD = 0.02
_NOT_LATIN = re.compile(r"[^\W\x00-\u024f]")


class Scorer(Step):
    model: Name
    batch_size: PositiveCount = 32
    at_least: float | None = None
    at_most: float | None = None

    NOT_EXAMINED: ClassVar[set[str]] = Step.NOT_EXAMINED | {"batch_size", "at_least", "at_most"}

    def batch(self) -> int:
        return self.batch_size

    def inputs(self) -> Any:
        return version_of_model(self.model)

    def decide(self, found: Verdict) -> Verdict:
        if found.score is not None and self.at_least is not None and found.score < self.at_least:
            return drop(f"the score is {found.score:g}, under {self.at_least:g}", found.score)
        if found.score is not None and self.at_most is not None and found.score > self.at_most:
            return drop(f"the score is {found.score:g}, over {self.at_most:g}", found.score)
        return found


def on_those(
    items: list[Item], applies: Callable[[Item], Any], examine: Callable[[list[Item]], Sequence[Verdict]]
) -> list[Verdict]:
    """The others are skipped."""
    chosen = [bool(applies(item)) for item in items]
    verdicts = iter(examine([item for item, own in zip(items, chosen, strict=True) if own]) if any(chosen) else ())
    return [next(verdicts) if own else SKIP for own in chosen]


def with_threshold(settings: Any, model_key: str, of_siglip: float) -> Any:
    if isinstance(settings, dict) and settings.get("at_least") is None:
        if settings.get(model_key, SIGLIP) != SIGLIP:
            raise ValueError("needs `at_least`, since each model has its own scale. With -1, the review page shows it")
        return settings | {"at_least": of_siglip}
    return settings


def can_read(model: str, caption: str) -> bool:
    """The default model knows only English, and would call any other script a mismatch."""
    return model != SIGLIP or 4 * len(_NOT_LATIN.findall(caption)) < len(caption)


class Similarity(Scorer):
    model: Name = SIGLIP
    samples: Samples = "captions"

    @model_validator(mode="before")
    @classmethod
    def _threshold(cls, settings: Any) -> Any:
        return with_threshold(settings, "model", _SIGLIP_THRESHOLD)

    def examine_all(self, items: list[Item]) -> list[Verdict]:
        return on_those(
            items, lambda item: is_captioned(item, self.samples) and can_read(self.model, item.answers[0]), self._score
        )

    def _score(self, items: list[Item]) -> list[Verdict]:
        from internvl_train.curate.models.encoders import caption_similarities

        pictures = map_in_threads(lambda item: next(item.pictures()), items)
        return list(map(keep, caption_similarities(self.model, pictures, [item.answers[0] for item in items])))


class Perplexity(Scorer):
    at_most: float | None = 1000
    # Any one word is a surprise.
    min_tokens: Annotated[PositiveCount, Field(ge=2)] = 12
    max_tokens: Annotated[PositiveCount, Field(ge=2)] = 1024

    def examine_all(self, items: list[Item]) -> list[Verdict]:
        from internvl_train.curate.models.encoders import perplexities

        # No token is that long, and the tokenizer would otherwise read millions of characters.
        texts = ["\n".join(item.answers)[: 32 * self.max_tokens] for item in items]
        return [
            SKIP if score is None else keep(score)
            for score in perplexities(self.model, texts, self.min_tokens, self.max_tokens)
        ]


class Classifier(Scorer):
    labels: Names = ()

    @model_validator(mode="after")
    def _one_bound(self) -> Self:
        if (self.at_least is None) == (self.at_most is None):
            raise ValueError("needs one of `at_most`, for what is unwanted, and `at_least`, for what is wanted")
        return self

    def inputs(self) -> Any:
        return [super().inputs(), self.at_most is None]

    def examine_all(self, items: list[Item]) -> list[Verdict]:
        return on_those(items, lambda item: item.has_media, self._score)

    def _score(self, items: list[Item]) -> list[Verdict]:
        """A sample is as good as its worst picture."""
        from internvl_train.curate.models.encoders import label_scores

        scores: list[list[float]] = [[] for _ in items]
        pictures = ((number, picture) for number, item in enumerate(items) for picture in item.pictures())
        while batch := list(islice(pictures, self.batch_size)):
            for (number, _), score in zip(
                batch, label_scores(self.model, self.labels, [one for _, one in batch]), strict=True
            ):
                scores[number].append(score)
        return [keep(min(own) if self.at_most is None else max(own)) for own in scores]
