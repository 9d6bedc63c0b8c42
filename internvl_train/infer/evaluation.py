"""The model gives each sample's last answer, having seen the turns before it, and the answers are scored."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from internvl_train.config import DataConfig, Source
from internvl_train.data.media.video import measure_videos
from internvl_train.data.sources.reading import read_source
from internvl_train.data.sources.sample import Sample
from internvl_train.data.sources.scanning import ParsedRow
from internvl_train.data.sources.skipped import SkippedRow, refuse_if_nothing_left, refuse_if_too_many
from internvl_train.errors import BadSample
from internvl_train.infer.generation import AnswerGenerator, Prompt
from internvl_train.infer.metrics import Metric, Truth, chosen_letter, exact_match
from internvl_train.infer.reasoning import INSTRUCTION, final_answer, loops, majority
from internvl_train.infer.vqa import normalised
from internvl_train.io.cache import cache_folder

_TOKENS_FOR_THOUGHT, _TOKENS_FOR_A_SENTENCE = 1024, 64


@dataclass(frozen=True)
class Method:
    # Beside exact match, by name.
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    chain_of_thought: bool = False
    # With more than one, answers are sampled.
    votes: int = 1
    temperature: float = 0.7
    seed: int = 0
    batch_size: int = 16
    max_new_tokens: int | None = None

    def token_limit(self, expected_tokens: int) -> int:
        """An answer far longer than the expected one cannot match it, so there is no need to wait for its end."""
        least = _TOKENS_FOR_THOUGHT if self.chain_of_thought else _TOKENS_FOR_A_SENTENCE * bool(self.metrics)
        return self.max_new_tokens or max(least, 2 * expected_tokens + 8)


@dataclass(frozen=True)
class Prediction:
    source: str
    file: str
    row: int
    id: object
    question: str
    expected: list[str]
    answer: str = ""
    # All that was generated, for each vote.
    generated: list[str] = field(default_factory=list)
    scores: dict[str, float] = field(default_factory=dict)


@dataclass
class Evaluation:
    predictions: list[Prediction] = field(default_factory=list)
    skipped: list[SkippedRow] = field(default_factory=list)

    @property
    def sources(self) -> list[str]:
        return list(dict.fromkeys(prediction.source for prediction in self.predictions))

    def scores(self, source: str | None = None) -> dict[str, float]:
        scores = [prediction.scores for prediction in self.predictions if source in (None, prediction.source)]
        return {name: fmean(own[name] for own in scores) for name in scores[0]}

    @classmethod
    def joined(cls, shares: list["Evaluation"], sources: list[str]) -> "Evaluation":
        """Every rank has met the rows that cannot be parsed, and only its own share of the other bad ones."""

        def place(one: Prediction | SkippedRow) -> tuple[int, str, int]:
            return sources.index(one.source), one.file, one.row

        predictions = sorted((one for share in shares for one in share.predictions), key=place)
        skipped = sorted({skip for share in shares for skip in share.skipped}, key=place)
        for name in sources:
            lost, kept = (
                [skip for skip in skipped if skip.source == name],
                sum(one.source == name for one in predictions),
            )
            refuse_if_too_many(len(lost), len(lost) + kept, lost)
            refuse_if_nothing_left(name, kept, kept, lost)
        return cls(predictions, skipped)


class _Question(NamedTuple):
    unanswered: Prediction
    prompt: Prompt
    token_limit: int
    seed: int


def evaluate(
    generator: AnswerGenerator,
    sources: dict[str, Source],
    method: Method,
    cache_dir: Path | None = None,
    rank: int = 0,
    ranks: int = 1,
) -> Evaluation:
    """This rank's share of the rows."""
    evaluation, data = Evaluation(), DataConfig(sources=sources)

    def own_question(name: str, file: str, read: ParsedRow) -> _Question | None:
        is_own = (zlib.crc32(file.encode(errors="replace")) + read.number) % ranks == rank
        return _question(generator, method, data, name, file, read) if is_own else None

    for name, source in sources.items():
        rows = read_source(
            "Answering", name, source, cache_folder(cache_dir), partial(own_question, name), evaluation.skipped
        )
        questions = filter(None, rows)
        while batch := list(islice(questions, method.batch_size)):
            for question, generated in zip(batch, _generate(generator, method, batch), strict=True):
                evaluation.predictions.append(_scored(question.unanswered, generated, method))
    return evaluation


def _question(
    generator: AnswerGenerator, method: Method, data: DataConfig, name: str, file: str, read: ParsedRow
) -> _Question:
    *asked, answer = read.sample.turns
    question, frame_limits = read.sample.first_turns(len(asked)), data.frame_limits_of(name)
    if read.sample.is_document or not asked or question.media != read.sample.media:
        raise BadSample("it is not a question with an answer in text")
    truth = Truth(asked[-1].text, _accepted(read.fields.get("answers")) or [answer.text])
    for metric in method.metrics.values():
        metric("", truth)  # Before the work of answering a row that it cannot score.

    available, is_timed = measure_videos(question.videos)
    prompt = generator.prompt(
        _with_instruction(question) if method.chain_of_thought else question,
        data.sources[name].max_dynamic_patch,
        min(available, frame_limits.most),
        frame_limits.timestamps and is_timed,
    )
    unanswered = Prediction(name, file, read.number, read.fields.get("id"), truth.question, list(truth.answers))
    limit = method.token_limit(max(map(generator.count_tokens, truth.answers)))
    return _Question(
        unanswered, prompt, limit, zlib.crc32(ascii((method.seed, name, read.number, truth.question)).encode())
    )


def _accepted(answers: object) -> list[str]:
    """VQAv2 lists each annotator's as a mapping."""
    if answers is None:
        return []
    texts = (
        [own.get("answer") if isinstance(own, dict) else own for own in answers]
        if isinstance(answers, list)
        else [None]
    )
    if not all(isinstance(text, str | int | float) for text in texts):
        raise BadSample(f"`answers` is {answers!r:.40}, not a list of texts")
    return list(map(str, texts))


def _with_instruction(question: Sample) -> Sample:
    *earlier, last = question.turns
    return replace(question, turns=(*earlier, replace(last, parts=(*last.parts, INSTRUCTION))))


def _generate(generator: AnswerGenerator, method: Method, batch: list[_Question]) -> Iterator[list[str]]:
    if method.votes > 1:
        # One question at a time under its own seed, so that neither batches nor ranks change the draws.
        return (
            generator.sample(one.prompt, one.token_limit, method.votes, method.temperature, one.seed) for one in batch
        )
    return ([text] for text in generator.answer([one.prompt for one in batch], [one.token_limit for one in batch]))


def _scored(unanswered: Prediction, generated: list[str], method: Method) -> Prediction:
    def meaning(answer: str) -> str | None:
        if "multiple_choice" in method.metrics:
            return chosen_letter(answer, unanswered.question)
        return normalised(answer) if "vqa_accuracy" in method.metrics else answer.strip().lower()

    answer = majority(list(map(final_answer, generated)) if method.chain_of_thought else generated, meaning)
    truth = Truth(unanswered.question, unanswered.expected)
    scores = {
        name: float(metric(answer, truth)) for name, metric in {"exact_match": exact_match, **method.metrics}.items()
    }
    return replace(
        unanswered, answer=answer, generated=generated, scores=scores | {"looping": fmean(map(loops, generated))}
    )
