"""Reads a file or a folder as a user names it, through the index, as training does."""

from pathlib import Path

from internvl_train.config import read_meta
from internvl_train.data.index.indexing import index_sources
from internvl_train.data.index.tokenizing import ChatFormat
from tests.data.sources.plain_rows import TOKENIZER

CHAT = ChatFormat.of(TOKENIZER, "")


def index_of(path, cache, **settings):
    ((name, source),) = read_meta(path).items()
    source = type(source).model_validate(source.model_dump() | settings)
    (index,) = index_sources({name: source}, CHAT, Path(cache))
    return index


def exchanges_of(index):
    """Return each sample's image names, question without tags, and answer."""
    samples = [index.read_at(location) for location in index.samples]
    return [
        (
            *(Path(image.name).name for image in sample.images),
            sample.turns[0].text.replace("<image>\n", ""),
            sample.turns[-1].text,
        )
        for sample in samples
    ]


def write_files(folder, files):
    """Write text or bytes by relative path. None is a small picture."""
    picture = (Path(__file__).parents[2] / "reference" / "qwen2_vit300m" / "images" / "a.png").read_bytes()
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        content = picture if content is None else content
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder
