"""The step in which a model writes questions and answers about an image, which a judge or a vote then checks."""

import re
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from internvl_train.config.field_types import Count, Name, NonNegative, PositiveCount
from internvl_train.curate.changes import without_tags
from internvl_train.curate.duplicates.claims import NUMBERS_BY_WORD
from internvl_train.curate.item import Item
from internvl_train.curate.models.chatter import unwrapped, without_closing
from internvl_train.curate.models.client import ModelSettings
from internvl_train.curate.models.judges import parse_score
from internvl_train.curate.models.loading import model_version
from internvl_train.curate.models.prompted_step import PromptedStep
from internvl_train.curate.models.request import Reply, Request
from internvl_train.curate.step import Share
from internvl_train.curate.synthesis.annotations import is_subject
from internvl_train.curate.synthesis.like_questions import question_fingerprint
from internvl_train.curate.synthesis.scenes import Scene, describe_scenes
from internvl_train.curate.verdicts import SKIP, Verdict, drop, make, new_sample
from internvl_train.curate.words import normalized_words
from internvl_train.safe_text import quoted

# Replies are cached by their prompts, so a change to any of these texts makes users pay again.
_INSTRUCTION = (
    "Write {count} different questions about the image, each with its answer. Ask only what can be told for certain. "
    "Write as someone who sees the image, and never mention any notes."
)
_ABOUT_BOXES = " You may ask where something is. Then copy its box exactly as it is given, and make none up."
_FORMAT = "Use this form for each, with these two English labels:\nQuestion: ...\nAnswer: ..."
_JUDGING = (
    "Question: {question}\nAnswer: {answer}\n\nRate this question and answer about the image. 1 means that the answer "
    "is wrong or cannot be told, 5 that the question is sensible and the answer certainly right. "
    "Reply with one line of the form `Score: N`, where N is from 1 to 5."
)
_VOTING = "Answer this question about the image briefly.\n{question}"
_CHECKING_TOKENS = 64
_VOTING_TEMPERATURE = 0.7
_JUDGE_SCALE = 5

_LABEL = r"^[\W\d]*(?:{})(?: ?\d+)?[*_ ]*[:：][*_ ]*"
_QUESTION_LABEL = re.compile(_LABEL.format("question|q|问题?"), re.IGNORECASE | re.MULTILINE)
_ANSWER_LABEL = re.compile(_LABEL.format("answer|a|答案?|回答") + r"|(?<=\?) +answer: *", re.IGNORECASE | re.MULTILINE)
# Many models only number their questions.
_UNLABELLED_QUESTION = re.compile(
    r"^(?![\W\d]*(?:question|q|answer|a)(?: ?\d+)?[*_ ]*:)"
    r"[*# ]*\d+[.)] *(.+[?？][*_ ]*\n)(?=\s*[-*_ ]*(?:answer|a)[*_ ]*:)",
    re.IGNORECASE | re.MULTILINE,
)
_HEADING_AT_THE_END = re.compile(r"\n *(?:#.*|[-*_]{3,}|```|[*_]*(?:[A-Za-z&]+ ){0,2}\d+[.:][*_]*|\*\*[^*\n]+\*\*)\Z")
_NEGATION = re.compile(r"\b(?:no|not|none|never|nothing|without|cannot)\b|n['’]t\b|[不没]", re.IGNORECASE)
_SPEAKS_OF_THE_NOTES = re.compile(
    r"\b(?:the|these|your) (?:given |provided )?(?:notes|caption|description|annotations?)\b"
    r"|\b(?:information|details) (?:given|provided)|\b(?:given|provided) information",
    re.IGNORECASE,
)
_FILLER_WORDS = "a an the it is are was there they this that of in on at image picture"


class _Written(NamedTuple):
    """One question that the model has written."""

    scene: Scene
    question: str
    answer: str
    sample: Verdict


