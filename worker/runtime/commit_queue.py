"""Where results and the events of calls wait for a committer."""

import heapq
import threading
import time
from collections import deque
from itertools import count
from typing import Protocol

_BATCH_BYTES = 4 * 1024 * 1024


class Write(Protocol):
    retries: int
    slow: bool  # the database has timed out on it

    @property
    def size(self) -> int: ...


class CommitQueue:
    """There is no timer: a lone write goes at once, and under load a batch is what arrived during the last commit."""

    def __init__(self, batch: int) -> None:
        self._batch = batch
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._ready: deque[Write] = deque()
        self._later: list[tuple[float, int, Write]] = []
        self._order = count()
        self._awaited = False  # set before each look at `_ready`, so no write goes unnoticed
        self._closed = False

    def put(self, write: Write) -> None:
        """It seldom takes the lock, so that steps do not queue for it: see `when_free` in gil.py."""
        self._ready.append(write)
        if self._awaited:
            with self._lock:
                self._awaited = False
                self._changed.notify_all()

    def retry(self, write: Write, *, first: float, longest: float) -> None:
        """After a delay that doubles with each retry of this write."""
        at = time.monotonic() + min(first * 2 ** min(write.retries, 20), longest)
        write.retries += 1
        with self._lock:
            heapq.heappush(self._later, (at, next(self._order), write))
            self._changed.notify_all()

    def take(self, longest: float) -> list[Write]:
        """A batch, or nothing after `longest` seconds."""
        deadline = time.monotonic() + longest
        with self._lock:
            while True:
                now, self._awaited = time.monotonic(), True
                while self._later and self._later[0][0] <= now:
                    self._ready.append(heapq.heappop(self._later)[2])
                if self._ready or self._closed or now >= deadline:
                    return self._cut_batch()
                self._changed.wait(min(deadline, self._later[0][0] if self._later else deadline) - now)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify_all()

    def _cut_batch(self) -> list[Write]:
        batch: list[Write] = []
        size = 0
        while self._ready and len(batch) < self._batch and size <= _BATCH_BYTES:
            batch.append(write := self._ready.popleft())
            size += write.size
        return batch
