"""The right frames of a video are found, labelled and planned. Each test frame shows its own number."""

import re
import struct
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from internvl_train.data.media import video_decoding
from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.media.frames import choose_frames
from internvl_train.data.media.video import open_video
from internvl_train.errors import BadSample
from tests.builders import row, save_llm, write_source
from tests.data.preparing import all_packs, contents, prepare, unpack
from tests.data.writers import number_in, numbered_frame, serving, write_parquet, write_tar, write_video


def read(path, numbers, **settings):
    """Return the clip's frame count, and the number that is drawn in each of the frames asked for."""
    with open_video(Video(MediaFile(str(path)), **settings)) as clip:
        return clip.count, [number_in(pixels) for pixels in clip.read(numbers)]


def write_gif(path, frames, duration=100):
    first, *others = (Image.fromarray(numbered_frame(number)) for number in range(frames))
    first.save(path, save_all=True, append_images=others, duration=duration)
    return str(path)


def write_folder(path, frames):
    path.mkdir()
    (path / "._1.png").touch()
    (path / "Thumbs.db").touch()
    for number in range(frames):
        Image.fromarray(numbered_frame(number)).save(path / f"frame {number}.png")
    return str(path)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("a.mp4", {}),
        ("ntsc.mp4", {"fps": Fraction(30000, 1001)}),
        ("one keyframe.mov", {"keyframes": 1000}),
        ("fragments.mp4", {"options": {"movflags": "frag_keyframe+empty_moov"}}),
        ("longer sound.mkv", {"fps": 30, "sound_seconds": 12}),
        ("a.webm", {"codec": "libvpx"}),
        ("live.webm", {"codec": "libvpx", "options": {"live": "1"}}),
        ("a.avi", {"codec": "mpeg4"}),
        ("h264.avi", {}),
        ("a.ts", {"fps": 25}),
        ("a.mpg", {"fps": 25, "codec": "mpeg2video"}),
        ("a.flv", {"fps": 25}),
        ("a.wmv", {"fps": 25, "codec": "wmv2"}),
    ],
)
def test_seeking_finds_exactly_the_frames_asked_for(tmp_path, name, settings):
    path = write_video(tmp_path / name, 150, **settings)
    draws = np.random.default_rng(0)
    for numbers in ([0, 0, 1, 149], [149], *(sorted(draws.integers(150, size=size).tolist()) for size in (3, 8, 40))):
        assert read(path, numbers) == (150, numbers)


def test_most_of_a_long_video_is_not_decoded(tmp_path, monkeypatch):
    decoded = []
    timed_frame = video_decoding._TimedFrame

    def record_frame(frame, start, end):
        decoded.append(start)
        return timed_frame(frame, start, end)

    monkeypatch.setattr(video_decoding, "_TimedFrame", record_frame)
    numbers = choose_frames(1000, 8, np.random.default_rng(0))
    assert read(write_video(tmp_path / "a.mp4", 1000), numbers) == (1000, numbers)
    assert 8 < len(decoded) < 8 * 14


def test_a_varying_frame_rate_is_sampled_by_time(tmp_path):
    times = [*range(50), *range(50, 150, 10)]
    with open_video(Video(MediaFile(write_video(tmp_path / "a.mp4", 60, times=times)))) as clip:
        middle = clip.count // 2
        (pixels,) = clip.read([middle])
        on_screen = np.searchsorted(times, clip.seconds(middle) * 10 + 0.6, "right") - 1
        assert number_in(pixels) == on_screen > 50


def test_a_gif_and_a_folder_of_frames(tmp_path):
    for path in (write_gif(tmp_path / "a.gif", 25), write_folder(tmp_path / "frames", 25)):
        assert read(path, [0, 2, 10, 24]) == (25, [0, 2, 10, 24])
        assert read(path, [0, 9], clip=(1, 2), fps=10) == (10, [10, 19])
    assert read(write_gif(tmp_path / "still.gif", 1), [0]) == (1, [0])


def test_a_transparent_gif_is_on_white(tmp_path):
    Image.new("RGBA", (16, 16), (0, 0, 0, 0)).save(tmp_path / "a.gif")
    with open_video(Video(MediaFile(str(tmp_path / "a.gif")))) as clip:
        assert next(clip.read([0])).min() == 255


def display_matrix(first_eight):
    """Return the bytes of an MP4 track's 3 x 3 matrix. Its numbers have 16 binary places, and the last has 30."""
    return struct.pack(">9i", *(value << 16 for value in first_eight), 1 << 30)


