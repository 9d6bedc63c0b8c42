"""Tests random samples under tight limits: what is planned is what loads, and nothing is lost unannounced."""

import random
from itertools import groupby

import numpy as np
import pytest
from PIL import Image

from internvl_train.data.index import entry_table
from internvl_train.data.index.tokenizing import UNSUPERVISED
from internvl_train.data.sources import skipped
from tests.builders import row, write_source
from tests.data.preparing import all_packs, prepare
from tests.data.writers import write_video

SIZES = [(56, 56), (200, 60), (120, 300), (400, 300)]
# Image n is filled with n times this much red, which tells the images apart once they are tiles.
RED_STEP = 60
TOKENS_PER_TILE = 4


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    for number, size in enumerate(SIZES):
        Image.new("RGB", size, (number * RED_STEP, 0, 0)).save(folder / f"{number}.png")
    for frames in (2, 20):
        write_video(folder / f"{frames}.mp4", frames)
    return folder


def words(rng, most):
    return " ".join(rng.choices(["red", "条纹", "is", "circle.\nIt"], k=rng.randint(1, most)))


def random_chat(rng):
    """Return a row of up to four exchanges, whose questions are made of images and videos."""
    texts = []
    for _ in range(rng.randint(1, 4)):
        question = "".join(rng.choices(["<image>", "<image>", "<video>", "?"], k=rng.randint(0, 3)))
        texts += [question, words(rng, 12)]
    whole_text = "".join(texts)
    images = [f"{rng.randrange(4)}.png" for _ in range(whole_text.count("<image>"))]
    videos = rng.choices(["2.mp4", "20.mp4"], k=whole_text.count("<video>"))
    return row(*texts, image=images) | {"videos": videos}


@pytest.mark.parametrize("seed", range(8))
def test_chats_fit_and_keep_as_many_whole_turns_as_can(tmp_path, media, monkeypatch, seed):
    monkeypatch.setattr(skipped, "ALWAYS_TOLERATED_ROWS", 1000)
    monkeypatch.setattr(entry_table, "SAMPLES_PER_BLOCK", 7)
    rng = random.Random(seed)
    rows = [random_chat(rng) for _ in range(25)]
    has_timestamps = seed % 2 == 1
    source = write_source(tmp_path / "rows.jsonl", rows, media, frame_timestamps=has_timestamps, system_prompt="")
    tokens = rng.randint(120, 400)
    tiles = rng.randint(2, 9)
    table, reader = prepare(tmp_path, source, f"data.pack_tokens={tokens}", f"data.pack_tiles={tiles}")
    packs = all_packs(reader)
    assert all(pack.size.tokens <= tokens and len(pack.tiles) <= tiles for pack in packs)
    assert sum(pack.size.tokens for pack in packs) == reader.plan.totals["tokens"][0]

    def answers_fit(number, answers):
        """Tell whether so many answers fit at one tile an image and one frame a video, by tokenizing them."""
        label = "Frame-1 (00:00:00.0): " if has_timestamps else "Frame-1: "
        sample = table.index.read(number).first_answers(answers).with_frame_labels(lambda video: [label])
        needed_tokens = len(reader.chat.outline(sample).ids) + TOKENS_PER_TILE * len(sample.media)
        return needed_tokens <= tokens and len(sample.media) <= tiles

    kept = {int(entry["row"]): int(entry["stop"]) for entry in reader.plan.entries}
    answers = {number: len(chat["conversations"]) // 2 for number, chat in enumerate(rows, 1)}
    possible = {
        number: sum(answers_fit(number, count) for count in range(1, total + 1)) for number, total in answers.items()
    }
    assert kept == {number: count for number, count in possible.items() if count}
    assert {skip.row for skip in table.skipped()} == answers.keys() - kept.keys()
    assert table.counts["cut"] == sum(kept[number] < answers[number] for number in kept) > 0


@pytest.mark.parametrize("seed", range(12))
def test_a_split_document_teaches_each_token_once_and_keeps_each_image_whole(tmp_path, media, seed):
    rng = random.Random(seed)
    parts = [rng.choice([rng.randrange(4), words(rng, 40)]) for _ in range(rng.randint(10, 30))]
    parts.insert(rng.randrange(len(parts)), words(rng, 9) * 40)
    document = {
        "texts": [part if isinstance(part, str) else None for part in parts],
        "images": [None if isinstance(part, str) else f"{part}.png" for part in parts],
    }
    source = write_source(tmp_path / "rows.jsonl", [document], media, system_prompt="Read.")
    tokens = rng.randint(40, 200)
    tiles = rng.randint(1, 3)
    table, reader = prepare(tmp_path, source, f"data.pack_tokens={tokens}", f"data.pack_tiles={tiles}")
    assert all(pack.size.tokens <= tokens and pack.size.tiles <= tiles for pack in all_packs(reader))
    assert (table.counts["cut"], table.counts["skipped"]) == (1, 0)

    pieces = [reader.load(entry, None) for entry in np.sort(reader.plan.entries, order="start")]
    supervised = [label for piece in pieces for label in piece.text.labels if label != UNSUPERVISED]
    assert reader.chat.decode(supervised) == "\n".join(text or "" for text in document["texts"]) + "<|im_end|>"
    reds = [int(picture.tiles[0, 0, 0, 0]) for piece in pieces for picture in piece.pictures]
    assert reds == [part * RED_STEP for part in parts if isinstance(part, int)]
    header = "<|im_start|>system\nRead.<|im_end|>\n<|im_start|>assistant\n"
    for piece in pieces:
        assert reader.chat.decode(piece.text.ids).startswith(header)
        runs = [len(list(run)) for token, run in groupby(piece.text.ids) if token == reader.chat.image_context_id]
        assert runs == [TOKENS_PER_TILE] * len(piece.pictures)


@pytest.mark.parametrize(("limit", "tiles", "shrunk"), [(48, 7, 0), (6, 5, 1)])
def test_a_document_loses_tiles_before_it_splits(tmp_path, media, limit, tiles, shrunk):
    source = write_source(
        tmp_path / "rows.jsonl", [{"texts": ["a", None, "b"], "images": [None, "3.png", None]}], media
    )
    table, reader = prepare(tmp_path, source, f"data.pack_tiles={limit}")
    assert [pack.size.tiles for pack in all_packs(reader)] == [tiles]
    assert (table.counts["shrunk"], table.counts["cut"]) == (shrunk, 0)
