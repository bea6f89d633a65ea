"""No row that is refused, large, slow or locked holds up another job or another sweep."""

import threading

import psycopg
import pytest
from fault_app import line

from stepworker import Child, Goto, Limit, Workflow
from stepworker.store import jobs as stored
from stepworker.store.session import Session
from support.databases import query
from support.waiting import hold, until
from support.working import attempts, kinds, reaches, working


def plain(name="plain", **options):
    flow = Workflow(name)
    flow.step(name="only", **options)(lambda state: None)
    return flow


def veto(url, when, action="raise 'vetoed'", table="jobs"):
    event = "update" if table == "jobs" else "insert"
    query(
        url,
        f"""create function veto() returns trigger language plpgsql as $$ begin {action}; return new; end $$;
            create trigger veto before {event} on worker.{table} for each row when ({when}) execute function veto()""",
    )


@pytest.mark.parametrize(
    ("options", "delay", "when", "stays"),
    [
        ({}, None, "new.status = 'running'", "queued"),
        ({}, 0.01, "new.status = 'queued'", "scheduled"),
        ({"limit": Limit("portal", concurrency=1)}, None, "new.started_at is not null", "scheduled"),
    ],
    ids=["claim", "timer", "limit"],
)
def test_a_job_whose_start_is_refused_holds_up_none_behind_it(url, client, caplog, options, delay, when, stays):
    flow = plain(**options)
    refused, *others = client.enqueue_many(flow, [{}] * 20, delay=delay)
    veto(url, f"new.id = {refused.id} and {when}")
    with working(url, flow):
        for job in others:
            reaches(client, job, "succeeded")
    assert client.get(refused).status == stays
    assert f"event='write_refused' job={refused.id}" in caplog.text


def test_refused_jobs_that_take_longer_to_pass_than_they_rest_hold_up_none_behind_them(url, client, monkeypatch):
    monkeypatch.setattr("worker.runtime.refusals._RETRY_SECONDS", 0.05)
    refused, healthy = plain("refused"), plain("healthy")
    first, *_ = client.enqueue_many(refused, [{}] * 40)
    veto(url, "new.workflow = 'refused'", "perform pg_sleep(0.01); raise 'vetoed'")
    with working(url, refused, healthy):
        reaches(client, client.enqueue(healthy, {}), "succeeded")
        query(url, "drop trigger veto on worker.jobs")
        reaches(client, first, "succeeded")


def test_many_refused_jobs_are_passed_in_few_claims_and_within_the_concurrency(url, client, monkeypatch):
    refused, healthy, sent, send = plain("refused"), Workflow("healthy"), [], Session.all

    @healthy.step
    def count(state):
        state["running"] = query(url, "select count(*) from worker.jobs where status = 'running'")[0][0]
        state["claims"] = sent.count("jobs_claim")

    def counted(session, name, /, **parameters):
        sent.append(name)
        return send(session, name, **parameters)

    client.enqueue_many(refused, [{}] * 800)
    others = client.enqueue_many(healthy, [{}] * 40)
    veto(url, "new.workflow = 'refused'")
    monkeypatch.setattr(Session, "all", counted)
    with working(url, refused, healthy, concurrency=4):
        seen = [reaches(client, job, "succeeded").state for job in others]
    assert seen[0]["claims"] < 40  # Four at a time would take 200.
    assert max(each["running"] for each in seen) <= 4


def test_a_job_whose_claim_is_slow_is_waited_for_twice_and_then_left_out(url, client, monkeypatch):
    monkeypatch.setattr("worker.runtime.refusals._RETRY_SECONDS", 0)
    flow = plain()
    slow, *others = client.enqueue_many(flow, [{}] * 20)
    query(url, "create sequence public.tries")
    veto(url, f"new.id = {slow.id}", "perform nextval('public.tries'), pg_sleep(100)")
    with working(url, flow, lease=10):
        for job in others:
            reaches(client, job, "succeeded")
    assert query(url, "select last_value from public.tries") == [(2,)]


def test_a_refused_lost_event_holds_up_no_other_rescue(url, client, stage, start):
    refused, *others = client.enqueue_many(line, [stage.state("gate")] * 5)
    doomed = start(lease=1)
    stage.await_starts("middle", 5)
    doomed.kill()
    veto(url, f"new.job_id = {refused.id}", table="job_events")
    stage.open()
    with working(url, line):
        for job in others:
            reaches(client, job, "succeeded")
    assert query(url, "select reason_code from worker.unfinished") == [("worker_lost",)]


def test_a_rescue_takes_large_states_a_few_at_a_time(url, client, monkeypatch):
    flow, sizes, move = plain(), [], stored.move
    client.enqueue_many(flow, [{"notes": "x" * 3_000_000}] * 6)
    query(url, "update worker.jobs set status = 'running', worker = 'gone', started_at = now(), attempt = 1")

    def measured(session, moves, **options):
        sizes.append(sum(len(each.job.state) for each in moves if each.event and each.event.kind == "lost"))
        return move(session, moves, **options)

    monkeypatch.setattr(stored, "move", measured)
    with working(url, flow):
        until(lambda: not query(url, "select 1 from worker.unfinished"))
    assert sum(sizes) > 18_000_000
    assert max(sizes) < 7_000_000


