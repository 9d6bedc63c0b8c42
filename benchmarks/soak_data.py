"""The soak's run: three short stages, each with data of its own. The first has its images on a server."""

import json
import os
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

from benchmarks.jobs import write_config
from benchmarks.made_up import chat_row, write_jsonl

STEPS_BY_STAGE = {"warmup": 12, "vit": 30, "tune": 30}
SERVED_STAGE = "warmup"
SECRET = "s0ak-s3cret"
_ROWS = 60


class _Handler(SimpleHTTPRequestHandler):
    """Serves a folder. While that has a file `outage`, every answer has the status that the file holds."""

    def log_message(self, *arguments: Any) -> None:
        pass

    def do_GET(self) -> None:
        outage = Path(self.directory, "outage")
        if not outage.exists():
            super().do_GET()
            return
        self.send_response(int(outage.read_text()))
        self.end_headers()
        self.wfile.write(b"Error: upstream timed out")


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *arguments: Any) -> None:
        """Stay quiet about clients that were killed."""


def serve(folder: Path) -> tuple[psutil.Process, int]:
    """Serve the folder from another process, as this one forks ranks. Return that process, and its port."""
    with _Server(("127.0.0.1", 0), partial(_Handler, directory=str(folder))) as server:
        process_id = os.fork()
        if process_id == 0:
            server.serve_forever()
        return psutil.Process(process_id), server.server_port


def write_run(folder: Path, port: int) -> Path:
    """Write each stage's rows, images and other images of the same sizes, and return the config."""
    rng = np.random.default_rng(0)
    stages = []
    for (name, steps), stage in zip(STEPS_BY_STAGE.items(), (1, 1.5, 2), strict=True):
        for images in ("images", "other images"):
            (folder / name / images).mkdir(parents=True)
            for number in range(_ROWS):
                pixels = rng.integers(256, size=(56, 56 * (1 + number % 2), 3), dtype=np.uint8)
                Image.fromarray(pixels).save(folder / name / images / f"{number}.png")
        rows = (chat_row(f"{name}?", f"red {number:03}", image=f"{number}.png") for number in range(_ROWS))
        root = str(folder / name / "images")
        if name == SERVED_STAGE:
            root = f"http://me:{SECRET}@127.0.0.1:{port}/{name}/images?signature={SECRET}"
        source = {"annotation": str(write_jsonl(folder / name / "rows.jsonl", rows)), "root": root}
        data = {"sources": {name: source | {"data_augment": True}}}
        stages.append({"name": name, "train": {"stage": stage, "max_steps": steps}, "data": data})
    held_out = write_jsonl(folder / "held out.jsonl", [chat_row("Held out?", "Yes.")] * 4)
    stages[-1]["data"] |= {"validation": str(held_out)}  # type: ignore[operator]
    train = {"save_steps": 4, "packs_per_step": 4, "drop_path": 0.3, "learning_rate": 1e-3}
    config = write_config(folder, 1, train=train, stages=stages)
    content = json.loads(config.read_text())
    del content["data"]["sources"]
    config.write_text(json.dumps(content))
    return config
