"""Makes preference pairs from a model's own answers, by the two methods of the MPO recipe.

- *Correctness*, where the answer is known: several answers are sampled, and a right one is set against a wrong one.
- *Completion*, elsewhere: the model's whole answer is set against its first half, completed without the pictures.
  What the model makes up there is the kind of detail that it should not invent.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import islice
from typing import Literal, NamedTuple

from internvl_train.data.sources.sample import Sample
from internvl_train.errors import BadSample
from internvl_train.infer.answer_log import ReplyLog, vote_keys
from internvl_train.infer.evaluation import EvaluationSettings, request_for, score_replies, with_instruction
from internvl_train.infer.limits import PREDICT_TOKEN_LIMIT, TOKENS_FOR_A_THOUGHT
from internvl_train.infer.metrics import is_lower_better
from internvl_train.infer.questions import Question
from internvl_train.infer.requests import Answerer, Reply, Request

Method = Literal["correctness", "completion"]

# This many rows are asked about together, and are in memory with their pictures.
_ROWS_AT_ONCE = 512
# No sampled answer would match a longer one exactly, so without a metric such a row counts as having none.
_LONGEST_EXACT_ANSWER = 60
# An answer is cut before a word, or between two characters of a script that has no spaces.
_PLACE_TO_CUT = re.compile(r"(?<=\S)(?=\s+\S)|(?<=[\u0e00-\u0eff\u2e80-\u9fff])(?=\S)")


class NoPair(StrEnum):
    """Why a row gave no pair."""

    ALL_RIGHT = "no sampled answer was wrong"
    NONE_RIGHT = "no sampled answer was right"
    NO_PICTURE = "it has no picture to take away"
    UNFINISHED = "its answer ran into the token limit"
    TOO_SHORT = "its answer is too short to halve"
    SAME = "its answer is the same without the picture"


@dataclass(frozen=True)
class PairSettings:
    # Its one metric, or else exact match, judges the sampled answers, of which there are `votes`.
    sampling: EvaluationSettings
    method: Method | Literal["auto"]
    # An answer is right if it scores this much, or for an error rate, at most this much.
    threshold: float
    pairs_per_row: int

    def method_for(self, question: Question) -> Method:
        if self.method != "auto":
            return self.method
        is_checkable = [self.sampling.metrics or len(answer) <= _LONGEST_EXACT_ANSWER for answer in question.expected]
        return "correctness" if any(is_checkable) else "completion"

    def check(self, question: Question) -> None:
        """Raise `BadSample` for a row that its method cannot use."""
        if self.method_for(question) == "correctness":
            if not question.expected:
                raise BadSample("it has no answer to tell right from wrong by; --method completion needs none")
            self.sampling.check(question)


class PairedRow(NamedTuple):
    """What has become of one question."""

    number: int
    # It is as the model was asked it.
    question: Question
    method: Method
    # Each pair is the chosen and the rejected text.
    outcome: list[tuple[str, str]] | NoPair | BadSample


@dataclass
class PairMaker:
    """It asks the model only what the log does not have, so a later start goes on where this one stops."""

    answerer: Answerer
    settings: PairSettings
    log: ReplyLog
    # This counts the requests that the log has answered.
    reused: int = 0
    _logged: dict[str, Reply] = field(init=False)

    def __post_init__(self) -> None:
        self._logged = self.log.read()

    def pair_rows(self, questions: Iterable[tuple[int, Question]]) -> Iterator[PairedRow]:
        """Yield the outcome of each numbered question, in their order."""
        questions = iter(questions)
        while some_questions := list(islice(questions, _ROWS_AT_ONCE)):
            yield from self._pair_together(some_questions)

    def _pair_together(self, questions: Sequence[tuple[int, Question]]) -> Iterator[PairedRow]:
        requests = [self._first_request(number, question) for number, question in questions]
        methods = {number: self.settings.method_for(question) for number, question in questions}
        replies = self._ask(
            request for request in requests if methods[request.number] == "correctness" or request.question.sample.media
        )
        blind_requests = {
            request.number: _blind_request(request, replies.get(request.number))
            for request in requests
            if methods[request.number] == "completion"
        }
        blind_replies = self._ask(request for request in blind_requests.values() if isinstance(request, Request))

        for request in requests:
            number = request.number
            outcome: list[tuple[str, str]] | NoPair | BadSample
            try:
                if methods[number] == "correctness":
                    outcome = self._right_against_wrong(request.question, _unless_failed(replies[number]))
                elif isinstance(blind_request := blind_requests[number], Request):
                    outcome = _whole_against_blind(
                        _unless_failed(replies[number]), _unless_failed(blind_replies[number])
                    )
                else:
                    outcome = blind_request
            except BadSample as error:
                outcome = error
            yield PairedRow(number, request.question, methods[number], outcome)

    def _first_request(self, number: int, question: Question) -> Request:
        sampling = self.settings.sampling
        if self.settings.method_for(question) == "correctness":
            return request_for(number, question, self.answerer, sampling)
        if sampling.chain_of_thought:
            question = replace(question, sample=with_instruction(question.sample))
        tokens_for_a_thought = 0 if sampling.max_new_tokens else TOKENS_FOR_A_THOUGHT
        return Request(number, question, sampling.max_new_tokens or PREDICT_TOKEN_LIMIT, tokens_for_a_thought)

    def _ask(self, requests: Iterable[Request]) -> dict[int, list[Reply] | BadSample]:
        """Return the replies by their question's number."""
        replies: dict[int, list[Reply] | BadSample] = {}
        keys = {}
        new_requests = []
        for request in requests:
            try:
                keys[request.number] = vote_keys(request)
            except BadSample as error:
                replies[request.number] = error
                continue
            if all(key in self._logged for key in keys[request.number]):
                replies[request.number] = [self._logged[key] for key in keys[request.number]]
                self.reused += 1
            else:
                new_requests.append(request)
        with closing(self.answerer.answer(new_requests)) as outcomes:
            for request, outcome in outcomes:
                replies[request.number] = outcome
                if not isinstance(outcome, BadSample):
                    for key, reply in zip(keys[request.number], outcome, strict=True):
                        self.log.add(key, reply)
        return replies

    def _right_against_wrong(self, question: Question, replies: list[Reply]) -> list[tuple[str, str]] | NoPair:
        """Pair the best answers with the commonest mistakes. One that was cut off is never chosen."""
        sampling = self.settings.sampling
        name, metric = next(iter(sampling.metrics.items()), ("exact_match", None))
        sign = -1 if metric and is_lower_better(metric) else 1
        commonest_first = [reply for reply, _ in Counter(replies).most_common() if reply.text.strip()]
        merits = {reply: sign * score_replies(question, [reply], sampling).scores[name] for reply in commonest_first}
        least_merit = sign * self.settings.threshold

        best_first = sorted(merits, key=lambda reply: -merits[reply])
        right = [reply.text for reply in best_first if merits[reply] >= least_merit and not reply.is_cut]
        wrong = [reply.text for reply in commonest_first if merits[reply] < least_merit]
        if not right:
            return NoPair.NONE_RIGHT
        if not wrong:
            return NoPair.ALL_RIGHT
        count = min(self.settings.pairs_per_row, max(len(right), len(wrong)))
        return [(right[number % len(right)], wrong[number % len(wrong)]) for number in range(count)]


