"""`eval` and `predict` with `--url`, against a stand-in. The tutorial's test asks a real server."""

import base64
import math
from io import BytesIO

import pytest
from PIL import Image

from internvl_train import api
from internvl_train.data.index.media_checksums import CheckedMedia
from internvl_train.errors import UserError
from internvl_train.infer import answer_log
from tests.builders import read_lines, row, write_source
from tests.chat_server import serving


def test_a_server_gets_what_training_saw_and_no_other_key(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-for-another-server")
    Image.new("RGBA", (8, 8), (255, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.new("RGB", (8, 8), "red").save(tmp_path / "plain.jpg")
    rows = [row("What?", "white", image="clear.png"), row("What?", "red", image="plain.jpg"), row("Hm?", "white")]
    sources = {"s": write_source(tmp_path / "rows.jsonl", rows, root=tmp_path)}
    with serving(lambda content: "<think>so…" if content == "Hm?" else "white") as server:
        server.unsupported = ("skip_special_tokens",)
        result = api.evaluate("m", sources, url=server.settings["url"], batch_size=1)
    assert ([prediction.answer for prediction in result.predictions], result.cut) == (["white", "white", ""], 1)

    refused, clear, plain, short, long = server.requests
    assert refused["skip_special_tokens"] is False
    assert (clear["temperature"], clear["authorization"]) == (0, "Bearer none")
    assert long["max_tokens"] > short["max_tokens"] + 1000
    sent = []
    for request in (clear, plain):
        image, text = request["messages"][0]["content"]
        assert text == {"type": "text", "text": "What?"}
        sent.append(base64.b64decode(image["image_url"]["url"].partition(",")[2]))
    assert Image.open(BytesIO(sent[0])).getpixel((0, 0)) == (255, 255, 255)
    assert sent[1] == (tmp_path / "plain.jpg").read_bytes()


def test_predict_keeps_its_answers_when_the_server_fails(tmp_path):
    sources = {"s": write_source(tmp_path / "rows.jsonl", [{"question": str(number)} for number in range(6)])}
    output = tmp_path / "out.jsonl"
    failing = serving(lambda text: {"1": 400, "4": 401}.get(text, f"{text}!"))
    with failing as server, pytest.raises(UserError, match="INTERNVL_SERVER_KEY"):
        api.predict("m", sources, output, url=server.settings["url"], batch_size=1)
    with serving(lambda text: 400 if text == "1" else f"{text}?") as server:
        result = api.predict("m", sources, output, url=server.settings["url"])
    assert [line["answer"] for line in read_lines(output)] == ["0!", "2!", "3!", "4?", "5?"]
    assert [skipped.row for skipped in result.skipped] == [2]
    with pytest.raises(UserError, match="no key in it") as error:
        api.predict("m", sources, url="http://user:hunter2@127.0.0.1/v1")
    assert "hunter2" not in str(error.value)


def test_two_files_with_one_checksum_keep_their_own_answers(tmp_path, monkeypatch):
    monkeypatch.setattr(answer_log, "check_media", lambda *_, **__: CheckedMedia(1, {}))
    (tmp_path / "scans").mkdir()
    for name in ("red", "blue"):
        Image.new("RGB", (8, 8), name).save(tmp_path / "scans" / f"{name}.png")
        with serving(lambda _, name=name: name) as server:
            result = api.predict("m", tmp_path / "scans", tmp_path / "out.csv", url=server.settings["url"])
    assert {answer.image: answer.answer for answer in result.answers} == {"red.png": "red", "blue.png": "blue"}


def test_predict_takes_neither_its_own_output_nor_a_stray_text_for_the_folders_rows(tmp_path):
    (tmp_path / "0.txt").write_text("A note.")
    with serving(lambda _: "a square") as server:
        for names in (["0.png", "1.png"], ["2.png"]):
            for name in names:
                Image.new("RGB", (8, 8)).save(tmp_path / name)
            result = api.predict("m", tmp_path, tmp_path / "out.csv", url=server.settings["url"])
    assert ([answer.question for answer in result.answers], result.reused) == (["What is this?"] * 3, 2)


@pytest.mark.parametrize(
    "metric", [lambda answer, _: 1 / len(answer), lambda *_: None, lambda *_: math.nan, lambda _: 1]
)
def test_a_fault_in_a_users_metric_names_the_row(tmp_path, metric):
    sources = {"s": write_source(tmp_path / "rows.jsonl", [row("What?", "This.")])}
    with serving(lambda _: "") as server, pytest.raises(UserError, match=r"`<lambda>`.*row 1 of .*rows\.jsonl"):
        api.evaluate("m", sources, metrics=[metric], url=server.settings["url"])
