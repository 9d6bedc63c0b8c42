"""The review page, in a browser, and the decisions that it saves."""

import json
import re
import shutil
from html import unescape

import pytest

from internvl_train.errors import UserError
from tests.builders import read_lines, row, write_source
from tests.curate.curating import LOOP, curated, invoice, kept, photo, rejected, run, saved, write_curation

# The page must show this as text, wherever the data puts it.
MARKUP = "</script></pre><img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("needs chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """Yield a page that fails the test on a script error, a console message or a request to the network."""
    problems = []

    def note_network_request(request):
        if not request.url.startswith(("file:", "data:")):
            problems.append(request.url)

    page = browser.new_page()
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", note_network_request)
    yield page
    assert problems == []


def mark(page, row_number, choice):
    page.locator(".card", has_text=re.compile(rf"rows.jsonl, row {row_number}\b")).get_by_label(choice).check()


def save(page, output):
    with page.expect_download() as download:
        page.get_by_text("Save decisions").click()
    download.value.save_as(output / download.value.suggested_filename)


def was_kept_in_review(kept_row):
    return any("kept in review" in event.get("note", "") for event in kept_row["curation"])


@pytest.mark.slow
def test_what_a_person_marks_is_applied_by_the_next_run(tmp_path, page):
    image = saved(tmp_path, "a.png", photo(0))
    smaller = saved(tmp_path, "b.jpg", photo(0).resize((72, 48)))
    rows = [
        row("?", "Noise.", image=image),
        row("?", "Noise.", image=image),
        row("?", "Noise.", image=smaller),
        row(MARKUP, LOOP, image=image) | {"id": MARKUP},
        row("Again?", LOOP),
        row("Unsure?", "x") | {"do": "review"},
        row("Unsure too?", "x") | {"do": "review"},
        row("?", "x", image="missing.png") | {"id": 1},
    ]
    source = {MARKUP: write_source(tmp_path / "rows.jsonl", rows, tmp_path)}
    config = write_curation(tmp_path, source, ["defaults", "tests.curate.user_steps:ByField"])
    output = run(config)
    page.goto((output / "review.html").as_uri())
    assert page.locator("h1").inner_text() == "Kept 1 of 8 rows"
    assert page.locator("#funnel tr", has_text="loops").inner_text().split() == ["loops", "7", "2", "0", "0", "5"]
    assert page.locator("figure", has_text="loops").locator("i.out").count() == 1
    assert page.locator(".card").count() == 7
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [96, 96, 72, 96]
    assert page.locator(".card pre", has_text=MARKUP).count() == 1
    assert page.title() == "out: review"

    mark(page, 2, "Drop")
    for number in (3, 4, 6):
        mark(page, number, "Keep")
    page.locator("section", has_text="Unsure too?").get_by_text("Drop the unmarked").click()
    page.reload()
    assert page.locator("#marked").inner_text() == "3 to keep, 2 to drop"
    save(page, output)
    run(config)
    assert rejected(output) == {2: "review", 5: "loops", 7: "review", 8: "read"}
    assert rejected(output, "undecided.jsonl") == {}
    (kept_file,) = (output / "kept").iterdir()
    assert [was_kept_in_review(kept_row) for kept_row in read_lines(kept_file)] == [False, True, True, True]

    page.reload()
    assert page.locator("#marked").inner_text() == "0 to keep, 0 to drop"
    mark(page, 7, "Keep")
    save(page, output)
    assert rejected(run(config)) == {2: "review", 5: "loops", 8: "read"}


def decide(output, step, choice):
    """Save a decision on the step's first card as the page would, but with the BOM and line ends of Windows."""
    attributes = re.findall(r'data-decision="([^"]*)"', (output / "review.html").read_text())
    cards = [json.loads(unescape(attribute)) for attribute in attributes]
    decision = next(card for card in cards if card["step"] == step) | {"decision": choice}
    text = json.dumps({"format": 1, "decisions": [decision]}, indent=1)
    (output / "decisions.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))


def test_a_decision_follows_its_row_and_overrules_one_step(tmp_path, capsys):
    flagged = row("?", f"{LOOP}$$x^2")
    others = [row("One?", "x"), row("Two?", LOOP)]
    decide(curated(tmp_path, [flagged, others[0]]), "loops", "keep")
    assert rejected(curated(tmp_path, [*others, flagged])) == {2: "loops", 3: "latex"}
    assert len(kept(curated(tmp_path, [*others, flagged], ["loops"]))) == 2
    assert rejected(curated(tmp_path, [*others, flagged | {"edited": True}], ["loops"])) == {2: "loops", 3: "loops"}
    assert "not applied: 1" in capsys.readouterr().out


def test_the_page_shows_the_undecided_first_and_no_more_than_asked(tmp_path):
    rows = [row(f"{number}?", "x") | {"do": "drop"} for number in range(30)]
    rows[0]["do"] = "keep"
    rows[7]["do"] = "review"
    text = (curated(tmp_path, rows, ["tests.curate.user_steps:ByField"], review_samples=3) / "review.html").read_text()
    assert "3 of 29 shown" in text
    assert "row 8" in text.split("<article")[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ('{"format": 2, "decisions": []}', "has format 2"),
        (
            '{"format": 1, "decisions": [{"source": "s", "digest": "0123456789abcdef", '
            '"step": "x", "decision": "ok"}]}',
            "decision 1: `decision`",
        ),
    ],
)
def test_a_bad_decisions_file_is_refused(tmp_path, text, message):
    (tmp_path / "mine.json").write_text(text)
    with pytest.raises(UserError, match=f"mine.json: {message}"):
        curated(tmp_path, [row("?", "x")], decisions=str(tmp_path / "mine.json"))


def test_a_click_enlarges_a_scan_to_its_own_size(tmp_path, page):
    rows = [row("?", LOOP, image=saved(tmp_path, "scan.png", invoice(1))), row("?", "Fine.")]
    page.goto((run(write_curation(tmp_path, rows)) / "review.html").as_uri())
    assert page.locator(".card img").bounding_box()["height"] < 210
    page.locator(".card img").click()
    assert page.locator("dialog img").bounding_box()["height"] == 1100
    page.mouse.click(640, 300)
    assert not page.locator("dialog").is_visible()
