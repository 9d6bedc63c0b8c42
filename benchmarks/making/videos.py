"""`shots` and `video_captions`, on a film that is joined from real videos at known cuts."""

import gzip
from itertools import accumulate, islice
from pathlib import Path

import av

from benchmarks.making.common import OPENCV, SAMPLES, beside_library, curated_anew
from benchmarks.making.prompted import VLM, timing_generation

_RATE = 25
# Each is a video, the frame that it is taken from, and the number of frames.
_SHOTS = (
    ("cup.mp4", 0, 200),
    ("vtest.avi", 0, 250),
    ("box.mp4", 0, 50),
    ("tree.avi", 0, 60),
    ("box.mp4", 200, 250),
    ("vtest.avi", 500, 125),
    ("Megamind.avi", 5, 90),
    ("cup.mp4", 50, 100),
)


def _write_film(folder: Path) -> Path:
    paths = {name: SAMPLES / name for name, _, _ in _SHOTS}
    for name in ("cup.mp4", "box.mp4"):
        paths[name] = folder / name
        paths[name].write_bytes(gzip.decompress((OPENCV / f"opencv4/html/{name}.gz").read_bytes()))
    with av.open(folder / "film.mp4", "w") as film:
        stream = film.add_stream("libx264", _RATE, {"preset": "veryfast"}, width=1280, height=720)
        for name, first, count in _SHOTS:
            with av.open(paths[name]) as video:
                for frame in islice(video.decode(video=0), first, first + count):
                    pixels = frame.to_ndarray(width=1280, height=720, format="rgb24")
                    film.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        film.mux(stream.encode())
    return folder / "film.mp4"


def shots(folder: Path) -> None:
    from scenedetect import AdaptiveDetector, detect

    film = str(_write_film(folder))
    for copies in (1, 4, 16):
        rows = [{"video": film}] * copies
        result = beside_library(folder, rows, ["shots"], lambda: [detect(film, AdaptiveDetector()) for _ in rows])  # noqa: B023
    bounds = [0, *accumulate(count / _RATE for _, _, count in _SHOTS)]
    print(f"The cuts are at {[round(bound, 2) for bound in bounds]}.")
    print("Kept:", sorted({tuple(row["clip"]) for row in result["kept"]}))
    print("Dropped:", sorted({row["reason"] for row in result["rejected"]}))


def captions(folder: Path) -> None:
    step = {"step": "video_captions", "model": VLM, "max_new_tokens": 100, "options": {"do_image_splitting": False}}
    clips = curated_anew(folder, [{"video": str(_write_film(folder))}], ["shots"])["kept"]
    with timing_generation():
        result = curated_anew(folder, clips, [step])
    for row in result["kept"]:
        print(row["clip"], repr(row["messages"][1]["content"]))
    for row in result["rejected"]:
        print(row["reason"], row["texts"][1:])
