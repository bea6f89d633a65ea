"""Keeps a job whose row the database refuses, or is slow to write, from holding up the jobs behind it."""

import time
from collections.abc import Callable

from stepworker.runtime.logs import Log
from stepworker.store import log
from stepworker.store.session import Session

_RETRY_SECONDS = 30
_LONGEST_SECONDS = 600
_REST = 20  # Each second that is spent on such jobs puts their next try off by this many.


class Refusals:
    """The jobs that one kind of statement leaves out for a while. For one thread at a time.

    However many or slow they are, they are not tried again until the jobs behind them have had their turn.
    """

    def __init__(self, action: str, log: Log) -> None:
        self._action, self._log = action, log
        self._ids: set[int] = set()
        self._retry_at = 0.0

    def ids(self) -> list[int]:
        if time.monotonic() > self._retry_at:
            self._ids.clear()
        return list(self._ids)

    def write(self, session: Session, ids: list[int], write: Callable[[list[int]], object]) -> None:
        began = time.monotonic()
        if not (ids and (refused := log.write_apart(session, ids, write))):
            return
        now = time.monotonic()
        retry_at = max(self._retry_at, now) if self._ids else now + _RETRY_SECONDS
        self._retry_at = min(retry_at + _REST * (now - began), now + _LONGEST_SECONDS)
        for id, error in refused:
            self._ids.add(id)
            self._log.error("write_refused", job=id, action=self._action, sqlstate=error.sqlstate)
