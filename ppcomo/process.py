"""Settings of the whole process. The command line applies them; importing ppcomo never does."""

import ctypes
import os
import platform
import warnings
from functools import cache

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


@cache
def thread_count() -> int:
    """`OMP_NUM_THREADS`, else the cores that we may use. Ask before Paddle's import sets it."""
    if (given := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(given) > 0:
        return int(given)
    from joblib import cpu_count

    return cpu_count(only_physical_cores=True)


def keep_freed_memory() -> None:
    """Stop glibc from unmapping freed tensors: faulting them in again costs a quarter of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_ARENA_MAX, 1)  # A thread's own arena is too small to keep a batch of photos.


def quieten() -> None:
    """Hide the libraries' warnings that a user can do nothing about."""
    warnings.filterwarnings("ignore", "No ccache found|When training, we now always track")
    warnings.filterwarnings("ignore", module=r"PIL\.")


def tune() -> None:
    keep_freed_memory()
    quieten()
    # Loader workers already run side by side, so OpenCV's own threads would only compete.
    os.environ.setdefault("OPENCV_FOR_THREADS_NUM", "1")
