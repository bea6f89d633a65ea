"""Fills free slots: from the queue, and from the jobs that wait for room under a limit.

New jobs come into the worker only here, and under one lock, which is why this also runs `Recovery.compare`.
"""

import threading
from collections.abc import Callable

from msgspec.structs import replace

from stepworker.errors import DatabaseError
from stepworker.rules.records import Move, Row
from stepworker.runtime.attempts import Attempts, Room
from stepworker.runtime.catalogue import Catalogue
from stepworker.runtime.lease import Lease
from stepworker.runtime.limits import Lines
from stepworker.runtime.recovery import Recovery
from stepworker.runtime.refusals import Refusals
from stepworker.runtime.wakeups import Alarm, ClaimerReason
from stepworker.store import jobs, log
from stepworker.store.session import Session

# A statement that we gave up on can still commit much later.
_COMPARE_SECONDS = 10
_SMALL_BATCH = 16  # Waking another thread for a claim of up to this many jobs takes nearly as long as the claim.
_CLAIM_SECONDS = 0.002  # as long as such a claim takes


class Claimer:
    def __init__(
        self,
        alarm: Alarm[ClaimerReason],
        attempts: Attempts,
        catalogue: Catalogue,
        lease: Lease,
        lines: Lines,
        recovery: Recovery,
        refusals: Refusals,
        *,
        batch: int,
        start: Callable[[list[Row]], None],
    ) -> None:
        self._lock = threading.Lock()
        self._alarm, self._attempts, self._catalogue, self._lease = alarm, attempts, catalogue, lease
        self._lines, self._recovery, self._refusals = lines, recovery, refusals
        self._batch, self._start = batch, start
        self._due: set[ClaimerReason] = set()
        self._limited_last = False
        alarm.set("queue")
        alarm.set("compare", _COMPARE_SECONDS)

    @property
    def busy(self) -> bool:
        """Whether jobs may be on their way in."""
        return self._lock.locked()

    def turn(self, session: Session) -> None:
        due = self._alarm.wait(1)
        with self._lock:
            self._due |= due - {"room"}
            self._turn(session)

    def refill(self, session: Session) -> None:
        """For a committer that has freed slots. It wakes the claimer's thread, or else makes the claim itself.

        It does that only if batches are small, there is room for a whole one, and nothing but a claim is due.
        """
        free, slots = self._attempts.room().jobs, self._attempts.slots
        worth_it = self._batch <= _SMALL_BATCH and free >= min(self._batch, slots)
        if not (worth_it and self._due == {"queue"} and self._lock.acquire(timeout=_CLAIM_SECONDS)):
            self._alarm.set("room")
            return
        try:
            self._turn(session)
        finally:
            self._lock.release()

    def _turn(self, session: Session) -> None:
        try:
            self._do_what_is_due(session)
        except DatabaseError:
            # The statement may have committed all the same, so its slots are not free until that is known.
            self._due.add("compare")
            self._alarm.set("compare")
            raise

    def _do_what_is_due(self, session: Session) -> None:
        due = self._due
        if "compare" in due:
            self._recovery.compare(session)
            self._alarm.set("compare", _COMPARE_SECONDS)
            due.remove("compare")
        if "permits" in due:
            self._lines.release_permits(session)
            due.remove("permits")
        # Limited steps and the others take turns to go first, so that neither kind can keep the other from running.
        # The claim does the same among queued jobs of one priority.
        self._limited_last = not self._limited_last
        sources: tuple[ClaimerReason, ...] = ("queue", "limits") if self._limited_last else ("limits", "queue")
        for source in sources:
            if source in due and (room := self._room()).jobs:
                fill = self._claim if source == "queue" else self._lines.admit
                if not fill(session, room):
                    due.remove(source)
        if due.intersection(sources) and self._attempts.room().jobs:
            self._alarm.set("room", 0 if self._lease.covers(self._lease.name) else 0.05)

    def _room(self) -> Room:
        room = self._attempts.room() if self._lease.covers(self._lease.name) else Room(0, 0)
        return Room(min(room.jobs, self._batch), room.bytes)

    def _claim(self, session: Session, room: Room) -> bool:
        """Whether there may be more to claim."""
        refused = self._refusals.ids()
        wanted = {
            "lanes": self._catalogue.lanes,
            "count": room.jobs,
            "bytes": room.bytes,
            "limited_last": self._limited_last,
            "skip": refused,
            "worker": self._lease.name,
        }
        try:
            claimed = jobs.rows(session, session.all("jobs_claim", **wanted))
        except DatabaseError as error:
            if not log.is_about_a_row(session, error):
                raise
            # Each claim must pass all that were refused before, so the more those are, the further this looks.
            wanted["count"] = room.jobs + len(refused) // 8
            self._claim_one_by_one(session, session.all("jobs_claim_candidates", **wanted))
            return True
        self._start(claimed)
        # A claim that has large states may have been cut short by the bytes.
        return len(claimed) == room.jobs or sum(len(job.state) for job in claimed) * 256 >= room.bytes

    def _claim_one_by_one(self, session: Session, candidates: list[tuple[int, str, int, bool]]) -> None:
        """To find the row that the database refuses. The jobs are only taken, with no attempt opened."""
        places = {id: {"step_id": step, "version": version} for id, step, version, _ in candidates}

        def take(ids: list[int]) -> None:
            queued = [job for job in jobs.read(session, ids) if job.status == "queued"]
            moves = [Move(replace(job, status="running", **places[job.id])) for job in queued]
            moved = jobs.move(session, moves, worker=self._lease.name)
            self._start([job for job in moved.values() if job.status == "running"])

        for id in places:
            if not self._room().jobs:
                return
            self._refusals.write(session, [id], take)
