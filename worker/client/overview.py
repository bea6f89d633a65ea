"""What the commands and the console show beyond jobs and events. Private: it is no part of `Client`."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from worker.client.base import workflow_names
from worker.rules import resolution
from worker.rules.records import Row
from worker.store import jobs
from worker.store.session import Session
from worker.workflow.statuses import STATUSES, Status

_RECENT = timedelta(days=1)
_MOST_RECENT = 20_000


@dataclass(frozen=True)
class Lane:
    """The queued jobs of one step of one version."""

    workflow: str
    version: int
    step_id: str | None
    jobs: int
    oldest: datetime
    served: bool


@dataclass(frozen=True)
class Counts:
    """Every count is exact, but that of `succeeded` covers only the time from `succeeded_since` to `now`."""

    now: datetime
    succeeded_since: datetime
    workflows: dict[str, dict[Status, int]]
    lanes: list[Lane]


@dataclass(frozen=True)
class WorkerStatus:
    name: str
    code_version: str | None
    concurrency: int
    workflows: list[str]
    started_at: datetime
    expires_at: datetime
    alive: bool  # false once its lease has run out
    running: int


@dataclass(frozen=True)
class ScheduleStatus:
    workflow: str
    name: str
    cron: str
    timezone: str
    missed: str
    next_at: datetime
    error: str | None


@dataclass(frozen=True)
class Doubted:
    id: int
    workflow: str
    key: str | None
    status: Status
    step_id: str
    since: datetime


@dataclass(frozen=True)
class Attention:
    """What will not go on until a person acts."""

    doubted: list[Doubted]  # the oldest few
    doubted_count: int
    failed: dict[str, int]  # by workflow
    unserved: list[Lane]
    broken_schedules: list[ScheduleStatus]


@dataclass(frozen=True)
class Reason:
    """A row of the view `unfinished`."""

    text: str
    since: datetime
    until: datetime | None


@dataclass(frozen=True)
class LateResult:
    seq: int
    at: datetime
    next_step: str | None
    state: dict[str, Any] | None


@dataclass(frozen=True)
class DoubtRecord:
    """All that is known of an attempt that may have taken effect."""

    step_id: str
    attempt: int
    worker: str | None
    started_at: datetime | None
    idempotency_key: str
    error: str | None
    stopped_at: datetime | None  # None while its code may still be running
    settle: float | None  # None if the step has no reconciler
    settled_at: datetime | None  # from when "not done" is accepted without force
    late: LateResult | None


@dataclass(frozen=True)
class Relative:
    id: int
    workflow: str
    status: Status


def counts(session: Session) -> Counts:
    """Succeeded jobs may number millions, so they are counted over the last day, or less if that was a busy one."""
    now = session.value("clock_now")
    lanes = [Lane(*row) for row in session.all("overview_queued")]
    recent = session.all("overview_succeeded", since=now - _RECENT, most=_MOST_RECENT)
    found = Counter({(workflow, status): count for workflow, status, count in session.all("overview_counts")})
    found.update({(workflow, "succeeded"): count for workflow, count, _, _ in recent})
    for lane in lanes:
        found[lane.workflow, "queued"] += lane.jobs
    cut_short = sum(finished for _, _, finished, _ in recent) == _MOST_RECENT
    since = min(first for *_, first in recent) if cut_short else now - _RECENT
    names = sorted({*workflow_names(session), *(workflow for workflow, _ in found)})
    return Counts(now, since, {name: {status: found[name, status] for status in STATUSES} for name in names}, lanes)


def workers(session: Session) -> list[WorkerStatus]:
    """Those that have neither stopped nor been found lost."""
    return [WorkerStatus(*row) for row in session.all("overview_workers")]


def schedules(session: Session) -> list[ScheduleStatus]:
    return [ScheduleStatus(*row) for row in session.all("overview_schedules")]


def attention(session: Session, counted: Counts, *, most: int = 20) -> Attention:
    doubted = session.all("overview_doubted", most=most)
    return Attention(
        [Doubted(*row[:-1]) for row in doubted],
        doubted[0][-1] if doubted else 0,
        {name: each["failed"] for name, each in counted.workflows.items() if each["failed"]},
        [lane for lane in counted.lanes if not lane.served],
        [schedule for schedule in schedules(session) if schedule.error],
    )


def reasons(session: Session, ids: list[int]) -> dict[int, Reason]:
    """Why each of these jobs is not running. A finished one is left out, unless it is in doubt."""
    return {id: Reason(*rest) for id, *rest in session.all("overview_reasons", ids=ids)}


def doubt(session: Session, id: int) -> DoubtRecord | None:
    job = next(iter(jobs.read(session, [id])), None)
    if job is None or job.doubt is None:
        return None
    return DoubtRecord(
        job.step_id,
        job.doubt.attempt,
        job.doubt.worker,
        job.doubt.started_at,
        job.idempotency_key,
        job.doubt.error,
        job.stopped_at,
        job.settle,
        job.stopped_at and job.stopped_at + timedelta(seconds=job.settle or 0),
        _late(session, job),
    )


def relatives(session: Session, id: int) -> tuple[list[Relative], list[Relative]]:
    """A job's children, and its forks."""
    found = [(Relative(*row), is_child) for *row, is_child in session.all("overview_relatives", id=id)]
    return [job for job, is_child in found if is_child], [job for job, is_child in found if not is_child]


def _late(session: Session, job: Row) -> LateResult | None:
    if late := resolution.late_result(job, jobs.entries(session, [job.id])):
        state = session.one("event_states", id=job.id, seq=late.seq)[1]
        return LateResult(late.seq, late.finished_at, late.next_step, state)
    return None
