"""Has a model give each sample's last answer from the turns before it, and scores the answers."""

import math
import zlib
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from statistics import fmean

from internvl_train.data.sources.sample import Sample
from internvl_train.errors import BadSample, UserError
from internvl_train.infer.chain_of_thought import INSTRUCTION, final_answer, split_thought
from internvl_train.infer.limits import TOKENS_FOR_A_THOUGHT
from internvl_train.infer.looping import ends_in_loop
from internvl_train.infer.metrics import LOOPING, Metric, Truth, exact_match
from internvl_train.infer.option_letters import chosen_letter
from internvl_train.infer.questions import Question, Questions
from internvl_train.infer.requests import Answerer, Reply, Request
from internvl_train.infer.result import Prediction, RankResult
from internvl_train.infer.voting import majority_answer
from internvl_train.infer.vqa_normalization import normalize_textvqa_answer, normalize_vqa_answer
from internvl_train.safe_text import quoted

_MIN_TOKENS_FOR_THOUGHT = 1024
# Unlike exact match, other metrics may give credit to a whole sentence around a short answer.
_MIN_TOKENS_FOR_A_SENTENCE = 64
_SPARE_TOKENS = 8


@dataclass(frozen=True)
class EvaluationSettings:
    """How answers are generated and scored."""

    # The metrics beside exact match, by name.
    metrics: Mapping[str, Metric] = field(default_factory=dict)
    chain_of_thought: bool = False
    # With more than one vote, answers are sampled at `temperature` from `seed`. With one, the answer is greedy.
    votes: int = 1
    temperature: float = 0.7
    seed: int = 0
    max_new_tokens: int | None = None

    def token_limit(self, expected_tokens: int) -> int:
        """Return the most tokens to generate for a row whose longest expected answer has `expected_tokens`."""
        if self.max_new_tokens:
            return self.max_new_tokens
        # An answer far longer than the expected one cannot match it, so there is no need to wait for its end.
        limit = 2 * expected_tokens + _SPARE_TOKENS
        if self.chain_of_thought:
            return max(limit, _MIN_TOKENS_FOR_THOUGHT)
        if self.metrics:
            return max(limit, _MIN_TOKENS_FOR_A_SENTENCE)
        return limit

    def check(self, question: Question) -> None:
        """Let each metric refuse a row that it cannot score, before the work of answering it."""
        truth = _truth_of(question)
        for name, metric in self.metrics.items():
            _apply_metric(name, metric, truth.answers[0], truth, question)


def evaluate(
    answerer: Answerer,
    questions: Questions,
    settings: EvaluationSettings,
    rank: int = 0,
    world_size: int = 1,
    watch: Callable[[RankResult[Prediction]], None] = lambda _: None,
) -> RankResult[Prediction]:
    """Answer and score this rank's share of the questions. `watch` sees the result so far after each."""
    result: RankResult[Prediction] = RankResult()
    share = questions.share_of(rank, world_size)
    with closing(answerer.answer(request_for(*numbered, answerer, settings) for numbered in share)) as outcomes:
        for request, replies in outcomes:
            try:
                if isinstance(replies, BadSample):
                    raise replies
                result.answers[request.number] = score_replies(request.question, replies, settings)
            except BadSample as error:
                result.failed.append(request.question.skipped(error))
            watch(result)
    return result


def request_for(number: int, question: Question, answerer: Answerer, settings: EvaluationSettings) -> Request:
    """Return what to ask for a question that has an expected answer."""
    expected_tokens = max(answerer.count_tokens(answer) for answer in question.expected)
    seed = zlib.crc32(ascii((settings.seed, question.source, question.row, question.text)).encode())
    if settings.chain_of_thought:
        question = replace(question, sample=with_instruction(question.sample))
    return Request(
        number=number,
        question=question,
        token_limit=settings.token_limit(expected_tokens),
        tokens_for_a_thought=0 if settings.max_new_tokens else TOKENS_FOR_A_THOUGHT,
        votes=settings.votes,
        temperature=settings.temperature,
        seed=seed,
    )


def with_instruction(sample: Sample) -> Sample:
    """Return the sample with the request for a chain of thought at the end of its last turn."""
    *earlier_turns, last_turn = sample.turns
    last_turn = replace(last_turn, parts=(*last_turn.parts, INSTRUCTION))
    return replace(sample, turns=(*earlier_turns, last_turn))


def _truth_of(question: Question) -> Truth:
    """Return what the row is scored against. Its own thought is no part of that."""
    return Truth(question.text.removesuffix(INSTRUCTION), [split_thought(text)[1] for text in question.expected])


def _apply_metric(name: str, metric: Metric, answer: str, truth: Truth, question: Question) -> float:
    """Return the score. A fault in a user's function becomes a message that names it, the row and the answer."""
    try:
        score = float(metric(answer, truth))
        if not math.isfinite(score):
            raise ValueError(f"it returned {score}")
    except (BadSample, UserError):
        raise
    except Exception as error:
        raise UserError(
            f"metric `{name}`: {error!r}, for {quoted(answer, 60)} in row {question.row} of {question.file}. "
            "It must take (answer, truth) and return a number, or raise api.BadSample to skip the row."
        ) from error
    return score


def score_replies(question: Question, replies: list[Reply], settings: EvaluationSettings) -> Prediction:
    """Pick the answer among the replies, and score it by every metric."""
    truth = _truth_of(question)

    def vote_key(answer: str) -> str | None:
        """Return the form in which answers that the metrics take for the same are equal."""
        if "multiple_choice" in settings.metrics:
            return chosen_letter(answer, truth.question)
        if "textvqa_accuracy" in settings.metrics:
            return normalize_textvqa_answer(answer)
        if "vqa_accuracy" in settings.metrics:
            return normalize_vqa_answer(answer)
        return answer.strip().lower()

    generated = [reply.text for reply in replies]
    candidates = [split_thought(text)[1] for text in generated]
    if settings.chain_of_thought:
        candidates = [final_answer(text) for text in candidates]
    answer = majority_answer(candidates, vote_key)
    metrics = {"exact_match": exact_match, **settings.metrics}
    scores = {name: _apply_metric(name, metric, answer, truth, question) for name, metric in metrics.items()}
    scores[LOOPING] = fmean(1 if ends_in_loop(text) else 0 for text in generated)
    return Prediction(
        source=question.source,
        file=question.file,
        row=question.row,
        id=question.id,
        question=truth.question,
        expected=list(truth.answers),
        answer=answer,
        generated=generated,
        scores=scores,
        cut=any(reply.is_cut for reply in replies),
        images=list(question.images),
    )
