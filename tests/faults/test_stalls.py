"""Nothing outside the engine can stop a worker. One that stops all the same says so, and gives its jobs up."""

import logging
import secrets
import threading
import time

import pytest

from stepworker import Fail, Hook, Retry, WorkerError, Workflow
from support.databases import change_url, query
from support.waiting import hold, until
from support.working import attempts, kinds, reaches, working


def unfinished(url):
    return query(url, "select count(*) from worker.unfinished")[0][0]


def test_a_logger_that_blocks_holds_up_no_job_and_what_waits_for_it_is_bounded(url, client, monkeypatch, caplog):
    monkeypatch.setattr("worker.runtime.logs._MOST_WAITING_LINES", 20)
    caplog.set_level(logging.INFO, "worker")
    flow, go = Workflow("flow"), threading.Event()
    flow.step(name="only")(lambda state: None)
    monkeypatch.setattr(logging.getLogger("worker"), "filters", [lambda record: go.wait(60)])
    client.enqueue_many(flow, [{}] * 200)
    with working(url, flow):
        until(lambda: not unfinished(url))
        go.set()
        until(lambda: "log_lines_dropped" in caplog.text)
    assert caplog.text.count("attempt_succeeded") <= 21


def test_a_notice_that_blocks_holds_up_no_job_and_what_waits_for_it_is_bounded(url, client, monkeypatch, caplog):
    monkeypatch.setattr("worker.runtime.hooks._MOST_WAITING_NOTICES", 20)
    go, delivered = threading.Event(), []

    class Pager(Hook):
        def notice(self, notice):
            delivered.append(go.wait(60))

    flow = Workflow("flow", hooks=[Pager()])

    @flow.step
    def refuse(state):
        raise Fail("no")

    client.enqueue_many(flow, [{}] * 100)
    with working(url, flow):
        until(lambda: not unfinished(url))
        go.set()
    assert len(delivered) < 32
    assert caplog.text.count("notice_dropped") == 100 - len(delivered)


def test_a_once_step_whose_hook_blocks_past_the_timeout_is_not_called_late_and_is_in_no_doubt(url, client):
    go, calls = threading.Event(), []

    class Stuck(Hook):
        def attempt(self, ctx):
            if ctx.attempt == 1:
                go.wait(60)
            return super().attempt(ctx)

    flow = Workflow("flow", hooks=[Stuck()])
    flow.step(name="submit", once=True, timeout=0.5)(lambda state, ctx: calls.append(ctx.attempt))
    job = client.enqueue(flow, {})
    with working(url, flow) as worker:
        reaches(client, job, "succeeded")
        go.set()
        until(lambda: not worker._run.attempts.abandoned())
    assert 1 not in calls
    assert len(calls) == 1
    assert [(e.kind, e.outcome) for e in client.events(job)][1] == ("interrupted", "not_done")


def blocking_flow(blocked, go, calls):
    flow = Workflow("flow")

    @flow.step(once=True, timeout=1, retry=Retry(attempts=1))
    async def submit(state, ctx):
        calls.append(ctx.job_id)
        if state:
            blocked.set()
            go.wait(60)

    return flow


def test_once_steps_that_wait_for_a_blocked_loop_are_in_no_doubt_whether_they_time_out_or_are_cancelled(url, client):
    blocked, go, calls = threading.Event(), threading.Event(), []
    flow = blocking_flow(blocked, go, calls)
    client.enqueue(flow, {"block": True})
    with working(url, flow):
        assert blocked.wait(30)
        timed_out = client.enqueue(flow, {})
        until(lambda: "interrupted" in kinds(client, timed_out))
        cancelled = client.enqueue(flow, {})
        until(lambda: query(url, "select 1 from worker.running_attempts where job_id = %s", [cancelled.id]))
        client.cancel(cancelled)
        until(
            lambda: query(
                url, "select 1 from worker.jobs where updated_at < now() - interval '1 s' and id = %s", [cancelled.id]
            )
        )
        go.set()
        reaches(client, timed_out, "succeeded")
        until(lambda: not client.get(cancelled).doubted)
    assert (calls.count(timed_out.id), calls.count(cancelled.id)) == (1, 0)


