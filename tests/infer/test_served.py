"""`eval` and `predict` with `--url`, against a stand-in. The tutorial's test asks a real server."""

import base64
from io import BytesIO

import pytest
from PIL import Image

from internvl_train import api
from internvl_train.errors import UserError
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
