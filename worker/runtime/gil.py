"""How the worker's threads get on with the GIL, which they share with any number of steps."""

import sys
import threading
import time
from typing import ClassVar

_HURRIED_SECONDS = 0.0002


def when_free(lock: threading.Lock) -> threading.Lock:
    """For `with`, on a lock that every step needs for a moment: lets others run until it is free, rather than queue.

    A lock goes to a waiter that has yet to get the GIL, so once threads queue for it, they go on queueing. Each step
    then costs several changes of thread, and the pool, to which they look blocked, starts ever more.
    """
    while lock.locked():
        time.sleep(0)
    return lock


class Hurry:
    """While any is on, a thread that computes must hand on the GIL much sooner than Python's usual 5 ms.

    Connecting waits for the GIL dozens of times, each time behind every step that computes. With 16 such steps, that
    would take longer than other workers wait for a lease's connection to come back.
    """

    _lock = threading.Lock()
    _on: ClassVar[set["Hurry"]] = set()  # The setting is the whole process's, which may have several workers.
    _usual = 0.0

    def __init__(self) -> None:
        self._closed = False

    def start(self) -> None:
        with Hurry._lock:
            if self._closed:
                return
            if not Hurry._on:
                Hurry._usual = sys.getswitchinterval()
                sys.setswitchinterval(min(Hurry._usual, _HURRIED_SECONDS))
            Hurry._on.add(self)

    def stop(self) -> None:
        with Hurry._lock:
            if Hurry._on == {self}:
                sys.setswitchinterval(Hurry._usual)
            Hurry._on.discard(self)

    def close(self) -> None:
        self._closed = True
        self.stop()
