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


# A row gives pairs, each of a chosen and a rejected text, or else the reason why it gives none.
Outcome = list[tuple[str, str]] | NoPair | BadSample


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
    outcome: Outcome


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
        outcomes = self._by_correctness([request for request in requests if methods[request.number] == "correctness"])
        outcomes |= self._by_completion([request for request in requests if methods[request.number] == "completion"])
        for request in requests:
            yield PairedRow(request.number, request.question, methods[request.number], outcomes[request.number])

    def _by_correctness(self, requests: list[Request]) -> dict[int, Outcome]:
        outcomes: dict[int, Outcome] = {}
        for request, replies in self._ask(requests, failures=outcomes):
            try:
                outcomes[request.number] = self._right_against_wrong(request.question, replies)
            except BadSample as error:
                outcomes[request.number] = error
        return outcomes

    def _by_completion(self, requests: list[Request]) -> dict[int, Outcome]:
        # The rows that have a picture get another outcome below.
        outcomes: dict[int, Outcome] = {request.number: NoPair.NO_PICTURE for request in requests}
        with_pictures = [request for request in requests if request.question.sample.media]
        whole_answers = {}
        blind_requests = []
        for request, (whole,) in self._ask(with_pictures, failures=outcomes):
            whole_answers[request.number] = whole.text
            if whole.is_cut:
                outcomes[request.number] = NoPair.UNFINISHED
            elif first_half := _first_half(whole.text):
                question = replace(request.question, sample=_without_pictures(request.question.sample))
                blind_requests.append(request._replace(question=question, answer_start=first_half))
            else:
                outcomes[request.number] = NoPair.TOO_SHORT
        for request, (blind,) in self._ask(blind_requests, failures=outcomes):
            chosen = whole_answers[request.number]
            outcomes[request.number] = NoPair.SAME if chosen.split() == blind.text.split() else [(chosen, blind.text)]
        return outcomes

    def _first_request(self, number: int, question: Question) -> Request:
        sampling = self.settings.sampling
        if self.settings.method_for(question) == "correctness":
            return request_for(number, question, self.answerer, sampling)
        if sampling.chain_of_thought:
            question = replace(question, sample=with_instruction(question.sample))
        tokens_for_a_thought = 0 if sampling.max_new_tokens else TOKENS_FOR_A_THOUGHT
        return Request(number, question, sampling.max_new_tokens or PREDICT_TOKEN_LIMIT, tokens_for_a_thought)

    def _ask(self, requests: list[Request], failures: dict[int, Outcome]) -> list[tuple[Request, list[Reply]]]:
        """Return the requests that were answered, with their replies. The others' errors go into `failures`."""
        answered = []
        keys = {}
        new_requests = []
        for request in requests:
            try:
                keys[request.number] = vote_keys(request)
            except BadSample as error:
                failures[request.number] = error
                continue
            if all(key in self._logged for key in keys[request.number]):
                answered.append((request, [self._logged[key] for key in keys[request.number]]))
                self.reused += 1
            else:
                new_requests.append(request)
        with closing(self.answerer.answer(new_requests)) as new_answers:
            for request, replies in new_answers:
                if isinstance(replies, BadSample):
                    failures[request.number] = replies
                    continue
                answered.append((request, replies))
                for key, reply in zip(keys[request.number], replies, strict=True):
                    self.log.add(key, reply)
        return answered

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


def _first_half(text: str) -> str:
    """Return the text up to the place to cut that is nearest to its middle, or nothing if it has none."""
    places = [match.start() for match in _PLACE_TO_CUT.finditer(text)]
    return text[: min(places, key=lambda place: abs(place - len(text) / 2), default=0)]


def _without_pictures(sample: Sample) -> Sample:
    turns = []
    for turn in sample.turns:
        texts = [part for part in turn.parts if isinstance(part, str)]
        turns.append(turn if len(texts) == len(turn.parts) else replace(turn, parts=("".join(texts).strip(),)))
    return replace(sample, turns=tuple(turns))
