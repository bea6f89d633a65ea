"""The pool that runs `def` steps."""

import threading

from support.waiting import until
from support.working import drain, working
from worker import Workflow
from worker.runtime.threads import Runners


def test_every_slot_gets_a_thread_when_steps_block(url, client):
    flow, all_there = Workflow("flow"), threading.Barrier(60, timeout=30)
    for name in ("first", "second"):
        flow.step(name=name)(lambda state: state.update(place=all_there.wait()))
    client.enqueue_many(flow, [{}] * 120)
    with working(url, flow, concurrency=60):
        until(lambda: len(client.jobs(status="succeeded", limit=200)) == 120)
    assert not all_there.broken


def test_quick_steps_share_a_few_threads(url, client):
    flow, threads = Workflow("flow"), set()
    flow.step(name="quick")(lambda state: threads.add(threading.get_ident()))
    client.enqueue_many(flow, [{}] * 2000)
    drain(url, flow, concurrency=500)
    assert 1 <= len(threads) < 50


def test_a_full_pool_keeps_work_until_a_thread_is_free_and_does_it_before_closing():
    errors, begun, go = [], [], threading.Event()
    runners = Runners(errors.append, most=2)
    for number in range(5):
        runners.submit(lambda number: begun.append(number) or go.wait(30), number)
    until(lambda: len(begun) >= 2)
    assert sorted(begun) == [0, 1]
    go.set()
    runners.close(30)
    assert (sorted(begun), errors) == ([0, 1, 2, 3, 4], [])


def test_no_work_is_lost_when_the_system_refuses_a_thread():
    errors, done, go = [], [], threading.Event()
    runners = Runners(errors.append)
    runners.submit(lambda _: done.append("first") or go.wait(30), None)
    until(lambda: done)
    usual = threading.stack_size(2**60)
    try:
        for number in range(3):
            runners.submit(done.append, number)
        go.set()
        runners.close(30)
    finally:
        threading.stack_size(usual)
    assert done == ["first", 0, 1, 2]
    assert {type(error) for error in errors} == {RuntimeError}
