"""Writes the reference rows in each row format and each container.

An `as_*` function converts one InternVL row to a format. An `in_*` function stores rows in a folder, and returns the
`annotation` that names them there.
"""

import base64
import gzip
import json
import tarfile
from datetime import datetime

from tests.builders import REFERENCE
from tests.data.writers import write_parquet, write_tar

IMAGES = REFERENCE / "images"
ROLES = {"human": "user", "gpt": "assistant", "system": "system"}


def images_of(record):
    images = record.get("image") or []
    return [images] if isinstance(images, str) else images


def as_internvl(record):
    return {"conversations": record["conversations"], "image": images_of(record)}


def as_swift(record):
    messages = [{"role": ROLES[turn["from"]].title(), "content": turn["value"]} for turn in record["conversations"]]
    system = messages.pop(0)["content"] if messages[0]["role"] == "System" else None
    return {"system": system, "messages": messages, "images": images_of(record)}


def as_parts(record, image_part):
    """Write each turn as a list of parts, with `image_part(name)` in the place of each image."""
    names = iter(images_of(record))
    missing_tags = "" if "<image>" in str(record) else "<image>\n" * len(images_of(record))
    messages = []
    for turn in record["conversations"]:
        text = turn["value"]
        if turn["from"] == "human":
            text = missing_tags + text
            missing_tags = ""
        first_text, *later_texts = ({"type": "text", "text": piece} for piece in text.split("<image>"))
        parts = [first_text]
        for text_part in later_texts:
            parts += [image_part(next(names)), text_part]
        messages.append({"role": ROLES[turn["from"]], "content": parts})
    return {"messages": messages}


def as_trl(record):
    return as_parts(record, lambda name: {"type": "image"}) | {"images": images_of(record)}


def as_openai(record):
    def part(name):
        url = "data:image/png;base64," + base64.b64encode((IMAGES / name).read_bytes()).decode()
        return {"type": "image_url", "image_url": {"url": url}}

    return as_parts(record, part)


def as_cauldron(record):
    texts = [turn["value"] for turn in record["conversations"] if turn["from"] != "system"]
    exchanges = [{"assistant": answer, "user": user} for user, answer in zip(texts[::2], texts[1::2], strict=True)]
    images = [{"bytes": None, "path": name} for name in images_of(record)]
    return {"system": as_swift(record)["system"], "texts": exchanges, "images": images or None}


SHAPES = [as_internvl, as_swift, as_trl, as_openai, as_cauldron]


def to_jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def split_off_images(record):
    """Return the row without its list of images, their key, and their contents."""
    key = "image" if "image" in record else "images"
    names = [image["path"] if isinstance(image, dict) else image for image in record.get(key) or []]
    rest = {name: value for name, value in record.items() if name != key}
    return rest, key, [(IMAGES / name).read_bytes() for name in names]


def in_jsonl(folder, rows):
    (folder / "rows.jsonl").write_bytes(to_jsonl(rows))
    return "rows.jsonl"


def in_jsonl_from_windows(folder, rows):
    (folder / "行 [1].json").write_bytes(b"\xef\xbb\xbf" + to_jsonl(rows).strip().replace(b"\n", b"\r\n \r\n"))
    return "行 [1].json"


def in_json_array(folder, rows):
    text = "\n" + json.dumps(rows, indent=2, ensure_ascii=False)
    (folder / "rows.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    return "rows.json"


def in_gzip(folder, rows):
    (folder / "rows.jsonl.gz").write_bytes(gzip.compress(to_jsonl(rows)))
    return "rows.jsonl.gz"


def in_parquet(folder, rows):
    rows = [
        rest | {key: [{"bytes": content, "path": "old/name.png"} for content in images], "seen": datetime(2020, 1, 1)}
        for rest, key, images in map(split_off_images, rows)
    ]
    write_parquet(folder / "train-2.parquet", rows[:3], row_group_size=2)
    write_parquet(folder / "train-10.parquet", rows[3:])
    return "train-*.parquet"


def tar_members(rows):
    """Return a tar's files, with long non-ASCII names and the dot files that macOS adds."""
    folder = "样本 " + "x" * 120
    members = {}
    for number, (rest, _, images) in enumerate(map(split_off_images, rows)):
        members |= {f"{folder}/{number}.{index}.PNG": content for index, content in enumerate(images)}
        members |= {f"{folder}/._{number}.json": b"\0", f"{folder}/{number}.json": rest}
    return members


def in_tars(folder, rows):
    write_tar(folder / "09.tar", tar_members(rows[:2]))
    write_tar(folder / "10.tar", tar_members(rows[2:]), tarfile.GNU_FORMAT)
    return "{09..10}.tar"


def in_compressed_tar(folder, rows):
    write_tar(folder / "rows.tgz", tar_members(rows))
    return "rows.tgz"


CONTAINERS = [in_jsonl, in_jsonl_from_windows, in_json_array, in_gzip, in_parquet, in_tars, in_compressed_tar]
