"""The settings of the `duplicates` step. It runs in the phases that `phases.py` puts together."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from internvl_train.config.schema import Name
from internvl_train.curate.models.loading import version_of_model
from internvl_train.curate.step import Share, Step


class Duplicates(Step):
    near: bool = True
    # Jaccard similarity of the runs of three words.
    text_similarity: Annotated[float, Field(ge=0.5, le=1)] = 0.8
    text_model: Name | None = None
    image_model: Name | None = None
    embedding_similarity: Share = 0.95
    # A meta file, or sources.
    test_sets: Path | dict[str, Any] | None = None
    # What a sample must share with a test sample that has pictures: one of them, or its question too.
    leaks: Literal["image", "question"] = "image"

    def inputs(self) -> Any:
        return [version_of_model(model) for model in (self.text_model, self.image_model) if model]
