"""Contenders in processes of their own, which take turns at the processor."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from time import perf_counter

import psutil

from ppcomo.benchmark.timing import Measured, Request, interleave
from ppcomo.utils import user_code
from ppcomo.utils.errors import RunError, UserError

Tick = Callable[[int], None]
Contender = Callable[[Tick], None]
"""Works for ever, and calls `tick` with the number of images after each step."""


@dataclass(frozen=True)
class Result:
    rate: Measured
    peak_bytes: int
    took_turns: bool
    """False if the contenders were too large to be alive together."""


class _Pacer:
    """In a contender's process: times its steps, and holds it still between its turns."""

    def __init__(self, parent: Connection, seconds: float) -> None:
        self._parent, self._seconds = parent, seconds
        self._images = 0
        self._start: float | None = None

    def tick(self, images: int) -> None:
        self._images += images
        elapsed = perf_counter() - self._start if self._start else None
        if elapsed is None or elapsed >= self._seconds:
            self._parent.send((self._images / (elapsed or 1), _peak_bytes()))
            self._parent.recv()
            self._images, self._start = 0, perf_counter()


def _peak_bytes() -> int:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # Where getrusage would start from the parent's peak.
        return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _compete(contender: Contender, parent: Connection, seconds: float, files: list[Path]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.dup2(2, 1)
    with suppress(OSError):  # If memory runs out, Linux should end this and nothing of the user's.
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        for file in files:
            user_code.import_file(file)
        contender(_Pacer(parent, seconds).tick)
    except (UserError, RunError) as error:
        parent.send(error)


class _Process:
    """Starts a contender, and waits for its first step, which warms it up."""

    def __init__(self, contender: Contender, seconds: float) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        arguments = (contender, theirs, seconds, user_code.imported)
        self._process = context.Process(target=_compete, args=arguments, daemon=True)
        self._process.start()
        theirs.close()
        self._receive()

    def turn(self) -> float:
        self._pipe.send(None)
        return self._receive()

    def _receive(self) -> float:
        try:
            answer = self._pipe.recv()
        except EOFError:
            self._process.join()
            if self._process.exitcode == -9:  # How Linux ends a process when memory runs out.
                raise MemoryError from None
            raise RunError("a contender crashed; its own message is above") from None
        if isinstance(answer, Exception):
            raise answer
        rate, self.peak_bytes = answer
        return rate

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def compete(contenders: Mapping[str, Contender], request: Request) -> dict[str, Result]:
    """A contender that runs out of memory has no result."""
    results: dict[str, Result] = {}
    waiting = dict(contenders)
    while waiting:
        with ExitStack() as stack, suppress(MemoryError):
            alive: dict[str, _Process] = {}
            while waiting and _room_for_another(alive):
                name = next(iter(waiting))
                with suppress(MemoryError):
                    process = _Process(waiting.pop(name), request.seconds)
                    alive[name] = stack.enter_context(closing(process))
            rates = interleave({name: it.turn for name, it in alive.items()}, request.rounds)
            for name, process in alive.items():
                together = len(alive) == len(contenders)
                results[name] = Result(rates[name], process.peak_bytes, together)
    return results


def _room_for_another(alive: Mapping[str, _Process]) -> bool:
    largest = max((process.peak_bytes for process in alive.values()), default=0)
    return psutil.virtual_memory().available > 2.5 * largest
