"""Prepares a process to train or evaluate: quiet imports, the GPU's allocator, and the limit on open files."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Each source keeps five mapped files open, and a mix of 200 sources is ordinary.
_WANTED_OPEN_FILES = 2**16


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Wrap the imports that bring in torch and transformers, to make them quick and those libraries quiet."""
    # Our own checks report what transformers would warn about, in terms of the user's config.
    verbosity = os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    use_expandable_gpu_memory()
    # Collecting garbage among the libraries' objects takes a third of the start-up time, and finds none.
    pauses_collection = gc.isenabled() and "transformers" not in sys.modules
    if pauses_collection:
        gc.disable()
    try:
        yield
    finally:
        if pauses_collection:
            gc.freeze()
            gc.enable()
    from transformers.utils import logging as transformers_logging

    # The variable comes too late for a notebook that has imported transformers already. A level that it chose stays.
    if verbosity == "error" and transformers_logging.get_verbosity() == transformers_logging.WARNING:
        transformers_logging.set_verbosity_error()
    # The bars for loading and saving weights would fill a log, once for each rank.
    transformers_logging.disable_progress_bar()


def use_expandable_gpu_memory() -> None:
    """Let torch grow its GPU allocations in place, unless the user has configured the allocator.

    Packs vary in size. On an H100, gaps between tensors took 9 GiB without this, and 0.1 GiB with it.
    """
    if sys.platform == "linux" and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def allow_many_open_files() -> None:
    """Raise the soft limit on open files, as far as the hard one allows."""
    if sys.platform == "win32":
        return
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft_limit == resource.RLIM_INFINITY:
        return
    wanted = _WANTED_OPEN_FILES if hard_limit == resource.RLIM_INFINITY else min(hard_limit, _WANTED_OPEN_FILES)
    if soft_limit < wanted:
        with suppress(ValueError):  # macOS allows fewer than its hard limit says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard_limit))
