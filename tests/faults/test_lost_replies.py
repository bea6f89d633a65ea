"""The server commits, and the answer never arrives."""

from dataclasses import dataclass

import pytest
from fault_app import line, single

from stepworker import Client, DatabaseUnavailable, Fail, Hook, Limit, Workflow
from stepworker.runtime.wakeups import Alarm
from support.databases import query
from support.waiting import until
from support.working import attempts, kinds, reaches, working

pytestmark = pytest.mark.usefixtures("no_polling")

# The text of a prepared statement is sent only once, so these are parts of its parameters.
CLAIM = b'"adopts"'
START = b'"given_kind":""'  # a move that has no event


@pytest.mark.parametrize("needle", [CLAIM, b'"step_id":"middle"', b'"last":1'])
def test_a_lost_reply_to_a_claim_or_a_commit_doubles_and_strands_nothing(client, proxy, stage, needle):
    jobs = client.enqueue_many(line, [stage.state()] * 5)
    sprung = proxy.drop_reply(needle)
    with working(proxy.url, line):
        for job in jobs:
            reaches(client, job, "succeeded")
    assert sprung.is_set()
    for job in jobs:
        assert stage.steps(job) == ["first", "middle", "last"]
        assert kinds(client, job) == ["enqueued", "succeeded", "succeeded", "succeeded"]


def test_a_lost_reply_to_a_committers_own_claim_doubles_and_strands_nothing(client, proxy):
    flow, calls, traps = Workflow("quick", state=dict), [], []

    @flow.step
    def call(state, ctx):
        calls.append(ctx.job_id)
        if not traps:  # The only slot is taken, so the next claim is that of the committer which frees it.
            traps.append(proxy.drop_reply(CLAIM))

    jobs = client.enqueue_many(flow, [{}] * 3)
    with working(proxy.url, flow, concurrency=1):
        for job in jobs:
            reaches(client, job, "succeeded")
    assert traps[0].is_set()
    assert sorted(calls) == [job.id for job in jobs]
    assert [kinds(client, job) for job in jobs] == [["enqueued", "succeeded"]] * 3


def test_the_slots_of_a_claim_whose_reply_was_lost_are_not_filled_twice(url, client, proxy, monkeypatch):
    flow, running, set_alarm = Workflow("quick", state=dict), [], Alarm.set

    def compare_late(alarm, reason, seconds=0):
        """As when the claimer has woken just before the reply was lost."""
        set_alarm(alarm, reason, seconds + 2 * (reason == "compare"))

    @flow.step
    def call(state):
        running.extend(query(url, "select count(*) from worker.jobs where status = 'running'")[0])
        if len(running) == 1:
            proxy.drop_reply(CLAIM)

    monkeypatch.setattr(Alarm, "set", compare_late)
    jobs = client.enqueue_many(flow, [{}] * 3)
    with working(proxy.url, flow, concurrency=1):
        for job in jobs:
            reaches(client, job, "succeeded")
    assert running == [1, 1, 1]


@pytest.mark.parametrize("needle", [CLAIM, START, b'"submit":1'])
def test_a_lost_reply_leaves_a_once_step_in_no_doubt(client, proxy, stage, needle):
    job = client.enqueue(single, stage.state())
    sprung = proxy.drop_reply(needle)
    with working(proxy.url, single):
        reaches(client, job, "succeeded")
    assert sprung.is_set()
    assert stage.steps(job) == ["submit"]
    assert kinds(client, job) == ["enqueued", "succeeded"]


def test_a_lost_reply_to_a_start_under_a_limit_gives_the_room_back(url, client, proxy):
    flow, calls = Workflow("limited", state=dict), []

    @flow.step(limit=Limit("portal", concurrency=1))
    def call(state, ctx):
        calls.append(ctx.job_id)

    jobs = client.enqueue_many(flow, [{}] * 3)
    sprung = proxy.drop_reply(START)
    with working(proxy.url, flow):
        for job in jobs:
            reaches(client, job, "succeeded")
    assert sprung.is_set()
    assert sorted(calls) == [job.id for job in jobs]


@pytest.mark.parametrize("style", ["def", "async def"])
def test_a_lost_reply_to_a_steps_own_transaction_writes_once(url, client, proxy, style):
    query(url, "create table claims (note text)")
    flow, insert = Workflow("writes", state=dict), "insert into claims values ('needle')"

    def write(state, ctx):
        ctx.connection.execute(insert)

    async def write_async(state, ctx):
        await ctx.connection.execute(insert)

    flow.step(name="write", transaction=True)(write if style == "def" else write_async)
    flow.step(name="after")(lambda state: None)
    job = client.enqueue(flow, {})
    sprung = proxy.drop_reply(b"needle")
    with working(proxy.url, flow):
        reaches(client, job, "succeeded")
    assert sprung.is_set()
    assert query(url, "select * from claims") == [("needle",)]
    assert attempts(client, job) == [("write", 1, "succeeded"), ("after", 1, "succeeded")]


def test_a_lost_reply_to_a_failure_still_brings_its_notice(client, proxy):
    notices = []

    class Pager(Hook):
        def notice(self, notice):
            notices.append(notice.job_id)

    flow = Workflow("fails", state=dict, hooks=[Pager()])

    @flow.step
    def refuse(state):
        raise Fail("needle")

    job = client.enqueue(flow, {})
    sprung = proxy.drop_reply(b"needle")
    with working(proxy.url, flow):
        until(lambda: notices)
    assert sprung.is_set()
    assert notices == [job.id]


def test_an_enqueue_whose_reply_was_lost_is_safe_to_repeat_with_its_key(client, proxy, stage):
    with Client(proxy.url) as remote:
        proxy.drop_reply(b"request-1")
        with pytest.raises(DatabaseUnavailable):
            remote.enqueue(line, stage.state(), key="request-1")
        again = remote.enqueue(line, stage.state(), key="request-1")
    assert not again.created
    assert [job.id for job in client.jobs()] == [again.id]


@dataclass
class Decision:
    approved: bool


def test_a_signal_whose_reply_was_lost_is_safe_to_repeat_with_its_id(url, client, proxy):
    flow, answers = Workflow("asks", state=dict), []

    @flow.wait
    def approve(state, decision: Decision):
        answers.append(decision)

    job = client.enqueue(flow, {})
    with working(url, flow), Client(proxy.url) as remote:
        reaches(client, job, "waiting")
        proxy.drop_reply(b"click-1")
        with pytest.raises(DatabaseUnavailable):
            remote.signal(job, "approve", Decision(True), id="click-1")
        remote.signal(job, "approve", Decision(True), id="click-1")
        reaches(client, job, "succeeded")
    assert answers == [Decision(True)]
    assert kinds(client, job) == ["enqueued", "signalled", "succeeded"]
