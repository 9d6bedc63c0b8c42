"""Finds training samples that show a test picture with its edges cut off, or with a border around it.

No hash outlasts those edits. So a model's embeddings propose test pictures, which are then aligned and compared.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from internvl_train.curate.duplicates.alignment import one_is_part_of_other, without_border
from internvl_train.curate.duplicates.leak_index import NO_PICTURE, load_leak_index
from internvl_train.curate.duplicates.leaks import LeakFinder
from internvl_train.curate.item import Item
from internvl_train.curate.models.encoders import embed_pictures
from internvl_train.curate.verdicts import KEEP, SKIP, Verdict
from internvl_train.distributed.ranks import RankGroup
from internvl_train.io.cache import mark_as_used
from internvl_train.io.progress import progress
from internvl_train.io.seals import build_once, is_folder_intact

_EMBEDDINGS_FILE = "embeddings.npy"
_PICTURES_PER_BATCH = 16
# The bound is loose, since the pixels have the last word.
_MIN_COSINE = 0.5
_MAX_PICTURES_TO_COMPARE = 3


@dataclass(frozen=True)
class EditedLeakFinder:
    leaks: LeakFinder
    model_name: str
    # This holds an embedding of each distinct test picture, in the order of `_distinct_pictures`.
    folder: Path

    def embed_test_pictures(self, distributed: RankGroup) -> None:
        """Store the embeddings, unless they are there already. Every rank must call this."""
        if distributed.on_main(partial(is_folder_intact, self.folder)):
            mark_as_used(self.folder)
            return

        def embed_share(rank: int, world_size: int) -> list[NDArray[np.float32]]:
            targets = np.array_split(_distinct_pictures(self.leaks.index_folder), world_size)[rank]
            embeddings = []
            with progress("Embedding test pictures", len(targets), visible=rank == 0) as report:
                for _, embedding in self._embedded(map(self.leaks.picture_of, targets)):
                    embeddings.append(embedding)
                    report(len(embeddings))
            return embeddings

        embeddings = np.array([embedding for share in distributed.on_each(embed_share) for embedding in share])
        distributed.on_main(
            lambda: build_once(self.folder, lambda draft: np.save(draft / _EMBEDDINGS_FILE, embeddings))
        )

    def __call__(self, items: list[Item]) -> list[Verdict]:
        verdicts = [KEEP if item.has_media else SKIP for item in items]
        if not len(_distinct_pictures(self.leaks.index_folder)):
            return verdicts
        owners = []

        def all_pictures() -> Iterator[Image.Image]:
            for index, item in enumerate(items):
                has_other_pictures = not {"images", "clip"}.isdisjoint(item.changes or {})
                for version in item.with_original() if has_other_pictures else [item]:
                    for picture in version.pictures():
                        owners.append(index)
                        yield picture

        for number, (picture, embedding) in enumerate(self._embedded(all_pictures())):
            owner = owners[number]
            if verdicts[owner] is KEEP:
                verdicts[owner] = self._examine(items[owner], picture, embedding)
        return verdicts

    def _embedded(self, pictures: Iterable[Image.Image]) -> Iterator[tuple[Image.Image, NDArray[np.float32]]]:
        """Yield each picture with the embedding of what is inside its border."""
        remaining = iter(pictures)
        while batch := list(islice(remaining, _PICTURES_PER_BATCH)):
            embeddings = embed_pictures(self.model_name, [without_border(picture) for picture in batch])
            yield from zip(batch, embeddings, strict=True)

    def _examine(self, item: Item, picture: Image.Image, embedding: NDArray[np.float32]) -> Verdict:
        all_targets = load_leak_index(self.leaks.index_folder).targets
        test_pictures = _distinct_pictures(self.leaks.index_folder)
        cosines = _load_embeddings(self.folder) @ embedding
        close = np.flatnonzero(cosines >= _MIN_COSINE)
        for index in close[np.argsort(-cosines[close])[:_MAX_PICTURES_TO_COMPARE]]:
            same_picture = all_targets[all_targets["digest"] == test_pictures[index]["digest"]]
            targets = np.concatenate(
                [self.leaks.with_needed_question(same_picture, each) for each in item.with_original()]
            )
            if len(targets) and one_is_part_of_other(picture, self.leaks.picture_of(targets[0])):
                return self.leaks.drop_as_leak("a cropped or padded picture", targets[0], cosines[index])
        return KEEP


@lru_cache(maxsize=1)
def _distinct_pictures(index_folder: Path) -> NDArray[Any]:
    """Return one target for each test picture."""
    targets = load_leak_index(index_folder).targets
    targets = targets[targets["picture"] != NO_PICTURE]
    _, first_of_each_picture = np.unique(targets["digest"], return_index=True)
    return targets[np.sort(first_of_each_picture)]


@lru_cache(maxsize=1)
def _load_embeddings(folder: Path) -> NDArray[np.float32]:
    return np.asarray(np.load(folder / _EMBEDDINGS_FILE), np.float32)
