"""The attempts that this worker holds. Only `Attempts` changes an attempt's phase, and always under its one lock."""

import asyncio
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from stepworker.rules import outcomes
from stepworker.rules.records import Move, Result, Row
from stepworker.runtime.gil import when_free
from stepworker.store.watchdog import Socket
from stepworker.workflow.appending import Carried
from stepworker.workflow.contents import Named
from stepworker.workflow.definition import Definition

if TYPE_CHECKING:
    from stepworker.runtime.call_events import CallLog
    from stepworker.workflow.functions import Function

_MIB = 1024 * 1024
_PREPARE_SECONDS = 60  # the least time that upgrades, limit keys and subjects get, however short the step's timeout


class Phase(Enum):
    PREPARING = auto()  # The job is claimed, but no attempt is open yet.
    STARTING = auto()  # The attempt's start is committed, and its code has not been called.
    RUNNING = auto()
    COMMITTING = auto()  # The outcome is known, and waits for its commit.
    ABANDONED = auto()  # The job has moved on, but a thread or a task is still at work on this attempt.
    LATE = auto()  # That work has ended, and its result has yet to be logged.
    DONE = auto()


PREPARING, STARTING, RUNNING, COMMITTING, ABANDONED, LATE, DONE = Phase


class Attempt:
    """One job at one token. The job's next step is another Attempt."""

    # What most attempts never change.
    outcome: Result | Move | None = None  # a Move if the job was only prepared
    late: Result | None = None  # what the code returned after it had been given up
    executing = True  # until the executor's thread or task lets go of it
    called = False
    freed_slot = False  # its commit took the job off this worker
    must_wait = False  # see `Attempts.may_run`
    clock_stopped_at: float | None = None
    # The executor's.
    state: Any = None
    given: Carried | None = None  # where `state` came from, if it was not loaded
    attached: tuple[Named, Named] | None = None  # the attachments in its result: the job's own, and its children's
    task: "asyncio.Task[Any] | None" = None
    socket: Socket | None = None  # of the step's own transaction
    calls: "CallLog | None" = None
    unconfirmed: Move | None = None  # sent in the step's own transaction, whose commit got no answer
    # The output writer's.
    outputs = output_bytes = 0
    # The committer's.
    retries = 0
    slow = False

    def __init__(self, job: Row, flow: Definition[Any], now: float, before: "Attempt | None") -> None:
        self.began = job
        self.job = job  # kept up to date when an event is logged meanwhile
        self.flow = flow
        self.step = step = flow.steps[job.step_id]
        # In doubt it is the reconciler, never the step. A job that has none is only prepared, so nothing is called.
        self.function = cast("Function", step.reconciler) if job.doubt else step.function
        self.phase = STARTING if job.started_at else PREPARING
        self.since = now
        self.deadline = now + (step.timeout if job.started_at else max(step.timeout, _PREPARE_SECONDS))
        self.has_permits = step.limit is not None
        self.claimed_at: float = before.claimed_at if before else now
        self.knows_all_fields: bool = before.knows_all_fields if before else False  # of the stored state
        self.carried: Carried | None = before.carried if before else None  # a result that no step has been given yet

    @property
    def open(self) -> bool:
        """Whether what the code returns would still count."""
        return self.phase is RUNNING or self.phase is STARTING or self.phase is PREPARING

    @property
    def size(self) -> int:
        new = (self.outcome and self.outcome.state) or b""
        return len(self.job.state) + len(new if isinstance(new, bytes) else new.whole)

    def interrupt(self) -> None:
        """Stop what can be stopped: its task, and its transaction. Python cannot stop a thread."""
        if task := self.task:
            task.get_loop().call_soon_threadsafe(task.cancel)
        if socket := self.socket:
            socket.hang_up()


class Room(NamedTuple):
    jobs: int
    bytes: int