class Instructions(PromptedStep):
    """Adds samples with one question each, for a sample with one image. A row without text gives way to them."""

    # With `text`, an LLM is told the image's caption, boxes and OCR text. With `image`, a VLM sees it too.
    sees: Literal["text", "image"] = "text"
    questions: Annotated[PositiveCount, Field(le=50)] = 3
    # This takes the place of our instruction. What is known of the image comes before it, and the format after.
    prompt: Name | None = None
    max_new_tokens: PositiveCount = 512
    temperature: NonNegative = 0.7
    seed: Count = 0
    # This finds the objects of an image whose row has no boxes.
    detector: Name | None = None
    detector_at_least: Share = 0.9
    check: Literal["judge", "vote"] = "judge"
    # By default, `model` checks its own samples. Another one is given what `model` was given.
    judge: ModelSettings | None = None
    at_least: Annotated[float, Field(ge=0, le=_JUDGE_SCALE)] = 4
    votes: Annotated[PositiveCount, Field(le=25)] = 3

    NEEDS: ClassVar[str] = "It needs one image, with a caption, a label, boxes or OCR text, or else `sees: image`."
    STARTS_FROM_PICTURES: ClassVar[bool] = True
    NEEDS_TEXT: ClassVar[bool] = False

    def inputs(self) -> Any:
        return [super().inputs(), self.detector and model_version(self.detector)]

    def follow_ups(self) -> int:
        return self.questions * (self.votes if self.check == "vote" else 1)

    def examine_all(self, items: list[Item]) -> list[Verdict]:
        indices = [index for index, item in enumerate(items) if is_subject(item)]
        scenes = describe_scenes(
            [items[index] for index in indices], self.sees == "image", self.detector, self.detector_at_least
        )
        scene_by_index = {index: scene for index, scene in zip(indices, scenes, strict=True) if not scene.is_empty}
        requests = [scene.request(self._instruction_for(scene), self.seed) for scene in scene_by_index.values()]
        replies = self.ask(requests, is_usable=lambda reply: bool(exchanges_in(reply)))

        written_by_index = {
            index: self._written_in(reply, scene, request.prompt)
            for (index, scene), request, reply in zip(scene_by_index.items(), requests, replies, strict=True)
        }
        unchecked = [each for written in written_by_index.values() for each in written if each.sample.action == "keep"]
        checked = iter(self._judged(unchecked) if self.check == "judge" else self._voted_on(unchecked))

        verdicts = []
        for index, item in enumerate(items):
            if index in written_by_index:
                samples = [
                    next(checked) if each.sample.action == "keep" else each.sample for each in written_by_index[index]
                ]
                verdicts.append(make(samples, replace=not item.has_text))
            else:
                verdicts.append(SKIP)
        return verdicts

    def _instruction_for(self, scene: Scene) -> str:
        instruction = self.prompt or _INSTRUCTION.format(count=self.questions)
        return f"{instruction}{_ABOUT_BOXES if scene.boxes else ''} {_FORMAT}"

    def _written_in(self, reply: Reply, scene: Scene, prompt: str) -> list[_Written]:
        """Return the reply's questions. Those that a rule refuses are dropped already."""
        exchanges = exchanges_in(reply)
        if not exchanges:
            reason = reply.failure or f"the model's reply has no question with an answer: {quoted(reply.text, 200)}"
            return [_Written(scene, "", "", drop(reason))]
        written = []
        for number, (question, answer) in enumerate(exchanges):
            exchange = (scene.with_box_tags(question), scene.with_box_tags(answer))
            sample = new_sample([exchange], model=self.model, prompt=prompt)
            sample = sample._replace(note=question_fingerprint(scene.digest, question))
            if number >= self.questions:
                sample = sample.dropped(f"the model has written more than the {self.questions} that were asked for")
            elif foreign_box := scene.foreign_box(f"{question}\n{answer}"):
                sample = sample.dropped(f"the box {foreign_box} is not among those that the model was given")
            elif scene.notes and _SPEAKS_OF_THE_NOTES.search(f"{question}\n{answer}"):
                sample = sample.dropped("it speaks of notes that the trained model will not see")
            written.append(_Written(scene, question, answer, sample))
        return written

    def _checking_settings(self) -> dict[str, Any]:
        return {} if self.judge else {"max_new_tokens": _CHECKING_TOKENS, "temperature": 0}

    def _judged(self, written: list[_Written]) -> list[Verdict]:
        requests = [each.scene.request(_JUDGING.format(question=each.question, answer=each.answer)) for each in written]
        replies = self.ask(
            requests, self.judge, lambda reply: _score_in(reply) is not None, **self._checking_settings()
        )
        samples = []
        for each, reply in zip(written, replies, strict=True):
            score = _score_in(reply)
            sample = each.sample._replace(score=score)
            if score is None:
                sample = sample.held(reply.failure or f"the judge's reply has no score: {quoted(reply.text, 200)}")
            elif score < self.at_least:
                sample = sample.dropped(f"the judge gives it {score:g} of {_JUDGE_SCALE}")
            samples.append(sample)
        return samples

    def _voted_on(self, written: list[_Written]) -> list[Verdict]:
        """Have each question answered several times more. The score is the share of those answers that agree."""
        requests: list[Request] = [
            each.scene.request(_VOTING.format(question=each.question), seed=self.seed + vote)
            for each in written
            for vote in range(self.votes)
        ]
        settings: dict[str, Any] = self._checking_settings() | {"temperature": _VOTING_TEMPERATURE}
        replies = self.ask(requests, self.judge, **settings)
        samples = []
        for number, each in enumerate(written):
            own_replies = replies[number * self.votes : (number + 1) * self.votes]
            agreeing = sum(answers_agree(each.question, each.answer, reply.final_text) for reply in own_replies)
            sample = each.sample._replace(score=round(agreeing / self.votes, 2))
            if 2 * agreeing <= self.votes:
                failure = next(filter(None, (reply.failure for reply in own_replies)), None)
                sample = sample.held(failure) if failure else sample.dropped(f"{agreeing} of {self.votes} votes agree")
            samples.append(sample)
        return samples


