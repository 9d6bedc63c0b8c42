"""What `eval`, `predict`, `pairs` and `chat` ask of a model, whether it is in this process or on a server."""

from collections.abc import Generator, Iterable
from typing import NamedTuple, Protocol

from internvl_train.errors import BadSample
from internvl_train.infer.questions import Question


class Request(NamedTuple):
    # This is the question's number among all.
    number: int
    question: Question
    token_limit: int
    tokens_for_a_thought: int = 0
    # With several votes, that many answers are sampled at `temperature` from `seed`. One answer is greedy.
    votes: int = 1
    temperature: float = 0
    seed: int = 0
    # The model goes on from this text as if it had written it. The reply includes it.
    answer_start: str = ""


class Reply(NamedTuple):
    text: str
    # This says whether it ran into its token limit.
    is_cut: bool


# A request gets a reply for each vote, or the reason why it could not be asked.
Outcome = tuple[Request, list[Reply] | BadSample]


class Answerer(Protocol):
    def count_tokens(self, text: str) -> int:
        """Return how many tokens the model needs for a text, or more."""

    def fingerprint(self) -> str:
        """Return a text that is equal only for answerers that give the same answers."""

    def check_continues_answers(self) -> None:
        """Raise a `UserError` unless a request may have an `answer_start`."""

    def answer(self, requests: Iterable[Request]) -> Generator[Outcome, None, None]:
        """Yield each request's outcome, in any order."""
