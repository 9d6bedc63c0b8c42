"""The packages that only some users need, and the one line that tells how to get them."""

from importlib.util import find_spec

from internvl_train.errors import UserError

# The modules of each extra in pyproject.toml that our code imports.
_MODULES_BY_EXTRA = {
    "curate": ("babel", "cv2", "datasketch", "ftfy", "imagehash", "openai", "py3langid", "sklearn"),
    "synthesis": ("facenet_pytorch", "onnxruntime", "rapidocr", "scenedetect"),
    "server": ("openai",),
    "video": ("av",),
    "s3": ("s3fs",),
    "gcs": ("gcsfs",),
    "timm": ("timm",),
    "tensorboard": ("accelerate", "tensorboard"),
    "wandb": ("accelerate", "wandb"),
}


def require_extra(extra: str, needed_by: str) -> None:
    """Raise a `UserError` that names the extra, unless it is installed. `needed_by` opens the message."""
    for module in _MODULES_BY_EXTRA[extra]:
        spec = find_spec(module)
        # A folder of that name in the working directory, as W&B makes, has a spec without an origin.
        if spec is None or spec.origin is None:
            raise UserError(f"{needed_by} needs the `{extra}` extra. Run: pip install 'internvl-train[{extra}]'")
