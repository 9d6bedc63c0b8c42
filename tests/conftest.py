import gc
import os
import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

from internvl_train.io import cache
from internvl_train.process_setup import use_expandable_gpu_memory
from tests import builders, faulty

use_expandable_gpu_memory()
torch.set_num_threads(1)
if sys.platform == "linux":
    # Several ranks share each core. With this, their threads do not preempt one another at every message.
    with suppress(OSError):  # Some sandboxes have only the default policy.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
if torch.cuda.is_available() and find_spec("deepspeed"):
    # It settles on a device when first imported, which transformers may do in a test that hides the GPU.
    import_module("deepspeed")


def pytest_collection_modifyitems(items):
    """Run the long files first, so that neither worker is left with one at the end."""
    items.sort(key=lambda item: not item.nodeid.startswith("tests/train/"))


def pytest_collection_finish():
    gc.freeze()  # Each stage ends with a collection, which would search all that was imported.


@pytest.fixture(autouse=True)
def visible_gpus(request, monkeypatch):
    # Tests compare in fp32 on the CPU, also on a machine with GPUs, unless they are marked.
    if "gpu" not in request.keywords:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def default_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(cache, "user_cache_path", lambda name: tmp_path_factory.getbasetemp() / name)


@pytest.fixture(scope="session", autouse=True)
def tracing_once():
    with faulty.tracing_once():
        yield


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    """A tiny DINOv2 and a tiny tied Llama, as `model` settings."""
    folder = tmp_path_factory.mktemp("parts")
    return {
        "vision": builders.save_dinov2(folder / "vit"),
        "llm": builders.save_llm(folder / "llm", "llama", tie_word_embeddings=True),
        "tile_size": 56,
    }


@pytest.fixture(scope="session", params=["untied", "tied"])
def whole_model(request, tmp_path_factory, parts):
    """A model in the transformers layout: the reference one, or the assembled parts."""
    settings = parts if request.param == "tied" else {"path": str(builders.REFERENCE / "model")}
    return builders.save_whole(settings, tmp_path_factory.mktemp("whole") / "model")
