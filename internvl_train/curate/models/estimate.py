"""Tells how many requests and tokens a step is about to send to a server, from a dry run on some of its samples."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from internvl_train.curate.item import Item
from internvl_train.curate.models.prompted_step import PromptedStep, WouldSend
from internvl_train.curate.models.request import Request
from internvl_train.curate.runner.examiner import unexamined_states
from internvl_train.curate.runner.parts import Part
from internvl_train.curate.runner.phase import StepPhase
from internvl_train.curate.runner.row_state import pair_with_rows
from internvl_train.curate.runner.verdict_log import VerdictLog
from internvl_train.curate.runner.verdict_store import VerdictStore
from internvl_train.curate.runner.workers import PartWorkers
from internvl_train.errors import BadSample
from internvl_train.io.location import Location
from internvl_train.io.progress import print_line
from internvl_train.wording import counted

T = TypeVar("T")

_PARTS_TO_TRY_PER_SOURCE = 2
_SAMPLES_TO_TRY_PER_PART = 32
# These are typical of today's tokenizers and VLMs.
_BYTES_PER_TOKEN = 4
_PIXELS_PER_TOKEN = 28 * 28


def announce_requests(
    step: PromptedStep, phase: StepPhase, log: VerdictLog, parts: Sequence[Part], cache_dir: Path, workers: PartWorkers
) -> None:
    """Print the estimate, unless the step has nothing left to ask. Every rank must call this."""
    counts = workers.map(f"{phase.name}: counting", partial(_count_unexamined, log, phase), parts)
    parts_and_counts = [(part, count) for part, count in zip(parts, counts, strict=True) if count]
    dry_step = step.bound_to(cache_dir, is_dry_run=True)
    workers.distributed.on_main(partial(_print_estimate, dry_step, phase, log, parts_and_counts))


def _count_unexamined(log: VerdictLog, phase: StepPhase, part: Part) -> int:
    return len(unexamined_states(log, VerdictStore(part, (phase,)), part))


def _print_estimate(
    step: PromptedStep, phase: StepPhase, log: VerdictLog, parts_and_counts: list[tuple[Part, int]]
) -> None:
    requests = 0.0
    tokens_in = 0.0
    tokens_out = 0.0
    tried = 0
    for source_name in dict.fromkeys(part.source_name for part, _ in parts_and_counts):
        of_source = [(part, count) for part, count in parts_and_counts if part.source_name == source_name]
        tried_parts = [part for part, _ in _spread(of_source, _PARTS_TO_TRY_PER_SOURCE)]
        items = [item for part in tried_parts for item in _items_to_try(log, phase, part)]
        tried += len(items)
        weight = sum(count for _, count in of_source) / len(items)
        # Samples may share a request, which is sent only once.
        max_tokens_by_request = dict(pair for item in items for pair in _first_requests(step, item))
        requests += weight * len(max_tokens_by_request)
        tokens_in += weight * sum(map(_prompt_tokens, max_tokens_by_request))
        tokens_out += weight * sum(max_tokens_by_request.values())
    if not requests:
        return

    samples = sum(count for _, count in parts_and_counts)
    asked = " and ".join(
        dict.fromkeys(f"{model.model} at {Location(model.url)}" for model in step.models() if model.url)
    )
    line = (
        f"{step.name}: {'about ' if tried < samples else ''}{counted(round(requests), 'request')} for "
        f"{counted(samples, 'sample')}, with about {tokens_in:,.0f} tokens in and at most {tokens_out:,.0f} out."
    )
    if step.follow_ups():
        line += f" Up to {round(requests * step.follow_ups()):,} more may follow from the replies."
    print_line(f"{line} The step asks {asked}.")


def _spread(values: Sequence[T], count: int) -> list[T]:
    count = min(count, len(values))
    return [values[number * len(values) // count] for number in range(count)]


def _items_to_try(log: VerdictLog, phase: StepPhase, part: Part) -> list[Item]:
    states = _spread(unexamined_states(log, VerdictStore(part, (phase,)), part), _SAMPLES_TO_TRY_PER_PART)
    return [state.item(part, row) for state, row in pair_with_rows(part, states) if row]


def _first_requests(step: PromptedStep, item: Item) -> list[tuple[Request, int]]:
    """Return the first requests for the sample that are not in the cache, each with its limit of new tokens."""
    try:
        if item.has_text or not step.NEEDS_TEXT:
            with suppress(BadSample):
                step.examine_all([item])
    except WouldSend as sending:
        return [(request, sending.settings.max_new_tokens) for request in sending.requests]
    return []


def _prompt_tokens(request: Request) -> float:
    text_bytes = len("".join([request.prompt, *request.labels]).encode())
    pixels = sum(picture.width * picture.height for picture in request.decoded_pictures())
    return text_bytes / _BYTES_PER_TOKEN + pixels / _PIXELS_PER_TOKEN
