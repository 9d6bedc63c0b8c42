"""Finds the images and videos that a row names or holds. No file is opened."""

import base64
import math
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import unquote

from internvl_train.data.media.files import (
    FRAME_SUFFIXES,
    IMAGE_SUFFIXES,
    MEDIA_SUFFIXES,
    VIDEO_OR_GIF_SUFFIXES,
    VIDEO_SUFFIXES,
    MediaFile,
    Video,
    files_of,
)
from internvl_train.data.sources.containers.record import member_extension
from internvl_train.data.sources.rows.fields import Fields, RowFields
from internvl_train.data.sources.rows.values import as_list, as_number, structured
from internvl_train.errors import BadSample, RowFault
from internvl_train.io.location import Location
from internvl_train.io.urls import is_http, is_remote, join, natural_order
from internvl_train.safe_text import quoted

IMAGE_KEYS = ("image", "images", "file_name", "file_names", "jpg", "png", "webp")
VIDEO_KEYS = ("video", "videos")
# An object that stands for a file has it under the first of these that has a value.
LOCATION_KEYS = ("bytes", "path", "url")
# These may be only notes, so they count only where there is no other image or video.
_FALLBACK_IMAGE_KEYS = ("image_path", "image_paths", "image_file", "img", "img_path", "image_url", "image_urls")
_FALLBACK_VIDEO_KEYS = ("video_path", "video_file", "video_url")
# These count last, and only if their value looks like an image or a video.
_POSSIBLE_FILE_KEYS = ("filename", "file", "file_path", "filepath", "path", "image_name", "picture", "photo", "jpeg")
_FILE_KEYS = frozenset((*IMAGE_KEYS, *VIDEO_KEYS, *_FALLBACK_IMAGE_KEYS, *_FALLBACK_VIDEO_KEYS, *_POSSIBLE_FILE_KEYS))

# A text that holds a file starts as a data: URL does, or as a JPEG or a PNG file does in base64.
BASE64_STARTS = ("data:", "/9j/", "iVBORw0KGgo")
_BASE64_MEDIA_STARTS = ("data:image/", "data:video/", *BASE64_STARTS[1:])
_MEDIA_FILE_START = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8|II\*\0|MM\0\*|RIFF....(WEBP|AVI )|....ftyp|\x1aE\xdf", re.DOTALL
)
_MAX_PATH_LENGTH = 1024
_BETWEEN_PATHS = re.compile(r"[;,|\n]")


def not_downloaded_error(url: str) -> BadSample:
    return BadSample(
        f"{Location(url):.200} is a URL, which is not fetched; download it and give its path", RowFault.NOT_DOWNLOADED
    )


def looks_like_media(value: Any) -> bool:
    """Return whether the value is the name or the content of an image or a video, to judge by its ends."""
    if isinstance(value, str):
        if value.startswith(_BASE64_MEDIA_STARTS):
            return True
        return len(value) <= _MAX_PATH_LENGTH and _has_suffix(value.partition("?")[0], MEDIA_SUFFIXES)
    if isinstance(value, dict):
        return looks_like_media(location_in(value))
    return isinstance(value, bytes) and bool(_MEDIA_FILE_START.match(value))


def location_in(value: dict[str, Any]) -> Any:
    return next(filter(None, map(value.get, LOCATION_KEYS)), None)


