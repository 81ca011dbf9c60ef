"""Settings of the whole process. The command line applies them; importing ppcomo never does."""

import ctypes
import os
import platform
import sys
import warnings
from itertools import dropwhile
from pathlib import Path

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def thread_count() -> int:
    """`OMP_NUM_THREADS`, else the cores that we may use."""
    given = "" if _set_by_paddle() else os.environ.get("OMP_NUM_THREADS", "")
    if given.isdigit() and int(given) > 0:
        return int(given)
    from joblib import cpu_count

    return cpu_count(only_physical_cores=True)


def child_environment() -> dict[str, str]:
    """For a Python process that must find this ppcomo, and come to this `thread_count`."""
    paths = filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    if _set_by_paddle():
        del environment["OMP_NUM_THREADS"]
    return environment


def _set_by_paddle() -> bool:
    """Where `OMP_NUM_THREADS` is unset, importing Paddle sets it to 1."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or "paddle" not in sys.modules:
        return False
    import psutil

    # Paddle first adds CUSTOM_DEVICE_ROOT, so a value that stands before that one is the user's.
    later = dropwhile("OMP_NUM_THREADS".__ne__, os.environ)
    at_start = {} if psutil.WINDOWS else psutil.Process().environ()  # Windows keeps no record.
    return "CUSTOM_DEVICE_ROOT" not in later and "OMP_NUM_THREADS" not in at_start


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