@pytest.mark.parametrize(
    ("a", "b", "c", "d"),
    [(a, 0, 0, d) for a in (1, -1) for d in (1, -1)] + [(0, b, c, 0) for b in (1, -1) for c in (1, -1)],
)
def test_all_eight_orientations_come_out_as_the_matrix_says(tmp_path, monkeypatch, a, b, c, d):
    noise = np.random.default_rng(0).integers(0, 256, (48, 160, 3), np.uint8)
    monkeypatch.setattr("tests.data.writers.numbered_frame", lambda number: noise)
    content = Path(write_video(tmp_path / "a.mp4", 3)).read_bytes()
    identity = display_matrix([1, 0, 0, 0, 1, 0, 0, 0])
    offset = content.index(identity, content.index(b"tkhd"))
    turned = content[:offset] + display_matrix([a, b, 0, c, d, 0, 0, 0]) + content[offset + len(identity) :]
    frames = []
    for file in (content, turned):
        with open_video(Video(MediaFile("a.mp4", file))) as clip:
            frames += clip.read([1])
    stored, shown = frames
    y, x = np.indices(stored.shape[:2])
    new_x = a * x + c * y
    new_y = b * x + d * y
    assert np.array_equal(shown[new_y - new_y.min(), new_x - new_x.min()], stored)


@pytest.mark.parametrize(("clip", "count", "first"), [((2, 5), 30, 20), ((4.55, 99), 14, 46), ((1.01, 1.02), 1, 10)])
def test_a_clip_is_in_seconds(tmp_path, clip, count, first):
    assert read(write_video(tmp_path / "a.mp4", 60), [0, count - 1], clip=clip) == (count, [first, first + count - 1])


def test_tags_that_are_not_utf_8_do_no_harm(tmp_path):
    whole = Path(write_video(tmp_path / "a.mkv", 20)).read_bytes()
    assert b"Lavf" in whole
    (tmp_path / "a.mkv").write_bytes(whole.replace(b"Lavf", b"L\xe9\xfff"))
    assert read(tmp_path / "a.mkv", [0, 19]) == (20, [0, 19])


def test_bad_videos_have_a_reason(tmp_path):
    whole = Path(write_video(tmp_path / "a.mp4", 300, options={"movflags": "faststart"})).read_bytes()
    (tmp_path / "cut.mp4").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile a.mp4\n")
    (tmp_path / "none").mkdir()
    reasons = {"gone.mp4": "no video at", "empty.mp4": "empty", "list.mp4": "not a video", "none": "holds no frames"}
    for name, reason in (reasons | {"cut.mp4": "cut short|damaged|no frames"}).items():
        with pytest.raises(BadSample, match=reason):
            read(tmp_path / name, [0, 299])
    with pytest.raises(BadSample, match="ends at 30 s"):
        read(tmp_path / "a.mp4", [0], clip=(30, 40))
    with pytest.raises(BadSample, match="give the row an `fps`"):
        read(write_folder(tmp_path / "frames", 3), [0], clip=(0, 1))


