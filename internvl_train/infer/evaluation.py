"""Has a model give each sample's last answer from the turns before it, and scores the answers."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean

from internvl_train.config import DataConfig, Source
from internvl_train.data.media.video import measure_videos
from internvl_train.data.sources.reading import read_source
from internvl_train.data.sources.rows.fields import Fields
from internvl_train.data.sources.rows.flat import listed_answers
from internvl_train.data.sources.sample import Sample
from internvl_train.data.sources.scanning import ParsedRow
from internvl_train.errors import BadSample
from internvl_train.infer.chain_of_thought import INSTRUCTION, final_answer
from internvl_train.infer.generation import AnswerGenerator, Prompt
from internvl_train.infer.looping import ends_in_loop
from internvl_train.infer.metrics import LOOPING, Metric, Truth, exact_match
from internvl_train.infer.option_letters import chosen_letter
from internvl_train.infer.result import EvaluationResult, Prediction
from internvl_train.infer.voting import majority_answer
from internvl_train.infer.vqa_normalization import normalize_vqa_answer
from internvl_train.io.cache import cache_folder
from internvl_train.io.location import shown_id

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
    batch_size: int = 16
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


@dataclass(frozen=True)
class _Question:
    """A row that is ready to be answered."""

    source: str
    file: str
    row: int
    id: object
    truth: Truth
    prompt: Prompt
    token_limit: int
    # It seeds this row's votes.
    seed: int


def evaluate(
    generator: AnswerGenerator,
    sources: dict[str, Source],
    settings: EvaluationSettings,
    cache_dir: Path | None = None,
    rank: int = 0,
    world_size: int = 1,
) -> EvaluationResult:
    """Answer and score this rank's share of the rows. `EvaluationResult.merge` joins the ranks' results."""
    result = EvaluationResult()
    data_config = DataConfig(sources=sources)

    def question_for_this_rank(source_name: str, file: str, row: ParsedRow) -> _Question | None:
        row_rank = (zlib.crc32(file.encode(errors="replace")) + row.number) % world_size
        if row_rank != rank:
            return None
        return _prepare_question(generator, settings, data_config, source_name, file, row)

    for name, source in sources.items():
        convert = partial(question_for_this_rank, name)
        converted = read_source("Answering", name, source, cache_folder(cache_dir), convert, result.skipped)
        questions = (question for question in converted if question is not None)
        while batch := list(islice(questions, settings.batch_size)):
            for question, generated in zip(batch, _generate(generator, settings, batch), strict=True):
                result.predictions.append(_score(question, generated, settings))
    return result


def _prepare_question(
    generator: AnswerGenerator,
    settings: EvaluationSettings,
    data_config: DataConfig,
    source_name: str,
    file: str,
    row: ParsedRow,
) -> _Question:
    """Split a row into its prompt and its expected answers. Raise `BadSample` if it cannot be asked or scored."""
    *prompt_turns, answer_turn = row.sample.turns
    prompt_sample = row.sample.first_turns(len(prompt_turns))
    answer_has_media = prompt_sample.media != row.sample.media
    if row.sample.is_document or not prompt_turns or answer_has_media:
        raise BadSample("it is not a question with an answer in text")

    notes = Fields(row.sample.notes)
    expected = listed_answers(notes.take("answers") or []) or [answer_turn.text]
    truth = Truth(prompt_turns[-1].text, expected)
    for metric in settings.metrics.values():
        metric("", truth)  # A metric refuses a row that it cannot score here, before the work of answering it.

    available_frames, is_timed = measure_videos(prompt_sample.videos)
    frame_limits = data_config.frame_limits_of(source_name)
    if settings.chain_of_thought:
        prompt_sample = _with_instruction(prompt_sample)
    prompt = generator.prompt(
        prompt_sample,
        max_tiles=data_config.sources[source_name].max_dynamic_patch,
        frames=min(available_frames, frame_limits.most),
        timestamps=frame_limits.timestamps and is_timed,
    )
    expected_tokens = max(generator.count_tokens(answer) for answer in expected)
    return _Question(
        source=source_name,
        file=file,
        row=row.number,
        id=shown_id(notes.take("id")),
        truth=truth,
        prompt=prompt,
        token_limit=settings.token_limit(expected_tokens),
        seed=zlib.crc32(ascii((settings.seed, source_name, row.number, truth.question)).encode()),
    )


def _with_instruction(sample: Sample) -> Sample:
    """Return the sample with the request for a chain of thought at the end of its last turn."""
    *earlier_turns, last_turn = sample.turns
    last_turn = replace(last_turn, parts=(*last_turn.parts, INSTRUCTION))
    return replace(sample, turns=(*earlier_turns, last_turn))


def _generate(generator: AnswerGenerator, settings: EvaluationSettings, batch: Sequence[_Question]) -> list[list[str]]:
    """Return, for each question, the text of each vote."""
    if settings.votes == 1:
        prompts = [question.prompt for question in batch]
        token_limits = [question.token_limit for question in batch]
        return [[text] for text in generator.generate_greedily(prompts, token_limits)]
    # Each question is sampled alone under its own seed, so that neither batches nor ranks change the draws.
    return [
        generator.sample_answers(
            question.prompt, question.token_limit, settings.votes, settings.temperature, question.seed
        )
        for question in batch
    ]


def _score(question: _Question, generated: list[str], settings: EvaluationSettings) -> Prediction:
    """Pick the answer among the generated texts, and score it by every metric."""
    truth = question.truth

    def vote_key(answer: str) -> str | None:
        """Return the form in which answers that the metrics take for the same are equal."""
        if "multiple_choice" in settings.metrics:
            return chosen_letter(answer, truth.question)
        if "vqa_accuracy" in settings.metrics:
            return normalize_vqa_answer(answer)
        return answer.strip().lower()

    candidates = [final_answer(text) for text in generated] if settings.chain_of_thought else generated
    answer = majority_answer(candidates, vote_key)
    metrics = {"exact_match": exact_match, **settings.metrics}
    scores = {name: float(metric(answer, truth)) for name, metric in metrics.items()}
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
    )
