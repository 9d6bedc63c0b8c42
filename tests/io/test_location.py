"""A URL's login and query reach its server, and nothing else. Nothing here is fetched."""

import json
import pickle
import random
from pathlib import Path

import pytest
from yarl import URL

import internvl_train
from internvl_train.config import Source
from internvl_train.errors import BadSample, UserError
from internvl_train.io import urls
from internvl_train.io.location import Location
from internvl_train.safe_text import quoted, without_secrets


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://me:SECRET@127.0.0.1/a.tar?signature=SECRET", "https://127.0.0.1/a.tar"),
        ("http://SECRET@127.0.0.1:80/a@2x.png#SECRET", "http://127.0.0.1:80/a@2x.png"),
        ("http://127.0.0.1:80/a.png?next=http://me:SECRET@127.0.0.1/b", "http://127.0.0.1:80/a.png"),
        ("zip://a@2x.png::https://me:SECRET@127.0.0.1/all.zip?SECRET", "zip://a@2x.png::https://127.0.0.1/all.zip"),
        ("simplecache::ftp://me:SECRET@127.0.0.1/a", "simplecache::ftp://127.0.0.1/a"),
        ("hf://datasets/org/name@main/a#1.jsonl", "hf://datasets/org/name@main/a#1.jsonl"),
        ("https://me:SECRET@127.0.0.1/https://host/a", "https://127.0.0.1/https://host/a"),
        ("zip://a::/data/me@corp/a.zip", "zip://a::/data/me@corp/a.zip"),
        ("file:///data/why?/c", "file:///data/why?/c"),
        ("memory://bucket/what?/*.jsonl", "memory://bucket/what?/*.jsonl"),
        ("abfs://container@account/a", "abfs://container@account/a"),
        ("/data/me:what@?.png", "/data/me:what@?.png"),
    ],
)
def test_what_is_shown_and_what_is_opened(url, shown):
    location = pickle.loads(pickle.dumps(Source(annotation=url).annotation[0]))
    assert {str(location), f"{location}", json.loads(json.dumps(location)), without_secrets(url)} == {shown}
    assert location.reveal() == url
    assert Source(annotation=[location]).annotation[0].reveal() == url


@pytest.mark.parametrize("seed", range(5))
def test_a_secret_may_hold_anything(seed):
    draws = random.Random(seed)
    for _ in range(200):
        password = "Q" + "".join(draws.choices("Q/?#:{}*' \"&=,", k=draws.randrange(12))) + draws.choice(["", "@Q"])
        query = "".join(draws.choices("Q/?:@{}*' \"&=,", k=draws.randrange(12)))
        url = f"http://Q:{password}@127.0.0.1:8/images?{query}"
        image = urls.join(Location(url), "a.png")
        assert image == "http://127.0.0.1:8/images/a.png"
        sent = URL(image.reveal())
        assert (sent.host, sent.password, sent.path) == ("127.0.0.1", password, "/images/a.png")
        for text in (quoted(url, 12), quoted({"image": [url]}, 999), without_secrets(json.dumps([url]))):
            assert "Q" not in text


def test_errors_hide_secrets_and_spell_out_control_characters():
    text = "http://me:SECRET@127.0.0.1/a?SECRET is \x1b[31m\x07\x9b\u202ered\r\n"
    assert str(UserError(text)) == "http://127.0.0.1/a is \\x1b[31m\\x07\\x9b\\u202ered\\r\n"
    assert str(BadSample(text)) == "http://127.0.0.1/a is \\x1b[31m\\x07\\x9b\\u202ered\\r\\n"


def test_the_cache_tells_files_apart_by_their_query_but_not_by_their_signature():
    first, second, renewed = (
        Location(f"http://127.0.0.1/get?skip={number}&X-Amz-Signature={signature}")
        for number, signature in ((1, "a"), (2, "a"), (1, "b"))
    )
    assert first != second
    assert first.cache_identity() == renewed.cache_identity() != second.cache_identity()
    assert [url.reveal()[-1] for url in urls.expand_braces(Location("http://127.0.0.1/get?id={1..2}"), "")] == [
        "1",
        "2",
    ]


def test_only_the_code_for_urls_reveals_one():
    package = Path(internvl_train.__file__).parent
    users = {path.name for path in package.rglob("*.py") if ".reveal()" in path.read_text(encoding="utf-8")}
    assert users == {"remote.py", "urls.py"}
