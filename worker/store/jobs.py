"""Reads and writes the rows of jobs for the rules."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import groupby
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from worker.rules.history import Entry
from worker.rules.records import NO_MEMORY, Doubt, Memory, Move, Note, Row
from worker.store.session import Session
from worker.workflow.graph import Graph

_encode = msgspec.json.Encoder().encode
_visits = msgspec.json.Decoder(dict[str, int]).decode
_memory = msgspec.json.Decoder(Memory).decode
_doubt = msgspec.json.Decoder(Doubt).decode
_VISITS, _MEMORY, _DOUBT = map(Row.__struct_fields__.index, ("visits", "memory", "doubt"))


class Item(Struct, omit_defaults=True, gc=False):
    """One job for `insert`."""

    state: Raw
    key: str | None = None
    subject: str | None = None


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


def as_json(value: Any) -> str:
    return _encode(value).decode()


def rows(found: Iterable[Sequence[Any]]) -> list[Row]:
    """From a statement that selects {job_row}."""
    result = []
    for columns in map(list, found):
        columns[_VISITS] = _visits(columns[_VISITS])
        columns[_MEMORY] = _memory(columns[_MEMORY]) if columns[_MEMORY] else NO_MEMORY
        columns[_DOUBT] = columns[_DOUBT] and _doubt(columns[_DOUBT])
        result.append(Row(*columns))
    return result


def read(session: Session, ids: list[int]) -> list[Row]:
    return rows(session.all("jobs_read", ids=ids))


def lock(session: Session, ids: list[int]) -> list[Row]:
    """Locks in order of id, until the transaction ends. The rows are read, and timed, once all are locked."""
    session.all("jobs_lock", ids=ids)
    return read(session, ids)


def move(session: Session, moves: Sequence[Move], *, worker: str | None = None) -> dict[int, Row]:
    """Apply the moves in one statement, and give the new rows.

    A move is left out if its job has changed since it was read, or is locked by another transaction.
    """
    if not any(each.children for each in moves):
        return _move(session, moves, worker)
    with session.transaction():
        moved = _move(session, moves, worker)
        for each in moves:
            if each.children and applied(each, moved):
                _insert_children(session, each)
        return moved


def applied(move: Move, moved: dict[int, Row]) -> Row | None:
    row = moved.get(move.job.id)
    return row if row and row.token == move.job.token + 1 else None


def note(session: Session, job: Row, note: Note) -> None:
    """Append an event to a job that this transaction has locked."""
    about, event, erased = note.about, note.event, job.salt is None
    content = {
        "input_state": about.state if event.with_input else None,
        "output_state": note.state and note.state.decode(),
        "error": event.error,
        "detail": event.detail and as_json(event.detail),
        "memory": note.memory and as_json(note.memory),
    }
    place = ("step_id", "visit", "attempt", "step_number", "version", "once", "idempotency_key")
    session.all(
        "job_note",
        id=job.id,
        **{name: getattr(about, name) for name in place},
        **(dict.fromkeys(content) if erased else content),
        kind=event.kind,
        actor=event.actor,
        outcome=event.outcome,
        next_step=event.next_step,
        tool=note.tool,
        started_at=note.started_at,
        stopped=note.stopped,
        settles_doubt=note.settles_doubt,
    )


def apply(session: Session, job: Row, change: Move | Note) -> None:
    """Carry out a decision about a job that this transaction has locked, and tell the workers."""
    if isinstance(change, Note):
        note(session, job, change)
        return
    moved = move(session, [change])
    assert moved, "a locked job cannot have changed"
    session.all("workers_notify", what=change.job.status)


def insert(
    session: Session,
    workflow: str,
    version: int,
    start: str | None,
    items: Sequence[Item],
    *,
    actor: str | None,
    priority: int = 0,
    at: datetime | None = None,
    delay: float | None = None,
    trace: str | None = None,
    parent: tuple[int, int] | None = None,
    origin: int | None = None,
) -> tuple[list[int | None], datetime]:
    """One id for each item, or None where its key is taken; and the time."""
    parent_id, parent_seq = parent or (None, None)
    ids, now = session.one(
        "jobs_insert",
        workflow=workflow,
        version=version,
        start=start,
        items=as_json(items),
        priority=priority,
        at=at,
        delay=delay,
        actor=actor,
        trace=trace,
        parent_id=parent_id,
        parent_seq=parent_seq,
        origin_id=origin,
    )
    return ids or [], now


def entries(session: Session, ids: list[int]) -> list[Entry]:
    return [Entry(*columns) for columns in session.all("events_outline", ids=ids)]


def graph(session: Session, workflow: str, version: int | None = None, *, exact: bool = False) -> Graph | None:
    """The current graph; with `version`, the newest one that can run a job of that version."""
    found = session.value("workflow_graph", name=workflow, version=version or None, exact=exact)
    return msgspec.json.decode(found, type=Graph) if found else None


def _move(session: Session, moves: Sequence[Move], worker: str | None) -> dict[int, Row]:
    sent = {(each.job.id, each.job.token + 1): each for each in moves}
    found = session.all("jobs_move", moves=as_json([_wire(each) for each in moves]), worker=worker)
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


def _insert_children(session: Session, move: Move) -> None:
    job = move.job
    # Runs of one workflow go in together, so that ids follow the order given.
    for (workflow, version, start), run in groupby(move.children or (), lambda c: (c.workflow, c.version, c.start)):
        items = [Item(Raw(child.state), subject=child.subject) for child in run]
        parent = (job.id, job.seq + 1)
        insert(
            session,
            workflow,
            version,
            start,
            items,
            actor=job.worker,
            priority=job.priority,
            trace=job.trace,
            parent=parent,
        )
