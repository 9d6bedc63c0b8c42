"""The step that finds faces with MTCNN, and blurs them."""

from functools import cache
from importlib.metadata import version
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from PIL import Image
from pydantic import Field, model_validator

from internvl_train.config.field_types import NonNegative, PositiveCount
from internvl_train.curate.item import Item
from internvl_train.curate.step import Share, Step
from internvl_train.curate.verdicts import SKIP, Verdict, keep, review, rewrite
from internvl_train.extras import require_extra
from internvl_train.wording import counted

# The changed images of a batch are held in memory.
_BATCH_SIZE = 4
# A larger picture is searched at this size, which bounds the time and the memory.
_MAX_SEARCHED_SIDE = 2048
# A face is reduced to this many cells a side before it is smoothed. Unlike a blur alone, that cannot be undone.
_CELLS = 4
# The first two of MTCNN's three networks only propose faces. These are the package's own thresholds for them.
_PROPOSAL_THRESHOLDS = (0.6, 0.7)


class Face(NamedTuple):
    """The corners of a face, in pixels."""

    left: float
    top: float
    right: float
    bottom: float


class FaceBlur(Step):
    """Blurs the faces in a sample's images, and holds one with a face in a video. The score is the number of faces."""

    min_confidence: Share = 0.8
    # This is in pixels. The detector's first network looks at 12.
    min_face: Annotated[PositiveCount, Field(ge=12)] = 20
    # The blur reaches this share of a face's size beyond each of its edges.
    margin: Annotated[NonNegative, Field(le=5)] = 0.2

    NEEDS_TEXT: ClassVar[bool] = False

    @model_validator(mode="after")
    def _require_detector(self) -> Self:
        require_extra("synthesis", "The step `face_blur`")
        return self

    def batch(self) -> int:
        return _BATCH_SIZE

    def inputs(self) -> Any:
        return _detector_name()

    def examine(self, item: Item) -> Verdict:
        if not item.has_media:
            return SKIP
        blurred_images = {}
        face_count = 0
        for position, image in enumerate(item.images()):
            if faces := self.find_faces(image):
                blurred_images[position] = self._blurred(image, faces)
                face_count += len(faces)
        verdict = keep(0)
        if blurred_images:
            reason = f"{counted(face_count, 'face')} blurred"
            verdict = rewrite(None, reason, face_count, images=blurred_images, model=_detector_name())
        if any(map(self.find_faces, item.video_frames())):
            return review("a video shows a face, and only images can be blurred. If kept, the sample stays as it is")
        return verdict

    def find_faces(self, image: Image.Image) -> list[Face]:
        scale = max(1, max(image.size) / _MAX_SEARCHED_SIDE)
        size = (max(1, round(image.width / scale)), max(1, round(image.height / scale)))
        searched = image.resize(size) if scale > 1 else image
        if min(searched.size) <= self.min_face:
            return []
        boxes, _ = _detector(self.min_face, self.min_confidence).detect(searched)
        return [] if boxes is None else [Face(*(float(corner) * scale for corner in box)) for box in boxes]

    def _blurred(self, image: Image.Image, faces: list[Face]) -> Image.Image:
        """Blur the faces in place, and return the image."""
        for face in faces:
            across = self.margin * (face.right - face.left)
            down = self.margin * (face.bottom - face.top)
            left = max(0, round(face.left - across))
            top = max(0, round(face.top - down))
            right = min(image.width, round(face.right + across))
            bottom = min(image.height, round(face.bottom + down))
            if left < right and top < bottom:
                cells = image.resize((_CELLS, _CELLS), Image.Resampling.BOX, box=(left, top, right, bottom))
                image.paste(cells.resize((right - left, bottom - top), Image.Resampling.BICUBIC), (left, top))
        return image


@cache
def _detector_name() -> str:
    return f"MTCNN of facenet-pytorch {version('facenet-pytorch')}"


@cache
def _detector(min_face: int, min_confidence: float) -> Any:
    from facenet_pytorch import MTCNN

    from internvl_train.distributed.devices import local_device

    thresholds = [*(min(threshold, min_confidence) for threshold in _PROPOSAL_THRESHOLDS), min_confidence]
    return MTCNN(min_face_size=min_face, thresholds=thresholds, keep_all=True, device=local_device())
