"""What a process does once, before it trains or evaluates."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# Each source keeps five mapped files open, and a mix of 200 sources is ordinary.
_OPEN_FILES = 2**16


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Wrap the imports that bring in torch and transformers, to make them quick and those libraries quiet."""
    # Our own checks report what transformers would warn about, in terms of the user's config.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Searching the libraries' objects for garbage takes a third of a start, and finds none.
    pauses_collection = gc.isenabled() and "transformers" not in sys.modules
    if pauses_collection:
        gc.disable()
    try:
        yield
    finally:
        if pauses_collection:
            gc.freeze()
            gc.enable()
    from transformers.utils.logging import disable_progress_bar

    # The bars for loading and saving weights would fill a log, once for each rank.
    disable_progress_bar()


def allow_many_open_files() -> None:
    """Raise the soft limit on open files, as far as the hard one allows."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(ValueError):  # macOS allows fewer than it says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
