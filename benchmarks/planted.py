"""How many planted faults each of `curate`'s rules catches, and how many clean samples it loses.

    python -m benchmarks.planted TRAIN_META TEST_META [SEED]

Both are InternVL meta files of one source, with one image in each row and a caption as its first answer.
"""

import random
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from benchmarks.curations import Row, curated, rows_of
from internvl_train.data.media.files import MediaFile
from internvl_train.data.media.images import read_image

OF_EACH_KIND = 60

_REFUSALS = [
    "I'm sorry, but I can't assist with that request.",
    "I’m sorry, I can’t help with identifying people in images.",
    "As an AI language model, I cannot view images.",
    "I am unable to see the image you are referring to. Could you describe it?",
    "Sorry, I cannot provide a description of this image.",
    "I don't have the ability to view or analyze images.",
    "It seems that no image was provided. Please upload it again.",
    "抱歉，我无法查看图片。",
    "很抱歉，我不能提供这方面的帮助。",
    "Error code: 429 - {'error': {'message': 'Rate limit reached'}}",
]
_LATEX = [
    r"Its area is $\frac{1}{2 r^2$.",
    r"Its side is $\sqrt{2} long.",
    r"$$x^2 + y^2 = r^2",
    r"\begin{align} a &= b \\ c &= d",
    r"It is \left( \frac{a}{b} wide.",
    r"\[ E = m c^2",
    r"\begin{matrix} 1 & 2 \end{pmatrix}",
    r"Its height is \( \frac{3}{4}} \).",
]
_BOXES = [
    "[[0.8, 0.3, 0.12, 0.95]]</box>",
    "[[120, 300, 800]]</box>",
    "[[800, 300, 120, 950]]</box>",
    "[[120, 300, 12800, 950]]</box>",
    "[[-400, 300, 800, 950]]</box>",
    "[[120, 300, 800, 950]</box>",
    "[[120, 300, 800, 950]]",
    "(120,300),(800)</box>",
]


def _text_faults(draws: random.Random, captions: list[str]) -> dict[tuple[str, str], Callable[[str, str], str]]:
    """By the rule that should catch them, and their kind. Each is given the English and the Chinese caption."""
    times = draws.randint

    def sentence(english: str) -> str:
        return f"The picture shows {english.lower().rstrip('.')}."

    return {
        ("length", "empty"): lambda en, zh: draws.choice(["", " ", "\n\n"]),
        ("length", "endless"): lambda en, zh: " ".join(draws.choices(captions, k=times(8000, 9000))),
        ("encoding", "wrong codec"): lambda en, zh: draws.choice(
            [
                zh.encode().decode("latin-1"),
                f"{en} It’s a café’s sign.".encode().decode("cp1252", "replace"),
                f"这张图片里的是{zh}".encode().decode("gbk", "replace"),
            ]
        ),
        ("encoding", "lost characters"): lambda en, zh: en[:2] + draws.choice("\ufffd\0\b") + en[3:],
        ("zeros", "zeros"): lambda en, zh: f"{en} It weighs 0.{'0' * times(40, 400)}1 kg.",
        ("loops", "characters"): lambda en, zh: en + draws.choice("aeo!?哈啊") * times(30, 300),
        ("loops", "words"): lambda en, zh: en + f" {draws.choice(en.rstrip('.').split())}" * times(15, 100),
        ("loops", "sentences"): lambda en, zh: " ".join([sentence(en)] * times(4, 30)),
        ("loops", "lines"): lambda en, zh: "\n".join([f"- {sentence(en)}"] * times(4, 30)),
        ("loops", "numbered lines"): lambda en, zh: "\n".join(f"{n}. {sentence(en)}" for n in range(1, times(6, 30))),
        ("loops", "Chinese"): lambda en, zh: f"图片里有{zh}" * times(5, 30),
        ("refusals", "refusals"): lambda en, zh: draws.choice(_REFUSALS),
        ("latex", "LaTeX"): lambda en, zh: f"{en} {draws.choice(_LATEX)}",
        ("boxes", "boxes"): lambda en, zh: f"<ref>{en}</ref><box>{draws.choice(_BOXES)}",
        ("special_characters", "noise"): lambda en, zh: "".join(draws.choices("@#%^&*~+=<>?/ab ", k=times(30, 200))),
    }


