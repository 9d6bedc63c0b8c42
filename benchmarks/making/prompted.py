"""`translate` and `instructions` with small public models, and their own cost beside a scripted server's."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import mean
from typing import Any
from unittest.mock import patch

from openai import OpenAI
from rapidfuzz import fuzz
from transformers import DetrForObjectDetection, GenerationMixin

from benchmarks.making.common import SAMPLES, beside_library, curated_anew, description_of, stamps

SMALL_LLM = "HuggingFaceTB/SmolLM2-360M-Instruct"
LLM = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_SERVER_SECONDS = 0.5


@contextmanager
def timing_generation() -> Iterator[None]:
    """Print the time of the block, and how much of it went to transformers' loading and running of the models."""
    from internvl_train.curate.models import loading

    library_seconds = []

    def timed(function: Any) -> Any:
        def call(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments, **options)
            library_seconds.append(time.perf_counter() - start)
            return result

        return call

    with ExitStack() as patches:
        for owner, name in (
            (GenerationMixin, "generate"),
            (loading, "_from_pretrained"),
            (DetrForObjectDetection, "__call__"),
        ):
            patches.enter_context(patch.object(owner, name, timed(getattr(owner, name))))
        start = time.perf_counter()
        yield
        seconds = time.perf_counter() - start
    print(
        f"{seconds:.1f} s, of which the models {sum(library_seconds):.1f} s ({seconds / sum(library_seconds) - 1:+.0%})"
    )


def translate(folder: Path) -> None:
    """Translate descriptions of stamps into German, and compare them with those of Tux Paint's translators."""
    german_by_english = {description_of(stamp): description_of(stamp, "de") for stamp in stamps()}
    pairs = [(english, german) for english, german in german_by_english.items() if english and german]
    pairs = [(english, german) for english, german in pairs if 20 < len(english) < 120][::8][:24]
    rows = [{"id": number, "question": f"{number}?", "answer": english} for number, (english, _) in enumerate(pairs)]
    step = {
        "step": "translate",
        "language": "German",
        "model": SMALL_LLM,
        "second_model": {"model": LLM},
        "similarity_model": MULTILINGUAL,
        "keep_original": False,
        "max_new_tokens": 64,
    }
    with timing_generation():
        result = curated_anew(folder, rows, [step])
    for outcome, lines in result.items():
        likenesses = []
        for line in lines:
            translation = line["messages"][1]["content"] if outcome == "kept" else line["texts"][1]
            event = line["curation"][-1] if outcome == "kept" else line
            english, german = pairs[event.get("origin", line)["row"] - 1]
            likenesses.append(fuzz.ratio(translation, german))
            print(" ", outcome, event["score"], event.get("model", event.get("reason")), [english, translation, german])
        if lines:
            print(f"{outcome}: {len(lines)}, with {mean(likenesses):.0f}% of the characters of the translators' own")


def instructions(folder: Path) -> None:
    names = ("messi5.jpg", "fruits.jpg", "basketball1.png", "chicky_512.png", "apple.jpg", "leuvenA.jpg")
    rows = [{"image": str(SAMPLES / name)} for name in names]
    from_text = {"model": LLM, "detector": "facebook/detr-resnet-50"}
    from_image = {"model": VLM, "sees": "image", "check": "vote", "options": {"do_image_splitting": False}}
    for settings in (from_text, from_image):
        with timing_generation():
            result = curated_anew(folder, rows, [{"step": "instructions", "max_new_tokens": 160, **settings}])
        result["kept"] = [row for row in result["kept"] if "messages" in row]
        for row in result["kept"]:
            print("  kept", Path(row["images"][0]).name, [message["content"] for message in row["messages"]])
        for line in result["rejected"] + result["undecided"]:
            print(f"  {line['reason']:.200}", line.get("texts"))
        print(settings["model"], {outcome: len(lines) for outcome, lines in result.items()})


def server(folder: Path) -> None:
    """Every reply takes half a second. The library's time is that of OpenAI's client, on the same requests."""
    from tests.chat_server import serving

    def answer(prompt: str) -> str:
        time.sleep(_SERVER_SECONDS)
        if "Score: N" in prompt:
            return "Score: 5" if "1 to 5" in prompt else "Score: 9"
        if prompt.startswith("Translate"):
            return f"Übersetzt: {len(prompt)}"
        return "\n".join(f"Question: What is its {word}?\nAnswer: Unknown." for word in ("size", "age", "use"))

    rows = [
        {"image": str(stamp), "caption": f"{description_of(stamp)} It is number {number}."}
        for number, stamp in enumerate(stamps()[:256])
    ]
    with serving(answer) as scripted:
        client = OpenAI(base_url=scripted.settings["url"], api_key="none")
        for step in ({"step": "translate", "language": "de"}, {"step": "instructions"}):
            scripted.requests.clear()
            curated_anew(folder, rows, [step | scripted.settings])
            chats = [request["messages"] for request in scripted.requests]

            def send_all(chats: list[Any] = chats) -> None:
                with ThreadPoolExecutor(16) as pool:
                    list(pool.map(lambda messages: client.chat.completions.create(model="m", messages=messages), chats))

            print(f"{step['step']}, {len(chats)} requests")
            beside_library(folder, rows, [step | scripted.settings], send_all, repeats=1)
