"""Tunes how glibc allocates memory, which matters when the tensors are on a CPU."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

# These options of glibc's `mallopt` have their names and numbers from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4
_NEVER_TRIM = -1
_DEFAULT_MMAP_MAX = 65536
# This is the most that glibc's self-adjusting threshold reaches.
_RESTORED_TRIM_THRESHOLD = 64 * 2**20
_LARGE_BUFFER_BYTES = 2**20


def return_freed_memory() -> None:
    """Make glibc give large buffers back to the system as soon as they are freed.

    Otherwise it keeps the buffers of layers that were gathered and freed, until they add up to the whole model.
    """
    if glibc := _glibc():
        glibc.mallopt(_M_MMAP_THRESHOLD, _LARGE_BUFFER_BYTES)


@contextmanager
def reusing_freed_memory() -> Iterator[None]:
    """Make glibc keep freed memory and use it again.

    Otherwise it gives each large tensor new pages, and faulting them in takes 7% of a step on a CPU.
    """
    glibc = _glibc()
    if glibc is None:
        yield
        return
    glibc.mallopt(_M_MMAP_MAX, 0)
    glibc.mallopt(_M_TRIM_THRESHOLD, _NEVER_TRIM)
    try:
        yield
    finally:
        glibc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        glibc.mallopt(_M_TRIM_THRESHOLD, _RESTORED_TRIM_THRESHOLD)
        glibc.malloc_trim(0)


def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
