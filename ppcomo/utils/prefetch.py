"""Work that is done ahead of the loop that needs it."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor


def prefetch_map[A, B](
    work: Callable[[A], B], items: Iterable[A], workers: int
) -> Generator[B, None, None]:
    """`map`, with a bounded number of results made ahead by threads.

    Decoding and resizing release the interpreter lock, and threads need no shared memory and
    can't be left behind.
    """
    if not workers:
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(workers, "loader")
    pending: deque[Future[B]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
