"""The other systems, each at the concurrency at which it is fastest on two cores, and the bare database."""

import asyncio
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import psycopg
from workload import Pickups, Stopwatch, in_background, request, sql

STEPS = [f"step{number}" for number in range(6)]


def install(program, *arguments):
    subprocess.run([Path(sys.executable).with_name(program), *arguments], check=True, capture_output=True)


def hop(watch, state):
    watch.step()
    return {**state, "hops": state["hops"] + 1}


def burr(url, jobs=1500, concurrency=4):
    """Burr has no queue: threads are handed their jobs, so it pays for no claim."""
    import psycopg2
    from burr.core import ApplicationBuilder, GraphBuilder, action
    from burr.integrations.persisters.b_psycopg2 import PostgreSQLPersister

    watch, thread = Stopwatch(), threading.local()

    @action(reads=["hops"], writes=["hops"])
    def add_one(state):
        watch.step()
        return state.update(hops=state["hops"] + 1)

    def connect():
        thread.persister = PostgreSQLPersister(psycopg2.connect(url))

    def run(number):
        application = (
            ApplicationBuilder()
            .with_graph(graph)
            .with_entrypoint(STEPS[0])
            .with_state(**request(number))
            .with_state_persister(thread.persister)
            .with_identifiers(app_id=str(number), partition_key="all")
        )
        application.build().run(halt_after=STEPS[-1:])

    graph = GraphBuilder().with_actions(**dict.fromkeys(STEPS, add_one)).with_transitions(*pairwise(STEPS)).build()
    connect()
    thread.persister.initialize()
    ThreadPoolExecutor(concurrency, initializer=connect).map(run, range(jobs))
    return watch.rate(url, steps=jobs * 6, count="select count(*) from burr_state", rows=jobs * 6)


def absurd(url, jobs=800, concurrency=8):
    from absurd_sdk import Absurd

    def task(state, ctx):
        for name in STEPS:
            state = ctx.step(name, lambda state=state: hop(watch, state))
        return state

    install("absurdctl", "init", "-d", url)
    watch = Stopwatch()
    apps = [Absurd(url) for _ in range(concurrency)]  # Threads that share one would queue for its connection.
    for app in apps:
        app.register_task(name="bench")(task)
    apps[0].create_queue()
    for number in range(jobs):
        apps[0].spawn("bench", request(number))
    sql(url, "analyze")
    for app in apps:
        in_background(lambda app=app: app.start_worker(batch_size=20, poll_interval=0.05))
    return watch.rate(
        url, steps=jobs * 6, count="select count(*) from absurd.t_default where state = 'completed'", rows=jobs
    )


def dbos(url, jobs=300, concurrency=64):
    from dbos import DBOS

    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR", "enable_otlp": False})
    watch = Stopwatch()

    @DBOS.step()
    def add_one(state):
        return hop(watch, state)

    @DBOS.workflow()
    def workflow(state):
        for _ in STEPS:
            state = add_one(state)
        return state

    DBOS.launch()
    held_back = DBOS.register_queue("bench", worker_concurrency=0, polling_interval_sec=0.01)
    for number in range(jobs):
        held_back.enqueue(workflow, request(number))
    sql(url, "analyze")
    DBOS.register_queue("bench", worker_concurrency=concurrency, polling_interval_sec=0.01, on_conflict="always_update")
    return watch.rate(
        url, steps=jobs * 6, count="select count(*) from dbos.workflow_status where status = 'SUCCESS'", rows=jobs
    )


def start_pgqueuer(url, step, batch_size):
    """On its fastest driver, asyncpg with uvloop."""
    import asyncpg
    import uvloop
    from pgqueuer import AsyncpgDriver, PgQueuer

    async def serve():
        app = PgQueuer(AsyncpgDriver(await asyncpg.connect(url)))

        @app.entrypoint("bench")
        async def bench(job):
            step()
            json.loads(job.payload)

        await app.qm.run(batch_size=batch_size)

    in_background(lambda: uvloop.run(serve()))


def pgqueuer_producer(url):
    import asyncpg
    import uvloop
    from pgqueuer import AsyncpgDriver, Queries

    async def connect():
        return Queries(AsyncpgDriver(await asyncpg.connect(url)))

    install("pgq", "--pg-dsn", url, "install")
    run = asyncio.Runner(loop_factory=uvloop.new_event_loop).run
    queries = run(connect())
    return lambda states: run(
        queries.enqueue(["bench"] * len(states), [json.dumps(state).encode() for state in states], [0] * len(states))
    )


def pgqueuer(url, jobs=20000, concurrency=500):
    watch = Stopwatch()
    pgqueuer_producer(url)([request(number) for number in range(jobs)])
    sql(url, "analyze")
    start_pgqueuer(url, watch.step, concurrency)
    return watch.rate(url, steps=jobs, count="select count(*) from pgqueuer_log where status = 'successful'", rows=jobs)


def pgqueuer_pickup(url):
    pickups, enqueue = Pickups(), pgqueuer_producer(url)
    start_pgqueuer(url, pickups.step, 10)
    return pickups.measure(lambda state: enqueue([state]))


def bare_append(url, jobs=20000, concurrency=100):
    """The ceiling: nothing but the log's rows, with both states, 100 to a commit."""
    sql(url, "create table log (job bigint, seq int, input jsonb, output jsonb, primary key (job, seq))")
    states = json.dumps([request(number) for number in range(concurrency)])
    append = "insert into log select %s + n, %s, s, s from jsonb_array_elements(%s::jsonb) with ordinality b (s, n)"
    with psycopg.connect(url, autocommit=True) as connection:
        began = time.perf_counter()
        for first in range(0, jobs, concurrency):
            for seq in range(6):
                connection.execute(append, [first, seq, states])
        return jobs * 6 / (time.perf_counter() - began)


def bare_insert(url, jobs=100_000):
    """The same states as `enqueue_many` gets, into a table with a primary key, 1,000 to a statement."""
    sql(url, "create table bare (id bigint generated always as identity primary key, state jsonb)")
    states = [request(number) for number in range(jobs)]
    began = time.perf_counter()
    with psycopg.connect(url) as connection:
        for first in range(0, jobs, 1000):
            chunk = json.dumps(states[first : first + 1000])
            connection.execute("insert into bare (state) select jsonb_array_elements(%s::jsonb)", [chunk])
    return jobs / (time.perf_counter() - began)
