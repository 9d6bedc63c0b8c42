"""Our batch, cache and shared starts give the tokens that stock `generate` gives each prompt alone."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from internvl_train.config import FrameLimits, ModelConfig
from internvl_train.data.media.files import MediaFile
from internvl_train.data.sources.rows.placing import question_sample
from internvl_train.errors import BadSample
from internvl_train.infer import batching
from internvl_train.infer.generation import AnswerGenerator
from internvl_train.infer.prompts import build_prompt
from internvl_train.infer.questions import Question
from internvl_train.infer.requests import Reply, Request
from internvl_train.model.blueprint import read_blueprint
from internvl_train.model.formats.loading import load_model
from internvl_train.model.kv_cache import CachedAttention
from internvl_train.model.pixel_normalization import Normalize
from tests.builders import REFERENCE, save_llm, tiles_of

LLMS = {
    "llama": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 12},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}


def question(text, *images):
    files = [MediaFile(str(REFERENCE / "images" / image)) for image in images]
    return Question(question_sample(text, files), FrameLimits(1, 1, False), max_tiles=4)


def random_requests(count):
    """Many start alike: with the same image, the same first image of two, or the very same prompt."""
    draws = random.Random(0)
    for number in range(count):
        images = draws.choices(["a.png", "b.png", "c.png"], k=draws.randint(0, 2))
        text = " ".join(draws.choices(["What is this?", "Describe the picture."], k=draws.randint(1, 3)))
        yield Request(number, question(text, *images), token_limit=draws.randint(1, 14))


def stock_inputs(request, blueprint):
    prompt = build_prompt(request.question.sample, blueprint, request.question.max_tiles)
    pixels = {"pixel_values": Normalize(blueprint.preprocessing)(tiles_of(prompt))} if prompt.pictures else {}
    ids = torch.tensor(prompt.ids)[None]
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **pixels}


@pytest.fixture(scope="module", params=LLMS)
def blueprint_and_answers(request, tmp_path_factory, parts):
    # Large weights make the next token depend on all that came before.
    llm = save_llm(tmp_path_factory.mktemp("llm"), request.param, initializer_range=0.4, **LLMS[request.param])
    blueprint = read_blueprint(ModelConfig(**parts | {"llm": llm, "system_prompt": "It is a red circle."}))
    stock = load_model(blueprint, torch.float32)
    answers = []
    for asked in random_requests(24):
        inputs = stock_inputs(asked, blueprint)
        output = stock.generate(**inputs, max_new_tokens=asked.token_limit)[0, inputs["input_ids"].shape[1] :]
        answers.append(blueprint.tokenizer.decode(output).removesuffix("<|im_end|>"))
    assert len(set(answers)) > 15
    return blueprint, answers


@pytest.mark.parametrize(
    ("batch_size", "cache_tokens", "as_on_a_gpu"),
    [(1, 10**6, False), (5, 10**6, False), (64, 400, False), (5, 10**6, True)],
)
def test_answers_are_stock_generates(blueprint_and_answers, batch_size, cache_tokens, as_on_a_gpu, monkeypatch):
    blueprint, expected = blueprint_and_answers
    monkeypatch.setattr(batching, "_LENGTH_MULTIPLE", 4)
    monkeypatch.setattr(AnswerGenerator, "_cache_tokens", lambda _: cache_tokens)
    if as_on_a_gpu:
        monkeypatch.setattr(CachedAttention, "_attend_slot_by_slot", CachedAttention._attend_in_all_slots)
    outcomes = AnswerGenerator.load(blueprint, batch_size).answer(random_requests(len(expected)))
    assert {request.number: reply.text for request, (reply,) in outcomes} == dict(enumerate(expected))


@pytest.mark.gpu
def test_answers_on_a_gpu_are_the_same_in_fp32_and_start_alike_in_bf16(blueprint_and_answers):
    blueprint, expected = blueprint_and_answers

    def answers(precision):
        outcomes = AnswerGenerator.load(blueprint, 5, precision=precision).answer(random_requests(len(expected)))
        return {request.number: reply.text for request, (reply,) in outcomes}

    assert answers("fp32") == dict(enumerate(expected))
    assert sum(text[:2] == expected[number][:2] for number, text in answers("bf16").items()) > len(expected) / 2


@pytest.fixture(scope="module")
def blueprint():
    return read_blueprint(ModelConfig(path=str(REFERENCE / "model")))


def test_an_image_runs_once_and_a_bad_one_costs_only_its_row(blueprint):
    generator = AnswerGenerator.load(blueprint)
    tiles_run = []

    def run_pass(inputs):
        tiles_run.append(0 if inputs.tiles is None else len(inputs.tiles))
        return generator.run_pass(inputs)

    questions = [question("Red?", "a.png"), question("Lost?", "gone.png"), question("Blue?", "a.png")]
    requests = [Request(number, asked, 3) for number, asked in enumerate(questions)]
    outcomes = {request.number: replies for request, replies in replace(generator, run_pass=run_pass).answer(requests)}
    assert [isinstance(outcomes[number], BadSample) for number in range(3)] == [False, True, False]
    assert sum(tiles_run) == len(build_prompt(questions[0].sample, blueprint, 4).pictures[0].tiles)


def test_votes_are_drawn_from_the_models_distribution(blueprint):
    request = Request(0, question("What is this?"), token_limit=1, votes=1000, temperature=0.3)
    logits = load_model(blueprint, torch.float32)(**stock_inputs(request, blueprint)).logits[0, -1]
    expected = Counter()
    for token, probability in enumerate((logits / 0.3).softmax(dim=0).tolist()):
        expected[blueprint.tokenizer.decode([token])] += probability
    ((_, replies),) = AnswerGenerator.load(blueprint).answer([request])
    drawn = Counter(reply.text for reply in replies)
    for text, probability in expected.most_common(3):
        assert drawn[text] / 1000 == pytest.approx(probability, abs=4 * (probability / 1000) ** 0.5)


def test_room_for_thoughts_stays_within_the_cache_and_changes_no_answer(blueprint, monkeypatch):
    reply = AnswerGenerator._reply
    monkeypatch.setattr(AnswerGenerator, "_reply", lambda *given: Reply("<think>" + reply(*given).text, True))
    monkeypatch.setattr(batching, "_LENGTH_MULTIPLE", 1)
    generator = AnswerGenerator.load(blueprint)
    sizes = []

    def run_pass(inputs):
        sizes.append(inputs.attention._cache.slots * inputs.attention._cache.length)
        return generator.run_pass(inputs)

    def answers(cache_tokens):
        sizes.clear()
        monkeypatch.setattr(AnswerGenerator, "_cache_tokens", lambda _: cache_tokens)
        requests = [Request(number, question(f"{number}?"), 2, 30, votes=2, temperature=1) for number in range(3)]
        return {request.number: replies for request, replies in replace(generator, run_pass=run_pass).answer(requests)}

    roomy = answers(10**6)
    limit = 6 * (len(build_prompt(question("0?").sample, blueprint).ids) + 2)
    assert max(sizes) > limit
    assert answers(limit) == roomy
    assert max(sizes) <= limit


def test_answers_that_an_earlier_release_stored_are_still_this_models():
    generator = AnswerGenerator.load(read_blueprint(ModelConfig(path=str(REFERENCE / "model"))))
    _, _, pictures = generator.fingerprint().split(" ", 2)
    assert pictures == "Preprocessing(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225), max_tiles=6)"
