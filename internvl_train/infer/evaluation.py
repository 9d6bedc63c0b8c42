"""Exact match: the model gives each sample's last answer, having seen the turns before it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from internvl_train.config import Source
from internvl_train.data.jsonl import digest_and_lines, read_rows
from internvl_train.data.sample import PLACEHOLDER, parse_row
from internvl_train.data.skipped import Skipped, refuse_if_nothing_left, refuse_if_too_many
from internvl_train.errors import BadSample
from internvl_train.infer.answering import Answerer, Prompt
from internvl_train.progress import progress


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
    answerer: Answerer, sources: dict[str, Source], batch_size: int, max_new_tokens: int | None = None
) -> Evaluation:
    evaluation = Evaluation()
    for name, source in sources.items():
        _, lines = digest_and_lines(source.annotation)
        questions = _questions(answerer, name, source, lines, evaluation)
        with progress(f"Answering {name}", lines) as report:
            while batch := list(islice(questions, batch_size)):
                unanswered, prompts, expected_lengths = zip(*batch, strict=True)
                # An answer far longer than the expected one cannot match it, so there is no need to wait for its end.
                answers = answerer.answer(prompts, max_new_tokens or 2 * max(expected_lengths) + 8)
                for prediction, answer in zip(unanswered, answers, strict=True):
                    evaluation.predictions.append(replace(prediction, answer=answer))
                report(unanswered[-1].row)
    return evaluation


def _questions(
    answerer: Answerer, name: str, source: Source, lines: int, evaluation: Evaluation
) -> Iterator[tuple[Prediction, Prompt, int]]:
    """Each usable row without its answer, its prompt, and the number of tokens in its expected answer."""
    skipped: list[Skipped] = []
    samples = images = 0
    for row, _, line in read_rows(source.annotation):
        try:
            sample = parse_row(line)
            *asked, answer = sample.turns
            if not asked:
                raise BadSample("no turn comes before the answer")
            expected_length = answerer.count_tokens(answer.pieces[0])
            prompt = answerer.prompt(sample.first_turns(len(asked)), source.root, source.max_dynamic_patch)
        except BadSample as error:
            skipped.append(Skipped(name, row, str(error)))
            refuse_if_too_many(skipped, source.annotation, lines)
            continue
        samples, images = samples + 1, images + len(sample.images)
        yield Prediction(name, row, PLACEHOLDER.join(asked[-1].pieces), answer.pieces[0]), prompt, expected_length
    refuse_if_nothing_left(skipped, source.annotation, samples, images)
    evaluation.skipped += skipped
