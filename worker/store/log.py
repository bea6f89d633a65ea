"""The one place that appends to jobs' logs: moves and notes, each batch in one statement.

Both statements skip locked rows and are fenced, so a batch waits for no other transaction and is safe to send twice.
"""

from collections.abc import Callable, Sequence
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from stepworker.errors import DatabaseError
from stepworker.rules import apart
from stepworker.rules.records import Doubt, Move, Note, Restore, Row
from stepworker.store import items
from stepworker.store.session import Session
from stepworker.workflow import jsonb

T = TypeVar("T")

# Bad data, a broken constraint, one of PostgreSQL's limits, or a trigger's veto.
_REFUSED = ("22", "23", "54", "P0")
# A statement or a lock that timed out.
_SLOW = ("57014", "55P03")

_encode = msgspec.json.Encoder().encode
decode_restore = msgspec.json.Decoder(Restore).decode


class _Move(Struct, omit_defaults=True, gc=False):
    """A move as moves_given in jobs.sql reads it. The defaults are those of the usual move, here and there.

    Each key that is sent costs PostgreSQL a microsecond. The first ones are in JSONB's order, which saves it a sort.
    """

    id: int
    seq: int
    state: Raw | None
    token: int
    visits: dict[str, int]
    step_id: str | None = None
    step_number: int | None = None  # None if the job has succeeded where it stands
    given_status: str = "running"
    idempotency_key: str | None = None
    given_visit: int = 1
    given_attempt: int = 0
    given_version: int = 1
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
    given_start: bool | None = None  # None stands for: if the job is running
    delay: float | None = None
    timeout: float | None = None
    stopped: bool = False
    memory: Raw | None = None
    expires_at: datetime | None = None
    keeps_run_at: bool = False
    given_kind: str = "succeeded"  # empty if there is no event
    actor: str | None = None
    outcome: str | None = None
    next_step: str | None = None
    event_error: str | None = None
    detail: Raw | None = None
    given_with_input: bool = True
    at_new_step: bool = False
    input: Raw | None = None


class FencedNote(NamedTuple):
    """A note that is appended only if the job's last event is still `seq`."""

    note: Note
    seq: int | None  # None if this transaction has the job locked
    gate: bool = False  # also only if the job is still at the note's token, and its step is not paused


class Found(NamedTuple):
    """The job as the statement found it, before it appended anything."""

    token: int
    seq: int
    paused: bool
    appended_at: datetime | None  # None if the fence or the gate refused the note
    result: str | None  # a recorded call's, as it was stored


def write_moves(session: Session, moves: Sequence[Move], worker: str | None, held: bool) -> dict[int, Row]:
    """The new row of each job whose move applied."""
    if not moves:
        return {}
    sent, moved = {(each.job.id, each.job.token + 1): each for each in moves}, {}
    wire, added = [_move(each) for each in moves], None
    stored: dict[tuple[int, int], items.Stored] = {}
    if with_items := [each for each in moves if each.apart or each.job.apart]:
        stored, added = items.split(session, with_items)
        for each in wire:
            if states := stored.get((each.id, each.token)):
                each.input, each.state = (Raw(state) if state else None for state in (states.input, states.output))
    name, more = ("jobs_move_with_items", {"items": _encode(added).decode()}) if added else ("jobs_move", {})
    found = session.all(name, moves=_encode(wire).decode(), worker=worker, held=held, **more)
    for id, status, attempt, started, deadline, stopped_at, token, seq, now, restore, state in found:
        asked = sent[id, token]
        kept = stored.get((id, token - 1)) if stored else None
        new_state = kept.whole if kept else state
        moved[id] = replace(
            asked.job,
            status=status,
            attempt=attempt,
            started_at=now if started else None,
            deadline=deadline,
            stopped_at=stopped_at,
            token=token,
            seq=seq,
            now=now,
            restore=restore and decode_restore(restore),
            worker=worker if status == "running" else None,
            memory=asked.memory or asked.job.memory,
            apart=kept.apart if kept else None,
            state=new_state
            or (asked.state.decode() if isinstance(asked.state, bytes) and status != "running" else asked.job.state),
        )
    return moved


