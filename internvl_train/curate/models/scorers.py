"""The steps that keep a sample if a model's score is within bounds."""

from itertools import islice
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, model_validator

from internvl_train.config.field_types import Name, PositiveCount
from internvl_train.curate.item import Item
from internvl_train.curate.models.captions import SampleScope, is_captioned
from internvl_train.curate.models.loading import model_version
from internvl_train.curate.models.prompted_step import PromptedStep
from internvl_train.curate.models.siglip import SIGLIP, can_read, with_default_threshold
from internvl_train.curate.step import Names, Step, examine_where
from internvl_train.curate.verdicts import SKIP, Verdict, drop, keep
from internvl_train.distributed.workers import map_in_threads

# This loses 1% of true captions: see docs/results.md.
_SIGLIP_THRESHOLD = 0.02
# No token is longer, so a text can be cut before the tokenizer reads millions of characters.
_MAX_CHARACTERS_PER_TOKEN = 32


class Bounded(Step):
    """The base of the steps whose `examine_all` only scores, so that new bounds need no model."""

    at_least: float | None = None
    at_most: float | None = None

    SETTINGS_OUTSIDE_KEY: ClassVar[set[str]] = Step.SETTINGS_OUTSIDE_KEY | {"at_least", "at_most"}

    def decide(self, verdict: Verdict) -> Verdict:
        score = verdict.score
        if score is None:
            return verdict
        if self.at_least is not None and score < self.at_least:
            return drop(f"the score is {score:g}, under {self.at_least:g}", score)
        if self.at_most is not None and score > self.at_most:
            return drop(f"the score is {score:g}, over {self.at_most:g}", score)
        return verdict


class Scorer(Bounded):
    """The base of the steps in which a local model gives the score."""

    model: Name
    batch_size: PositiveCount = 32

    SETTINGS_OUTSIDE_KEY: ClassVar[set[str]] = Bounded.SETTINGS_OUTSIDE_KEY | {"batch_size"}

    def batch(self) -> int:
        return self.batch_size

    def inputs(self) -> Any:
        return model_version(self.model)


class PromptedScorer(PromptedStep, Bounded):
    """The base of the steps that prompt a model, and then keep what scores within bounds."""

    SETTINGS_OUTSIDE_KEY: ClassVar[set[str]] = PromptedStep.SETTINGS_OUTSIDE_KEY | Bounded.SETTINGS_OUTSIDE_KEY


class Similarity(Scorer):
    """Scores a caption by the cosine of its embedding and its picture's, under SigLIP or CLIP."""

    model: Name = SIGLIP
    samples: SampleScope = "captions"

    @model_validator(mode="before")
    @classmethod
    def _fill_in_threshold(cls, settings: Any) -> Any:
        return with_default_threshold(settings, "model", _SIGLIP_THRESHOLD)

    def examine_all(self, items: list[Item]) -> list[Verdict]:
        return examine_where(items, self._applies_to, self._score)

    def _applies_to(self, item: Item) -> bool:
        return is_captioned(item, self.samples) and can_read(self.model, item.answers[0])

    def _score(self, items: list[Item]) -> list[Verdict]:
        from internvl_train.curate.models.encoders import caption_similarities

        pictures = map_in_threads(lambda item: next(item.pictures()), items)
        captions = [item.answers[0] for item in items]
        return [keep(score) for score in caption_similarities(self.model, pictures, captions)]


class Perplexity(Scorer):
    """Scores a sample by the perplexity of its answers under a language model."""

    at_most: float | None = 1000
    # A shorter text is skipped, since any one word is a surprise.
    min_tokens: Annotated[PositiveCount, Field(ge=2)] = 12
    max_tokens: Annotated[PositiveCount, Field(ge=2)] = 1024

    def examine_all(self, items: list[Item]) -> list[Verdict]:
        from internvl_train.curate.models.encoders import perplexities

        max_characters = _MAX_CHARACTERS_PER_TOKEN * self.max_tokens
        texts = ["\n".join(item.answers)[:max_characters] for item in items]
        scores = perplexities(self.model, texts, self.min_tokens, self.max_tokens)
        return [SKIP if score is None else keep(score) for score in scores]


class Classifier(Scorer):
    """Scores a sample by what an image classifier says of its worst picture."""

    labels: Names = ()

    NEEDS_TEXT: ClassVar[bool] = False

    @model_validator(mode="after")
    def _require_one_bound(self) -> Self:
        if (self.at_least is None) == (self.at_most is None):
            raise ValueError("needs one of `at_most`, for what is unwanted, and `at_least`, for what is wanted")
        return self

    @property
    def _higher_is_better(self) -> bool:
        return self.at_most is None

    def inputs(self) -> Any:
        # Which bound is set decides which picture is the worst, and so the stored score.
        return [super().inputs(), self._higher_is_better]

    def examine_all(self, items: list[Item]) -> list[Verdict]:
        return examine_where(items, lambda item: item.has_media, self._score)

    def _score(self, items: list[Item]) -> list[Verdict]:
        from internvl_train.curate.models.encoders import label_scores

        scores_by_item: list[list[float]] = [[] for _ in items]
        # A sample may have many pictures, so they are decoded one batch at a time.
        indexed_pictures = ((index, picture) for index, item in enumerate(items) for picture in item.pictures())
        while batch := list(islice(indexed_pictures, self.batch_size)):
            item_indices, pictures = zip(*batch, strict=True)
            for index, score in zip(item_indices, label_scores(self.model, self.labels, pictures), strict=True):
                scores_by_item[index].append(score)
        worst = min if self._higher_is_better else max
        return [keep(worst(scores)) for scores in scores_by_item]
