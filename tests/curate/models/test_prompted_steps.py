"""The judges and `recaption` run against a scripted OpenAI-compatible server on loopback."""

import base64
import re
import threading
from io import BytesIO
from unittest.mock import patch

import pytest
from PIL import Image

from internvl_train.curate.models import encoders
from internvl_train.curate.models.client import Client
from internvl_train.curate.models.judges import Repetition, parse_score
from internvl_train.curate.models.request import Reply, Request
from internvl_train.curate.synthesis.recaption import PROMPTS, Recaption
from internvl_train.errors import UserError
from tests.builders import read_lines, row, snapshot, write_source
from tests.chat_server import serving
from tests.curate.curating import LOOP, curated, kept, photo, rejected, saved, scores
from tests.launching import free_port

KEY = "sk-not-a-real-key-123"


@pytest.fixture(autouse=True)
def api_key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def scripted_reply(prompt):
    """Return the answer of the sample in the prompt, which spells out the reply or the status that it should get."""
    reply = re.search("Assistant: (.*)", prompt)[1] if "Assistant: " in prompt else "Hello."
    return int(reply) if re.fullmatch(r"\d{3}", reply) else reply


def test_a_score_is_read_only_where_there_is_no_doubt():
    readable = {
        "Score: 7": 7,
        "**Score:** 10/10": 10,
        "8": 8,
        "0.": 0,
        "6.5 out of 10": 6.5,
        "评分：9分": 9,
        '{"score": 3}': 3,
        "It has 3 errors. My score is 4.": 4,
        "<think>Score: 2?</think>Score: 9": 9,
        "Score: 5\nScore: 5": 5,
    }
    doubtful = [
        "",
        "Fine.",
        "Score: N",
        "Score: 11",
        "Score: -1",
        "Score: 4/5",
        "Score: 85%",
        "Score: 6-7",
        "Score: 0 to 10",
        "Score: 2. No, score: 9",
        "It has 3 errors.",
        "<think>Score: 2",
        "1. The sample is",
        "Score: 7,5",
    ]
    assert {text: parse_score(Reply(text)) for text in [*readable, *doubtful]} == readable | dict.fromkeys(doubtful)
    assert [parse_score(Reply(text, is_cut_off=True)) for text in ("Score: 1", "Score: 1\nBecause")] == [None, 1]


def test_a_judge_keeps_drops_or_holds_back_and_pays_once(tmp_path):
    rows = [row("Half: \ud83d", reply) for reply in ("Score: 3", "Score: 2", "Score: 0", "I like it.", "400")]
    with serving(scripted_reply) as server:
        step = {
            "step": "repetition",
            "options": {"top_k": 5, "template": {"think": False}, "stop": ["10"]},
            **server.settings,
        }
        output = curated(tmp_path, rows, [step])
        assert scores(output, "repetition") == [3]
        assert [(line["row"], line["score"]) for line in read_lines(output / "rejected.jsonl")] == [(2, 2), (3, 0)]
        assert [(line["row"], line["score"]) for line in read_lines(output / "undecided.jsonl")] == [
            (4, None),
            (5, None),
        ]
        expected = {
            "authorization": f"Bearer {KEY}",
            "model": "m",
            "temperature": 0,
            "top_k": 5,
            "stop": ["10"],
            "template": {"think": False},
        }
        assert [expected.items() <= request.items() for request in server.requests] == [True] * 5
        assert not [path for path, content in snapshot(tmp_path).items() if KEY.encode() in content]

        server.answer = lambda prompt: "Score: 9"
        server.requests = []
        output = curated(
            tmp_path, [row("New?", "x"), *rows], [step | {"at_least": 1}], output_dir=str(tmp_path / "other")
        )
        assert scores(output, "repetition") == [9, 3, 2, 9, 9]
        assert len(server.requests) == 3  # The new row, the reply without a score, and the refusal


