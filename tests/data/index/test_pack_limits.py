"""Seeded random samples under tight limits: what is planned is what loads, and nothing is lost unannounced."""

import random
from itertools import groupby

import numpy as np
import pytest
from PIL import Image

from internvl_train.data.index import entry_table as fitted_module
from internvl_train.data.sources import skipped
from tests.builders import row, write_source
from tests.data.preparing import all_packs, prepare
from tests.data.writers import write_video

SIZES = [(56, 56), (200, 60), (120, 300), (400, 300)]


@pytest.fixture(scope="module")
def media(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    for number, size in enumerate(SIZES):
        Image.new("RGB", size, (number * 60, 0, 0)).save(folder / f"{number}.png")
    for frames in (2, 20):
        write_video(folder / f"{frames}.mp4", frames)
    return folder


def words(draws, most):
    return " ".join(draws.choices(["red", "条纹", "is", "circle.\nIt"], k=draws.randint(1, most)))


@pytest.mark.parametrize("seed", range(8))
def test_chats_fit_and_keep_as_many_whole_turns_as_can(tmp_path, media, monkeypatch, seed):
    monkeypatch.setattr(skipped, "HANDFUL", 1000)
    monkeypatch.setattr(fitted_module, "SAMPLES_PER_BLOCK", 7)
    draws, rows = random.Random(seed), []
    for _ in range(25):
        texts = []
        for _ in range(draws.randint(1, 4)):
            texts += [
                "".join(draws.choices(["<image>", "<image>", "<video>", "?"], k=draws.randint(0, 3))),
                words(draws, 12),
            ]
        images = [f"{draws.randrange(4)}.png" for _ in range("".join(texts).count("<image>"))]
        rows.append(
            row(*texts, image=images)
            | {"videos": draws.choices(["2.mp4", "20.mp4"], k="".join(texts).count("<video>"))}
        )
    source = write_source(tmp_path / "rows.jsonl", rows, media, frame_timestamps=seed % 2 == 1, system_prompt="")
    tokens, tiles = draws.randint(120, 400), draws.randint(2, 9)
    fitted, reader = prepare(tmp_path, source, f"data.pack_tokens={tokens}", f"data.pack_tiles={tiles}")
    packs = all_packs(reader)
    assert all(pack.size.tokens <= tokens and len(pack.tiles) <= tiles for pack in packs)
    assert sum(pack.size.tokens for pack in packs) == reader.plan.totals["tokens"][0]

    def least(number, answers):
        """Whether so many answers fit at one tile an image and one frame a video, by tokenizing them."""
        label = "Frame-1 (00:00:00.0): " if seed % 2 else "Frame-1: "
        sample = fitted.index.read(number).first_answers(answers).with_frame_labels(lambda video: [label])
        return len(reader.chat.outline(sample).ids) + 4 * len(sample.media) <= tokens and len(sample.media) <= tiles

    kept = {int(entry["row"]): int(entry["stop"]) for entry in reader.plan.entries}
    answers = {number: len(one["conversations"]) // 2 for number, one in enumerate(rows, 1)}
    possible = {number: sum(least(number, count + 1) for count in range(total)) for number, total in answers.items()}
    assert kept == {number: count for number, count in possible.items() if count}
    assert {skip.row for skip in fitted.skipped()} == answers.keys() - kept.keys()
    assert fitted.counts["cut"] == sum(kept[number] < answers[number] for number in kept) > 0


@pytest.mark.parametrize("seed", range(12))
def test_a_split_document_teaches_each_token_once_and_keeps_each_image_whole(tmp_path, media, seed):
    draws = random.Random(seed)
    parts = [draws.choice([draws.randrange(4), words(draws, 40)]) for _ in range(draws.randint(10, 30))]
    parts.insert(draws.randrange(len(parts)), words(draws, 9) * 40)
    document = {
        "texts": [part if isinstance(part, str) else None for part in parts],
        "images": [None if isinstance(part, str) else f"{part}.png" for part in parts],
    }
    source = write_source(tmp_path / "rows.jsonl", [document], media, system_prompt="Read.")
    tokens, tiles = draws.randint(40, 200), draws.randint(1, 3)
    fitted, reader = prepare(tmp_path, source, f"data.pack_tokens={tokens}", f"data.pack_tiles={tiles}")
    assert all(pack.size.tokens <= tokens and pack.size.tiles <= tiles for pack in all_packs(reader))
    assert (fitted.counts["cut"], fitted.counts["skipped"]) == (1, 0)

    pieces = [reader.load(entry, None) for entry in np.sort(reader.plan.entries, order="start")]
    supervised = [label for piece in pieces for label in piece.text.labels if label != -100]
    assert reader.chat.decode(supervised) == "\n".join(text or "" for text in document["texts"]) + "<|im_end|>"
    reds = [int(picture.tiles[0, 0, 0, 0]) for piece in pieces for picture in piece.pictures]
    assert reds == [part * 60 for part in parts if isinstance(part, int)]
    for piece in pieces:
        assert reader.chat.decode(piece.text.ids).startswith(
            "<|im_start|>system\nRead.<|im_end|>\n<|im_start|>assistant\n"
        )
        runs = [len(list(run)) for token, run in groupby(piece.text.ids) if token == reader.chat.image_context_id]
        assert runs == [4] * len(piece.pictures)


@pytest.mark.parametrize(("limit", "tiles", "shrunk"), [(48, 7, 0), (6, 5, 1)])
def test_a_document_loses_tiles_before_it_splits(tmp_path, media, limit, tiles, shrunk):
    source = write_source(
        tmp_path / "rows.jsonl", [{"texts": ["a", None, "b"], "images": [None, "3.png", None]}], media
    )
    fitted, reader = prepare(tmp_path, source, f"data.pack_tiles={limit}")
    assert [pack.size.tiles for pack in all_packs(reader)] == [tiles]
    assert (fitted.counts["shrunk"], fitted.counts["cut"]) == (shrunk, 0)
