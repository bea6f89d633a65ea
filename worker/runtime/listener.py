"""Turns NOTIFY into hints. Nothing depends on it but latency."""

import time

from worker.runtime.parts import Parts
from worker.store.connection import translated
from worker.store.database import Link
from worker.store.session import Session

_PING_SECONDS = 15


class Listener:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._listening_on: Session | None = None
        self._ping_at = 0.0
        self._behind_pooler = False

    def turn(self, link: Link) -> None:
        parts = self._parts
        if self._behind_pooler:
            link.close()
            parts.services.stopping.wait()
            return
        with link.session() as session:
            if session.behind_pooler:  # LISTEN would succeed there, and deliver nothing.
                self._behind_pooler = True
                return
            if session is not self._listening_on or time.monotonic() > self._ping_at:
                session.listen()  # Repeating it shows whether the connection still answers.
                self._listening_on, self._ping_at = session, time.monotonic() + _PING_SECONDS
                parts.hand.hint()
            with translated():
                for notice in session.connection.notifies(timeout=0.2):
                    if notice.payload == "queued":
                        parts.hand.hint()
                    else:
                        parts.timers.set(0.02)
