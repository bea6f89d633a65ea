"""Group commit: decides what becomes of each finished attempt's job, and writes a batch of them in one statement.

If the reply is lost, the whole batch is sent again. That is safe, because the token lets a move apply only once.
`Recovery.after_miss` then finds out what became of each move that did not apply.
"""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from stepworker.errors import DatabaseError
from stepworker.rules import arrival, outcomes, path, ways_out
from stepworker.rules.records import Move, Result, Row
from stepworker.runtime.attempts import Attempt, Attempts
from stepworker.runtime.call_events import CallEvent, CallWriter
from stepworker.runtime.commit_queue import CommitQueue, Write
from stepworker.runtime.lease import Lease
from stepworker.runtime.logs import Log, place
from stepworker.runtime.output import OutputWriter
from stepworker.runtime.recovery import Recovery
from stepworker.store import jobs, log
from stepworker.store.session import Session

Commit = tuple[Attempt, Move, Row]

# A job in a loop goes back to the queue after this long, so that it cannot keep a slot for ever.
_LOOP_SECONDS = 0.25


def decide(attempt: Attempt, attempts: Attempts, lease: Lease) -> Move:
    """The move to write now. Where it can, it opens the next step's attempt as well."""
    move, keep = attempt.outcome, attempts.may_keep(attempt) and attempt.job.worker == lease.name
    assert move is not None
    if isinstance(move, Result):
        move = arrival.start_next(
            outcomes.conclude(attempt.job, move, attempt.flow.graph, attempt.step.retry), attempt.flow
        )
        keep = keep and (move.job.visit == 1 or _may_loop_on(attempt, attempts))
    if move.job.status == "failed":
        move = ways_out.divert(move, attempt.flow.graph)
    elif not keep and move.job.status == "running":
        move = replace(move, job=replace(move.job, status="queued"), keeps_run_at=attempts.draining)
    return replace(move, apart=attempt.flow.apart) if attempt.flow.apart or move.job.apart else move


def _may_loop_on(attempt: Attempt, attempts: Attempts) -> bool:
    """The next claim would read all that is kept apart again, so such a job gives way only if the worker is full."""
    return time.monotonic() - attempt.claimed_at < _LOOP_SECONDS or bool(attempt.job.apart and attempts.room().jobs)


class Committer:
    """Two services call `turn`, so that Python works on one batch while PostgreSQL works on the other."""

    def __init__(
        self,
        queue: CommitQueue,
        attempts: Attempts,
        lease: Lease,
        calls: CallWriter,
        recovery: Recovery,
        *,
        output: OutputWriter,
        log: Log,
        on_commit: Callable[[Sequence[Commit]], None],
    ) -> None:
        self._queue, self._attempts, self._lease, self._calls, self._recovery = queue, attempts, lease, calls, recovery
        self._output, self._log, self._on_commit = output, log, on_commit
        self._on_slow_write = threading.Lock()  # Rows known to be slow may take up one of the two, but never both.

    def turn(self, session: Session) -> bool:
        """Whether it has freed slots."""
        batch = self._queue.take(1)
        pending = dict.fromkeys(batch)
        try:
            usual = [each for each in batch if not each.slow]
            self._write(session, [each for each in usual if isinstance(each, CallEvent)], pending)
            self._write(session, [each for each in usual if isinstance(each, Attempt)], pending)
            if self._output in pending:
                self._output.turn(session)
                del pending[self._output]
            for write in list(pending):
                self._write_slow(session, write, pending)
        finally:
            for write in pending:  # To be sent again, as after a lost reply.
                self._queue.put(write)
        return any(isinstance(each, Attempt) and each.freed_slot for each in batch)

    def _write(self, session: Session, writes: list[Any], pending: dict[Write, None]) -> None:
        """The writes are all of one kind. Each is taken out of `pending` once it has been dealt with."""
        if not writes:
            return
        missed: dict[Any, Any] = {}
        send, follow_up = (
            (self._send_moves, self._recovery.after_miss)
            if isinstance(writes[0], Attempt)
            else (self._calls.send, self._calls.after_miss)
        )

        def write(some: list[Any]) -> None:
            missed.update(send(session, some))
            for each in some:
                if each not in missed:
                    del pending[each]

        for refused, error in log.write_apart(session, writes, write):
            del pending[refused]
            self._after_refusal(refused, error)
        for dealt_with in follow_up(session, missed) if missed else ():
            del pending[dealt_with]

    def _write_slow(self, session: Session, write: Write, pending: dict[Write, None]) -> None:
        if not self._on_slow_write.acquire(blocking=False):
            del pending[write]
            self._queue.retry(write, first=0.1, longest=0.1)
            return
        try:
            self._write(session, [write], pending)
        finally:
            self._on_slow_write.release()

    def _send_moves(self, session: Session, batch: list[Attempt]) -> dict[Attempt, Move]:
        """Gives the moves that did not apply."""
        stored_ahead = [attempt for attempt in batch if attempt.outputs or attempt.attached]
        if any(attempt.outputs for attempt in stored_ahead):
            self._output.flush(session)
        name, moves = self._lease.name, {each: decide(each, self._attempts, self._lease) for each in batch}
        # An attempt that has lost its job can be here beside the job's next one. What is not sent counts as missed.
        sent = {attempt.job.id: move for attempt, move in moves.items() if attempt.job.worker == name}
        # A restore may have lost what an attempt stored ahead of its result.
        if stored_ahead and not session.value("lease_holds", worker=name):
            sent = {}
        moved = jobs.move(session, list(sent.values()), worker=name, held=True)
        applied, missed = [], {}
        for attempt, move in moves.items():
            if sent.get(attempt.job.id) is move and (row := jobs.applied(move, moved)):
                applied.append((attempt, move, row))
            else:
                missed[attempt] = move
        self._on_commit(applied)
        return missed

    def _after_refusal(self, write: Attempt | CallEvent, error: DatabaseError) -> None:
        attempt = write if isinstance(write, Attempt) else write.attempt
        if log.was_slow(error):
            self._log.warning("commit_timed_out", **place(attempt.job), sqlstate=error.sqlstate)
            write.slow = True
            self._queue.retry(write, first=1, longest=30)
            return
        self._log.error("result_refused", **place(attempt.job), sqlstate=error.sqlstate)
        if isinstance(write, CallEvent):
            write.finish(error)
            return
        why, was = f"the result cannot be stored: {error}", attempt.outcome
        if isinstance(was, Result):
            self._attempts.redecide(attempt, outcome=Result("unstorable", why, called=was.called, stopped=was.stopped))
        else:
            self._attempts.redecide(attempt, outcome=path.stop(attempt.job, why))
        self._queue.retry(attempt, first=0.02, longest=30)
