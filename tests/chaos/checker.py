"""Compares the tables with what the stand-ins received. It uses plain SQL and none of Stepworker's code."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import psycopg
from psycopg.rows import namedtuple_row

ATTEMPTS = ("succeeded", "failed", "lost", "interrupted")


@dataclass
class Evidence:
    """`sent` maps each key to the id that its enqueue returned, and `calls` is the stand-ins' record."""

    connection: psycopg.Connection
    sent: dict
    calls: list

    def rows(self, statement, *parameters):
        return self.connection.cursor(row_factory=namedtuple_row).execute(statement, parameters).fetchall()

    def accepted(self, action):
        return [call.caller for call in self.calls if (call.action, call.status) == (action, 200)]


def no_job_lost(evidence):
    found = {(job.key, job.id) for job in evidence.rows("select key, id from worker.jobs")}
    for key, id in evidence.sent.items() - found:
        yield f"job {id} ({key}) was enqueued and is gone"
    for key, id in found - evidence.sent.items():
        yield f"job {id} ({key}) is one too many"


def no_once_effect_twice(evidence):
    for id, count in Counter(caller.job_id for caller in evidence.accepted("submit")).items():
        if count > 1:
            yield f"job {id} was submitted {count} times"
    for (id, visit), count in Counter((caller.job_id, caller.visit) for caller in evidence.accepted("remind")).items():
        if count > 1:
            yield f"job {id} sent reminder {visit} {count} times"


def every_call_has_its_attempt(evidence):
    """Each step makes one call, so an attempt accounts for one at most, and must have been begun before it."""
    logged = evidence.rows(
        "select job_id, step_id, visit, attempt, actor, started_at from worker.job_events where kind = any(%s)",
        list(ATTEMPTS),
    )
    attempts = {tuple(row[:4]): row for row in logged}
    used = set()
    for call in evidence.calls:
        caller = call.caller
        which = (caller.job_id, caller.step, caller.visit, caller.attempt)
        if not (attempt := attempts.get(which)):
            yield f"no attempt is logged for {call}"
        elif call.action == "search":
            continue  # A reconciler asks, perhaps often and from another worker, about the attempt that it names.
        elif which in used:
            yield f"one attempt is logged for two calls, the second being {call}"
        elif f":{caller.pid}:" not in attempt.actor or attempt.started_at.timestamp() > call.at:
            yield f"the log has {attempt.actor} starting at {attempt.started_at} for {call}"
        used.add(which)


def no_finished_step_again(evidence):
    for row in evidence.rows(
        """select done.job_id, done.step_id from worker.job_events done
           join worker.job_events later using (job_id, step_id, visit)
           where (done.kind = 'succeeded' or done.kind = 'reconciled' and done.outcome = 'done')
               and later.seq > done.seq and later.kind = any(%s)""",
        list(ATTEMPTS),
    ):
        yield f"job {row.job_id} ran {row.step_id} again after it had succeeded"


def the_log_agrees_with_the_portals(evidence):
    submitted = defaultdict(set)
    for caller in evidence.accepted("submit"):
        submitted[caller.job_id].add(caller.attempt)
    for row in evidence.rows(
        "select job_id, attempt, outcome from worker.job_events where step_id = 'submit' and outcome <> 'unknown'"
    ):
        if (row.outcome == "done") != (row.attempt in submitted[row.job_id]):
            yield f"job {row.job_id} logs submit attempt {row.attempt} as {row.outcome}, and the portal disagrees"
    for job in evidence.rows(
        "select id, state ->> 'response' is not null as answered from worker.jobs where status = 'succeeded'"
    ):
        if job.answered != bool(submitted[job.id]):
            yield f"job {job.id} succeeded {'with' if job.answered else 'without'} a response, and the portal disagrees"


def every_chain_is_intact(evidence):
    """The hashes are worked out here from built-in functions, so a fault in the schema's own would show."""
    for row in evidence.rows(
        r"""with link as (
                select e.*, j.salt, row_number() over job as place,
                    coalesce(lag(e.hash) over job, convert_to(j.workflow, 'UTF8')) as previous
                from worker.job_events e join worker.jobs j on j.id = e.job_id
                window job as (partition by e.job_id order by e.seq))
            select job_id, min(seq) as seq from link
            where seq <> place
                or digest <> sha256(convert_to(concat(
                    salt, E'\n', input_state, E'\n', output_state, E'\n', to_json(error), E'\n', detail), 'UTF8'))
                or hash <> sha256(previous || digest || timestamptz_send(started_at) || timestamptz_send(finished_at)
                    || convert_to(row(job_id, seq, kind, step_id, visit, attempt, step_number, actor, role,
                        code_version, version, next_step, once, outcome, idempotency_key, tool)::text, 'UTF8'))
            group by job_id"""
    ):
        yield f"the chain of job {row.job_id} breaks at event {row.seq}"
    for job in evidence.rows(
        """select id from worker.jobs j where ((j.seq, j.hash) =
               (select seq, hash from worker.job_events where job_id = j.id order by seq desc limit 1)) is not true"""
    ):
        yield f"the log of job {job.id} does not end where the job says"


def every_job_is_at_rest(evidence):
    for job in evidence.rows(
        """select id, status, step_id, error, exists (
               select from worker.job_events e
               where (e.job_id, e.step_id, e.visit, e.outcome) = (j.id, j.step_id, j.visit, 'unknown')) as unknown
           from worker.jobs j where status <> 'succeeded'"""
    ):
        if job.status not in ("failed", "in_doubt"):
            yield f"job {job.id} is {job.status} at {job.step_id}"
        elif not job.error or (job.status == "in_doubt" and not job.unknown):
            yield f"job {job.id} is {job.status} at {job.step_id} with no reason on record"


CHECKS = (
    no_job_lost,
    no_once_effect_twice,
    every_call_has_its_attempt,
    no_finished_step_again,
    the_log_agrees_with_the_portals,
    every_chain_is_intact,
    every_job_is_at_rest,
)


def check(evidence):
    """Each check's name, and what it found wrong."""
    return {each.__name__.replace("_", " "): list(each(evidence)) for each in CHECKS}
