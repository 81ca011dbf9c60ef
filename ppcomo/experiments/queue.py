"""Trainings in their order, within a time limit.

Each is a process of its own, so a crash or a lack of memory ends only that one.
"""

import json
import logging
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Thread
from typing import IO, NamedTuple

from ppcomo.config import Config
from ppcomo.experiments.jobs import Data, Job
from ppcomo.process import child_environment, thread_count
from ppcomo.utils import user_code
from ppcomo.utils.signals import stop_requests

log = logging.getLogger(__name__)
POLL_SECONDS = 0.1
# On Windows SIGTERM kills at once. Ctrl-Break can be handled, and goes to a whole process group.
_STOP_SIGNAL = getattr(signal, "CTRL_BREAK_EVENT", signal.SIGTERM)
_OWN_GROUP = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)


class Exit(NamedTuple):
    status: int
    message: str


def run_queue(jobs: Sequence[Job], deadline: float, at_once: int) -> tuple[dict[Job, Exit], bool]:
    """Train until all is done, `time.monotonic()` passes `deadline`, or a signal comes.

    Returns the failures, and whether it was a signal.
    """
    failures: dict[Job, Exit] = {}
    unavailable: dict[Data, Exit] = {}
    waiting, at_once = enumerate(jobs, start=1), max(1, min(at_once, len(jobs)))
    threads = max(1, thread_count() // at_once)

    def must_stop() -> bool:
        return stop.is_set() or time.monotonic() >= deadline

    def take_jobs() -> None:
        for number, job in waiting:
            if must_stop():
                break
            if job.data in unavailable:  # One failed download is enough.
                failures[job] = unavailable[job.data]
                continue
            log.info("Run %d of %d: %s", number, len(jobs), job)
            prefix = f"[Run {number}]" * (at_once > 1)
            end = train_in_subprocess(job.config, must_stop, threads, prefix)
            if end.status == 0 and not job.finished_run():
                folder = job.config.output_dir
                end = Exit(2, f"metrics.jsonl or config.yaml in {folder} is lost or damaged")
            if end.status and not must_stop():
                log.error("%s failed; going on with the rest", job)
                failures[job] = end
                if job.data.missing and Data.of(job.config).missing:
                    unavailable[job.data] = end

    with stop_requests() as stop, ThreadPoolExecutor(at_once) as pool:
        others = [pool.submit(take_jobs) for _ in range(at_once - 1)]
        take_jobs()
        for it in others:
            it.result()
        return failures, stop.is_set()


def train_in_subprocess(
    config: Config, must_stop: Callable[[], bool], threads: int, prefix: str
) -> Exit:
    """`ppcomo train` in a new process, which is asked to save and stop once `must_stop()`."""
    last_lines: deque[str] = deque(maxlen=20)
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "queued.yaml")
        path.write_text(json.dumps(config.to_tree(), ensure_ascii=False), "utf-8")
        command = [sys.executable, "-m", "ppcomo", "train", "-c", str(path)]
        with subprocess.Popen(
            [*command, *(f"--import={file}" for file in user_code.imported)],
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env=child_environment() | {"OMP_NUM_THREADS": str(threads)},
            errors="replace",
            creationflags=_OWN_GROUP,
        ) as child:
            relay = Thread(target=_relay, args=(child.stderr, last_lines, must_stop, prefix))
            relay.start()
            while child.poll() is None and not must_stop():
                time.sleep(POLL_SECONDS)
            child.send_signal(_STOP_SIGNAL)
            relay.join()
    return Exit(child.returncode, _cause(child.returncode, last_lines))


def _relay(
    stream: IO[str], last_lines: deque[str], must_stop: Callable[[], bool], prefix: str
) -> None:
    for line in stream:
        last_lines.append(line)
        # A stop that we asked for is no error.
        shown = line.removeprefix("error: ") if must_stop() else line
        with suppress(OSError):  # A closed terminal must not end the queue.
            print(prefix + shown, end="", file=sys.stderr, flush=True)


def _cause(status: int, last_lines: Sequence[str]) -> str:
    if status < 0:
        return f"killed by signal {-status}"
    _, found, message = "".join(["\n", *last_lines]).rpartition("\nerror: ")
    return (message if found or not last_lines else last_lines[-1]).strip()
