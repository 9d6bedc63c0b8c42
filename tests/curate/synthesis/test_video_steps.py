"""`shots` on a real video file, and `video_captions` against a scripted server."""

import av
import numpy as np
import pytest

from internvl_train.curate.synthesis.video_captions import times_in
from internvl_train.data.media.video import open_video
from tests.builders import row
from tests.chat_server import serving
from tests.curate.curating import curated, exchanges, kept, photo, reasons, trained_on

RATE = 10
# The third shot is too short.
SHOT_FRAMES = (31, 100, 12, 40)


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """Each shot pans over a picture of its own. Its number is the grey of its top left corner."""
    path = tmp_path_factory.mktemp("videos") / "film.mp4"
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", RATE, width=96, height=64)
        for shot, frames in enumerate(SHOT_FRAMES):
            for number in range(frames):
                pixels = np.array(photo(shot, (400, 64)).crop((number, 0, number + 96, 64)))
                pixels[:16, :16] = 60 * shot
                container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())
    return path


def shot_of_each_frame(video):
    with open_video(video) as clip:
        return [round(int(pixels[4, 4, 0]) / 60) for pixels in clip.read(list(range(clip.count)))]


def test_a_bare_folder_becomes_captioned_shots_with_just_their_own_frames(tmp_path, film):
    with serving(lambda content: "0-1.5 s: It pans.\n1.5-3 s: It goes on.") as server:
        output = curated(
            tmp_path, str(film.parent), ["shots", {"step": "video_captions", **server.settings}, "defaults"]
        )
    samples = trained_on(output)
    assert [shot_of_each_frame(sample.videos[0]) for sample in samples] == [[0] * 31, [1] * 100, [3] * 40]
    assert reasons(output) == ["the shot at 13.1 s lasts 1.2 s, and not 3 to 600 s"]
    assert [event["step"] for event in samples[0].notes["curation"]][:2] == ["shots", "video_captions"]
    contents = [request["messages"][0]["content"] for request in server.requests]
    longest = max(contents, key=len)
    assert [part["text"] for part in longest[:-1:2]] == [f"At {seconds}.0 s:" for seconds in (1, 3, 5, 7, 9)]
    assert "a video of 10.0 s" in longest[-1]["text"]
    assert sorted(len(content) // 2 for content in contents) == [4, 4, 5]


def test_a_row_with_text_stays_and_a_clip_is_cut_within_itself(tmp_path, film):
    rows = [
        row("<video>\nHow many shots?", "Two.") | {"video": str(film), "clip": [10, 14.3]},
        row("<video>\nHow many shots?", "One.") | {"video": str(film), "clip": [4, 9]},
    ]
    output = curated(tmp_path, rows, [{"step": "shots", "min_seconds": 1, "max_seconds": 3}])
    assert [(row["clip"], "conversations" in row) for row in kept(output)] == [
        ([10, 14.3], True),
        ([13.099, 14.299], False),
        ([4, 9], True),
    ]
    # The shots that have no text yet can be curated again.
    with serving(lambda content: "Sure! Here's a description:\n\nIt pans.\n\nLet me know if you need more!") as server:
        again = curated(tmp_path / "again", str(output / "meta.json"), [{"step": "video_captions", **server.settings}])
    assert [answer for _, answer in exchanges(again)] == ["It pans."] * 3
    assert len(trained_on(again)) == 5


@pytest.mark.parametrize(
    ("caption", "reason"),
    [
        ("0-3 s: It pans.\n3-9 s: It stops.", "9 s is after the end, at 5.0 s"),
        ("3-5 s: It pans.\n0-3 s: It stops.", "0 s comes after 3 s"),
        ("From 4 to 2 seconds it pans.", "ends before it starts"),
        ("0.6 s:\n1.8 s:", "hardly any words"),
        ("I cannot view videos.", "a refusal"),
    ],
)
def test_a_caption_whose_times_do_not_fit_goes_and_the_row_stays(tmp_path, film, caption, reason):
    rows = [row("<video>\nWhat?", "A pan.") | {"video": str(film), "clip": [4, 9]}]
    with serving(lambda content: caption) as server:
        output = curated(tmp_path, rows, [{"step": "video_captions", **server.settings}])
    assert reason in reasons(output)[0]
    assert len(kept(output)) == 1


@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("From 0.0s - 2.5s, a. At 4 sec, b.", [(0, 2.5), (4, 4)]),
        ("1. 0-4 s: A 1950s car and a timer at 30 seconds.\n1:10-1:30: b", [(0, 4), (70, 90)]),
        ("**00:03–01:05**: a\n[70-80]: b", [(3, 65), (70, 80)]),
        ("第2到5秒，猫跳了。", [(2, 5)]),
        ("A man in his 30s from the 1990s sees 2-3 signs and a clock at 10:30.", []),
    ],
)
def test_times_are_read_as_models_write_them(caption, expected):
    assert times_in(caption) == expected
