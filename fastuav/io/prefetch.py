"""Working ahead of the network on threads, in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")
_R = TypeVar("_R")
THREADS = min(os.cpu_count() or 1, 8)
_MAX_BYTES_AHEAD = 2**29


def prefetch(
    work: Callable[[_T], _R],
    items: Iterable[_T],
    lead: int,
    weigh: Callable[[_T], int] = lambda _: 0,
    threads: int = THREADS,
) -> Generator[_R, None, None]:
    """`map`, on threads that keep a bounded number of results ready: `lead`, and one for each thread.

    `weigh` gives the bytes that an item's work takes. Fewer are then ready where they are large, down to one.
    If `items` raises, the work that has begun is yielded first.
    """
    pool = ThreadPoolExecutor(threads)
    pending: deque[tuple[Future[_R], int]] = deque()
    failure: BaseException | None = None

    def until_failure() -> Generator[_T, None, None]:
        nonlocal failure
        try:
            for item in items:  # noqa: UP028 - `yield from` would close `items`, which is the caller's
                yield item
        except (Exception, KeyboardInterrupt) as error:
            failure = error

    try:
        for item in until_failure():
            weight = weigh(item)
            while pending and weight + sum(each for _, each in pending) > _MAX_BYTES_AHEAD:
                yield pending.popleft()[0].result()
            pending.append((pool.submit(work, item), weight))
            if len(pending) > lead + threads:
                yield pending.popleft()[0].result()
        while pending:
            yield pending.popleft()[0].result()
        if failure:
            raise failure
    finally:
        pool.shutdown(cancel_futures=True)
