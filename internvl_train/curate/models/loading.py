"""Loads and caches the models of the step that is running. No code and no pickle of theirs is run."""

import gc
import sys
from functools import cache
from typing import Any

from internvl_train.errors import UserError
from internvl_train.io.paths import local_path
from internvl_train.wording import first_line


def model_version(name: str) -> Any:
    """Return JSON that changes when a model's folder is trained into again. A hub name is taken at its word."""
    folder = local_path(name)
    files = sorted(path for path in folder.iterdir() if path.is_file()) if folder.is_dir() else []
    return [name, [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files]]


@cache
def load_model(auto_class: str, name: str) -> Any:
    """Load a model onto this rank's device, with the transformers class that is named, such as `AutoModel`."""
    from internvl_train.distributed.devices import compute_dtype, local_device

    device = local_device()
    model, loading_info = _from_pretrained(
        auto_class, name, use_safetensors=True, dtype=compute_dtype("auto", device), output_loading_info=True
    )
    # A head that the checkpoint lacks would be random, and its scores noise. A pooler is often left out on purpose.
    missing_keys = sorted(key for key in loading_info["missing_keys"] if "pooler." not in key)
    if missing_keys:
        raise UserError(
            f"{name}: has no weights for {missing_keys[0]}, so it is not an {auto_class}. "
            "Name a model that suits the step."
        )
    return model.to(device).eval()


@cache
def load_processor(auto_class: str, name: str) -> Any:
    """Load a tokenizer or a processor, with the transformers class that is named, such as `AutoTokenizer`."""
    return _from_pretrained(auto_class, name)


def _from_pretrained(auto_class: str, name: str, **options: Any) -> Any:
    import transformers

    transformers.utils.logging.disable_progress_bar()
    try:
        return getattr(transformers, auto_class).from_pretrained(
            str(local_path(name)), trust_remote_code=False, **options
        )
    except (OSError, ValueError, ImportError) as error:
        raise UserError(
            f"{name}: {auto_class} cannot load it ({first_line(error):.300}). "
            "Name a folder or a hub model that suits the step, with safetensors weights and no code of its own."
        ) from None


def release_models() -> None:
    """Free the memory of all loaded models, for the next step's."""
    load_model.cache_clear()
    load_processor.cache_clear()
    gc.collect()
    # A step that only asked a server has not imported torch, and need not.
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