def test_a_worker_whose_loop_stays_blocked_says_so_and_gives_its_jobs_up(url, client):
    blocked, go, calls = threading.Event(), threading.Event(), []
    flow = blocking_flow(blocked, go, calls)
    client.enqueue(flow, {"block": True})
    try:
        with pytest.raises(WorkerError, match="event loop is blocked"), working(url, flow, lease=1, grace=0) as worker:
            assert blocked.wait(30)
            job = client.enqueue(flow, {})
            until(lambda: "event loop is blocked" in (worker._run.health().broken or ""))
        assert (client.get(job).status, client.get(job).doubted) == ("queued", False)
    finally:
        go.set()


@pytest.fixture
def limited_url(url):
    """For a role that may have eight connections, three more than the worker's own."""
    role = f"limited_{secrets.token_hex(6)}"
    query(url, f"create role {role} login password 'made-up' connection limit 8")
    query(url, f"grant all on schema worker to {role}; grant all on all tables in schema worker to {role}")
    query(url, f"grant all on all functions in schema worker to {role}")
    yield change_url(url, user=role, password="made-up"), role
    query(url, f"drop owned by {role}; drop role {role}")


def test_steps_that_take_every_connection_give_way_to_the_workers_own(url, client, limited_url):
    (own_url, role), flow = limited_url, Workflow("flow")

    @flow.step(transaction=True, retry=Retry(attempts=50, backoff=0))
    def write(state, ctx):
        ctx.connection.execute("select pg_sleep(0.05)")

    def done():
        return query(url, "select count(*) from worker.jobs where status = 'succeeded'")[0][0]

    client.enqueue_many(flow, [{}] * 2000)
    with working(own_url, flow, grace=0) as worker:
        for _ in range(3):
            enough = done() + 10
            until(lambda: done() > enough and all(each.link.connected for each in worker._run.services))  # noqa: B023
            query(url, "select pg_terminate_backend(pid) from pg_stat_activity where usename = %s", [role])
        enough = done() + 10
        until(lambda: done() > enough)


def test_steps_that_can_get_no_connection_leave_their_slots_to_other_jobs(url, client, limited_url):
    (own_url, role), writes, plain = limited_url, Workflow("writes"), Workflow("plain")
    writes.step(name="write", transaction=True, retry=Retry(attempts=1))(lambda state: None)
    plain.step(name="only")(lambda state: None)
    with working(own_url, writes, plain, concurrency=2, lease=10) as worker:
        until(lambda: worker._run and all(each.link.connected for each in worker._run.services))
        query(url, f"alter role {role} connection limit 5")
        jobs = client.enqueue_many(writes, [{}] * 2)
        reaches(client, client.enqueue(plain, {}), "succeeded")
        until(lambda: all("interrupted" in kinds(client, job) for job in jobs))
        assert "too many connections" in client.events(jobs[0])[1].error
        query(url, f"alter role {role} connection limit 8")
        for job in jobs:
            reaches(client, job, "succeeded")


def test_a_worker_that_can_renew_its_lease_but_commit_nothing_gives_its_jobs_up(url, client, proxy, monkeypatch):
    monkeypatch.setattr("worker.runtime.run._STALL_TIMEOUTS", 0.3)
    flow, began, go = Workflow("flow"), threading.Event(), threading.Event()
    flow.step(name="only")(lambda state: began.set() or hold(go))
    job = client.enqueue(flow, {})
    with (
        pytest.raises(WorkerError, match="no result can be committed"),
        working(proxy.url, flow, lease=10, grace=0) as worker,
    ):
        assert began.wait(30)
        until(lambda: all(each.link.connected for each in worker._run.services))
        proxy.refuse()
        for service in worker._run.services[1:3]:
            service.link.hang_up()
        go.set()
        until(lambda: worker._run.health().broken)
    with working(url, flow):
        reaches(client, job, "succeeded")
    assert attempts(client, job) == [("only", 1, "lost"), ("only", 2, "succeeded")]


def test_an_outage_is_no_stall(client, proxy, monkeypatch):
    monkeypatch.setattr("worker.runtime.run._STALL_TIMEOUTS", 0.3)
    flow = Workflow("flow")
    flow.step(name="only")(lambda state: None)
    with working(proxy.url, flow, lease=1) as worker:
        reaches(client, client.enqueue(flow, {}), "succeeded")
        proxy.refuse()
        proxy.cut()
        back_at = time.monotonic() + 3
        until(lambda: time.monotonic() > back_at)
        assert worker._run.health().broken is None
        proxy.allow()
        reaches(client, client.enqueue(flow, {}), "succeeded")
