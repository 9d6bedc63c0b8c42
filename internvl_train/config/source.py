"""The settings of one source of data. docs/data.md explains each."""

# pydantic copies a default for each instance, so a list is a safe one.
# ruff: noqa: RUF012

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from internvl_train.config.effects import DecidesIndirectly, DecidesResult, RunSection
from internvl_train.config.field_types import (
    PARSE_INTEGER,
    Name,
    OneOrMany,
    PathOrUrl,
    PathsOrUrls,
    PositiveCount,
    as_list,
)

TileLimit = Annotated[int, Field(gt=0, le=1024), PARSE_INTEGER]
FrameCount = Annotated[int, Field(gt=0, le=1024), PARSE_INTEGER]
FrameSampling = Literal["uniform", "motion"]
Column = Literal[
    "image", "video", "question", "answer", "system", "chosen", "rejected", "id", "video_start", "video_end"
]
# `true` is JPEG compression, as in InternVL.
Augmentation = bool | Literal["document"]
# As a source's `split`, this means the validation split, or else the test split, or else the only one.
HELD_OUT_SPLIT = "held_out"


def _check_encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError("must be the name of a text encoding, such as cp1252 or gb18030") from None
    return name


def _check_augmentation(value: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """Give one message, in place of one for each type of the union."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("must be true, false or `document`") from None


class Source(RunSection):
    """A data set, as an InternVL meta file describes it. `None` means that the `data` section or the model decides."""

    # These say how a row's fields are read. A sample that is written as a row again needs none of them.
    ROW_SETTINGS: ClassVar = ("columns", "ignore_fields", "box_units")
    # These say where the rows are, and how their files are opened.
    FILE_SETTINGS: ClassVar = ("annotation", "root", "split", "sheet", "encoding")

    # The files of rows: paths, URLs or patterns of them. A local path may also be a folder.
    annotation: DecidesIndirectly[PathsOrUrls]
    # The folder of the images and videos. By default, it is the folder of the file that a row is in.
    root: DecidesIndirectly[PathOrUrl | None] = None
    # Which split is read: of a folder, and of rows that have a `split`.
    split: DecidesResult[Name | None] = None
    # Which sheet of a workbook is read, and how a CSV file's text is stored.
    sheet: DecidesIndirectly[Name | None] = None
    encoding: DecidesIndirectly[Annotated[str, AfterValidator(_check_encoding)] | None] = None
    # The user's keys for our fields. Only `image`, `video` and `question` may have several.
    columns: DecidesResult[dict[Column, OneOrMany]] = {}
    ignore_fields: DecidesResult[Annotated[list[Name], BeforeValidator(as_list)]] = []
    # The units of the numbers in the text's `<box>` tags, if they are not InternVL's.
    box_units: DecidesResult[Literal["pixels", "fractions"] | None] = None
    # Only so many of the first usable rows are used.
    max_samples: DecidesResult[PositiveCount | None] = None
    data_augment: DecidesResult[Annotated[Augmentation, WrapValidator(_check_augmentation)]] = False
    # The repeat factor, which may be a fraction.
    repeat_time: DecidesResult[Annotated[float, Field(gt=0, le=1e6)]] = 1.0
    # InternVL's name for `max_tiles`.
    max_dynamic_patch: DecidesResult[TileLimit | None] = None
    category: DecidesIndirectly[Name | None] = None
    system_prompt: DecidesResult[str | None] = None
    # The question for any row that has none.
    prompt: DecidesResult[str | None] = None
    # The question for a row that has only a caption, in a source without `prompt`.
    caption_prompt: DecidesResult[str] = "Describe this image."
    min_frames: DecidesIndirectly[FrameCount | None] = None
    max_frames: DecidesIndirectly[FrameCount | None] = None
    frame_timestamps: DecidesIndirectly[bool | None] = None
    frame_sampling: DecidesIndirectly[FrameSampling | None] = None

    @model_validator(mode="after")
    def _check_columns_and_prompts(self) -> Self:
        for name, keys in self.columns.items():
            if len(keys) > 1 and name not in ("image", "video", "question"):
                raise ValueError(
                    f"`columns.{name}` takes one key, and only `image`, `video` and `question` take several"
                )
        if self.prompt is not None and self.caption_prompt != type(self).model_fields["caption_prompt"].default:
            raise ValueError("`prompt` is also the question for captions. Remove `caption_prompt`")
        return self

    def for_held_out_data(self) -> Self:
        """Return the source for validating or testing. Of a folder with splits, that is not the training split."""
        return self.model_copy(update={"split": self.split or HELD_OUT_SPLIT})

    def for_pictures_alone(self) -> "PictureSource":
        return PictureSource.model_construct(**dict(self))

    def with_prompt(self, prompt: str | None) -> Self:
        return self.model_copy(update={"prompt": prompt}) if prompt else self

    def settings_of_a_copy(self) -> dict[str, Any]:
        """Return the settings for these samples once they are written as new rows. The others have been applied."""
        applied = {*self.FILE_SETTINGS, *self.ROW_SETTINGS, "prompt", "caption_prompt", "max_samples"}
        return self.model_dump(exclude=applied, exclude_defaults=True)

    def as_validation(self) -> Self:
        """Return the source with each sample once, and as it is."""
        return self.model_copy(update={"repeat_time": 1.0, "data_augment": False})


class PictureSource(Source):
    """A source that is read for its images and videos alone, as distillation needs it. It need have no text."""
