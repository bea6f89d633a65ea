"""All that waits for the clock: steps' timeouts, the look for cancels, and the checks for stalls."""

import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from stepworker.rules import path
from stepworker.rules.records import Move, Result
from stepworker.runtime import results
from stepworker.runtime.attempts import ABANDONED, PREPARING, RUNNING, Attempt, Attempts
from stepworker.runtime.commit_queue import CommitQueue
from stepworker.runtime.health import StallCheck
from stepworker.runtime.lease import Lease
from stepworker.runtime.services import Service
from stepworker.runtime.threads import EventLoop
from stepworker.runtime.wakeups import Wakeups

BEAT_SECONDS = 0.07  # Each beat takes the GIL from the steps, so they are not more frequent.
_CANCEL_SECONDS = 0.3


class Watcher:
    def __init__(self, attempts: Attempts, queue: CommitQueue, wakeups: Wakeups, checks: Sequence[StallCheck]) -> None:
        self._attempts, self._queue, self._wakeups, self._checks = attempts, queue, wakeups, checks

    def beat(self) -> str | None:
        """Gives the reason if the worker has stalled."""
        now, any_old = time.monotonic(), False
        for attempt in self._attempts.active():
            # A younger attempt learns of a cancel soon enough, or from its commit.
            if (attempt.since < now - _CANCEL_SECONDS or attempt.deadline < now) and attempt.open:
                any_old = True
                if attempt.clock_stopped_at is None and attempt.deadline < now:
                    self._give_up(attempt, _timed_out)
        if any_old:
            self._wakeups.claimer.set("compare", _CANCEL_SECONDS)
        return next(iter([check.why for check in self._checks if check.has_stalled(BEAT_SECONDS)]), None)

    def interrupt_all(self) -> None:
        for attempt in self._attempts.active():
            self._give_up(attempt, _shut_down)

    def _give_up(self, attempt: Attempt, outcome: Callable[[Attempt], Result | Move]) -> None:
        if self._attempts.give_up(attempt, outcome):
            self._queue.put(attempt)


def _timed_out(attempt: Attempt) -> Result | Move:
    if attempt.phase is PREPARING:
        why = f"step {attempt.job.step_id!r} could not be prepared in time: an upgrade, a key or the subject is stuck"
        return path.stop(attempt.job, why)
    if attempt.phase is RUNNING:
        why = f"TimeoutError: the attempt timed out after {attempt.step.timeout:g} seconds"
        return Result("raised", why, stopped=False, retryable=attempt.step.retry._covers(TimeoutError))
    return results.NOT_CALLED


def _shut_down(attempt: Attempt) -> Result | Move:
    if attempt.phase is PREPARING:
        return Move(replace(attempt.job, status="queued"), keeps_run_at=True)
    if attempt.phase is RUNNING:
        return Result("interrupted", "the worker was shut down", stopped=False)
    return results.NOT_CALLED


def stall_checks(
    attempts: Attempts,
    lease: Lease,
    loop: EventLoop,
    committers: Sequence[Service],
    others: Sequence[Service],
    seconds: float,
) -> list[StallCheck]:
    """An outage is no stall, since a restart would not help. So the services count only while the lease is renewed."""

    def too_many_stuck() -> object | None:
        return sum(each.phase is ABANDONED for each in attempts.abandoned()) > attempts.most_abandoned or None

    def loop_blocked() -> object | None:
        # A step that blocks the loop may do so until its own timeout.
        if not loop.behind or any(each.phase is RUNNING and each.function.is_async for each in attempts.active()):
            return None
        return loop.rounds

    def stuck(services: Sequence[Service], *, only_when_empty: bool) -> Callable[[], object | None]:
        def stuck_at() -> object | None:
            counts = lease.covers(lease.name) and (attempts.empty or not only_when_empty)
            return [each.activity for each in services] if counts else None

        return stuck_at

    return [
        StallCheck(
            f"over {attempts.most_abandoned} steps that were given up are still running", lease.seconds, too_many_stuck
        ),
        StallCheck("the event loop is blocked by code that has been given up", lease.seconds, loop_blocked),
        StallCheck(
            "no result can be committed, though the lease is renewed", seconds, stuck(committers, only_when_empty=False)
        ),
        *(
            StallCheck(
                f"its {each.name} is stuck, though the lease is renewed", seconds, stuck([each], only_when_empty=True)
            )
            for each in others
        ),
    ]
