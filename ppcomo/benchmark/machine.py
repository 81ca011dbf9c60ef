"""What a benchmark ran on."""

import platform
from contextlib import suppress
from importlib import metadata

from ppcomo.process import thread_count

_PACKAGES = ("paddlepaddle", "paddlepaddle-gpu", "torch", "onnxruntime", "openvino")


def describe_machine() -> str:
    facts = [f"{platform.system()} on {platform.machine()}", f"{thread_count()} threads"]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts.append(f"{package} {metadata.version(package)}")
    return ", ".join(facts)
