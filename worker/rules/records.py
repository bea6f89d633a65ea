"""What the rules read (`Row`, `Result`) and what they answer (`Move`, `Note`).

`Memory` and `Doubt` are stored as JSON in the jobs table, so their fields are part of the stored format.
"""

from bisect import bisect_right
from collections.abc import Iterable
from datetime import datetime
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from stepworker.rules.apart import Apart
from stepworker.workflow.failure import Cause, Failure
from stepworker.workflow.graph import Once
from stepworker.workflow.items import Cut
from stepworker.workflow.statuses import Status

Ending = Literal["returned", "raised", "not_done", "fail", "unstorable", "interrupted", "lost"]

FINISHED = ("succeeded", "failed", "cancelled")


class Doubt(Struct, frozen=True, omit_defaults=True):
    """An attempt of a `once` step that may or may not have taken effect."""

    attempt: int
    worker: str | None
    started_at: datetime | None
    error: str | None = None
    asks: int = 0  # how often the reconciler found no effect, but too early to be sure
    failures: int = 0  # of the reconciler
    restore: int | None = None  # no attempt is on record, but one may have been lost with this restore


class Restore(Struct, frozen=True):
    """Why the database has refused to start a once step."""

    number: int
    lossy: bool  # as a person has said; false until one has
    same_keys: bool  # whether a lost attempt would have had the idempotency key that the job has now


class Signal(Struct, frozen=True):
    job_id: int
    seq: int
    payload: Any
    actor: str | None


class FanOut(Struct, frozen=True):
    """The children of one fan-out. `job_id` and `seq` name the event that started them."""

    job_id: int
    seq: int
    count: int
    step_number: int  # of the step that waits for them
    allow_failures: bool


class Kept(Struct, frozen=True):
    """A recorded result that a replay uses instead of running the step."""

    job_id: int
    seq: int
    version: int
    before: dict[str, Any]
    after: dict[str, Any]
    next_step: str
    outcome: str | None
    children: FanOut | None


class CleanUp(Struct, frozen=True, omit_defaults=True):
    """The job has entered its workflow's on_failure or on_cancel path."""

    failure: Failure
    step_number: int  # of the first clean-up step
    expires_at: datetime | None = None  # the job's deadline, set aside for a replay
    ended: bool = False

    @property
    def ending(self) -> Status:
        return "cancelled" if self.failure.cause == "cancel" else "failed"


class Past(Struct, frozen=True, omit_defaults=True):
    """What is known of a visit before it runs: from a signal, a replay or a late result."""

    attempt: int = 0  # the last attempt before a replay
    key: str | None = None  # the idempotency key to use
    signal: Signal | None = None
    kept: Kept | None = None
    expired: bool = False  # a kept wait that had timed out
    guarded: bool = False  # it has taken effect, and the replay named it under neither keep nor redo
    redo: bool = False
    late: Doubt | None = None  # an attempt that returned after it had been given up
    restore: int | None = None  # the restore that this visit has been doubted for. SQL reads it too.


_BLANK = Past()


class Memory(Struct, frozen=True, omit_defaults=True):
    """What a job must know of visits that it has yet to finish. Each dict is by step name.

    Workers of the first release read only `visits` and `children`, and drop the rest when they write. So whatever
    protects a step that ran as `once`, or an answer, is in those two.
    """

    visits: dict[str, dict[int, Past]] = {}
    children: FanOut | None = None
    # For a replayed loop, in place of an entry for each visit: (from this visit on, each had this many attempts).
    attempts: dict[str, list[tuple[int, int]]] = {}
    # The last visit that ran without `once` before a replay. If the step has been marked since, it must not run again.
    unmarked: dict[str, int] = {}
    failure: Failure | None = None  # what ctx.failure gives
    clean_up: CleanUp | None = None

    def recall(self, names: Iterable[str], visit: int) -> Past:
        for name in names if self.visits else ():
            if past := self.visits.get(name, {}).get(visit):
                return past
        return _BLANK

    def noting(self, names: tuple[str, ...], visit: int, **changes: Any) -> "Memory":
        """A copy with these changes to one visit, under all of the step's names so that older code finds them."""
        past = replace(self.recall(names, visit), **changes)
        return replace(self, visits=self.visits | {name: self.visits.get(name, {}) | {visit: past} for name in names})

    def attempts_at(self, name: str, visit: int) -> int:
        ranges = self.attempts.get(name, [])
        index = bisect_right(ranges, visit, key=lambda each: each[0])
        return ranges[index - 1][1] if index else 0

    def answered_before(self, names: tuple[str, ...], visit: int) -> bool:
        return any(past.signal and each < visit for name in names for each, past in self.visits.get(name, {}).items())

    def forgetting(self, names: tuple[str, ...], visit: int) -> "Memory":
        """Without what this step needed up to this visit, which is over. Gives itself if nothing is to be dropped.

        While a replay has entries for the next visit too, the old ones stay: to drop them one at a time would write
        all the others again at each visit. A signal that has just arrived is dropped in any case.
        """
        past, following = self.recall(names, visit), self.recall(names, visit + 1)
        if following is not _BLANK and (not past.signal or following.signal or following.expired):
            return self
        attempts = {name: each for name, each in self.attempts.items() if name not in names or each[-1][0] > visit + 1}
        unmarked = {name: last for name, last in self.unmarked.items() if name not in names or last > visit}
        if past is _BLANK and (len(attempts), len(unmarked)) == (len(self.attempts), len(self.unmarked)):
            return self
        visits = {name: each for name, each in self.visits.items() if name not in names}
        for name in names:
            pasts = self.visits.get(name, {})
            if left := first_answer(pasts, visit) | {each: pasts[each] for each in pasts if each > visit}:
                visits[name] = left
        return replace(self, visits=visits, attempts=attempts, unmarked=unmarked)


