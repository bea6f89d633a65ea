"""A worker whose process is dead is found by its session lock. One that is alive keeps its jobs."""

import os
import signal
import sys

import psycopg
import pytest
from fault_app import line, single

from stepworker import Client
from support.databases import query
from support.waiting import until
from support.working import attempts, kinds, reaches, working

CLEAN = ["enqueued", "succeeded", "succeeded", "succeeded"]
LEASES = "select extract(epoch from expires_at - now())::float8 from worker.workers where name like %s"


def lease_left(url, process):
    [(seconds,)] = query(url, LEASES, [f"%:{process.pid}:%"])
    return seconds


def outlast(url, seconds):
    [(since,)] = query(url, "select now()")
    until(lambda: query(url, "select extract(epoch from now() - %s) > %s", [since, seconds]) == [(True,)])


def test_a_killed_workers_jobs_are_rescued_long_before_its_lease_ends(url, client, stage, start):
    plain, once = client.enqueue(line, stage.state("gate")), client.enqueue(single, stage.state("gate"))
    doomed = start(lease=3600)
    stage.await_starts("middle")
    stage.await_starts("submit")
    doomed.kill()
    stage.open()
    with working(url, line, single):
        reaches(client, plain, "succeeded")
        reaches(client, once, "in_doubt")
    assert attempts(client, plain)[1:3] == [("middle", 1, "lost"), ("middle", 2, "succeeded")]
    assert stage.steps(once) == ["submit"]


@pytest.mark.parametrize(
    ("ending", "order"),
    [("kill", ["middle", "last"]), ("interrupt", ["middle", "last"]), ("finish the step", ["last"])],
)
def test_a_job_whose_worker_has_gone_does_not_wait_behind_the_backlog(url, client, stage, start, ending, order):
    job = client.enqueue(line, stage.state("gate"))
    gone = start("--concurrency", 1, "--grace", 0 if ending == "interrupt" else 60, lease=2)
    stage.await_starts("middle")
    backlog = client.enqueue_many(line, [stage.state()] * 3)
    if ending == "kill":
        gone.kill()
        with working(url, single):
            reaches(client, job, "queued")
    else:
        gone.terminate()
        until(lambda: "worker_draining" in gone.output)
        if ending == "finish the step":
            stage.open()
        gone.wait()
    stage.open()
    with working(url, line, concurrency=1):
        reaches(client, backlog[-1], "succeeded")
    assert [(id, step) for id, step, _ in stage.starts()[2:]][: len(order)] == [(job.id, step) for step in order]


def test_a_child_that_a_step_has_forked_does_not_hide_the_workers_death(url, client, stage, start):
    job = client.enqueue(line, stage.state("gate, after a fork"))
    doomed = start(lease=3600)
    child = until(stage.forked)
    try:
        doomed.kill()
        with working(url, line):
            until(lambda: "lost" in kinds(client, job))
            os.kill(child, 0)  # It is still there.
            stage.open()
    finally:
        os.kill(child, signal.SIGKILL)


def test_a_live_worker_whose_connections_are_cut_loses_no_attempt(url, client, proxy, stage, start):
    jobs = [client.enqueue(line, stage.state("gate")), client.enqueue(single, stage.state("gate"))]
    cut = start(url=proxy.url)
    stage.await_starts("middle")
    stage.await_starts("submit")
    with working(url, line, single):
        proxy.refuse()
        proxy.cut()
        until(lambda: lease_left(url, cut) < 3)  # The other worker has noticed.
        proxy.allow()
        outlast(url, 4)
        stage.open()
        assert [reaches(client, job, "succeeded").state["pid"] for job in jobs] == [cut.pid] * 2
    assert [kinds(client, job) for job in jobs] == [CLEAN, ["enqueued", "succeeded"]]


@pytest.mark.long
def test_steps_that_compute_do_not_keep_a_worker_from_connecting_again(url, client, proxy, stage, start):
    jobs = client.enqueue_many(single, [stage.state("gate, then compute")] * 32)
    cut = start("--concurrency", 32, url=proxy.url)
    stage.await_starts("submit", 32)
    with working(url, line):
        stage.open()
        outlast(url, 1.5)
        proxy.cut()
        outlast(url, 6)
        stage.close()
        assert {reaches(client, job, "succeeded").state["pid"] for job in jobs} == {cut.pid}


def test_the_switch_interval_is_short_only_while_some_worker_must_connect_again(proxy):
    usual = sys.getswitchinterval()
    with working(proxy.url, line) as one, working(proxy.url, line) as other:
        for _ in range(2):
            proxy.allow()
            until(lambda: all(each._run and each._run.services[0].link.connected for each in (one, other)))
            until(lambda: sys.getswitchinterval() == usual)
            proxy.refuse()
            proxy.cut()
            until(lambda: sys.getswitchinterval() < usual)
    assert sys.getswitchinterval() == usual


@pytest.mark.long
def test_after_a_restart_the_whole_lease_counts_though_every_lock_is_gone(own_server, stage, start):
    with Client(url := own_server.url) as client:
        client.migrate()
        job = client.enqueue(line, stage.state("gate"))
        slow = start(lease=3600, url=url)
        stage.await_starts("middle")
        slow.freeze()  # It takes long to come back.
        own_server.restart()
        with working(url, line):
            outlast(url, 2.5)
            assert lease_left(url, slow) > 3000
            slow.thaw()
            stage.open()
            reaches(client, job, "succeeded")
        assert kinds(client, job) == CLEAN


def test_behind_a_transaction_pooler_only_the_lease_decides(url, client, pgbouncer, stage, start):
    client.enqueue(line, stage.state("gate"))
    doomed = start(lease=3600, url=pgbouncer.url)
    stage.await_starts("middle")
    doomed.kill()
    with working(url, line):
        outlast(url, 2.5)
        assert lease_left(url, doomed) > 3000


def test_a_worker_that_may_have_been_taken_for_dead_calls_no_step(url, client, proxy, stage):
    """Its lease has an hour left by its own count, but it has been disconnected for over three seconds."""
    job = client.enqueue(single, stage.state())
    with psycopg.connect(url) as blocker:
        blocker.execute("lock table worker.job_events in exclusive mode")  # The commit of the start waits here.
        with working(proxy.url, single, lease=3600) as worker:
            until(lambda: query(url, "select 1 from pg_locks where not granted"))
            proxy.refuse()
            query(url, "select pg_terminate_backend(pid) from pg_locks where locktype = 'advisory' and granted")
            until(lambda: not worker._run.lease.covers(worker._run.lease.name))
            blocker.commit()
            until(lambda: client.get(job).attempt == 1)
            outlast(url, 0.3)
            assert stage.steps(job) == []
            proxy.allow()
            reaches(client, job, "succeeded")
    assert stage.steps(job) == ["submit"]


@pytest.mark.timeout(180)
@pytest.mark.long
def test_a_native_call_that_outlasts_the_lease_gets_more_time_when_it_runs_again(client, stage, start):
    for _ in range(3):
        start(lease=1.5)
    job = client.enqueue(line, stage.state("hold the GIL", seconds=4))
    reaches(client, job, "succeeded")
    assert stage.steps(job).count("middle") <= 2