class Attachments:
    """Turns a row's paths, bytes, base64 and tar members into the images and videos of a sample."""

    def __init__(self, row: RowFields, members: Mapping[str, bytes], root: str) -> None:
        self._row = row
        self._members = members
        self._root = root

    def listed(self, fields: Fields) -> list[MediaFile | Video]:
        """Return the images under `IMAGE_KEYS`, followed by the videos under `VIDEO_KEYS`, of the row or of a turn."""
        if _FILE_KEYS.isdisjoint(fields.unread):
            return []
        videos = _take_list(fields, VIDEO_KEYS)
        if videos and all(_has_suffix(value, FRAME_SUFFIXES) for value in videos):
            videos = [videos]  # They are the frames of one video.
        # Beside a `video`, a `file_name` is only that video's name.
        images = _take_list(fields, ("image", "images") if videos else IMAGE_KEYS)
        media = [self._image_or_video(value, fields) for value in images]
        for value in videos:
            media.append(self.video(value, fields))
        return media

    def implied(self, fields: Fields) -> list[MediaFile | Video]:
        """Return what a row or a turn means if it lists nothing: a tar's members, or else its fallback keys."""
        if fields is self._row and self._members:
            images = self._members_ending_in(IMAGE_SUFFIXES)
            videos = self._members_ending_in(VIDEO_SUFFIXES)
            if images or videos:
                return [*map(self.image, images), *(self.video(name, fields) for name in videos)]
        if _FILE_KEYS.isdisjoint(fields.unread):
            return []
        if videos := _take_list(fields, _FALLBACK_VIDEO_KEYS):
            return [self.video(value, fields) for value in videos]
        files = _take_list(fields, _FALLBACK_IMAGE_KEYS)
        if not files:
            names = tuple(name for name in _POSSIBLE_FILE_KEYS if looks_like_media(fields.values.get(name)))
            files = _take_list(fields, names)
        return [self._image_or_video(value, fields) for value in files]

    def image(self, value: Any) -> MediaFile:
        """Read an image that is given as a path, base64, bytes, or an object with `bytes`, `path` or `url`."""
        return self._file(value, IMAGE_SUFFIXES)

    def video(self, value: Any, holder: Fields) -> Video:
        """Read a video that is given as an image is, or as a list of frames.

        Its time range and its `fps` are those of the nearest object that has them: its own, its holder or the row.
        """
        holders = [holder, self._row]
        if isinstance(value, dict):
            own_fields = self._row.nested(value, "a video")
            holders.insert(0, own_fields)
            value = own_fields.take(*LOCATION_KEYS)
            own_fields.take("path")  # Beside bytes, it is only their old name.
        clip = next(filter(None, map(_take_clip, holders)), None)
        fps = next(filter(None, (as_number(fields.take("fps")) for fields in holders)), None)
        if fps and fps < 0:
            fps = None
        if isinstance(value, list) and value:
            return Video(tuple(map(self.image, value)), clip, fps)
        return Video(self._file(value, VIDEO_OR_GIF_SUFFIXES), clip, fps)

    def tally_unused_members(self, media: list[MediaFile | Video]) -> None:
        """Add to the row's unknown fields each of its files in a tar that is neither its text nor in `media`."""
        if not self._members:
            return
        used_names = {file.name for file in files_of(media)}
        for name in self._members:
            extension = member_extension(name)
            if name not in used_names and extension not in ("json", "txt"):
                self._row.tally.add_unknown(f"the `.{extension}` file")

    def _image_or_video(self, value: Any, holder: Fields) -> MediaFile | Video:
        return self.video(value, holder) if _has_suffix(value, VIDEO_SUFFIXES) else self.image(value)

    def _members_ending_in(self, suffixes: tuple[str, ...]) -> list[str]:
        return sorted((name for name in self._members if _has_suffix(name, suffixes)), key=natural_order)

    def _file(self, value: Any, suffixes: tuple[str, ...]) -> MediaFile:
        """Return the file that a value holds or names. `suffixes` says which tar members it could mean."""
        if isinstance(value, dict):
            value = location_in(value) or value
        if isinstance(value, bytes):
            return MediaFile("the file in the row", value)
        if not isinstance(value, str) or not value.strip():
            raise BadSample(f"an image or video is given as {quoted(value, 40)}, not a path")
        if value.startswith(BASE64_STARTS):
            return MediaFile("the data: URL", _decode_base64(value))
        path = value.strip().replace("\\", "/")  # The row may have been typed, or written on Windows.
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
        listing_name = self._row.first_name(IMAGE_KEYS + VIDEO_KEYS)
        if len(candidates) != 1 or not listing_name or len(_files_in(self._row.values[listing_name])) != 1:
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


def _take_list(fields: Fields, names: tuple[str, ...]) -> list[Any]:
    """Return, as a list, the value of the first of these fields that has one and is still unread."""
    for name in names:
        if name in fields.unread and (value := fields.take(name)):
            return _files_in(value)
    return []


def _files_in(value: Any) -> list[Any]:
    """Return the files in a value. A table's cell may spell a list, or have several paths with `;` between them."""
    value = structured(value)
    if isinstance(value, str) and not value.startswith(BASE64_STARTS) and _BETWEEN_PATHS.search(value):
        paths = _BETWEEN_PATHS.split(value)
        if all(_has_suffix(path, MEDIA_SUFFIXES) for path in paths):
            return paths
    return as_list(value)


def _decode_base64(text: str) -> bytes:
    """Decode a data: URL, or bare base64."""
    encoded = text.rpartition(";base64,")[2]
    try:
        return base64.b64decode(unquote(encoded))
    except ValueError as error:
        raise BadSample(f"a data: URL is not valid base64: {error}") from None


def _take_clip(fields: Fields) -> tuple[float, float] | None:
    """Return the range that `clip` gives, or else `video_start` and `video_end`, of which one is enough."""
    if times := structured(fields.take("clip")):
        description = "`clip`"
        start, end = map(as_number, times) if isinstance(times, list) and len(times) == 2 else (None, None)
    elif fields.first_name(("video_start", "video_end")):
        description = "`video_start` with `video_end`"
        times = [fields.take("video_start"), fields.take("video_end")]
        start = as_number(times[0] or 0)
        end = math.inf if times[1] is None else as_number(times[1])
    else:
        return None
    if start is None or end is None or not 0 <= start < end:
        raise BadSample(f"{description} is {quoted(times, 40)}, not [start, end] in seconds")
    return start, end


def _has_suffix(value: Any, suffixes: tuple[str, ...]) -> bool:
    return isinstance(value, str) and value.rstrip().lower().endswith(suffixes)
