"""Sends moves to the two statements that apply them, and works out the rows that they leave."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from worker.rules.records import Doubt, Memory, Move, Row
from worker.store.session import Session

_encode = msgspec.json.Encoder().encode


class _Advance(Struct, omit_defaults=True, gc=False):
    """A move as the statement jobs_advance reads it. With no next step, the job ends."""

    id: int
    token: int
    seq: int
    state: Raw
    visits: dict[str, int]
    subject: str | None = None
    next: str | None = None
    key: str | None = None
    next_visit: int = 1
    next_once: str | None = None
    settle: float | None = None


class _Wire(Struct, omit_defaults=True, gc=False):
    """A move as the statement jobs_move reads it."""

    id: int
    token: int
    seq: int
    status: str
    step_id: str | None
    visit: int
    attempt: int
    step_number: int
    version: int
    visits: dict[str, int]
    idempotency_key: str
    failures: int = 0
    losses: int = 0
    error: str | None = None
    subject: str | None = None
    deadline: datetime | None = None
    once: str | None = None
    settle: float | None = None
    doubt: Doubt | None = None
    limit_name: str | None = None
    limit_key: str | None = None
    state: Raw | None = None
    start: bool = False
    delay: float | None = None
    timeout: float | None = None
    stopped: bool = False
    memory: Memory | None = None
    kind: str | None = None
    actor: str | None = None
    outcome: str | None = None
    next_step: str | None = None
    event_error: str | None = None
    detail: dict[str, Any] | None = None
    with_input: bool = False
    ahead: bool = False


def write(session: Session, moves: Sequence[Move], worker: str | None) -> dict[int, Row]:
    routine = [_advance(move) for move in moves]
    if not all(routine):
        return _move(session, moves, worker)
    sent, moved = {(move.job.id, move.job.token + 1): move for move in moves}, {}
    for id, token, now, changed in session.all("jobs_advance", moves=_encode(routine).decode()) if moves else ():
        move = sent.pop((id, token))
        job = move.job
        if job.status == "running":
            state = changed or job.state
            moved[id] = replace(job, token=token, seq=job.seq + 1, now=now, state=state, attempt=1, started_at=now)
        else:
            last = move.state and move.state.decode()
            moved[id] = replace(job, token=token, seq=job.seq + 1, now=now, state=last, worker=None, started_at=None)
    return moved | _move(session, list(sent.values()), worker) if sent else moved


def _advance(move: Move) -> _Advance | None:
    j, event = move.job, move.event
    if event is None or event.kind != "succeeded" or event.detail or move.memory or not move.state:
        return None
    if j.status == "succeeded":
        return _Advance(j.id, j.token, j.seq, Raw(move.state), j.visits, j.subject)
    if j.status != "running" or not move.start or j.attempt:
        return None
    onwards = j.step_id, j.idempotency_key, j.visit, j.once, j.settle
    return _Advance(j.id, j.token, j.seq, Raw(move.state), j.visits, j.subject, *onwards)


def _move(session: Session, moves: Sequence[Move], worker: str | None) -> dict[int, Row]:
    sent = {(each.job.id, each.job.token + 1): each for each in moves}
    found = session.all("jobs_move", moves=_encode([_wire(each) for each in moves]).decode(), worker=worker)
    moved = {}
    for id, status, attempt, started_at, deadline, stopped_at, token, seq, now, state in found:
        asked = sent[id, token]
        moved[id] = replace(
            asked.job,
            status=status,
            attempt=attempt,
            started_at=started_at,
            deadline=deadline,
            stopped_at=stopped_at,
            token=token,
            seq=seq,
            now=now,
            worker=worker if status == "running" else None,
            memory=asked.memory or asked.job.memory,
            state=state or (asked.state.decode() if asked.state else asked.job.state),
        )
    return moved


def _wire(move: Move) -> _Wire:
    j = move.job
    # fmt: off
    wire = _Wire(
        j.id, j.token, j.seq, j.status, j.step_id, j.visit, j.attempt, j.step_number, j.version, j.visits,
        j.idempotency_key, j.failures, j.losses, j.error, j.subject, j.deadline, j.once, j.settle, j.doubt,
        j.limit_name, j.limit_key, Raw(move.state) if move.state else None,
        move.start, move.delay, move.timeout, move.stopped, move.memory,
    )
    # fmt: on
    if e := move.event:
        wire.kind, wire.actor, wire.outcome, wire.next_step = e.kind, e.actor, e.outcome, e.next_step
        wire.event_error, wire.detail, wire.with_input, wire.ahead = e.error, e.detail, e.with_input, e.ahead
    return wire
