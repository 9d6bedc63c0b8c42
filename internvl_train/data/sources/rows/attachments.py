"""Finds the images and videos that a row names or holds. No file is opened."""

import base64
import math
import re
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from internvl_train.config import Source
from internvl_train.data.media.files import (
    FRAME_SUFFIXES,
    IMAGE_SUFFIXES,
    VIDEO_OR_GIF_SUFFIXES,
    VIDEO_SUFFIXES,
    MediaFile,
    Video,
)
from internvl_train.data.sources.containers import Row
from internvl_train.errors import BadSample, RowFault
from internvl_train.io.urls import is_http, is_remote, join, natural_order, parent, redacted

IMAGE_KEYS = ("image", "images", "file_name", "jpg", "png", "webp")
VIDEO_KEYS = ("video", "videos")
# These may be only notes, so they count only in a row that has no other image or video.
_FALLBACK_IMAGE_KEYS = ("image_path", "image_paths", "image_file", "img", "img_path", "image_url", "image_urls")
_FALLBACK_VIDEO_KEYS = ("video_path", "video_file", "video_url")
_MEDIA_WORD = re.compile("image|img|picture|photo|video|frame", re.IGNORECASE)

# A text that holds a file starts as a data: URL does, or as a JPEG or a PNG file does in base64.
_BASE64_STARTS = ("data:", "/9j/", "iVBORw0KGgo")


def root_of(source: Source, file: str) -> str:
    """Return where the relative paths in the rows of this file start."""
    return parent(file) if source.root is None else source.root


def not_downloaded_error(url: str) -> BadSample:
    return BadSample(
        f"{redacted(url):.200} is a URL, which is not fetched; download it and give its path", RowFault.NOT_DOWNLOADED
    )


