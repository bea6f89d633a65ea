"""Small sweeps that every worker runs: timers, rescues, parents, schedules. Row locks take the place of a leader."""

import random
import time

from worker.errors import DatabaseError
from worker.rules import outcomes
from worker.runtime.limits import Doorkeeper
from worker.runtime.parts import Parts
from worker.runtime.schedules import Ticker
from worker.store import jobs
from worker.store.database import Link
from worker.store.session import Session

_POLL_SECONDS = 1.6
_TIDY_SECONDS = 30
_SWEEP = 1000


class Upkeep:
    def __init__(self, parts: Parts, doorkeeper: Doorkeeper, *, until_idle: bool) -> None:
        self.idle = False
        self._parts, self._doorkeeper, self._until_idle = parts, doorkeeper, until_idle
        self._ticker = Ticker(parts)
        self._tidy_at = 0.0
        # After an outage every lease has run out. This is how long the others get to renew theirs.
        self._grace = min(parts.lease.seconds, 5)
        self._reap_from: float | None = 0.0  # None during an outage
        parts.timers.set()

    def turn(self, link: Link) -> None:
        parts = self._parts
        parts.timers.wait(0.1 if self._until_idle else _POLL_SECONDS * random.uniform(0.95, 1.15))
        if parts.services.stopping.is_set():
            return
        try:
            with link.session() as session:
                self._sweep(session)
        except DatabaseError:
            self._reap_from = None
            parts.timers.set()
            raise
        finally:
            parts.hand.wake()  # NOTIFY is a hint; this is the guarantee.

    def _sweep(self, session: Session) -> None:
        parts = self._parts
        woken, due_in, lost, children, lines, schedules = session.one("upkeep_tick")
        if self._reap_from is None:
            self._reap_from = time.monotonic() + self._grace
        if lines:
            parts.lines.set()
        if lost:
            self._rescue(session, reap=time.monotonic() > self._reap_from)
        reported, parents = session.one("parents_wake") if children else (0, 0)
        ticked = self._ticker.fire(session, schedules) if schedules and not parts.hand.draining else False
        if woken or parents:
            session.all("workers_notify", what="queued")
        if woken == _SWEEP or reported == _SWEEP or ticked:
            parts.timers.set()
        elif due_in is not None:
            parts.timers.set(max(due_in, 0.01))
        if time.monotonic() > self._tidy_at:
            self._tidy(session)
        if self._until_idle and not ticked:
            self.idle = self._is_idle(session)

    def _rescue(self, session: Session, *, reap: bool) -> None:
        parts = self._parts
        if reap:
            # Never itself: a process that has stalled renews its lease, unless another worker has found it first.
            for (name,) in session.all("workers_reap", grace=self._grace, name=parts.lease.name):
                parts.log.events.warning("worker_lost", worker=name)
        while True:
            with session.transaction():
                lost = jobs.rows(session.all("jobs_lost", workflows=parts.catalogue.names))
                moves = [outcomes.rescue(job) for job in lost]
                moved = jobs.move(session, moves)
            if not lost:
                break
            session.all("workers_notify", what="queued")
            for job, move in zip(lost, moves, strict=True):
                parts.moved(job, move, moved[job.id])
        self._tidy(session)
        parts.lines.set()

    def _tidy(self, session: Session) -> None:
        self._tidy_at = time.monotonic() + _TIDY_SECONDS
        session.all("doubts_orphaned")
        session.all("permits_release", name="", ids=[], tokens=[])
        session.all("permits_expire")
        session.all("workers_forget")

    def _is_idle(self, session: Session) -> bool:
        hand, catalogue = self._parts.hand, self._parts.catalogue
        # Jobs pass between the lines and the rest while we look, so the lines are read before and after.
        return (
            hand.empty
            and not self._doorkeeper.expects_work(session)
            and not session.value("work_remains", lanes=catalogue.lanes, workflows=catalogue.names)
            and not self._doorkeeper.expects_work(session)
            and hand.empty
        )
