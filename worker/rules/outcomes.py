"""Given a job and how its attempt ended, what becomes of the job.

This is what stops a `once` step from running twice. An attempt's start is committed before its code is called, and an
attempt whose effect is unknown becomes a doubt, never a retry. The other roads to a second run are closed elsewhere:

- a worker that has lost the job: `Lease.covers` before the call, and the token in `jobs_move` after it
- a path that comes back to the step: `path.obstacle`
- an attempt that returns after it was given up: `late` here, and then `arrival.prepare`
- a replay or a fork: `replay.py`
- a start that a restore has wiped from the record: `restores.py`
- an open attempt that its worker has no record of: `runtime/recovery.py`
"""

from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from stepworker.rules import path, restores
from stepworker.rules.records import Doubt, FanOut, Move, NewEvent, Note, Result, Row
from stepworker.workflow.graph import Graph
from stepworker.workflow.items import json_of
from stepworker.workflow.steps import Retry

# How often a job's worker can be lost in one visit before the job is suspected of killing it, and before the job fails.
LOSSES_TO_SUSPECT = 2
LOSSES_TO_FAIL = 4

_KINDS = {"returned": "succeeded", "lost": "lost", "interrupted": "interrupted"}


def conclude(job: Row, result: Result, graph: Graph, retry: Retry) -> Move:
    if result.ending in ("lost", "interrupted"):
        return abandon(job, result)
    if job.doubt:
        return _reconciled(job, job.doubt, result, graph, retry)
    event = _attempt(job, result, graph)
    if result.ending == "returned":
        return _leave(job, result, graph, event)
    job = replace(job, failures=job.failures + 1, error=result.error)
    if event.outcome == "unknown" and result.ending != "fail":
        return enter_doubt(job, _doubt(job, result), event, stopped=result.stopped)
    if result.ending in ("fail", "unstorable"):
        return Move(replace(job, status="failed"), event)
    return _retry(job, event, retry, result)


def abandon(job: Row, result: Result) -> Move:
    """The attempt was lost or interrupted. This goes by the job's record alone, so it needs none of the code.

    The job has had its wait, so it does not wait behind the backlog again.
    """
    move = _abandoned(job, result)
    if result.after and move.job.status == "queued":
        return _later(move.job, move.event, result.after)
    return replace(move, keeps_run_at=True)


def _abandoned(job: Row, result: Result) -> Move:
    job = replace(job, losses=job.losses + (result.ending == "lost"))
    exhausted = job.losses >= LOSSES_TO_FAIL
    if job.started_at is None:  # An upgrade or a key function can kill the process too.
        return path.stop(job, _killer(job)) if exhausted else Move(replace(job, status="queued"))
    job = replace(job, error=_killer(job) if exhausted else result.error)
    if job.doubt:
        event = NewEvent("reconcile_failed", job.worker, error=result.error)
        return Move(replace(job, status="in_doubt" if exhausted else "queued"), event)
    event = _attempt(job, result, None)
    if event.outcome == "unknown":
        return enter_doubt(job, _doubt(job, result), event, stopped=result.stopped)
    return Move(replace(job, status="failed" if exhausted else "queued"), event, cause="crash")


def rescue(job: Row) -> Move:
    return abandon(job, Result("lost", f"worker {job.worker} was lost"))


def must_run_apart(one: Row, other: Row) -> bool:
    """A job that one more loss would fail shares its process with no other suspect, whose crash would count."""
    fewest, most = sorted((one.losses, other.losses))
    return fewest >= LOSSES_TO_SUSPECT and most >= LOSSES_TO_FAIL - 1


def enter_doubt(job: Row, doubt: Doubt, event: NewEvent, *, stopped: bool) -> Move:
    status = "in_doubt" if job.settle is None else "queued"
    return Move(replace(job, status=status, doubt=doubt), event, stopped=stopped)


def is_evidence(began: Row, result: Result, *, rolled_back: bool) -> bool:
    """Whether a result that came after its attempt was given up is worth logging."""
    returned = result.ending in ("returned", "unstorable") and not rolled_back
    return returned or (began.once is not None and began.doubt is None)


def late(job: Row, began: Row, result: Result, names: tuple[str, ...]) -> tuple[Note, bool]:
    """Keep a result that came after its attempt was given up. Also says whether the job should be queued now."""
    took_effect = result.ending in ("returned", "unstorable") and result.called and began.once is not None
    never_began = not result.called and began.once is not None and began.doubt is None
    event = NewEvent(
        "late",
        began.worker,
        "done" if took_effect else "not_done" if never_began else None,
        None if result.children else result.target,
        result.error,
        {"result": result.ending, "reconciler": began.doubt is not None},
        with_input=True,
    )
    whole = replace(began, apart=None)  # A restore may have lost the items that its state referred to.
    note = Note(whole, event, json_of(result.state), started_at=began.started_at, subject=result.subject)
    here = job.step_id in names and job.visit == began.visit
    doubted = job.doubt.attempt if job.doubt and not job.doubt.restore else None
    doubted_one = here and began.doubt is None and doubted == began.attempt
    if doubted_one and never_began and job.status != "running":
        return replace(note, ends_doubt=True), job.status != "cancelled"
    key = job.idempotency_key if here else job.memory.recall(names, began.visit).key
    memory = None
    if took_effect and key in (None, began.idempotency_key):  # After a redo, the repeat is wanted.
        memory = job.memory.noting(names, began.visit, late=began.doubt or _doubt(began, result))
    queue = here and (job.status == "scheduled" or restores.is_held(job)) and (doubted_one or memory is not None)
    return replace(note, memory=memory, stopped=doubted_one), queue


