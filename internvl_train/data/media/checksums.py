"""Takes checksums of image and video files, by which a run notices that one was replaced.

Reading all of every file would make indexing as slow as an epoch. In a compressed file, another picture changes the
size or one of the ends, so a large file's checksum covers those. An image that may be uncompressed is read whole.

Runs store these checksums, so a change to what they cover is a new run format.
"""

import math
import zlib
from collections.abc import Callable
from functools import partial

from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.media.images import MAX_FILE_BYTES, content_of, reporting_unreadable
from internvl_train.data.media.video import still_frames
from internvl_train.distributed.workers import map_in_threads
from internvl_train.io.storage import read_range, size_of
from internvl_train.io.urls import is_remote

_END_BYTES = 2**15
_MAX_FRAMES = 32
# BMP, TIFF in both byte orders, and PPM start with these.
_UNCOMPRESSED_STARTS = (b"BM", b"II", b"MM", b"P")
# The first read takes this much. Most files are smaller, and a request to a server costs more than its bytes do.
_FIRST_LOCAL_READ = 2**17
_FIRST_REMOTE_READ = 2**20


def read_with_checksum(file: MediaFile, whole: bool, noun: str = "image") -> tuple[MediaFile, int]:
    """Return the file, with its content if all of that was read, and its checksum. `whole` asks for all of it."""
    with reporting_unreadable(file.name, noun):
        if whole:
            content = content_of(file)
        else:
            first_read = _FIRST_REMOTE_READ if is_remote(file.name) else _FIRST_LOCAL_READ
            content = read_range(file.name, 0, first_read)
            if len(content) == first_read:
                if size := size_of(file.name):
                    return file, _checksum(content, size, partial(read_range, file.name))
                content = content_of(file)  # Its server does not say how large it is.
    return MediaFile(file.name, content), _checksum(content, len(content), lambda start, stop: content[start:stop])


def _checksum(start: bytes, size: int, read: Callable[[int, int], bytes]) -> int:
    """Return the checksum of a file of `size` bytes, given at least its first `_END_BYTES`."""
    if size <= 2 * _END_BYTES or start.startswith(_UNCOMPRESSED_STARTS):
        return zlib.crc32(read(0, min(size, MAX_FILE_BYTES)))
    checksum = zlib.crc32(size.to_bytes(8, "little"))
    checksum = zlib.crc32(start[:_END_BYTES], checksum)
    return zlib.crc32(read(size - _END_BYTES, size), checksum)


def video_checksums(video: Video) -> list[int]:
    """Return the checksum of a video file, or the number of still frames and the checksums of some of them."""
    with reporting_unreadable(video.files[0].name, "video"):
        frames = still_frames(video)
    files = frames[:: math.ceil(len(frames) / _MAX_FRAMES)] if frames else video.files
    outside_files = [file for file in dict.fromkeys(files) if file.content is None]
    if not outside_files:
        return []

    def checksum_of(file: MediaFile) -> int:
        return read_with_checksum(file, whole=False, noun="image" if frames else "video")[1]

    waits_on_network = frames and is_remote(frames[0].name)
    checksums = map_in_threads(checksum_of, outside_files) if waits_on_network else map(checksum_of, outside_files)
    return [len(frames), *checksums]