class Attachments:
    """Turns a row's paths, bytes, base64 and tar members into the images and videos of a sample."""

    def __init__(self, row: Row, root: str, image_keys: tuple[str, ...] = ()) -> None:
        """`image_keys` are those of the row's own format. They come before the ones that all formats share."""
        self._image_keys = image_keys + IMAGE_KEYS
        self._fields = row.fields
        self._members = row.members
        self._root = root

    def listed(self) -> list[MediaFile | Video]:
        """Return the images under the image keys, followed by the videos under `VIDEO_KEYS`."""
        media: list[MediaFile | Video] = [self.image(value) for value in self._values_under(self._image_keys)]
        videos = self._values_under(VIDEO_KEYS)
        if videos and all(_has_suffix(value, FRAME_SUFFIXES) for value in videos):
            videos = [videos]  # They are the frames of one video.
        media.extend(map(self.video, videos))
        return media

    def implied(self) -> list[MediaFile | Video]:
        """Return what a row means if it lists nothing: the tar members beside it, or else its fallback keys."""
        images = self._members_ending_in(IMAGE_SUFFIXES)
        videos = self._members_ending_in(VIDEO_SUFFIXES)
        if not images and not videos:
            videos = self._values_under(_FALLBACK_VIDEO_KEYS)
        if not images and not videos:
            images = self._values_under(_FALLBACK_IMAGE_KEYS)
        if not images and not videos:
            self._refuse_media_under_unknown_keys()
        return [*map(self.image, images), *map(self.video, videos)]

    def image(self, value: Any) -> MediaFile:
        """Read an image that is given as a path, base64, bytes, or an object with `bytes`, `path` or `url`."""
        return self._file(value, IMAGE_SUFFIXES)

    def video(self, value: Any) -> Video:
        """Read a video that is given as an image is, or as a list of frames. It gets the row's `clip` and `fps`."""
        clip = _read_clip(self._fields.get("clip"))
        fps = self._fields.get("fps")
        if not fps or not _is_non_negative_number(fps):
            fps = None
        if isinstance(value, list) and value:
            return Video(tuple(map(self.image, value)), clip, fps)
        return Video(self._file(value, VIDEO_OR_GIF_SUFFIXES), clip, fps)

    def _values_under(self, keys: tuple[str, ...]) -> list[Any]:
        """Return, as a list, the value of the first of these keys that has one."""
        for key in keys:
            if value := self._fields.get(key):
                return value if isinstance(value, list) else [value]
        return []

    def _members_ending_in(self, suffixes: tuple[str, ...]) -> list[str]:
        return sorted((name for name in self._members if _has_suffix(name, suffixes)), key=natural_order)

    def _refuse_media_under_unknown_keys(self) -> None:
        """Keep a row whose image is under a key of its own from being trained on as plain text."""
        for key, value in self._fields.items():
            first = value[0] if isinstance(value, list) and value else value
            if _MEDIA_WORD.search(key) and _looks_like_a_file(first):
                raise BadSample(
                    f"the model would not see what is under `{key}`; rename it to `image`, `images` or `video`"
                )

    def _file(self, value: Any, suffixes: tuple[str, ...]) -> MediaFile:
        """Return the file that a value holds or names. `suffixes` says which tar members it could mean."""
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path") or value.get("url") or value
        if isinstance(value, bytes):
            return MediaFile("the file in the row", value)
        if not isinstance(value, str) or not value:
            raise BadSample(f"an image or video is given as {value!r:.40}, not a path")
        if value.startswith(_BASE64_STARTS):
            return MediaFile("the data: URL", _decode_base64(value))
        path = value.replace("\\", "/")  # The row may have been written on Windows.
        member_name = self._find_member(path, suffixes) if self._members else None
        if member_name:
            return MediaFile(member_name, self._members[member_name])
        return MediaFile(self._resolve(path.removeprefix("file://")))

    def _find_member(self, path: str, suffixes: tuple[str, ...]) -> str | None:
        """Return the tar member that a path means. `set/KEY.0.jpg` may also be called `KEY.0.jpg` or `0.jpg`."""
        for name in self._members:
            base_name = name.rpartition("/")[2]
            extension = base_name.partition(".")[2]
            if path in (name, base_name, extension):
                return name
        # Converted sets keep the path that a row's only file had before it was packed as `KEY.jpg`.
        candidates = self._members_ending_in(suffixes)
        if len(candidates) != 1 or len(self._values_under(self._image_keys + VIDEO_KEYS)) != 1:
            return None
        base_name = candidates[0].rpartition("/")[2]
        return candidates[0] if base_name.count(".") == 1 else None

    def _resolve(self, path: str) -> str:
        """Join the path to the root. A row cannot make us fetch anything but what is under the root the user gave."""
        if is_remote(self._root) and not is_http(path):
            path = path.removeprefix(self._root.rstrip("/") + "/")
        if is_remote(path):
            raise not_downloaded_error(path)
        # fsspec chains URLs with `::`.
        if is_remote(self._root) and ("::" in path or ".." in PurePosixPath(path).parts):
            raise BadSample(f"the path {path:.200} leads out of the source's `root`")
        return join(self._root, path)


def _decode_base64(text: str) -> bytes:
    """Decode a data: URL, or bare base64."""
    encoded = text.rpartition(";base64,")[2]
    try:
        return base64.b64decode(unquote(encoded))
    except ValueError as error:
        raise BadSample(f"a data: URL is not valid base64: {error}") from None


def _read_clip(value: Any) -> tuple[float, float] | None:
    if not value:
        return None
    if isinstance(value, list) and len(value) == 2 and all(map(_is_non_negative_number, value)):
        start, end = value
        if start < end:
            return start, end
    raise BadSample(f"`clip` is {value!r:.40}, not [start, end] in seconds")


def _is_non_negative_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _has_suffix(value: Any, suffixes: tuple[str, ...]) -> bool:
    return isinstance(value, str) and value.lower().endswith(suffixes)


def _looks_like_a_file(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_looks_like_a_file(value.get(key)) for key in ("bytes", "path", "url"))
    return isinstance(value, bytes) or _has_suffix(value, IMAGE_SUFFIXES + VIDEO_SUFFIXES)
