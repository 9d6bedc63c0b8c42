"""Writes test data with each format's own library, and serves it on loopback."""

import json
import math
import re
import tarfile
import threading
from contextlib import contextmanager
from fractions import Fraction
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BITS = 10


def write_tar(path, members, tar_format=tarfile.PAX_FORMAT):
    with tarfile.open(path, "w:gz" if str(path).endswith("gz") else "w", format=tar_format) as archive:
        for name, content in members.items():
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, BytesIO(content))
    return str(path)


def write_parquet(path, rows, **options):
    keys = dict.fromkeys(key for row in rows for key in row)
    pq.write_table(pa.table({key: [row.get(key) for row in rows] for key in keys}), path, **options)
    return str(path)


def numbered_frame(number):
    """Shows its number in binary, as stripes that survive compression and resizing."""
    stripes = np.array([number >> bit & 1 for bit in range(BITS)], np.uint8) * 255
    return np.broadcast_to(stripes.repeat(16)[None, :, None], (48, BITS * 16, 3)).copy()


def number_in(pixels):
    """Takes [height, width, 3]."""
    row = np.asarray(pixels)[len(pixels) // 2, :, 1]
    return sum(int(row[int((bit + 0.5) * len(row) / BITS)] > 127) << bit for bit in range(BITS))


def write_video(path, frames, fps=10, codec="libx264", keyframes=12, times=None, options=None, sound_seconds=0):
    """`times` gives each frame's time in frames, for a varying rate."""
    with av.open(str(path), "w", options=options or {}) as container:
        stream = container.add_stream(codec, fps, width=BITS * 16, height=48, pix_fmt="yuv420p")
        stream.codec_context.gop_size = keyframes
        stream.codec_context.bit_rate = 400_000
        if codec == "libx264":
            stream.codec_context.options = {"sc_threshold": "0"}
        sound = container.add_stream("pcm_s16le", 8000, layout="mono") if sound_seconds else None
        for number in range(frames):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number), "rgb24")
            frame.pts, frame.time_base = times[number] if times else number, 1 / Fraction(fps)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        for second in range(sound_seconds):
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), "s16", "mono")
            silence.sample_rate, silence.pts = 8000, second * 8000
            container.mux(sound.encode(silence))
    return str(path)


class _Handler(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, path = self.server, Path(self.translate_path(self.path))
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        requests_left = server.missing_after.get(self.path, math.inf)
        server.missing_after[self.path] = requests_left - 1
        if server.demands and server.demands != (self.headers["Authorization"], self.path.partition("?")[2]):
            self.send_error(403)
        elif requests_left <= 0:
            self.send_error(404)
        elif server.failures:
            server.failures -= 1
            self.send_error(503)
        elif wanted and server.has_ranges and path.is_file() and int(wanted[1]) >= path.stat().st_size:
            self.send_error(416)
        elif wanted and server.has_ranges and path.is_file():
            content = path.read_bytes()[int(wanted[1]) : int(wanted[2]) + 1]
            server.sent.append(len(content))
            self.send_response(206)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)
        else:
            server.sent.append(path.stat().st_size if path.is_file() else 0)
            super().do_GET()


@contextmanager
def serving(folder, has_ranges=True):
    """The server has its `url`, the sizes that it has `sent`, and a number of `failures` still to answer with."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=folder)) as server:
        server.url, server.has_ranges = f"http://127.0.0.1:{server.server_port}", has_ranges
        server.sent, server.failures = [], 0
        # These are the `Authorization` header and the query that each request must have.
        server.demands = None
        # By path, so many more requests work, and the rest get a 404.
        server.missing_after = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