def test_quality_has_a_prompt_for_each_domain_and_leaves_pictures_alone(tmp_path):
    def answer(prompt):
        if "Which domain" in prompt:
            return scripted_reply(prompt)
        score_by_criterion = {"arithmetic right": "7", "code run": "8", "facts and terms": "9", "truthful": "10"}
        return next(score for criterion, score in score_by_criterion.items() if criterion in prompt)

    rows = [row("?", reply) for reply in ("Math.", "code", "**Subjects**", "Hmm.")]
    sources = {
        "s": write_source(
            tmp_path / "a.jsonl", [*rows, row("?", "code", image=saved(tmp_path, "a.png", photo(0)))], tmp_path
        ),
        "known": write_source(tmp_path / "b.jsonl", [row("Other?", "code")], category="sums"),
    }
    with serving(answer) as server:
        output = curated(
            tmp_path, sources, [{"step": "quality", "domains": {"sums": "mathematics"}, **server.settings}]
        )
    assert scores(output, "quality") == [7, 8, 9, 10, None]
    assert kept(output, "known")[0]["curation"] == [{"step": "quality", "score": 7, "note": "as mathematics"}]
    assert len(server.requests) == 9


def test_requests_overlap_up_to_the_limit_and_are_retried(tmp_path):
    three_are_open = threading.Barrier(3, timeout=60)
    slots = threading.Semaphore(3)
    failed = set()

    def answer(prompt):
        if prompt not in failed:
            failed.add(prompt)
            return 429 if len(failed) % 2 else 503
        if not slots.acquire(blocking=False):
            return "Too many at once."
        three_are_open.wait()
        slots.release()
        return "9"

    with serving(answer) as server:
        rows = [row(f"{number}?", "x") for number in range(3)] * 2
        output = curated(tmp_path, rows, [{"step": "repetition", "concurrency": 3, **server.settings}])
        assert scores(output, "repetition") == [9] * 6
        assert len(server.requests) == 6


def test_no_more_requests_are_open_than_allowed(tmp_path):
    five_are_open = threading.Barrier(5)

    def answer(prompt):
        try:
            five_are_open.wait(0.5)
        except threading.BrokenBarrierError:
            return "9"
        return "0"

    with serving(answer) as server:
        rows = [row(f"{number}?", "x") for number in range(10)]
        assert rejected(curated(tmp_path, rows, [{"step": "repetition", "concurrency": 4, **server.settings}])) == {}


def test_a_failing_server_stops_the_run_and_loses_no_reply(tmp_path):
    rows = [row("?", reply) for reply in ("9", "8", "401", "7")]
    with serving(scripted_reply) as server:
        step = {"step": "repetition", "concurrency": 1, "retries": 0, **server.settings}
        with pytest.raises(UserError, match=r"step `repetition`: http.*401.*Bearer \*\*\*.*\$OPENAI_API_KEY"):
            curated(tmp_path, rows, [step])
        server.answer = lambda prompt: 400
        with pytest.raises(UserError, match="it takes no request"):
            curated(tmp_path, rows, [step])
        server.answer = lambda prompt: "5"
        assert scores(curated(tmp_path, rows, [step]), "repetition") == [9, 8, 5, 5]
    with pytest.raises(UserError, match="Connection error"):
        curated(tmp_path, rows, [step | {"url": f"http://127.0.0.1:{free_port()}/v1"}])