def exchanges_in(reply: Reply) -> list[tuple[str, str]]:
    """Return each whole question and answer of a reply. One that is cut off loses its last."""
    labelled = _UNLABELLED_QUESTION.sub(r"Question: \1", reply.final_text)
    blocks = _QUESTION_LABEL.split(labelled)[1:] if reply.is_answer else []
    exchanges = []
    for block in blocks[:-1] if reply.is_cut_off else blocks:
        question, *answers = _ANSWER_LABEL.split(block)
        if len(answers) == 1:
            exchanges.append((without_tags(question).strip("*_ "), _without_trailer(answers[0])))
    return [exchange for exchange in exchanges if all(any(map(str.isalnum, text)) for text in exchange)]


def _without_trailer(answer: str) -> str:
    """Remove the next pair's heading, or the model's closing remark."""
    answer = without_closing(answer)
    while heading := _HEADING_AT_THE_END.search(answer):
        answer = answer[: heading.start()].strip()
    return unwrapped(answer)


def _score_in(reply: Reply) -> float | None:
    return parse_score(reply, _JUDGE_SCALE)


def answers_agree(question: str, first: str, second: str) -> bool:
    """Return whether one answer says all that the other does, apart from the words of the question."""
    asked = set(normalized_words(question))
    first_words, second_words = (_telling_words(answer) for answer in (first, second))
    if "yes" in first_words & second_words:
        return True
    if bool(_NEGATION.search(first)) != bool(_NEGATION.search(second)):
        return False
    if all(normalized_words(answer)[:1] == ["no"] for answer in (first, second)):
        return True
    # Where the question offers the answer, as in "Is it red or blue?", only its words are left to compare.
    if first_words - asked and second_words - asked:
        first_words -= asked
        second_words -= asked
    return bool(first_words and second_words) and (first_words <= second_words or second_words <= first_words)


def _telling_words(answer: str) -> set[str]:
    words = {NUMBERS_BY_WORD.get(word, word) for word in normalized_words(answer) if any(map(str.isalnum, word))}
    return words.difference(_FILLER_WORDS.split()) or words