def test_one_frame_comes_from_each_equal_stretch():
    chosen = np.array([choose_frames(80, 8, np.random.default_rng(seed)) for seed in range(100)])
    assert (chosen // 10 == np.arange(8)).all()
    assert len(np.unique(chosen)) == 80
    assert choose_frames(80, 4, None) == [9, 29, 49, 69]
    assert choose_frames(2, 4, np.random.default_rng(0)) == [0, 0, 1, 1]


def visits(reader):
    """Yield each sample's text and the numbers of its frames."""
    for pack in all_packs(reader):
        numbers = iter(number_in(tile.permute(1, 2, 0)) for tile in pack.tiles)
        for ids, _ in unpack(pack):
            text = reader.chat.decode(ids).replace("<IMG_CONTEXT>" * 4, "")
            yield text, [next(numbers) for _ in range(text.count("<img>"))]


def video_source(folder, video, question="Watch <video> now", fields=(), **settings):
    return write_source(
        folder / "rows.jsonl", [row(question, "x") | {"video": video, **dict(fields)}], folder, **settings
    )


def test_each_visit_draws_8_to_32_labelled_frames_and_none_is_augmented(tmp_path):
    source = video_source(tmp_path, write_video(tmp_path / "a.mp4", 64), repeat_time=100)
    _, reader = prepare(tmp_path, source)
    seen = list(visits(reader))
    counts = [len(numbers) for _, numbers in seen]
    assert (min(counts), max(counts), sum(counts)) == (8, 32, reader.plan.totals["tiles"][0])
    for text, numbers in seen:
        labels = "\n".join(f"Frame-{number + 1}: <img></img>" for number in range(len(numbers)))
        assert f"user\nWatch {labels} now<|im_end|>" in text
        for stretch, number in enumerate(numbers):
            assert stretch * 64 // len(numbers) <= number < (stretch + 1) * 64 // len(numbers)
    plain, augmented = (prepare(tmp_path, source | {"repeat_time": 2, "data_augment": on})[1] for on in (False, True))
    assert contents(plain) == contents(augmented)


@pytest.mark.parametrize("write", [write_video, write_gif, write_folder])
def test_a_video_shorter_than_the_fewest_frames_gives_them_all(tmp_path, write):
    path = tmp_path / {write_video: "a.mp4", write_gif: "a.gif"}.get(write, "frames")
    _, reader = prepare(tmp_path, video_source(tmp_path, write(path, 3)))
    assert [numbers for _, numbers in visits(reader)] == [[0, 1, 2]]


@pytest.mark.parametrize("style", ["bytes", "pieces"])
def test_timestamps_count_from_the_clips_start_and_are_planned_exactly(tmp_path, parts, style):
    video = write_video(tmp_path / "a.mp4", 200, fps=2)
    source = video_source(tmp_path, video, fields={"clip": [20, 100]}, frame_timestamps=True, repeat_time=4)
    _, reader = prepare(tmp_path, source, model=parts | {"llm": save_llm(tmp_path / "llm", "llama", style)})
    assert sum(pack.size.tokens for pack in all_packs(reader)) == reader.plan.totals["tokens"][0]
    for text, numbers in visits(reader):
        times = re.findall(r"Frame-\d+\W\(00:(\d\d):(\d\d\.\d)\):", text)
        assert [60 * int(minutes) + float(seconds) for minutes, seconds in times] == [n / 2 - 20 for n in numbers]


def test_frames_without_times_get_plain_labels(tmp_path):
    source = video_source(tmp_path, write_folder(tmp_path / "frames", 2))
    ((text, _),) = visits(prepare(tmp_path, source, "data.frame_timestamps=true")[1])
    assert "Frame-2: <img>" in text


def test_frames_shrink_to_fit_and_still_span_the_video(tmp_path):
    source = video_source(tmp_path, write_video(tmp_path / "a.mp4", 60))
    entries, reader = prepare(tmp_path, source, "data.pack_tiles=3")
    ((_, numbers),) = visits(reader)
    assert [number // 20 for number in numbers] == [0, 1, 2]
    assert entries.counts["shrunk"] == 1


def test_a_video_is_the_same_from_any_container(tmp_path):
    content = Path(write_video(tmp_path / "a b.mp4", 40)).read_bytes()
    fields = row("Watch <video> now", "x")
    local = video_source(tmp_path, "a b.mp4")
    expected = contents(prepare(tmp_path, local)[1])
    with serving(tmp_path) as server:
        for source in (
            {"annotation": write_tar(tmp_path / "0.tar", {"0.mp4": content, "0.json": fields})},
            {"annotation": write_parquet(tmp_path / "0.parquet", [fields | {"video": {"bytes": content}}])},
            local | {"root": server.url},
        ):
            assert contents(prepare(tmp_path, source)[1]) == expected


def test_a_few_frames_of_uneven_length_are_all_given_with_their_times(tmp_path):
    gif = write_gif(tmp_path / "a.gif", 6, duration=[2000, 100, 100, 100, 100, 100])
    for path in (gif, write_video(tmp_path / "a.mp4", 6, times=[0, 20, 21, 22, 23, 24], codec="mpeg4")):
        assert read(path, list(range(6))) == (6, list(range(6)))
        assert read(path, [0, 1], clip=(2.1, 2.3)) == (2, [2, 3])
        with open_video(Video(MediaFile(path))) as clip:
            assert [clip.seconds(number) for number in (0, 1, 5)] == pytest.approx([0, 2, 2.4])


def test_half_of_an_mkv_is_not_taken_for_a_short_video(tmp_path):
    whole = Path(write_video(tmp_path / "a.mkv", 300)).read_bytes()
    (tmp_path / "a.mkv").write_bytes(whole[: len(whole) // 2])
    with pytest.raises(BadSample, match="cut short"):
        read(tmp_path / "a.mkv", [0])
