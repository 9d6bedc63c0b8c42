"""Loads the models of the step that is running. No code and no pickle of theirs is run."""

import gc
import sys
from functools import cache
from pathlib import Path
from typing import Any

from internvl_train.errors import UserError


def version_of_model(name: str) -> Any:
    """A folder may be trained into again. A hub name is taken at its word."""
    folder = Path(name).expanduser()
    files = sorted(path for path in folder.iterdir() if path.is_file()) if folder.is_dir() else []
    return [name, [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]]


@cache
def load_model(kind: str, name: str) -> Any:
    """`kind` names one of transformers' auto classes."""
    from internvl_train.distributed.devices import compute_dtype, local_device

    device = local_device()
    options = {"use_safetensors": True, "dtype": compute_dtype("auto", device), "output_loading_info": True}
    model, loading = _load(kind, name, **options)
    # A head that the checkpoint lacks would be random, and its scores noise.
    if missing := sorted(key for key in loading["missing_keys"] if "pooler." not in key):
        raise UserError(
            f"{name}: has no weights for {missing[0]}, so it is not an {kind}. Name a model that suits the step."
        )
    return model.to(device).eval()


@cache
def load_processor(kind: str, name: str) -> Any:
    return _load(kind, name)


def _load(kind: str, name: str, **options: Any) -> Any:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    try:
        return getattr(transformers, kind).from_pretrained(
            str(Path(name).expanduser()), trust_remote_code=False, **options
        )
    except (OSError, ValueError, ImportError) as error:
        raise UserError(
            f"{name}: {kind} cannot load it ({str(error).strip().splitlines()[0]:.300}). "
            "Name a folder or a hub model that suits the step, with safetensors weights and no code of its own."
        ) from None


def release_models() -> None:
    load_model.cache_clear()
    load_processor.cache_clear()
    gc.collect()
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