def requeued(job: Row) -> Row:
    return replace(job, status="queued", limit_name=None, limit_key=None)


def cancel(job: Row, actor: str | None, reason: str | None) -> Move:
    """For a job with no attempt open. Its doubt stays."""
    assert job.started_at is None
    event = NewEvent("cancelled", actor, detail={"reason": reason})
    return Move(replace(job, status="cancelled", limit_name=None, limit_key=None), event)


def _attempt(job: Row, result: Result, graph: Graph | None) -> NewEvent:
    outcome: Any = None
    if job.once:
        certainly_not = result.ending == "not_done" or not result.called
        outcome = "done" if result.ending == "returned" else "not_done" if certainly_not else "unknown"
    detail: dict[str, Any] | None = {"traceback": result.traceback} if result.traceback else None
    if graph and job.memory.visits and (signal := path.past_of(job, graph).signal):
        detail = (detail or {}) | {"signal": [signal.job_id, signal.seq]}
    return NewEvent(_KINDS.get(result.ending, "failed"), job.worker, outcome, result.target, result.error, detail, True)


def _doubt(job: Row, result: Result) -> Doubt:
    return Doubt(job.attempt, job.worker, job.started_at, result.error)


def _leave(job: Row, result: Result, graph: Graph, event: NewEvent) -> Move:
    if result.subject is not None:
        job = replace(job, subject=result.subject)
    if result.children is None:
        return path.leave(job, graph, event, result.state, after=result.after)
    fan_out = FanOut(job.id, job.seq + 1, len(result.children), 0, result.allow_failures)
    move = path.leave(job, graph, event, result.state, after=result.after, fan_out=fan_out)
    return replace(move, children=result.children)


def _retry(job: Row, event: NewEvent, retry: Retry, result: Result) -> Move:
    if job.losses >= LOSSES_TO_FAIL:
        return Move(replace(job, status="failed", error=_killer(job)), event, cause="crash")
    if job.failures >= retry.attempts or not result.retryable:
        return Move(replace(job, status="failed"), event)
    return _later(job, event, _pause(retry, job.failures, result))


def _pause(retry: Retry, failures: int, result: Result) -> float:
    if result.after is not None:
        return result.after
    return retry._delay(failures) if failures else 0


def _later(job: Row, event: NewEvent | None, delay: float) -> Move:
    return Move(replace(job, status="scheduled" if delay > 0 else "queued"), event, delay=delay)


def _killer(job: Row) -> str:
    return f"its worker was lost {job.losses} times in step {job.step_id!r}, which may be killing the process"


def _reconciled(job: Row, doubt: Doubt, result: Result, graph: Graph, retry: Retry) -> Move:
    if result.ending == "returned":
        event = NewEvent("reconciled", job.worker, "done", result.target, with_input=True)
        return _leave(job, result, graph, event)
    if result.ending != "not_done":
        doubt = replace(doubt, failures=doubt.failures + 1)
        job = replace(job, doubt=doubt, error=f"the reconciler failed: {result.error}")
        event = NewEvent("reconcile_failed", job.worker, error=result.error, detail={"traceback": result.traceback})
        if result.ending != "raised" or not result.retryable or doubt.failures >= retry.attempts:
            return Move(replace(job, status="in_doubt"), event)
        return _later(job, event, _pause(retry, doubt.failures, result))
    if path.past_of(job, graph).late:
        why = "the reconciler found no effect, but a late result says that the step returned"
        return Move(
            replace(job, status="in_doubt", error=why), NewEvent("reconciled", job.worker, "unknown", error=why)
        )
    assert job.started_at is not None
    if job.stopped_at is None:
        wait = max(job.settle or 0, 2.0 ** min(doubt.asks, 12))
    else:
        wait = (job.stopped_at + timedelta(seconds=job.settle or 0) - job.started_at).total_seconds()
    if wait > 0:
        event = NewEvent("reconciled", job.worker, "unknown", detail={"too_soon": True})
        return _later(replace(job, doubt=replace(doubt, asks=doubt.asks + 1)), event, max(wait, result.after or 0))
    event = NewEvent("reconciled", job.worker, "not_done")
    return _retry(replace(job, doubt=None, error=doubt.error), event, retry, result)
