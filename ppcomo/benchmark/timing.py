"""Timing contenders side by side. Machines drift, so they take turns and only ratios count."""

import math
import os
import pickle
import platform
import signal
import statistics
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib import metadata
from itertools import product
from pathlib import Path
from subprocess import PIPE, Popen
from time import perf_counter
from typing import Any

import psutil

from ppcomo.config import Config, load_config
from ppcomo.process import child_environment, thread_count
from ppcomo.utils import user_code
from ppcomo.utils.errors import RunError, UserError, suggest

MOST_WARM_UPS = 6

AfterStep = Callable[[int], None]
Loop = Callable[[AfterStep], None]
"""Works for ever, and reports the number of images after each step."""


@dataclass(frozen=True)
class BenchmarkOptions:
    """What the user asked to time. A suite uses its own default for whatever is empty."""

    models: Sequence[str] = ()
    sizes: Sequence[int] = ()
    batches: Sequence[int] = ()
    precisions: Sequence[str] = ()
    peers: Sequence[str] = ()
    overrides: Sequence[str] = ()
    rounds: int = 3
    seconds: float = 1.0
    """The least length of one contender's turn."""

    def networks(self, models: Sequence[str], size: int) -> list[tuple[str, int]]:
        return list(product(self.models or models, self.sizes or [size]))

    def check_peers(self, known: Collection[str]) -> None:
        for peer in self.peers:
            if peer not in known:
                raise UserError(f"{peer} is not a peer in this suite. {suggest(peer, known)}")

    def config(self, model: str, size: int, classes: int, *settings: str) -> Config:
        arch, shape = f"{{name: {model}, class_num: {classes}}}", f"[3, {size}, {size}]"
        settings = f"Arch={arch}", f"Global.image_shape={shape}", *settings, *self.overrides
        return load_config("base/paper", settings)


@dataclass
class Measurement:
    rounds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    took_turns: bool = True
    """False if the contenders' processes were too large to be alive together."""

    @property
    def median(self) -> float:
        return statistics.median(self.rounds)

    @property
    def spread(self) -> float:
        """Half the range of the rounds, as a share of the median."""
        return (max(self.rounds) - min(self.rounds)) / 2 / self.median

    def __str__(self) -> str:
        digits = 0 if self.median >= 100 else 1 if self.median >= 10 else 2
        return f"{self.median:,.{digits}f}" + f" ±{self.spread:.0%}" * (len(self.rounds) > 1)


def describe_machine() -> str:
    facts = [f"{platform.system()} on {platform.machine()}", f"{thread_count()} threads"]
    for package in ("paddlepaddle", "paddlepaddle-gpu", "torch", "onnxruntime", "openvino"):
        with suppress(metadata.PackageNotFoundError):
            facts.append(f"{package} {metadata.version(package)}")
    return ", ".join(facts)


def seconds_per_call(work: Callable[[], object], at_least: float = 0) -> float:
    """The mean of one call, or of as many as fill `at_least` seconds."""
    calls, start = 0, perf_counter()
    while not calls or perf_counter() - start < at_least:
        work()
        calls += 1
    return (perf_counter() - start) / calls


def interleave(turns: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Measurement]:
    """Call each contender's turn, which returns its figure, once a round. Warm them up first."""
    results = {name: Measurement() for name in turns}
    for _, name in product(range(rounds), turns):
        results[name].rounds.append(turns[name]())
    return results


@contextmanager
def start_python(*arguments: str, one_thread: bool = False, **options: Any) -> Iterator[Any]:
    """A child process, whose output is piped here, and which ends with the block."""
    environment = child_environment() | ({"OMP_NUM_THREADS": "1"} if one_thread else {})
    with Popen([sys.executable, *arguments], env=environment, stdout=PIPE, **options) as child:
        try:
            yield child
        finally:
            child.kill()


def interleave_processes(
    loops: Mapping[str, Loop], options: BenchmarkOptions, one_thread: Collection[str] = ()
) -> dict[str, Measurement]:
    """Images a second, with a process for each loop. One that runs out of memory has no result."""
    results, waiting = {}, list(loops)
    while waiting:
        with ExitStack() as stack, suppress(MemoryError):
            alive: dict[str, _Worker] = {}
            while waiting and _has_room(alive.values()):
                name = waiting.pop(0)
                child = start_python("-m", __name__, one_thread=name in one_thread, stdin=PIPE)
                with suppress(MemoryError):
                    alive[name] = _Worker(stack.enter_context(child), loops[name], options.seconds)
            rates = interleave({name: it.turn for name, it in alive.items()}, options.rounds)
            for name, it in alive.items():
                together = len(alive) == len(loops)
                results[name] = Measurement(rates[name].rounds, it.peak_bytes, together)
    return results


class _Worker:
    """Hands a loop to `_work` in a child process, and warms it up."""

    def __init__(self, child: Any, loop: Loop, seconds: float) -> None:
        self._child = child
        self.turn((loop, seconds, user_code.imported))
        for _ in range(MOST_WARM_UPS):  # While a heap still grows, page faults slow its steps.
            before = self.peak_bytes
            self.turn()
            if self.peak_bytes < 1.02 * before:
                break

    def turn(self, message: object = None) -> float:
        try:
            os.write(self._child.stdin.fileno(), pickle.dumps(message))
            answer = pickle.load(self._child.stdout)
        except (EOFError, BrokenPipeError):
            if self._child.wait() == -9:  # How Linux ends a process when memory runs out.
                raise MemoryError from None
            raise RunError("a contender crashed; its own message is above") from None
        if isinstance(answer, Exception):
            raise answer
        rate, self.peak_bytes = answer
        return rate


def _has_room(alive: Collection[_Worker]) -> bool:
    return all(psutil.virtual_memory().available > 2.5 * it.peak_bytes for it in alive)


def _work() -> None:
    """The child's side: it times its loop's steps, and stands still between its turns."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = os.dup(1)
    os.dup2(2, 1)
    with suppress(OSError):  # If memory runs out, Linux should end this and nothing of the user's.
        Path("/proc/self/oom_score_adj").write_text("1000")
    loop, seconds, files = pickle.load(sys.stdin.buffer)
    images, start = 0, -math.inf  # The first step is a turn of its own.

    def after_step(count: int) -> None:
        nonlocal images, start
        images += count
        if (elapsed := perf_counter() - start) > seconds:
            os.write(parent, pickle.dumps((images / elapsed, _peak_bytes())))
            pickle.load(sys.stdin.buffer)
            images, start = 0, perf_counter()

    try:
        for file in files:
            user_code.import_file(file)
        loop(after_step)
    except (UserError, RunError) as error:
        os.write(parent, pickle.dumps(error))


def _peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # Where getrusage would start from the parent's peak.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


if __name__ == "__main__":
    _work()
