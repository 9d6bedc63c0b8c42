"""Finds the folder at which the relative paths in a file's rows start."""

import re
from functools import lru_cache
from pathlib import Path

from internvl_train.config import Source
from internvl_train.io.urls import is_remote, parent

_COCO_FILE = re.compile(r"(captions|instances)_(?P<split>\w+)\.json")


def root_of(source: Source, file: str) -> str:
    """Return the source's `root`, or else the file's folder. The name of a folder of images ends in a slash."""
    if source.root is not None:
        return source.root
    if file.endswith("/"):
        return file.removesuffix("/")
    return _coco_images_of(file) or parent(file)


@lru_cache(maxsize=256)
def _coco_images_of(file: str) -> str | None:
    """Return the folder of images for a file such as `annotations/captions_val2017.json`, if there is one."""
    path = Path(file)
    match = _COCO_FILE.fullmatch(path.name)
    if is_remote(file) or not match or path.parent.name != "annotations":
        return None
    data_set = path.parent.parent
    candidates = (data_set / match["split"], data_set / "images" / match["split"], data_set / "images")
    return next((str(folder) for folder in candidates if folder.is_dir()), None)
