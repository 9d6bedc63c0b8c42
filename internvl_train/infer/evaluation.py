"""Exact match: the model gives each sample's last answer, having seen the turns before it."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

from internvl_train.config import DataConfig, Framing, Source
from internvl_train.data.files import cache_folder
from internvl_train.data.reading import Read, read_source
from internvl_train.data.skipped import Skipped
from internvl_train.data.video import survey
from internvl_train.errors import BadSample
from internvl_train.infer.answering import Answerer, Prompt


@dataclass(frozen=True)
class Prediction:
    source: str
    row: int
    question: str
    expected: str
    answer: str = ""

    @property
    def matches(self) -> bool:
        return self.answer.strip() == self.expected.strip()


@dataclass
class Evaluation:
    predictions: list[Prediction] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def exact_match(self, source: str | None = None) -> float:
        matches = [prediction.matches for prediction in self.predictions if source in (None, prediction.source)]
        return sum(matches) / len(matches)


def evaluate(
    answerer: Answerer,
    sources: dict[str, Source],
    batch_size: int,
    max_new_tokens: int | None = None,
    cache_dir: Path | None = None,
) -> Evaluation:
    evaluation, data = Evaluation(), DataConfig(sources=sources)
    for name, source in sources.items():
        ask = partial(_question, answerer, name, source, data.framing_of(name))
        questions = read_source("Answering", name, source, cache_folder(cache_dir), ask, evaluation.skipped)
        while batch := list(islice(questions, batch_size)):
            unanswered, prompts, expected_lengths = zip(*batch, strict=True)
            # An answer far longer than the expected one cannot match it, so there is no need to wait for its end.
            answers = answerer.answer(prompts, max_new_tokens or 2 * max(expected_lengths) + 8)
            for prediction, answer in zip(unanswered, answers, strict=True):
                evaluation.predictions.append(replace(prediction, answer=answer))
    return evaluation


def _question(
    answerer: Answerer, name: str, source: Source, framing: Framing, read: Read
) -> tuple[Prediction, Prompt, int]:
    """The row without its answer, its prompt, and the number of tokens in its expected answer."""
    *asked, answer = read.sample.turns
    question = read.sample.first_turns(len(asked))
    if read.sample.is_document or not asked or question.media != read.sample.media:
        raise BadSample("it is not a question with an answer in text")
    available, is_timed = survey(question.videos)
    frames = min(available, framing.most)
    prompt = answerer.prompt(question, source.max_dynamic_patch, frames, framing.timestamps and is_timed)
    return Prediction(name, read.row, asked[-1].text, answer.text), prompt, answerer.count_tokens(answer.text)
