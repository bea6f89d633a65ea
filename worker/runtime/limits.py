"""Starts under a limit. Jobs stand in line in the database, one line for each key, and are let in from its head."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from worker.rules import path
from worker.rules.records import Move, Row
from worker.runtime.parts import Parts
from worker.store import jobs
from worker.store.session import Session

_BUSY_SECONDS = 0.05
_SOON = 10


def wait_for_room(session: Session, name: str, key: str) -> float:
    """0 if there is room, which then stays until the transaction ends. Otherwise, when to ask again."""
    room, wait = _lock(session, name, key)
    return 0 if room else max(wait or _BUSY_SECONDS, 0.001)


def take(
    session: Session, name: str, key: str, worker: str | None, starts: Sequence[tuple[int, int]], id: str | None = None
) -> None:
    ids, tokens = [job for job, _ in starts], [token for _, token in starts]
    session.all("permits_take", id=id, limit_name=name, limit_key=key, worker=worker, ids=ids, tokens=tokens)


def start_alone(parts: Parts, move: Move) -> Move:
    """A job that must run alone cannot be let in by whichever worker has a slot, so it asks for room itself."""
    job = move.job
    assert job.limit_name is not None and job.limit_key is not None
    outside = Move(replace(job, limit_name=None, limit_key=None))
    with parts.pool.session() as session, session.transaction():
        if wait := wait_for_room(session, job.limit_name, job.limit_key):
            return replace(outside, delay=max(wait, 1))
        take(session, job.limit_name, job.limit_key, job.worker, [(job.id, job.token + 1)])
    return path.begin(outside, parts.catalogue.flows[job.workflow].graph)


def _lock(session: Session, name: str, key: str) -> tuple[int, float | None]:
    # Two statements, so that the count is taken with a snapshot from after the lock.
    session.all("limit_lock", limit_name=name, limit_key=key)
    room, wait = session.one("limit_check", limit_name=name, limit_key=key)
    return room, wait


class Doorkeeper:
    def __init__(self, parts: Parts, dispatch: Callable[[Row], None]) -> None:
        self._parts, self._dispatch = parts, dispatch
        self._one_at_a_time = threading.Lock()
        self._not_before = 0.0

    def attend(self, session: Session) -> None:
        """Give back the permits of attempts that are over, and fill free slots from the lines."""
        parts = self._parts
        if not parts.lines.due or time.monotonic() < self._not_before or not self._one_at_a_time.acquire(False):
            return
        try:
            parts.lines.take()
            self.release(session)
            if parts.hand.free > 0:
                self._admit(session)
            elif not parts.hand.draining:
                parts.lines.set()
        except BaseException:
            parts.lines.set()
            raise
        finally:
            self._one_at_a_time.release()

    def release(self, session: Session) -> None:
        hand = self._parts.hand
        busy = [held.began for held in (*hand.snapshot(), *hand.strays) if held.limited]
        starts = [(job.id, job.token + (job.started_at is None)) for job in busy]
        ids, tokens = [job for job, _ in starts], [token for _, token in starts]
        session.all("permits_release", name=self._parts.lease.name, ids=ids, tokens=tokens)

    def expects_work(self, session: Session) -> bool:
        return any(
            line["room"] or (line["wait"] or (0 if line["busy"] else _SOON)) < _SOON for line in self._lines(session)
        )

    def _lines(self, session: Session) -> list[dict[str, Any]]:
        """Those that this worker serves. One made under another version or limit is let in, to be prepared anew."""
        served = []
        for line in session.dicts("limit_lines", workflows=self._parts.catalogue.names):
            flow = self._parts.catalogue.flows[line["workflow"]]
            if (node := flow.graph.nodes.get(line["lane"])) and line["version"] in (flow.version, *flow.upgrades):
                stale = line["version"] != flow.version or node.limit != line["limit_name"]
                served.append(line | {"stale": stale, "room": stale or line["room"]})
        return served

    def _admit(self, session: Session) -> None:
        parts, began = self._parts, time.monotonic()
        lines = self._lines(session)
        # With very many saturated keys a look is slow, and must not crowd out other work.
        if (took := time.monotonic() - began) > _BUSY_SECONDS and len(lines) > 1000:
            self._not_before = began + 5 * took
        open_lines = [line for line in lines if line["room"]]
        for line in lines:
            if line["wait"] is not None:
                parts.lines.set(line["wait"])
        for done, line in enumerate(open_lines):
            parts.lines.set()  # to learn when this line has room next
            share = parts.hand.reserve(-(-parts.hand.free // (len(open_lines) - done)))
            if not share:
                break
            try:
                self._let_in(session, line, share)
            finally:
                parts.hand.unreserve(share)

    def _let_in(self, session: Session, line: dict[str, Any], share: int) -> None:
        parts = self._parts
        graph, worker = parts.catalogue.flows[line["workflow"]].graph, parts.lease.name
        name, key = line["limit_name"], line["limit_key"]
        with session.transaction():
            count = share if line["stale"] else min(share, _lock(session, name, key)[0])
            moves = []
            for job in jobs.rows(session.all("limit_line_head", **line, count=count)):
                move = Move(replace(job, step_id=graph.current(job.step_id), limit_name=None, limit_key=None))
                moves.append(Move(replace(move.job, status="running")) if line["stale"] else path.begin(move, graph))
            rows = [row for row in jobs.move(session, moves, worker=worker).values() if row.status == "running"]
            take(session, name, key, worker, [(row.id, row.token) for row in rows if row.started_at])
        for row in rows:
            self._dispatch(row)
