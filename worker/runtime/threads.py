"""Where users' code runs: a pool of threads for `def`, and one event loop for `async def`."""

import asyncio
import contextvars
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from enum import Enum, auto
from typing import Any, TypeVar

T = TypeVar("T")
_Work = tuple[Callable[[Any], None], Any]
_Turn = Callable[[], bool]

_LOOKOUT_SECONDS = 0.005  # as long as Python lets a thread that computes keep the GIL

_STEP_THREADS: contextvars.ContextVar[set[Future[Any]]] = contextvars.ContextVar("step_threads")


class _State(Enum):
    WOKEN = auto()
    BUSY = auto()
    LOOKOUT = auto()


_WOKEN, _BUSY, _LOOKOUT = _State


class ThreadPool:
    """Daemon threads, started as needed: a step that never returns must not keep the process from exiting.

    While work waits, one free thread is always awake. It gets the GIL when the others block, takes the next piece of
    work, and wakes another. So no work waits for a blocked thread, and any number of quick steps need only a few.

    A thread that was woken for nothing becomes the lookout: it looks again after 5 ms, and until then the busy threads
    wake no other. Waking one costs as much as several quick steps.
    """

    def __init__(self, name: str, on_fault: Callable[[BaseException], None], *, most: float = float("inf")) -> None:
        self.on_fault = on_fault
        self._name, self._most = name, most
        self._lock = threading.Lock()
        self._work: deque[_Work] = deque()
        self._turns: deque[_Turn] = deque()
        self._awake = 0  # threads that are free, and about to look for work
        self._lookout = False
        self._in_turn: set[int] = set()  # these threads are about to be free
        self._at_lock: set[threading.Lock] = set()  # these are free, and wait for the lock
        self._asleep: list[threading.Lock] = []  # each thread waits for its own
        self._threads: list[threading.Thread] = []
        self._closed = False
        self._pid = os.getpid()

    @property
    def waiting(self) -> int:
        return len(self._work)

    def submit(self, function: Callable[[T], None], argument: T) -> None:
        self.submit_all([(function, argument)])

    def submit_all(self, work: Sequence[_Work]) -> None:
        """Work begins in the order given."""
        with self._lock:
            self._work += work
            if work and not (self._awake or (self._lookout and threading.get_ident() in self._in_turn)):
                self._wake_one()

    def repeat(self, turn: _Turn) -> None:
        """Call it again and again, until it returns False. It must not raise.

        After a turn, its thread does the work that waits, and then takes the next turn. So quick steps run between two
        commits with no change of thread. If that work blocks or computes, a free thread takes the turn first.
        """
        with self._lock:
            self._turns.append(turn)
            self._wake_one()

    def call(self, function: Callable[[], T]) -> Future[T]:
        def run(result: Future[T]) -> None:
            try:
                result.set_result(function())
            except BaseException as error:
                result.set_exception(error)

        self.submit(run, future := Future[T]())
        return future

    def close(self, seconds: float) -> None:
        """What has been submitted gets this long to end."""
        with self._lock:
            self._closed = True
            while self._asleep:
                self._wake_one()
        deadline = time.monotonic() + seconds
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _wake_one(self) -> None:
        if self._asleep:
            self._asleep.pop().release()
            self._awake += 1
        elif len(self._threads) < self._most:
            thread = threading.Thread(target=self._serve, name=f"stepworker-{self._name}", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:  # The system allows no more threads.
                self.on_fault(error)
            else:
                self._threads.append(thread)
                self._awake += 1

    def _serve(self) -> None:
        sleep, state = threading.Lock(), _WOKEN
        sleep.acquire()
        turn: _Turn | None = None
        while os.getpid() == self._pid:  # A child that a step has forked must not go on with its parent's work.
            self._at_lock.add(sleep)
            with self._lock:
                self._at_lock.remove(sleep)
                self._awake -= state is _WOKEN
                self._lookout &= state is not _LOOKOUT
                if turn:
                    self._turns.append(turn)
                turn, work = self._take(state)
                if turn or work:
                    state = _BUSY
                elif self._closed:
                    return
                elif state is _WOKEN and not self._lookout:
                    state, self._lookout = _LOOKOUT, True
                else:
                    state = _WOKEN
                    self._asleep.append(sleep)
            if work:
                self._do(*work)
            elif turn:
                self._in_turn.add(threading.get_ident())
                turn = turn if turn() else None
                self._in_turn.remove(threading.get_ident())
            elif state is _LOOKOUT:
                time.sleep(_LOOKOUT_SECONDS)
            else:
                sleep.acquire()

    def _take(self, state: _State) -> tuple[_Turn | None, _Work | None]:
        if not (self._awake or self._lookout or self._at_lock) and len(self._turns) + len(self._work) > 1:
            self._wake_one()
        # A turn is left waiting only if a free thread is on its way, which is not so when no more can be started.
        if self._work and (not self._turns or (state is _BUSY and (self._awake or self._lookout))):
            return None, self._work.popleft()
        return self._turns.popleft() if self._turns else None, None

    def _do(self, function: Callable[[T], None], argument: T) -> None:
        try:
            contextvars.Context().run(function, argument)  # What one job binds must not show in the next.
        except BaseException as error:
            self.on_fault(error)


def watch_threads() -> set[Future[Any]]:
    """From now on, this holds the current task's calls of `asyncio.to_thread` that have not ended."""
    _STEP_THREADS.set(running := set[Future[Any]]())
    return running


class _Threads(ThreadPoolExecutor):
    """Notes which step each `asyncio.to_thread` call is for: cancelling its task does not stop the thread."""

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = super().submit(fn, *args, **kwargs)
        if (running := _STEP_THREADS.get(None)) is not None:
            running.add(future)
            future.add_done_callback(running.discard)
        return future


class EventLoop:
    """An event loop in a thread of its own, started on first use."""

    def __init__(self, *, slots: int) -> None:
        self.rounds = 0  # how often it has started the coroutines that were waiting
        self._slots = slots
        self._closing = False
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._thread = threading.Thread(target=self._serve, name="stepworker-loop", daemon=True)
        self._pending: deque[Coroutine[Any, Any, None]] = deque()
        self._woken = False

    @property
    def loop(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                self._loop = asyncio.new_event_loop()
                # asyncio's own has a handful of threads, for which steps would queue.
                self._loop.set_default_executor(_Threads(self._slots + 32, "stepworker-to-thread"))
                self._thread.start()
            return self._loop

    @property
    def alive(self) -> bool:
        """After `close`: a task that will not be cancelled, or a thread of `asyncio.to_thread`, is still running."""
        return self._thread.is_alive()

    @property
    def behind(self) -> bool:
        """Whether coroutines are waiting to be started."""
        return bool(self._pending)

    def submit(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """The coroutine must report its own errors, and keep its task alive while that waits for no timer."""
        self._pending.append(coroutine)
        if not self._woken:  # Waking the loop is a system call, so a batch shares one.
            self._woken = True
            self.loop.call_soon_threadsafe(self._start_pending, context=contextvars.Context())

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def close(self, seconds: float) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._stop)
            self._thread.join(seconds)

    def _stop(self) -> None:
        self._closing = True
        self.loop.stop()

    def _start_pending(self) -> None:
        self._woken = False
        self.rounds += 1
        start = self.loop.create_task
        while self._pending:
            start(self._pending.popleft())

    def _serve(self) -> None:
        # On its way out, the runner cancels the tasks that steps have left behind.
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            while not self._closing:
                # asyncio lets these escape from a task that a step started. Whoever awaits that task gets them too.
                with suppress(SystemExit, KeyboardInterrupt):
                    runner.get_loop().run_forever()
