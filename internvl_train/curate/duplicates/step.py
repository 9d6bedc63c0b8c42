"""The settings of the `duplicates` step. It runs in the phases that `phases.py` puts together."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from internvl_train.config.field_types import Name
from internvl_train.curate.models.loading import model_version
from internvl_train.curate.step import Share, Step


class Duplicates(Step):
    """Keeps the first of each group of copies, drops the samples that leak a test set, and holds contradictions."""

    # If this is false, only identical text and pixels count.
    near: bool = True
    # The least Jaccard similarity of two copies' runs of three words.
    text_similarity: Annotated[float, Field(ge=0.5, le=1)] = 0.8
    # An embedding model that must also agree on the turns that differ.
    text_model: Name | None = None
    # An embedding model that decides in place of the pixels, and finds cropped and padded test pictures.
    image_model: Name | None = None
    # The least cosine under either model.
    embedding_similarity: Share = 0.95
    # A meta file, or sources.
    test_sets: Path | dict[str, Any] | None = None
    # What a sample must share with a test sample that has pictures: one of them, or its question too.
    leaks: Literal["image", "question"] = "image"

    VERSION: ClassVar[int] = 2
    NEEDS_TEXT: ClassVar[bool] = False

    def inputs(self) -> Any:
        return [model_version(model) for model in (self.text_model, self.image_model) if model]
