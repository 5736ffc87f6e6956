"""Progress bars, and a parallel map over threads."""

import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_limits
from tqdm import tqdm

from data_tools.runtime.resources import get_core_count, get_memory_bytes

_BYTES_PER_THREAD = 1.5e9
_THREAD_STATE = threading.local()


def create_progress_bar(title: str, total: int, *, initial_count: int = 0, is_visible: bool = True) -> tqdm:
    """Return a progress bar on standard error. In a log file, it is updated every 30 to 60 seconds."""
    interval_seconds = 0.2 if sys.stderr.isatty() or "ipykernel" in sys.modules else 30
    return tqdm(
        desc=title,
        total=total,
        initial=initial_count,
        disable=not is_visible,
        leave=False,
        mininterval=interval_seconds,
        delay=interval_seconds,
        maxinterval=60,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}",
    )


def get_thread_count() -> int:
    """Return the number of usable cores, limited so that each thread has memory for a 1 mm head."""
    return max(1, min(get_core_count(), int(get_memory_bytes() / _BYTES_PER_THREAD)))


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], *, title: str = ""
) -> Iterator[Result]:
    """Yield `function(item)` in the order of `items`, from a thread pool, with a progress bar if there is a `title`.

    At most two items per thread are pending, which bounds memory. A nested call runs serially in its caller's thread.
    """
    is_serial = len(items) < 2 or getattr(_THREAD_STATE, "in_pool", False)
    with create_progress_bar(title, len(items), is_visible=bool(title)) as bar:
        for result in map(function, items) if is_serial else _map_in_pool(function, items):
            bar.update()
            yield result


def _map_in_pool[Item, Result](function: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    max_pending = 2 * get_thread_count()
    pool = ThreadPoolExecutor(get_thread_count(), initializer=setattr, initargs=(_THREAD_STATE, "in_pool", True))
    with threadpool_limits(1, "blas"):
        try:
            pending = deque(pool.submit(function, item) for item in items[:max_pending])
            for index in range(len(items)):
                result = pending.popleft().result()
                pending.extend(
                    pool.submit(function, item) for item in items[index + max_pending : index + max_pending + 1]
                )
                yield result
        finally:
            pool.shutdown(cancel_futures=True)