def first_answer(pasts: dict[int, Past], up_to: int) -> dict[int, Past]:
    """All that is kept of a wait's finished visits: the first signal, without its content.

    It shows that the wait was answered before, so that a later signal must name its visit.
    """
    answers = {visit: past.signal for visit, past in pasts.items() if past.signal and visit <= up_to}
    return {visit: Past(signal=replace(answers[visit], payload=None, actor=None)) for visit in sorted(answers)[:1]}


NO_MEMORY = Memory()


class Row(Struct, frozen=True, gc=False):
    """A row of the jobs table, as read at `now`. schema.sql explains each column."""

    id: int
    workflow: str
    key: str | None
    status: Status
    step_id: str
    visit: int
    attempt: int
    error: str | None
    subject: str | None
    version: int
    priority: int
    parent_id: int | None
    parent_seq: int | None
    origin_id: int | None
    deadline: datetime | None
    step_number: int
    visits: dict[str, int]
    failures: int
    losses: int
    idempotency_key: str
    memory: Memory
    token: int
    worker: str | None
    started_at: datetime | None
    once: Once | None
    settle: float | None
    doubt: Doubt | None
    stopped_at: datetime | None
    limit_name: str | None
    limit_key: str | None
    trace: str | None
    salt: str | None
    expires_at: datetime | None
    has_turn: bool | None
    seq: int
    now: datetime
    state: str  # whole
    apart: Apart | None = None  # which of its fields are stored as references
    restore: Restore | None = None  # no column: the move that gave this row was refused its start


class NewChild(Struct, frozen=True):
    workflow: str
    version: int
    start: str
    state: bytes
    subject: str | None
    deadline: float | datetime | None = None


class Result(Struct, frozen=True, gc=False):
    """How an attempt, or a call of its reconciler, ended."""

    ending: Ending
    error: str | None = None
    traceback: str | None = None
    called: bool = True  # false if the user's code never began
    stopped: bool = True  # false if it may still be running
    state: bytes | Cut | None = None  # a Cut if the workflow keeps fields apart
    subject: str | None = None
    target: str | None = None
    after: float | None = None  # the sleep before the next step, or the pause that a failure asked for
    children: list[NewChild] | None = None
    allow_failures: bool = False
    retryable: bool = True  # false if the step's Retry does not cover what it raised


class NewEvent(Struct, frozen=True, gc=False):
    """The part of an event that does not come from the job's row."""

    kind: str
    actor: str | None
    outcome: Literal["done", "not_done", "unknown"] | None = None
    next_step: str | None = None
    error: str | None = None
    detail: dict[str, Any] | None = None
    with_input: bool = False
    at_new_step: bool = False  # log it under the step that the job moves to, not the one that it leaves


class Move(Struct, frozen=True, gc=False):
    """The job as it should become. It applies only if the job's token and seq are still those in `job`."""

    job: Row
    event: NewEvent | None = None
    state: bytes | Cut | None = None  # the new state, which is the event's output too
    start: bool = False  # open an attempt, unless a pause forbids it
    delay: float | None = None
    timeout: float | None = None
    stopped: bool = False  # the doubted attempt's code has stopped just now
    memory: Memory | None = None
    children: list[NewChild] | None = None
    cause: Cause = "error"  # if it fails the job
    apart: tuple[str, ...] | None = None  # the fields to keep apart, if not the same as until now
    keeps_run_at: bool = False  # if it is queued, then where it stood when it was claimed, and not at the back


class Note(Struct, frozen=True):
    """An event that does not move the job. A worker that is running the job keeps it."""

    about: Row  # gives the event its step, visit and attempt
    event: NewEvent
    state: bytes | None = None
    tool: str | None = None
    started_at: datetime | None = None
    memory: Memory | None = None
    stopped: bool = False
    ends_doubt: bool = False
    subject: str | None = None  # whose data `state` holds


Change = TypeVar("Change", bound=Move | Note)


def with_detail(change: Change, more: dict[str, Any]) -> Change:
    """With more in its event's detail."""
    assert change.event is not None
    return replace(change, event=replace(change.event, detail=(change.event.detail or {}) | more))
