"""The number of threads is the user's choice, whatever was imported when."""

import os
import subprocess
import sys

import pytest
from joblib import cpu_count

SCRIPT = """
import os, subprocess, sys
{setup}
from ppcomo import process
before = process.thread_count()
import paddle
ask = "import paddle; from ppcomo import process; print(process.thread_count())"
child = subprocess.check_output([sys.executable, "-c", ask], env=process.child_environment())
print(before, process.thread_count(), int(child))
"""


@pytest.mark.parametrize(
    ("at_start", "setup", "expected"),
    [
        (None, "", None),
        (None, "import paddle", None),
        (None, "os.environ['OMP_NUM_THREADS'] = '1'; import paddle", 1),
        ("1", "import paddle", 1),
        ("3", "import paddle", 3),
    ],
)
def test_threads_here_and_in_a_child(at_start, setup, expected):
    set_by_paddle = "OMP_NUM_THREADS", "CUSTOM_DEVICE_ROOT"
    environment = {key: it for key, it in os.environ.items() if key not in set_by_paddle}
    environment |= {"OMP_NUM_THREADS": at_start} if at_start else {}
    command = [sys.executable, "-c", SCRIPT.format(setup=setup)]
    counts = subprocess.check_output(command, env=environment, text=True).split()
    assert counts == [str(expected or cpu_count(only_physical_cores=True))] * 3
