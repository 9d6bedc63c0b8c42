"""Reads a COCO file: each caption becomes a row, and so does each image with all its boxes."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from internvl_train.data.sources.containers.converted import ConvertedRow
from internvl_train.data.sources.containers.record import MAX_JSON_BYTES, MIB
from internvl_train.errors import DamagedFile
from internvl_train.io.storage import open_file
from internvl_train.safe_text import quoted
from internvl_train.wording import counted

# The file is one JSON object, which is loaded whole.
MAX_FILE_BYTES = 4096 * MIB
_COCO_KEY = re.compile(rb'"(info|licenses|images|annotations|categories)"\s*:')
_READ_KEYS = ("id", "image_id", "caption", "category_id", "bbox", "area", "iscrowd")
_SHAPES = ("segmentation", "keypoints")


def load_if_coco(url: str, head: bytes, size: int) -> dict[str, Any] | None:
    """Return the content of a COCO file, or None if this is some other JSON or JSONL. `head` is its start."""
    if not _COCO_KEY.search(head):
        return None
    with open_file(url) as file:
        first_line = file.readline(MAX_JSON_BYTES)
        if file.read(MIB).strip():
            with suppress(ValueError, RecursionError):
                json.loads(first_line)
                return None
        if size > MAX_FILE_BYTES:
            return None
        file.seek(0)
        try:
            content = json.load(file, object_hook=_without_shapes)
        except (ValueError, RecursionError):
            return None
    is_coco = isinstance(content, dict) and all(isinstance(content.get(key), list) for key in ("images", "annotations"))
    return content if is_coco else None


def _without_shapes(item: dict[str, Any]) -> dict[str, Any]:
    """Keep of each outline only that it is there. Outlines are most of a file, and would take GiBs of memory."""
    for key in _SHAPES:
        if key in item:
            item[key] = bool(item[key])
    return item


def convert(content: dict[str, Any], notes: list[str]) -> Iterator[ConvertedRow]:
    try:
        yield from _rows_of(content, notes)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DamagedFile(
            f"it is not laid out as COCO is ({type(error).__name__}: {error}). Each of `images` needs an `id` and a "
            "`file_name`, and each of `annotations` an `image_id`, with a `caption` or a `bbox` and a `category_id`"
        ) from None


def crowds_of(content: dict[str, Any]) -> dict[str, list[str]]:
    """Return, by an image's id, the categories of which it has a crowd. Its row has no box for those."""
    names = {category["id"]: category["name"] for category in content.get("categories") or []}
    crowds: dict[str, list[str]] = {}
    for annotation in content["annotations"]:
        if annotation.get("iscrowd") and annotation.get("category_id") in names:
            crowds.setdefault(str(annotation["image_id"]), []).append(names[annotation["category_id"]])
    return crowds


def _rows_of(content: dict[str, Any], notes: list[str]) -> Iterator[ConvertedRow]:
    images = {image["id"]: image for image in content["images"]}
    names = {category["id"]: category["name"] for category in content.get("categories") or []}
    annotations = content["annotations"]
    objects_by_image: dict[Any, list[dict[str, Any]]] = {}
    used_images = set()
    crowds = 0
    for annotation in annotations:
        image_id = annotation["image_id"]
        if image_id not in images:
            yield f"an annotation is of the image {quoted(image_id, 40)}, which the file does not list"
        elif "caption" in annotation:
            used_images.add(image_id)
            yield {"id": annotation.get("id"), "image": images[image_id]["file_name"], "caption": annotation["caption"]}
        elif annotation.get("iscrowd"):
            crowds += 1
        else:
            used_images.add(image_id)
            objects_by_image.setdefault(image_id, []).append(annotation)
    for image_id, objects in objects_by_image.items():
        yield _detection_row(images[image_id], objects, names)

    keys = {key for annotation in annotations for key, value in annotation.items() if value}
    left_out = sorted(keys.difference(_READ_KEYS))
    if crowds:
        left_out.append(f"{counted(crowds, 'annotation')} of a crowd")
    if len(used_images) < len(images):
        left_out.append(f"{counted(len(images) - len(used_images), 'image')} without a caption or a box")
    if left_out:
        notes.append(f"these are left out: {', '.join(left_out)}")


def _detection_row(image: dict[str, Any], objects: list[dict[str, Any]], names: dict[Any, str]) -> ConvertedRow:
    """Return a row whose answer has a line for each category, with all its boxes from top to bottom."""
    boxes_by_name: dict[str, list[list[float]]] = {}
    for annotation in sorted(objects, key=lambda annotation: annotation["bbox"][1::-1]):
        if annotation["category_id"] not in names:
            category = quoted(annotation["category_id"], 40)
            return f"{image['file_name']} has a box of the category {category}, which is not listed"
        left, top, width, height = map(float, annotation["bbox"])
        boxes_by_name.setdefault(names[annotation["category_id"]], []).append([left, top, left + width, top + height])
    return {
        "id": image["id"],
        "image": image["file_name"],
        "answer": "\n".join(["<ref-object><bbox>"] * len(boxes_by_name)),
        "objects": {
            "ref": list(boxes_by_name),
            "bbox": list(boxes_by_name.values()),
            "width": image.get("width"),
            "height": image.get("height"),
        },
    }