class Attempts:
    """A job is released only when the database has it at a later token. Nothing is ever just dropped."""

    def __init__(
        self,
        flows: Mapping[str, Definition[Any]],
        slots: int,
        *,
        on_room: Callable[[bool], None],
        on_late: Callable[[], None],
        on_give_up: Callable[[], None],
    ) -> None:
        """`on_room` is told whether permits can be given back as well."""
        self.slots = slots
        self.draining = False
        self.most_abandoned = max(32, 2 * slots)  # Any more take up slots.
        self._budget = max(32 * _MIB, 3 * _MIB * slots)  # for the JSON of the states
        self._flows = flows
        self._on_room, self._on_late, self._on_give_up = on_room, on_late, on_give_up
        self._lock = threading.Lock()
        self._active: set[Attempt] = set()  # from PREPARING to COMMITTING
        self._abandoned: set[Attempt] = set()  # ABANDONED and LATE
        self._suspects: set[Attempt] = set()  # the active ones whose job may be what kills workers
        self._bytes = 0

    def active(self) -> list[Attempt]:
        with when_free(self._lock):
            return list(self._active)

    def abandoned(self) -> list[Attempt]:
        with when_free(self._lock):
            return list(self._abandoned)

    def once_steps_of_others(self, name: str) -> list[int]:
        """The jobs whose once step began under another lease than this, and has not ended or not been logged."""
        with when_free(self._lock):
            began = [each.began for each in (*self._active, *self._abandoned) if each.called]
        return [job.id for job in began if job.once and not job.doubt and job.worker != name]

    @property
    def empty(self) -> bool:
        return not self._active

    def room(self) -> Room:
        with when_free(self._lock):
            jobs = self.slots - len(self._active) - max(len(self._abandoned) - self.most_abandoned, 0)
            full = self.draining or jobs <= 0 or self._bytes >= self._budget
            return Room(0, 0) if full else Room(jobs, self._budget - self._bytes)

    def may_keep(self, attempt: Attempt) -> bool:
        """Whether its job may go on to the next step here, rather than back to the queue."""
        return not self.draining and self._bytes - len(attempt.began.state) < self._budget

    def may_run(self, job: Row, also: Iterable[Row] = ()) -> bool:
        """Whether the job may run beside the active ones, and those in `also`. See `outcomes.must_run_apart`."""
        with when_free(self._lock):
            return self._may_run(job, also)

    def take(self, jobs: Iterable[Row]) -> list[Attempt]:
        """-> PREPARING or STARTING, for jobs that have been claimed."""
        now = time.monotonic()
        with when_free(self._lock):
            return [self._add(job, now, None) for job in jobs]

    def begin(self, attempt: Attempt) -> bool:
        """STARTING -> RUNNING. The code may be called only if this says so."""
        with when_free(self._lock):
            if attempt.phase is STARTING:
                attempt.phase, attempt.called = RUNNING, True
            return attempt.phase is RUNNING

    def finish(self, attempt: Attempt, outcome: Result | Move) -> bool:
        """The executor is done. An open attempt -> COMMITTING, and the caller must have the outcome committed.

        If the attempt has been given up, the result is late: ABANDONED -> LATE.
        """
        with when_free(self._lock):
            attempt.executing, attempt.state, attempt.given = False, None, None
            if attempt.open:
                attempt.phase, attempt.outcome = COMMITTING, outcome
                return True
            if isinstance(outcome, Result) and (attempt.called or attempt.outcome is None):
                attempt.late = outcome
            if attempt.phase is not ABANDONED:
                return False
            self._after_release(attempt)
        self._announce([attempt])
        return False

    def give_up(self, attempt: Attempt, outcome: Callable[[Attempt], Result | Move]) -> bool:
        """An open attempt -> COMMITTING, though its code may go on. The caller must have the outcome committed."""
        with when_free(self._lock):
            if not attempt.open:
                return False
            attempt.outcome = outcome(attempt)
            attempt.phase = COMMITTING
        attempt.interrupt()
        self._on_give_up()
        return True

    def revoke(self, attempt: Attempt) -> bool:
        """An open attempt -> ABANDONED, because a cancel or a rescue has ended it in the database."""
        with when_free(self._lock):
            if not attempt.open:
                return False
            self._release(attempt)
        attempt.interrupt()
        self._on_give_up()
        self._announce([attempt])
        return True

    def redecide(self, attempt: Attempt, *, job: Row | None = None, outcome: Result | Move | None = None) -> None:
        """It stays COMMITTING, or open, with a newer row of its job or another outcome."""
        with when_free(self._lock):
            attempt.job, attempt.outcome = job or attempt.job, outcome or attempt.outcome

    def commit(self, moved: Iterable[tuple[Attempt, Row]]) -> list[Attempt]:
        """COMMITTING -> DONE, each with its job's new row. Gives the next attempts of the jobs that stay here.

        A committer tells the claimer of the slots that it frees. For a step that commits by itself, this does.
        """
        now, following, left = time.monotonic(), [], []
        with when_free(self._lock):
            for attempt, job in moved:
                self._release(attempt)
                attempt.freed_slot = job.status != "running"
                if not attempt.freed_slot:
                    following.append(self._add(job, now, attempt))
                if (attempt.freed_slot and attempt.step.transaction) or attempt.has_permits or attempt.phase is LATE:
                    left.append(attempt)
        if left:
            self._announce(left)
        return following

    def lose(self, attempt: Attempt) -> None:
        """COMMITTING -> LATE: a cancel or a rescue came before the commit, so the result is only evidence."""
        with when_free(self._lock):
            if isinstance(result := attempt.outcome, Result) and result.stopped:
                attempt.late = result
            self._release(attempt)
        self._announce([attempt])

    def forget(self, attempt: Attempt) -> None:
        """LATE -> DONE, once the late result has been logged."""
        with when_free(self._lock):
            attempt.phase = DONE
            self._abandoned.discard(attempt)
        self._announce([attempt])

    def run_clock(self, attempt: Attempt, running: bool) -> None:
        """The time that an attempt spends waiting for a pause to be lifted does not count towards its timeout."""
        with when_free(self._lock):
            now, stopped_at = time.monotonic(), attempt.clock_stopped_at
            if stopped_at is not None:
                attempt.deadline += now - stopped_at
            attempt.clock_stopped_at = None if running else now

    def _add(self, job: Row, now: float, before: Attempt | None) -> Attempt:
        attempt = Attempt(job, self._flows[job.workflow], now, before)
        if job.losses >= outcomes.LOSSES_TO_SUSPECT:
            attempt.must_wait = attempt.phase is PREPARING and not self._may_run(job, ())
            if not attempt.must_wait:
                self._suspects.add(attempt)
        self._active.add(attempt)
        self._bytes += len(job.state)
        return attempt

    def _may_run(self, job: Row, also: Iterable[Row]) -> bool:
        others = (*(each.began for each in self._suspects), *also)
        return not any(outcomes.must_run_apart(job, other) for other in others)

    def _release(self, attempt: Attempt) -> None:
        self._active.remove(attempt)
        self._suspects.discard(attempt)
        self._bytes -= len(attempt.began.state)
        self._after_release(attempt)

    def _after_release(self, attempt: Attempt) -> None:
        if attempt.executing or attempt.late:
            attempt.phase = ABANDONED if attempt.executing else LATE
            self._abandoned.add(attempt)
        else:
            attempt.phase = DONE
            self._abandoned.discard(attempt)

    def _announce(self, released: list[Attempt]) -> None:
        self._on_room(any(each.has_permits for each in released))
        if any(each.phase is LATE for each in released):
            self._on_late()