def _unless_failed(replies: list[Reply] | BadSample) -> list[Reply]:
    if isinstance(replies, BadSample):
        raise replies
    return replies


def _blind_request(request: Request, replies: list[Reply] | BadSample | None) -> Request | NoPair | BadSample:
    """Return the request to complete the first half of the whole answer without the pictures, or why there is none."""
    if replies is None:
        return NoPair.NO_PICTURE
    if isinstance(replies, BadSample):
        return replies
    (whole,) = replies
    if whole.is_cut:
        return NoPair.UNFINISHED
    places = [match.start() for match in _PLACE_TO_CUT.finditer(whole.text)]
    if not places:
        return NoPair.TOO_SHORT
    middle = min(places, key=lambda place: abs(place - len(whole.text) / 2))
    question = replace(request.question, sample=_without_pictures(request.question.sample))
    return request._replace(question=question, answer_start=whole.text[:middle])


def _without_pictures(sample: Sample) -> Sample:
    turns = []
    for turn in sample.turns:
        texts = [part for part in turn.parts if isinstance(part, str)]
        turns.append(turn if len(texts) == len(turn.parts) else replace(turn, parts=("".join(texts).strip(),)))
    return replace(sample, turns=tuple(turns))


def _whole_against_blind(whole: list[Reply], blind: list[Reply]) -> list[tuple[str, str]] | NoPair:
    chosen = whole[0].text
    rejected = blind[0].text
    return NoPair.SAME if chosen.split() == rejected.split() else [(chosen, rejected)]
