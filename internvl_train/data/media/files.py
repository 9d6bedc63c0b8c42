"""Says where an image or a video is, without opening it, and which suffixes such files have."""

from collections.abc import Iterable
from dataclasses import dataclass, field

FRAME_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".ppm", ".jp2")
IMAGE_SUFFIXES = (*FRAME_SUFFIXES, ".gif")
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".flv", ".wmv", ".mpg", ".mpeg", ".ts", ".ogv")
# A GIF is an image, unless the row calls it a video.
VIDEO_OR_GIF_SUFFIXES = (*VIDEO_SUFFIXES, ".gif")
# A name with one of these is surely an image's or a video's. `.ts` is more often TypeScript. The last ones cannot be
# read, but must be reported and not passed over.
MEDIA_SUFFIXES = (*IMAGE_SUFFIXES, *(suffix for suffix in VIDEO_SUFFIXES if suffix != ".ts"), ".jfif", ".heic", ".dcm")


@dataclass(frozen=True)
class MediaFile:
    """A file holds an image or a video. As a part of a turn, it is always an image."""

    # This is a path or a URL. If the file has `content`, it is only a name.
    name: str
    # These are the file's bytes, if they are stored in the row.
    content: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Video:
    """A video says where its frames are. Which of them the model sees is chosen when it is loaded."""

    # This is a video file, a GIF or a folder of frames, or else a tuple of the frames themselves.
    source: MediaFile | tuple[MediaFile, ...]
    # Only the part between these two times, in seconds, is used.
    clip: tuple[float, float] | None = None
    # The frame rate gives still frames their times. A video file has its own.
    fps: float | None = None

    @property
    def files(self) -> tuple[MediaFile, ...]:
        return self.source if isinstance(self.source, tuple) else (self.source,)


def files_of(media: Iterable[MediaFile | Video]) -> list[MediaFile]:
    """Return the images and the files of the videos, in order."""
    return [file for part in media for file in (part.files if isinstance(part, Video) else (part,))]