def test_a_commit_that_is_too_slow_is_tried_again_alone(url, client):
    flow, together = Workflow("flow"), threading.Barrier(5, timeout=30)

    @flow.step
    def only(state):
        if state:
            together.wait()

    slow, *others = client.enqueue_many(flow, [{"wait": True}] * 5)
    stuck = "while not pg_try_advisory_xact_lock(7) loop perform pg_sleep(0.05); end loop"
    veto(url, f"new.job_id = {slow.id}", stuck, table="job_events")
    with psycopg.connect(url) as blocker:
        blocker.execute("select pg_advisory_xact_lock(7)")
        with working(url, flow, lease=10):
            for job in (*others, client.enqueue(flow, {})):
                reaches(client, job, "succeeded")
            assert client.get(slow).status == "running"
            blocker.commit()
            reaches(client, slow, "succeeded")
    assert attempts(client, slow) == [("only", 1, "succeeded")]


def test_a_locked_row_costs_its_tool_call_no_connection_and_holds_up_no_other(url, client):
    flow, began, go = Workflow("flow"), threading.Event(), threading.Event()

    @flow.step
    def call(state, ctx):
        began.set()
        go.wait(30)
        with ctx.tool("lookup"):
            pass

    job = client.enqueue(flow, {})
    with working(url, flow), psycopg.connect(url) as psql:
        assert began.wait(30)
        psql.execute("select from worker.jobs where id = %s for update", [job.id])
        go.set()
        reaches(client, client.enqueue(flow, {}), "succeeded")
        assert query(url, "select 1 from pg_locks where not granted") == []
        assert kinds(client, job) == ["enqueued"]
        psql.commit()
        reaches(client, job, "succeeded")


@pytest.mark.parametrize("trouble", ["locked", "refused"])
def test_a_parent_that_cannot_be_woken_holds_up_no_other_parent(url, client, monkeypatch, trouble):
    monkeypatch.setattr("worker.runtime.upkeep.parents.PAGE", 10)
    child, parent = plain("child"), Workflow("parent")
    parent.step(name="split")(lambda state: Goto(children=[Child(child, {})] * state["n"]))
    parent.step(name="collect")(lambda state: None)
    with working(url, parent, child), psycopg.connect(url) as psql:
        until(lambda: len(query(url, "select name from worker.workflows")) == 2)
        client.pause("child")
        wide = reaches(client, client.enqueue(parent, {"n": 35}), "waiting")
        if trouble == "locked":
            psql.execute("select from worker.jobs where id = %s for update", [wide.id])
        else:
            veto(url, f"new.id = {wide.id}")
        client.resume("child")
        until(lambda: len(client.jobs(workflow="child", status="succeeded")) == 35)
        reaches(client, client.enqueue(parent, {"n": 1}), "succeeded")
        assert client.get(wide).status == "waiting"
        if trouble == "locked":
            psql.commit()
            reaches(client, wide, "succeeded")


def test_a_sweep_that_fails_stops_no_other(url, client):
    flow = plain()
    client.enqueue(flow, {})
    query(url, "update worker.jobs set status = 'running', worker = 'gone'")
    # Not a fault of one row, so the sweep as a whole fails.
    veto(url, "old.worker = 'gone'", "raise insufficient_privilege")
    parent = Workflow("parent")
    parent.step(name="split")(lambda state: Goto(children=[Child(flow, {})]))
    parent.step(name="collect")(lambda state: None)
    with working(url, flow, parent) as worker:
        reaches(client, client.enqueue(parent, {}, delay=0.1), "succeeded")
        assert "insufficient_privilege" in worker._run.health().unready


def test_a_schedule_whose_function_blocks_stops_no_sweep_and_gets_its_job_later(url, client):
    flow, called, go = plain(), threading.Event(), threading.Event()
    flow.schedule("* * * * * *", name="often")(lambda tick: {"waited": called.set() or go.wait(60)})
    with working(url, flow):
        assert called.wait(30)
        reaches(client, client.enqueue(flow, {}, delay=0.1), "succeeded")
        go.set()
        until(lambda: any(job.key for job in client.jobs()))


def test_an_upgrade_that_blocks_fails_its_job_and_frees_the_slot(url, client, monkeypatch):
    monkeypatch.setattr("worker.runtime.attempts._PREPARE_SECONDS", 0)
    job, go = client.enqueue(plain(), {}), threading.Event()
    new = Workflow("plain", version=2)
    new.step(name="only", timeout=1)(lambda state: None)
    new.upgrade(1)(lambda state: hold(go))
    with working(url, new, concurrency=1):
        assert "could not be prepared in time" in reaches(client, job, "failed").error
        reaches(client, client.enqueue(new, {}), "succeeded")
        go.set()


@pytest.mark.parametrize(("losses", "at_once"), [((2, 2, 2), 3), ((3, 3, 3), 1), ((3, 2, 1), 2)])
def test_jobs_whose_workers_were_lost_take_only_their_own_slots(url, client, stage, losses, at_once):
    flow, started, go = Workflow("flow"), [], threading.Event()
    flow.step(name="only")(lambda state: started.append(1) or hold(go) if state else None)
    for count in losses:
        query(url, "update worker.jobs set losses = %s where id = %s", [count, client.enqueue(flow, {"wait": 1}).id])
    with working(url, flow):
        until(lambda: len(started) == at_once)
        for job in client.enqueue_many(flow, [{}] * 50):
            reaches(client, job, "succeeded")
        assert len(started) == at_once
        go.set()
        until(lambda: not query(url, "select 1 from worker.unfinished"))
