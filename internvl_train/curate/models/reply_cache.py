"""Stores generated replies by request, so that each is paid for once."""

import hashlib
import json
import zlib
from dataclasses import dataclass
from pathlib import Path

from internvl_train.curate.models.request import Reply, Request
from internvl_train.io.atomic import atomic_file
from internvl_train.io.cache import mark_as_used


@dataclass(frozen=True)
class ReplyCache:
    """The replies of one model under one set of settings. Any change to a key or a path makes users pay again."""

    cache_dir: Path
    # The JSON of all that decides a reply, apart from its request.
    settings: str

    def load(self, request: Request) -> Reply | None:
        """Return the stored reply, unless there is none or it is damaged."""
        path = self._path(request)
        try:
            # Earlier releases stored no checksum.
            text, is_cut_off, *checksum = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError, TypeError):
            return None
        reply = Reply(text, is_cut_off)
        if checksum not in ([], [_checksum_of(reply)]):
            return None
        mark_as_used(path)
        return reply

    def store(self, request: Request, reply: Reply) -> None:
        with atomic_file(self._path(request)) as file:
            file.write(json.dumps([reply.text, reply.is_cut_off, _checksum_of(reply)]).encode())

    def _path(self, request: Request) -> Path:
        key = json.dumps([self.settings, request.prompt, request.seed, *request.labels]).encode()
        key += b"".join(request.jpegs())
        digest = hashlib.sha256(key).hexdigest()
        # The first three digits spread the files over 4,096 folders.
        return self.cache_dir / "replies" / digest[:3] / f"{digest[3:32]}.json"


def _checksum_of(reply: Reply) -> int:
    return zlib.crc32(json.dumps([reply.text, reply.is_cut_off]).encode())
