"""Has a model answer rows that need no expected answer, and takes from the log what an earlier start has answered."""

from collections.abc import Callable, Iterator
from contextlib import closing

from internvl_train.data.sources.sample import MEDIA_TAGS
from internvl_train.distributed.workers import map_ahead_in_threads
from internvl_train.errors import BadSample
from internvl_train.infer.answer_log import AnswerLog, question_key
from internvl_train.infer.chain_of_thought import split_thought
from internvl_train.infer.limits import PREDICT_TOKEN_LIMIT, TOKENS_FOR_A_THOUGHT
from internvl_train.infer.questions import Question, Questions
from internvl_train.infer.requests import Answerer, Reply, Request
from internvl_train.infer.result import Answer, RankResult

# These threads read each file's checksum, which may be on a server.
_THREADS = 8


def predict(
    answerer: Answerer,
    questions: Questions,
    max_new_tokens: int | None,
    log: AnswerLog | None,
    rank: int,
    world_size: int,
    watch: Callable[[RankResult[Answer]], None],
) -> RankResult[Answer]:
    """Answer this rank's share of the questions. `watch` sees the result so far after each."""
    result: RankResult[Answer] = RankResult()
    earlier_replies = log.read() if log else {}
    keys: dict[int, str] = {}

    def requests() -> Iterator[Request]:
        keyed = map_ahead_in_threads(_with_key, questions.share_of(rank, world_size), _THREADS, ahead=_THREADS)
        for number, question, key in keyed:
            if isinstance(key, BadSample):
                result.failed.append(question.skipped(key))
            elif key in earlier_replies:
                result.answers[number] = _answer_of(question, earlier_replies[key])
                result.reused += 1
            else:
                keys[number] = key
                spare_tokens = 0 if max_new_tokens else TOKENS_FOR_A_THOUGHT
                yield Request(number, question, max_new_tokens or PREDICT_TOKEN_LIMIT, spare_tokens)
                continue
            watch(result)

    with closing(answerer.answer(requests())) as outcomes:
        for request, replies in outcomes:
            key = keys.pop(request.number)
            if isinstance(replies, BadSample):
                result.failed.append(request.question.skipped(replies))
            else:
                result.answers[request.number] = _answer_of(request.question, replies[0])
                if log:
                    log.add(key, replies[0])
            watch(result)
    return result


def _with_key(numbered: tuple[int, Question]) -> tuple[int, Question, str | BadSample]:
    try:
        return *numbered, question_key(numbered[1])
    except BadSample as error:
        return *numbered, error


def _answer_of(question: Question, reply: Reply) -> Answer:
    reasoning, answer = split_thought(reply.text)
    images = list(question.images)
    text = question.text
    if len(images) == 1:
        for tag in MEDIA_TAGS.values():
            text = text.removeprefix(f"{tag}\n")
    return Answer(
        image=images[0] if len(images) == 1 else images or None,
        question=text,
        answer=answer,
        reasoning=reasoning,
        cut=reply.is_cut,
        id=question.id,
        source=question.source,
        file=question.file,
        row=question.row,
    )
