"""Gives each sample one checksum for all the image and video files that it names, which its row's does not cover."""

import struct
import zlib
from typing import NamedTuple

from internvl_train.data.media.checksums import read_with_checksum, video_checksums
from internvl_train.data.media.files import MediaFile, Video
from internvl_train.data.sources.sample import Sample

# This is the checksum of a sample that names no file.
NO_FILES = 0
# A document may have thousands of images, of which one pack needs only a few.
_MAX_IMAGES_HELD = 64


class CheckedMedia(NamedTuple):
    """A sample's checksum, and what was read for it."""

    checksum: int
    # These images were read whole, and have their content here. They are listed under the sample's own.
    held_images: dict[MediaFile, MediaFile]


def check_media(sample: Sample, for_decoding: bool) -> CheckedMedia:
    """Read what the checksum needs, or raise `BadSample`. `for_decoding` reads images whole, to spare a second read."""
    checksums = []
    held_images: dict[MediaFile, MediaFile] = {}
    for part in sample.media:
        if isinstance(part, Video):
            checksums += video_checksums(part)
        elif part.content is None:
            has_room = len(held_images) < _MAX_IMAGES_HELD
            image, checksum = read_with_checksum(part, whole=for_decoding and has_room)
            checksums.append(checksum)
            if has_room:
                held_images[part] = image
    if not checksums:
        return CheckedMedia(NO_FILES, held_images)
    joined = zlib.crc32(struct.pack(f"<{len(checksums)}I", *checksums))
    return CheckedMedia(max(joined, NO_FILES + 1), held_images)
