"""Stores generated replies by request, so that each is paid for once."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from internvl_train.curate.models.request import Reply, Request
from internvl_train.io.atomic import atomic_file


@dataclass(frozen=True)
class ReplyCache:
    """The replies of one model under one set of settings. Any change to a key or a path makes users pay again."""

    cache_dir: Path
    # The JSON of all that decides a reply, apart from its request.
    settings: str

    def load(self, request: Request) -> Reply | None:
        path = self._path(request)
        if not path.exists():
            return None
        text, is_cut_off = json.loads(path.read_bytes())
        return Reply(text, is_cut_off)

    def store(self, request: Request, reply: Reply) -> None:
        with atomic_file(self._path(request)) as file:
            file.write(json.dumps([reply.text, reply.is_cut_off]).encode())

    def _path(self, request: Request) -> Path:
        key = json.dumps([self.settings, request.prompt, request.seed]).encode() + (request.jpeg or b"")
        digest = hashlib.sha256(key).hexdigest()
        # The first three digits spread the files over 4,096 folders.
        return self.cache_dir / "replies" / digest[:3] / f"{digest[3:32]}.json"
