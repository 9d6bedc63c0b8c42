"""The verdicts that a step can give on a sample, which may change it, or make new samples of it."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from PIL import Image

from internvl_train.curate.changes import Changes

# Steps do not return "unreadable". The runner records it when a sample's pictures cannot be decoded.
Action = Literal["keep", "skip", "drop", "review", "rewrite", "replace", "unreadable"]

_SCORE_DECIMALS = 4


class Verdict(NamedTuple):
    """What a step says of one sample. Make one with `keep`, `drop`, `review`, `rewrite` or `make`, or use `SKIP`.

    Verdicts are stored as JSON lists, in the order of these fields.
    """

    action: Action
    reason: str = ""
    score: float | None = None
    # A rewrite gives the new text of each turn here.
    texts: list[str] | None = None
    # One phase of a step tells this to a later phase, or to the review page. It must be JSON.
    note: Any = None
    # These are the changes other than `texts`.
    changes: Changes | None = None
    # This has the `model` and the `prompt` that the changes come from, for the row's history.
    credit: dict[str, str] | None = None
    # Each new sample has a verdict of its own, whose changes make it of this one.
    samples: "list[Verdict] | None" = None

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Verdict":
        verdict = cls(*fields)
        stored_samples: Any = verdict.samples
        return verdict._replace(samples=[cls(*sample) for sample in stored_samples]) if stored_samples else verdict

    @property
    def all_changes(self) -> Changes | None:
        return {**(self.changes or {}), "texts": self.texts} if self.texts else self.changes

    def dropped(self, reason: str) -> "Verdict":
        """Return the new sample as one that has failed its check. It is listed in `rejected.jsonl`."""
        return self._replace(action="drop", reason=reason)

    def held(self, reason: str) -> "Verdict":
        """Return the new sample as one that waits until a person decides."""
        return self._replace(action="review", reason=reason)


KEEP = Verdict("keep")
# The step has nothing to say of such a sample. It is kept, and not counted as examined.
SKIP = Verdict("skip")


def keep(score: float | None = None) -> Verdict:
    """Let the sample pass. A score goes into the step's histogram, and into the row's history."""
    return KEEP if score is None else Verdict("keep", score=_rounded(score))


def drop(reason: str, score: float | None = None) -> Verdict:
    """Take the sample out. It is listed in `rejected.jsonl` with the reason."""
    return Verdict("drop", reason, _rounded(score))


def review(reason: str, score: float | None = None) -> Verdict:
    """Hold the sample back until a person decides."""
    return Verdict("review", reason, _rounded(score))


def rewrite(
    texts: Sequence[str] | None = None,
    reason: str = "",
    score: float | None = None,
    *,
    images: Mapping[int, Image.Image] | None = None,
    fields: Mapping[str, Any] | None = None,
    model: str | None = None,
    prompt: str | None = None,
) -> Verdict:
    """Change the sample. `model` and `prompt` go into the row's history.

    `texts` replace `item.texts`: each turn must keep its `<image>` and `<video>` tags, and fewer texts cut off turns.
    `images` replace those of `item.images()` at their positions, and `fields` are added to the row.
    """
    changes = Changes()
    if images:
        changes["images"] = {str(position): image for position, image in images.items()}
    if fields:
        changes["fields"] = dict(fields)
    credit = {name: value for name, value in (("model", model), ("prompt", prompt)) if value}
    new_texts = None if texts is None else list(texts)
    return Verdict("rewrite", reason, _rounded(score), new_texts, changes=changes or None, credit=credit or None)


def new_sample(
    exchanges: Sequence[tuple[str, str]] | None = None,
    reason: str = "",
    score: float | None = None,
    *,
    texts: Sequence[str] | None = None,
    images: Mapping[int, Image.Image] | None = None,
    clip: tuple[float, float] | None = None,
    fields: Mapping[str, Any] | None = None,
    model: str | None = None,
    prompt: str | None = None,
) -> Verdict:
    """Return a changed copy of the sample, for `make`. The arguments that `rewrite` has too mean the same here.

    `exchanges` are (question, answer) pairs in place of all its turns. Its pictures come before the first question,
    unless the questions have their tags. `clip` cuts its video, in seconds from the start of the file.
    """
    sample = rewrite(texts, reason, score, images=images, fields=fields, model=model, prompt=prompt)
    changes = sample.changes or Changes()
    if exchanges is not None:
        changes["exchanges"] = [list(exchange) for exchange in exchanges]
    if clip is not None:
        changes["clip"] = [float(seconds) for seconds in clip]
    return sample._replace(action="keep", changes=changes or None)


def make(samples: Sequence[Verdict], replace: bool = False) -> Verdict:
    """Add new samples after this one, or with `replace` in its place. The later steps examine them like any other.

    A `drop(reason)` among them stands for one that could not be made. It is listed, and the next run tries again.
    """
    if not samples:
        return drop("no sample was made of it") if replace else KEEP
    return Verdict("replace" if replace else "keep", samples=list(samples))


def _rounded(score: float | None) -> float | None:
    """Return a Python int as it is, and any other number, such as NumPy's, as a rounded Python float."""
    if score is None or type(score) is int:
        return score
    return round(float(score), _SCORE_DECIMALS)
