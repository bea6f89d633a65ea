"""Where results wait for their commit, and how a writer is called to them."""

import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from worker.runtime.threads import Runners

T = TypeVar("T")
Writer = Callable[[], None]


class Outbox(Generic[T]):
    """A writer has no thread of its own: its turn is work for the runners, and queues behind the steps that are ready.

    So the thread that has run a batch of quick steps commits it too, and then runs the next. Handing each batch to
    another thread and back would cost a tenth of the rate.
    """

    def __init__(self, runners: Runners, *, batch: int) -> None:
        self.results: deque[T] = deque()
        self._runners, self._batch = runners, batch
        self._lock = threading.Lock()
        self._idle: deque[Writer] = deque()  # Taking turns, each finds out whether its connection works.
        self._rung = False  # since the last turn began
        self._called = False  # a writer is on its way

    def put(self, result: T) -> None:
        self.results.append(result)
        if not self._called:
            self.ring()

    def ring(self) -> None:
        """A turn will begin after this call."""
        with self._lock:
            self._rung = True
            if self._called or not self._idle:
                return
            self._called, writer = True, self._idle.popleft()
        self._runners.submit(self._answer, writer, behind=self._batch)

    def employ(self, writers: Iterable[Writer]) -> None:
        self._idle += writers
        self.ring()

    def _answer(self, writer: Writer) -> None:
        with self._lock:
            self._called = self._rung = False
        while True:
            writer()
            with self._lock:
                if not self._rung:
                    self._idle.append(writer)
                    return
                self._rung = False
