"""Frames by motion: their number, their places, and that training and answering choose alike."""

from dataclasses import replace
from unittest.mock import patch

import av
import numpy as np
import pytest
from PIL import Image

from internvl_train import api
from internvl_train.data.loader import rendering
from internvl_train.data.media import motion
from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.media.frames import frame_label
from internvl_train.data.media.motion import MotionMeter, frames_by_motion
from internvl_train.data.media.video import open_video
from internvl_train.errors import UserError
from tests.builders import read_metrics, row, run, write_config, write_source
from tests.launching import command

RATE = 8


def texture(seed):
    noise = np.random.default_rng(seed).integers(256, size=(16, 16, 3), dtype=np.uint8)
    return np.asarray(Image.fromarray(noise).resize((64, 64), Image.Resampling.BICUBIC))


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """It is still for 8 s, changes with every frame for 4 s, and is still for 8 s more."""
    path = tmp_path_factory.mktemp("motion") / "film.mp4"
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", RATE, width=64, height=64)
        for number in range(20 * RATE):
            container.mux(
                stream.encode(av.VideoFrame.from_ndarray(texture(min(12 * RATE, max(8 * RATE, number))), "rgb24"))
            )
        container.mux(stream.encode())
    return path


def test_ssim_is_the_papers_formula():
    first, second = (
        texture(0)[..., 0].astype(np.float32),
        (0.7 * texture(0) + 0.2 * texture(1))[..., 0].astype(np.float32),
    )
    by_window = []
    for top in range(0, 64, 8):
        for left in range(0, 64, 8):
            x, y = (picture[top : top + 8, left : left + 8].ravel() for picture in (first, second))
            covariance = np.cov(x, y, bias=True)[0, 1]
            numerator = (2 * x.mean() * y.mean() + 6.5025) * (2 * covariance + 58.5225)
            by_window.append(numerator / (x.mean() ** 2 + y.mean() ** 2 + 6.5025) / (x.var() + y.var() + 58.5225))
    assert motion.ssim(first, second) == pytest.approx(np.mean(by_window), rel=1e-5)


@pytest.mark.parametrize(("similarity", "frames"), [(0.99, 10), (0.875, 25), (0.5, 40)])
def test_the_rate_follows_the_similarity(film, similarity, frames):
    motion._measured.cache_clear()
    with patch.object(motion, "ssim", return_value=similarity):
        assert MotionMeter().frame_count([Video(MediaFile(str(film)))], fewest=1) == frames
    motion._measured.cache_clear()


def test_still_stretches_get_half_a_frame_a_second_and_moving_ones_two(film):
    video = Video(MediaFile(str(film)))
    count = MotionMeter().frame_count([video], fewest=1)
    assert count == pytest.approx(0.5 * 16 + 2 * 4, abs=1)
    assert MotionMeter().frame_count([Video(video.source, clip=(0, 6))], fewest=1) == 3
    with open_video(video) as clip:
        for random in (None, *map(np.random.default_rng, range(5))):
            seconds = np.array(frames_by_motion(clip, MotionMeter().rates(video), count, random)) / RATE
            assert np.histogram(seconds, [0, 8, 12, 20])[0] == pytest.approx([4, 8, 4], abs=1)
        assert frames_by_motion(clip, MotionMeter().rates(video), clip.count, None) == list(range(clip.count))


@pytest.fixture
def chosen(monkeypatch):
    """Collect the times in the labels of all frames that are rendered."""
    times = []
    load_videos = rendering._load_videos

    def label(number, seconds):
        times.append(seconds)
        return frame_label(number, seconds)

    def load_and_watch(sample, settings, markup, *others):
        return load_videos(sample, settings, replace(markup, frame_label=label), *others)

    monkeypatch.setattr(rendering, "_load_videos", load_and_watch)
    return times


def test_training_measures_once_and_the_model_answers_from_the_same_frames(tmp_path, film, chosen):
    asked = row("<video>\nWhat?", "A flicker.") | {"video": str(film)}
    sources = {
        "texts": write_source(tmp_path / "texts.jsonl", [row("Why?", "So.")], max_frames=2),
        "s": write_source(tmp_path / "rows.jsonl", [asked, asked | {"clip": [0, 4]}]),
    }
    data = {"frame_sampling": "motion", "min_frames": 3, "max_frames": 12}
    config = write_config(tmp_path, sources, data=data, train={"epochs": 2, "packs_per_step": 1, "llm_lora_rank": 2})
    assert api.plan(config).tiles == 2 * (12 + 3)
    with patch.object(motion, "_measured", side_effect=AssertionError):
        assert api.plan(config, ["data.min_frames=1", "data.max_frames=64"]).tiles == pytest.approx(2 * (16 + 2), abs=2)
        folder = run(config)
    assert sum(line["tiles"] for line in read_metrics(folder)) == 30
    assert None not in chosen
    with pytest.raises(UserError, match="frame_sampling"):
        run(config, "data.frame_sampling=uniform", "data.frame_timestamps=true")

    further = write_config(tmp_path / "further", model={"path": str(folder / "model")})
    assert any("frame_sampling=motion" in remark for remark in api.plan(further).stages[0].remarks)

    one_row = write_source(tmp_path / "one.jsonl", [asked])
    for model in (folder / "model", folder / "adapter"):
        chosen.clear()
        api.predict(model, {"s": one_row}, max_new_tokens=1)
        assert np.histogram(chosen, [0, 8, 12, 20])[0] == pytest.approx([3, 6, 3], abs=1)
    by_motion = chosen.copy()
    chosen.clear()
    command("chat", folder / "model", "--video", film, "--max-new-tokens", 1, typed="What?\n")
    assert chosen == by_motion
    chosen.clear()
    api.predict(folder / "model", {"s": one_row | {"frame_sampling": "uniform", "max_frames": 5}}, max_new_tokens=1)
    assert chosen == [None] * 5
