"""The images and videos that a row names or holds."""

import base64
import math
import re
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from internvl_train.data.sources.containers import Row
from internvl_train.data.sources.sample import File, Video
from internvl_train.errors import BadSample, RowFault
from internvl_train.io.urls import is_http, is_remote, join, natural_order, redacted

IMAGE_KEYS = ("image", "images", "file_name", "jpg", "png", "webp")
VIDEO_KEYS = ("video", "videos")
_OTHER_IMAGE_KEYS = ("image_path", "image_paths", "image_file", "img", "img_path", "image_url", "image_urls")
_OTHER_VIDEO_KEYS = ("video_path", "video_file", "video_url")
_MEDIA_WORD = re.compile("image|img|picture|photo|video|frame", re.IGNORECASE)
# How JPEG and PNG files start, in base64.
_BASE64_STARTS = ("/9j/", "iVBORw0KGgo")
FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".jp2")
_IMAGE_SUFFIXES = (*FRAME_SUFFIXES, ".gif")
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".flv", ".wmv", ".mpg", ".mpeg", ".ts", ".ogv")


def needs_download(url: str) -> BadSample:
    return BadSample(
        f"{redacted(url):.200} is a URL, which is not fetched; download it and give its path", RowFault.NOT_DOWNLOADED
    )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _looks_like_a_file(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_looks_like_a_file(value.get(key)) for key in ("bytes", "path", "url"))
    return isinstance(value, bytes) or (
        isinstance(value, str) and value.lower().endswith(_IMAGE_SUFFIXES + VIDEO_SUFFIXES)
    )


class Attachments:
    def __init__(self, row: Row, root: str) -> None:
        self._fields, self._members, self._root = row.fields, row.members, root

    def listed_images(self) -> list[File]:
        return [self.image(value) for value in self._listed(IMAGE_KEYS)]

    def listed_videos(self) -> list[Video]:
        values = self._listed(VIDEO_KEYS)
        are_frames = values and all(isinstance(one, str) and one.lower().endswith(FRAME_SUFFIXES) for one in values)
        return [self.video(value) for value in ([values] if are_frames else values)]

    def implied(self) -> list[File | Video]:
        """What a row means when it names nothing: the tar members beside it, or else keys that may be only notes."""
        images, videos = self._members_like(_IMAGE_SUFFIXES), self._members_like(VIDEO_SUFFIXES)
        if not (images or videos):
            videos = self._listed(_OTHER_VIDEO_KEYS)
            images = [] if videos else self._listed(_OTHER_IMAGE_KEYS)
        for key, value in () if images or videos else self._fields.items():
            first = value[0] if isinstance(value, list) and value else value
            if _MEDIA_WORD.search(key) and _looks_like_a_file(first):
                raise BadSample(
                    f"the model would not see what is under `{key}`; rename it to `image`, `images` or `video`"
                )
        return [*map(self.image, images), *map(self.video, videos)]

    def image(self, value: Any) -> File:
        return self._file(value, _IMAGE_SUFFIXES)

    def video(self, value: Any) -> Video:
        clip, fps = self._fields.get("clip") or None, self._fields.get("fps")
        if clip is not None and not (
            isinstance(clip, list) and len(clip) == 2 and all(map(_is_number, clip)) and clip[0] < clip[1]
        ):
            raise BadSample(f"`clip` is {clip!r:.40}, not [start, end] in seconds")
        frames = tuple(map(self.image, value)) if isinstance(value, list) else None
        source = frames or self._file(value, (*VIDEO_SUFFIXES, ".gif"))
        return Video(source, (clip[0], clip[1]) if clip else None, fps if _is_number(fps) and fps else None)

    def _listed(self, keys: tuple[str, ...]) -> list[Any]:
        value: Any = next(filter(None, map(self._fields.get, keys)), [])
        return value if isinstance(value, list) else [value]

    def _members_like(self, suffixes: tuple[str, ...]) -> list[str]:
        return sorted((name for name in self._members if name.lower().endswith(suffixes)), key=natural_order)

    def _file(self, value: Any, suffixes: tuple[str, ...]) -> File:
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path") or value.get("url") or value
        if isinstance(value, bytes):
            return File("the file in the row", value)
        if not isinstance(value, str) or not value:
            raise BadSample(f"an image or video is given as {value!r:.40}, not a path")
        if value.startswith(("data:", *_BASE64_STARTS)):
            try:
                return File("the data: URL", base64.b64decode(unquote(value.rpartition(";base64,")[2])))
            except ValueError as error:
                raise BadSample(f"a data: URL is not valid base64: {error}") from None
        value = value.replace("\\", "/")  # As written on Windows.
        if self._members and (name := self._member(value, suffixes)):
            return File(name, self._members[name])
        return File(self._location(value.removeprefix("file://")))

    def _member(self, path: str, suffixes: tuple[str, ...]) -> str | None:
        for name in self._members:
            base = name.rpartition("/")[2]
            if path in (name, base, base.partition(".")[2]):
                return name
        # Converted sets keep the path that the one file had before it was packed.
        candidates = self._members_like(suffixes)
        is_the_one = len(candidates) == 1 and candidates[0].rpartition("/")[2].count(".") == 1
        return candidates[0] if is_the_one and len(self._listed(IMAGE_KEYS + VIDEO_KEYS)) == 1 else None

    def _location(self, path: str) -> str:
        """A row cannot make us fetch anything but what is under the root that the user gave."""
        if is_remote(self._root) and not is_http(path):
            path = path.removeprefix(self._root.rstrip("/") + "/")
        if is_remote(path):
            raise needs_download(path)
        if is_remote(self._root) and ("::" in path or ".." in PurePosixPath(path).parts):
            raise BadSample(f"the path {path:.200} leads out of the source's `root`")
        return join(self._root, path)