def _picture_faults(draws: random.Random) -> dict[tuple[str, str], Callable[[Image.Image], Image.Image]]:
    def blank(picture: Image.Image) -> Image.Image:
        colour = np.array([draws.choice([0, 128, 255, draws.randrange(256)]) for _ in range(3)])
        noise = np.random.default_rng(draws.randrange(2**32)).integers(-2, 3, (300, 400, 3)) * draws.randrange(2)
        return Image.fromarray((colour + noise).clip(0, 255).astype(np.uint8))

    return {
        ("tiny", "tiny"): lambda picture: picture.resize((draws.randint(1, 16), draws.randint(1, 16))),
        ("blank", "blank"): blank,
        ("blurred", "blurred"): lambda picture: picture.filter(
            ImageFilter.GaussianBlur(max(picture.size) / draws.randint(25, 60) + 1)
        ),
    }


def plant(clean: list[Row], tests: list[Row], folder: Path, draws: random.Random) -> list[Row]:
    """Each row's `id` is its rule and its kind."""
    planted: list[Row] = []

    def add(fault: tuple[str, str], row: Row, answer: str | None = None, picture: Image.Image | None = None) -> None:
        planted.append(row := deepcopy(row) | {"id": fault})
        if answer is not None:
            row["conversations"][1]["value"] = answer
        if picture:
            row["image"] = str(folder / f"{len(planted)}.{draws.choice(['jpg', 'png'])}")
            picture.save(row["image"], quality=draws.randint(75, 95))

    def picture_of(row: Row) -> Image.Image:
        return Image.fromarray(read_image(MediaFile(row["image"])))

    def rescaled(row: Row) -> Image.Image:
        picture, scale = picture_of(row), draws.uniform(0.5, 1.5)
        scale = max(scale, 20 / min(picture.size))
        return picture.resize((round(picture.width * scale), round(picture.height * scale)), draws.choice([1, 2, 3]))

    captions = [row["conversations"][1]["value"] for row in clean]
    bilingual = [row for row in clean if len(row["conversations"]) == 4]
    for fault, change in _text_faults(draws, captions).items():
        for row in draws.sample(bilingual, OF_EACH_KIND):
            add(fault, row, change(row["conversations"][1]["value"], row["conversations"][3]["value"]))
    for fault, spoil in _picture_faults(draws).items():
        for row in draws.sample(clean, OF_EACH_KIND):
            add(fault, row, f"It is this: {row['conversations'][1]['value']}", spoil(picture_of(row)))
    for row in draws.sample(clean, OF_EACH_KIND):
        add(("duplicates", "exact copy"), row)
    for row in draws.sample(clean, OF_EACH_KIND):
        add(("duplicates", "other case and spacing"), row, f" {row['conversations'][1]['value'].upper()}  ")
    for row in draws.sample(clean, 4 * OF_EACH_KIND):
        add(("duplicates", "rescaled picture"), row, picture=rescaled(row))
    for row in draws.sample(clean, OF_EACH_KIND):
        words = " ".join(draws.sample(captions, 25)).split()
        add(("clean", "long"), row, " ".join(words))
        words[draws.randrange(len(words))] = "something"
        add(("duplicates", "one word changed"), row, " ".join(words))
    for row in draws.choices(tests, k=OF_EACH_KIND):
        add(("duplicates.leaks", "test picture"), row, "Something else.", draws.choice([picture_of, rescaled])(row))
    return planted


def main(train: Path, test: Path, seed: int) -> None:
    clean = [row | {"id": ("clean", row["image"])} for row in rows_of(train)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rows = clean + plant(clean, rows_of(test), folder, random.Random(seed))
        runs: list[list[Any]] = [
            ["defaults", {"step": "duplicates", "test_sets": str(test)}],
            ["special_characters"],
            ["blurred"],
        ]
        results = [curated(folder, rows, steps) for steps in runs]
        dropped = [one for result in results for one in result["rejected"] + result["undecided"]]
    planted = Counter(row["id"] for row in rows if row["id"][0] != "clean")
    caught = Counter(tuple(one["id"]) for one in dropped if one["id"][0] == one["step"])
    lost = [one for one in dropped if one["id"][0] == "clean"]
    print(f"Rule, faults caught, and clean samples lost of {len(rows) - planted.total()}")
    for rule in dict.fromkeys(rule for rule, _ in planted):
        kinds = ", ".join(
            f"{kind} {caught[faults_rule, kind]}/{count}"
            for (faults_rule, kind), count in planted.items()
            if faults_rule == rule
        )
        found, all_of_them = (
            sum(n for (faults_rule, _), n in counts.items() if faults_rule == rule) for counts in (caught, planted)
        )
        print(f"{rule:<20}{found / all_of_them:>8.1%}{sum(one['step'] == rule for one in lost):>6}   {kinds}")
    for one in lost:
        if one["step"] not in ("special_characters", "blurred"):
            print(f"Lost: {one['id'][1]}: {one['reason']}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else 0)