def write_notes(session: Session, notes: Sequence[FencedNote]) -> dict[int, Found]:
    """At most one note for each job. A job that is locked or gone is left out of the answer."""
    found = session.all("jobs_note", notes=_encode([_note(each) for each in notes]).decode())
    return {id: Found(*rest) for id, *rest in found}


def write_apart(session: Session, items: list[T], write: Callable[[list[T]], object]) -> list[tuple[T, DatabaseError]]:
    """Write the items together or, if one row spoils that, one by one. Gives those that were refused or too slow."""
    try:
        write(items)
    except DatabaseError as error:
        if not is_about_a_row(session, error):
            raise
        if len(items) == 1:
            return [(items[0], error)]
        return [failed for item in items for failed in write_apart(session, [item], write)]
    return []


def is_about_a_row(session: Session, error: DatabaseError) -> bool:
    # A server that stops all writes to avoid wraparound reports a limit too. Then this raises, and no row is blamed.
    return (error.sqlstate or "").startswith(_REFUSED + _SLOW) and bool(session.all("database_is_writable"))


def was_slow(error: DatabaseError) -> bool:
    """A row that was slow may go through later. One that was refused will be refused again."""
    return error.sqlstate in _SLOW


def _raw(value: Any) -> Raw | None:
    return None if value is None else Raw(jsonb.encode(value))


def _move(move: Move) -> _Move:
    j = move.job
    # fmt: off
    wire = _Move(
        j.id, j.seq, Raw(move.state) if isinstance(move.state, bytes) else None, j.token, j.visits, j.step_id,
        j.step_number, j.status, j.idempotency_key, j.visit, j.attempt, j.version, j.failures, j.losses, j.error,
        j.subject, j.deadline, j.once, j.settle, j.doubt, j.limit_name, j.limit_key,
        None if move.start is (j.status == "running") else move.start,
        move.delay, move.timeout, move.stopped, _raw(move.memory), j.expires_at, move.keeps_run_at,
    )
    # fmt: on
    if (e := move.event) is None:
        wire.given_kind, wire.given_with_input = "", False
        return wire
    wire.given_kind, wire.given_with_input, wire.at_new_step = e.kind, e.with_input, e.at_new_step
    wire.outcome, wire.event_error, wire.detail = e.outcome, e.error, _raw(e.detail)
    if e.kind == j.status == "succeeded" and e.actor == j.worker:
        wire.step_id = wire.step_number = wire.idempotency_key = None
        wire.given_attempt = 0
    elif (e.kind, e.actor, e.next_step) != ("succeeded", j.worker, j.step_id):
        wire.actor, wire.next_step = e.actor, e.next_step
    return wire


def _note(fenced: FencedNote) -> dict[str, Any]:
    note, about, event = fenced.note, fenced.note.about, fenced.note.event
    fields = {
        "id": about.id,
        "seq": fenced.seq,
        "token": about.token if fenced.gate else None,
        "step_id": about.step_id,
        "visit": about.visit,
        "attempt": about.attempt,
        "step_number": about.step_number,
        "version": about.version,
        "once": about.once,
        "idempotency_key": about.idempotency_key,
        "kind": event.kind,
        "actor": event.actor,
        "outcome": event.outcome,
        "next_step": event.next_step,
        "tool": note.tool,
        "started_at": note.started_at,
        "input_state": Raw(apart.as_stored(about.state, about.apart)) if event.with_input else None,
        "output_state": Raw(note.state) if note.state else None,
        "error": event.error,
        "detail": _raw(event.detail),
        "memory": _raw(note.memory),
        "subject": note.subject,
        "stopped": note.stopped,
        "ends_doubt": note.ends_doubt,
    }
    return {name: value for name, value in fields.items() if value is not None}
