"""Spreads one batch's jobs over the spare cores.

No thread outlives the batch, so there is nothing to close, and nothing for a fork to lose.
"""

from __future__ import annotations

import contextlib
import itertools
import multiprocessing
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Callable, Generator, Iterator

# The one thread that takes the results can't keep up with more than these.
_MOST_THREADS = 3


def results_of(jobs: Iterator[Callable[[], Any]]) -> Generator[Any, None, None]:
    """Each job's result in order, while threads work on the next few."""
    threads = _spare_cores()
    first = list(itertools.islice(jobs, 2))
    jobs = itertools.chain(first, jobs)
    if not threads or len(first) < 2:
        yield from (job() for job in jobs)
        return
    tasks: deque[_Task] = deque()
    with ThreadPoolExecutor(threads, "mxbridge-decode") as pool:
        while True:
            more = itertools.islice(jobs, 2 * threads + 1 - len(tasks))
            tasks.extend([_Task(job, pool) for job in more])
            if not tasks:
                return
            # Sooner than wait for a thread, take on a job that none has begun.
            while not tasks[0].future.done() and any(task.take_over() for task in tasks):
                pass
            yield tasks.popleft().future.result()


class _Task:
    def __init__(self, job: Callable[[], Any], pool: ThreadPoolExecutor) -> None:
        self._job = job
        self.future: Future[Any] = Future()
        with contextlib.suppress(RuntimeError):  # No thread starts once the main one has ended.
            self.future = pool.submit(job)

    def take_over(self) -> bool:
        """Do the job in this thread, unless another has begun it."""
        if not self.future.cancel():
            return False
        self.future = Future()
        try:
            self.future.set_result(self._job())
        except Exception as error:  # It waits for its turn, since an earlier job may fail too.
            self.future.set_exception(error)
        return True


def _spare_cores() -> int:
    # A loader's workers already share the cores between them.
    if multiprocessing.current_process().daemon:
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min((cores or 1) - 1, _MOST_THREADS)