@pytest.mark.slow
def test_a_new_caption_is_taken_only_if_it_fits(tmp_path, monkeypatch):
    """A picture's width says what the server replies, and a caption's first word how well it fits."""
    monkeypatch.setenv("OPENAI_API_KEY", "Good")
    replies = ["Good one.", "Poor one.", "Good start. And then…", "No end…", "I cannot view images.", f"Good. {LOOP}"]

    def answer(content):
        picture = Image.open(BytesIO(base64.b64decode(content[0]["image_url"]["url"].partition(",")[2])))
        return replies[picture.width - 90]

    images = [saved(tmp_path, f"{number}.png", photo(0, (90 + number, 64))) for number in range(6)]
    rows = [row("Describe the picture.", "Old.", image=image) for image in images]
    rows += [
        row("How many?", "Two.", image=images[0]),
        row("Describe the picture.", "The older one.", "Again?", "Old.", image=images[0]),
    ]
    rows += [{"image": images[0], "caption": f"Old {number}."} for number in range(20)]

    def similarities(name, pictures, captions):
        return [0.5 if caption.startswith("Good") else -0.5 for caption in captions]

    with serving(answer) as server, patch.object(encoders, "caption_similarities", similarities):
        output = curated(tmp_path, rows, [{"step": "recaption", **server.settings}])
        kept_rows = kept(output)
        answers = [kept_row["conversations"][1]["value"] for kept_row in kept_rows[:7]]
        assert answers == ["Good one.", "Old.", "Good start.", "Old.", "Old.", "Two.", "The older one."]
        assert rejected(output, "undecided.jsonl") == {4: "recaption"}
        assert kept_rows[0]["curation"][0]["before"] == ["<image>\nDescribe the picture.", "Old."]
        asked = {request["messages"][0]["content"][1]["text"] for request in server.requests}
        new_questions = {kept_row["messages"][0]["content"].removeprefix("<image>\n") for kept_row in kept_rows[7:]}
        assert new_questions == asked == set(PROMPTS)
        assert {request["temperature"] for request in server.requests} == {0.7}

        step = {"step": "recaption", "later_turns": "cut", "at_least": -1, "prompts": "<image>\nSay what it shows."}
        kept_rows = kept(curated(tmp_path, rows, [step | server.settings]))
        assert [turn["value"] for turn in kept_rows[1]["conversations"][1:]] == ["Poor one."]
        assert [turn["value"] for turn in kept_rows[6]["conversations"][1:]] == ["Good one."]


def test_a_sample_keeps_its_language_or_is_left_alone(tmp_path):
    image = saved(tmp_path, "a.png", photo(0))
    captions = ["一些彩色的方块。", "Ein roter Würfel liegt auf dem Tisch.", "A red cube is lying on the table."]
    rows = [
        row("请描述这张图片。", captions[0], image=image),
        *({"image": image, "caption": text} for text in captions),
    ]
    english, chinese = "There are some squares in many colours.", "图片里有许多颜色不同的方块。"

    def rewritten(reply, **settings):
        with (
            serving(lambda _: reply) as server,
            patch.object(encoders, "caption_similarities", lambda *lists: [1] * len(lists[2])),
        ):
            step = {"step": "recaption", **server.settings, **settings}
            output = curated(tmp_path / str(len(list(tmp_path.iterdir()))), {"s": source}, [step])
        return [number for number, kept_row in enumerate(kept(output)) if reply in str(kept_row)], len(server.requests)

    source = write_source(tmp_path / "rows.jsonl", rows, tmp_path)
    assert rewritten(english) == ([3], 1)
    assert rewritten(chinese) == ([], 1)
    assert rewritten(chinese, prompts="请详细描述这张图片。") == ([0, 1], 1)


@pytest.mark.parametrize(
    ("step_class", "jpeg", "stored_at"),
    [
        (Repetition, None, "ada/3f8d3e64efb92cbbe19606cc5dc0e.json"),
        (Recaption, b"jpeg", "68b/c6aaaade36c3157a5a04ad6f238a7.json"),
    ],
)
def test_a_reply_that_was_paid_for_keeps_its_key(tmp_path, step_class, jpeg, stored_at):
    path = tmp_path / "replies" / stored_at
    path.parent.mkdir(parents=True)
    path.write_text('["Stored", true]')
    step = step_class(model="m", url="http://127.0.0.1:8000/v1", options={"top_k": 5, "stop": ["10"]})
    # The URL is only part of the key: nothing is sent to it.
    with patch.object(Client, "generate", side_effect=AssertionError):
        assert step.bound_to(tmp_path).ask([Request("Say.", [jpeg] if jpeg else [], seed=7)]) == [
            Reply("Stored", is_cut_off=True)
        ]
