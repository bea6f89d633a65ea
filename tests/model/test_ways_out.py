"""Random histories of a parent and its children, with clean-up and deadlines.

The workers are those of the other model. The promises are checked from the attempts that began, and from the ward's
own record of beds, with none of the engine's rules.
"""

import os
import random
from collections import Counter, defaultdict
from contextlib import suppress

import pytest

from model.flow import HOUR
from model.promises import Broken, promise
from model.test_model import no_clock  # noqa: F401
from model.workers import ModelWorker
from stepworker import END, Refused, Retry, Workflow
from stepworker.rules import arrival, path, ways_out
from stepworker.rules.records import FINISHED, NewChild, Result
from stepworker.runtime.catalogue import Catalogue
from stepworker.store import jobs
from stepworker.store import session as sessions

CLEAN_UP, ONCE = ("release", "tell"), ("reserve", "admit", "release")
DEEP = {
    "failed after error", "failed after deadline", "cancelled after cancel", "failed after children", "own edge",
    "clean-up failed", "cancel in doubt", "cancel in clean-up", "deadline in doubt", "deadline in once step",
    "parent's clean-up after a child's", "replay refused", "replay after clean-up", "late result", "succeeded",
}  # fmt: skip


def declare(name, order):
    flow = Workflow(name, on_failure="release", on_cancel="release", deadline=100 * HOUR)
    for step, to in (order | {"release": "tell", "tell": END}).items():
        options = {"name": step, "to": to, "retry": Retry(attempts=2, backoff=HOUR)}
        if step == "approve":
            flow.wait(timeout=200 * HOUR, **options)(lambda state, answer: None)
        else:
            flow.step(once=step in ONCE, on_failure="fax" if step == "send" else None, **options)(lambda state: None)
    flow.reconcile("reserve", settle=HOUR)(lambda state: None)
    return flow


CHILD = declare("child", {"reserve": "approve", "approve": "admit", "admit": END})
PARENT = declare("parent", {"send": "reserve", "fax": "reserve", "reserve": "split", "split": "admit", "admit": END})
CATALOGUE = Catalogue([CHILD, PARENT])


class Story:
    """What one job has been through since its enqueue or its last replay."""

    def __init__(self, redo=(), *, cleaning=False):
        self.redo, self.cleaning = set(redo), cleaning
        self.cancelled = self.overdue = self.cut_short = False
        self.passed = []


class History:
    def __init__(self, client, session, reached, seed):
        self.client, self.session, self.reached, self.dice = client, session, reached, random.Random(seed)
        self.stories, self.effects = defaultdict(Story), Counter()
        self.held, self.strays, self.rows, self.paused = {}, {}, {}, set()
        self.trouble = 0.35
        session.execute("delete from worker.jobs; delete from worker.workers; delete from worker.pauses")
        CATALOGUE.publish(session)
        self.worker = self.new_worker()
        client.enqueue(self.dice.choice([PARENT, PARENT, CHILD]), {})

    def new_worker(self):
        return ModelWorker(self.session, on_take=self.took, on_commit=self.committed, catalogue=CATALOGUE)

    def run(self):
        upsets = [self.cancel, self.expire, self.crash, self.pause, self.replay, self.replay, self.stray_returns]
        for _ in range(50):
            self.read()
            (self.dice.choice(upsets) if self.dice.random() < 0.2 else self.work)()
        self.trouble = 0
        for _ in range(200):
            self.read()
            if all(row.status in FINISHED and not row.doubt for row in self.rows.values()):
                return
            self.work()
        promise(False, "every job can finish", self.rows)

    def read(self):
        before, ids = self.rows, [id for (id,) in self.session.execute("select id from worker.jobs")]
        self.rows = {row.id: row for row in jobs.read(self.session, ids)}
        for id, row in self.rows.items():
            if row.status in FINISHED and not row.doubt and (id not in before or before[id].token != row.token):
                self.ended(row, self.stories[id])

    def ended(self, row, story):
        if row.status == "succeeded":
            promise(not story.cleaning and not story.cancelled, "a job that was stopped does not succeed", row)
            self.reached["succeeded"] += 1
        elif "tell" in story.passed:
            promise(story.passed.count("tell") == 1, "clean-up is entered once", story.passed)
            promise(row.status == "failed" or story.cancelled, "only a cancel ends as cancelled", row)
            self.reached[f"{row.status} after {row.memory.failure.cause}"] += 1
        elif not story.cut_short:
            promise(row.step_id in CLEAN_UP and row.status == "failed", "a job that stops cleans up", row)
            self.reached["clean-up failed"] += 1

    def took(self, worker, attempt):
        row, self.held[attempt] = attempt.began, worker
        story = self.stories[row.id]
        if not row.started_at:
            return
        worker.attempts.begin(attempt)
        promise(row.step_id not in self.paused, "nothing starts under a pause", row)
        promise(not story.cut_short, "nothing starts after a cancel without clean-up", row)
        if row.doubt:
            return
        self.reached["own edge"] += row.step_id == "fax"
        if row.step_id not in CLEAN_UP:
            promise(not story.cleaning and not story.cancelled, "no usual step after a cancel or in clean-up", row)
            promise(not story.overdue, "no step starts after the deadline", row)
            return
        strays = [each.began for each in self.strays if each.began.id == row.id]
        running = [each for each in strays if each.started_at and each.once and not each.doubt]
        promise(not running, "no clean-up while a once step may be under way", row)
        if not story.cleaning and story.passed[-1:] == ["split"]:
            below = "select status < 'succeeded' or doubt is not null from worker.jobs where parent_id = %(id)s"
            promise((True,) not in self.session.execute(below, {"id": row.id}), "children end first", row)
            self.reached["parent's clean-up after a child's"] += 1
        story.cleaning = True

    def committed(self, attempt, move, row):
        self.held.pop(attempt, None)
        if move.event and move.event.next_step:
            self.stories[row.id].passed.append(attempt.began.step_id)

    def work(self):
        choices = [(self.finish, attempt) for attempt in self.held]
        for row in self.rows.values():
            if row.status == "queued" or (row.status == "waiting" and self.stories[row.id].overdue):
                choices.append((self.claim,))
            elif row.status == "waiting" and row.step_id == "approve":
                choices.append((self.signal, row))
            elif row.doubt and row.status in ("in_doubt", "cancelled"):
                choices.append((self.resolve, row))
            elif row.status in ("scheduled", "waiting"):
                choices.append((self.pass_time,))
        choices += [(self.stray_returns,)] * bool(self.strays)
        function, *arguments = self.dice.choice(choices or [(self.replay,)])
        function(*arguments)

    def claim(self):
        if self.paused and self.dice.random() < 0.4:
            step = self.paused.pop()
            self.client.resume(CHILD, step), self.client.resume(PARENT, step)
        self.sweep()
        self.worker.claim(lose_reply=False)

    def sweep(self):
        self.worker.sweep()
        for attempt in self.notice_losses():
            promise(not attempt.began.once or not attempt.began.started_at, "a deadline spares a once step", attempt)

    def notice_losses(self):
        tokens = dict(self.session.execute("select id, token from worker.jobs"))
        lost = [attempt for attempt in self.held if tokens[attempt.began.id] != attempt.job.token]
        for attempt in lost:
            self.strays[attempt] = self.held.pop(attempt)
            self.strays[attempt].attempts.revoke(attempt)
        return lost

    def pass_time(self):
        self.session.execute(
            "update worker.jobs set stopped_at = stopped_at - interval '2 hours', "
            "run_at = case status when 'scheduled' then now() else run_at end where status <> 'running'"
        )
        self.sweep()

    def outcome(self, attempt):
        row = attempt.began
        if not row.started_at:
            fan_out = row.memory.children if path.awaits_children(row) else None
            found = self.session.all("children_count", job_id=fan_out.job_id, seq=fan_out.seq) if fan_out else ()
            return arrival.prepare(attempt.job, attempt.flow, dict(found))
        children = [NewChild("child", 1, "reserve", b"{}", None)] * 2 if row.step_id == "split" else None
        returned = Result(
            "returned", state=b"{}", target=attempt.flow.graph.nodes[row.step_id].to[0], children=children
        )
        if row.doubt:
            return returned if self.effects[row.idempotency_key] else Result("not_done", "not found")
        troubled = self.dice.random() < self.trouble
        ending = self.dice.choice(["raised", "raised", "not_done", "fail"]) if troubled else "returned"
        if row.once and (ending == "returned" or (ending == "raised" and self.dice.random() < 0.5)):
            story, place = self.stories[row.id], (row.id, row.step_id)
            promise(not self.effects[place] or row.step_id in story.redo, "no effect twice without consent", row)
            story.redo.discard(row.step_id)
            self.effects.update([place, row.idempotency_key])
        return returned if ending == "returned" else Result(ending, "it went wrong")

    def finish(self, attempt):
        worker = self.held[attempt]
        worker.attempts.finish(attempt, self.outcome(attempt))
        worker.commit(attempt, lose_reply=self.dice.random() < self.trouble / 4)

    def stray_returns(self):
        for attempt in list(self.strays)[:1]:
            worker = self.strays.pop(attempt)
            worker.attempts.finish(attempt, self.outcome(attempt))
            worker.write_late_results()
            self.reached["late result"] += 1

    def signal(self, row):
        with suppress(Refused):
            self.client.signal(row.id, "approve", visit=row.visit)

    def resolve(self, row):
        while self.strays:  # The person looks when the code has stopped.
            self.stray_returns()
        self.pass_time()
        with suppress(Refused):
            self.client.resolve(row.id, done=bool(self.effects[row.idempotency_key]))

    def family(self, row):
        return [row, *(each for each in self.rows.values() if each.parent_id == row.id)]

    def cancel(self):
        row, clean_up = self.dice.choice(list(self.rows.values())), self.dice.random() < 0.85
        cleaning = {each.id for each in self.family(row) if each.step_id in CLEAN_UP and each.status not in FINISHED}
        self.reached["cancel in clean-up"] += row.id in cleaning
        try:
            self.client.cancel(row.id, clean_up=clean_up)
        except Refused:
            return
        for each in () if clean_up and row.id in cleaning else self.family(row):
            if each.status not in FINISHED and not (clean_up and each.id in cleaning):
                self.stories[each.id].cancelled, self.stories[each.id].cut_short = True, not clean_up
                self.reached["cancel in doubt"] += bool(each.doubt)
        self.notice_losses()

    def expire(self):
        """Workers know the time from their rows, so those that they hold are changed too."""
        row = self.dice.choice(list(self.rows.values()))
        for (id,) in self.session.execute(
            "update worker.jobs set expires_at = '2001-01-01Z' where %(id)s in (id, parent_id) "
            "and expires_at is not null and status < 'succeeded' "
            "and exists (select from worker.jobs where id = %(id)s and expires_at is not null) returning id",
            {"id": row.id},
        ):
            self.stories[id].overdue = True
            for attempt, worker in self.held.items():
                if attempt.began.id == id:
                    worker.attempts.redecide(attempt, job=jobs.read(self.session, [id])[0])
                    self.reached["deadline in once step"] += bool(attempt.began.once and attempt.began.started_at)
            self.reached["deadline in doubt"] += bool(self.rows[id].doubt)
        self.sweep()

    def crash(self):
        """Its code stops with it, with or without its effect."""
        for attempt in [*self.held, *self.strays]:
            if attempt.began.started_at and self.dice.random() < 0.5:
                self.outcome(attempt)
        self.held, self.strays = {}, {}
        self.session.all("worker_end", name=self.worker.lease.name)
        self.worker = self.new_worker()
        self.worker.sweep()

    def pause(self):
        self.paused.add(step := self.dice.choice(["reserve", "admit", *CLEAN_UP]))
        self.client.pause(CHILD, step), self.client.pause(PARENT, step)

    def replay(self):
        row = self.dice.choice(list(self.rows.values()))
        if row.status not in ("failed", "cancelled") or self.strays:
            return
        story, consent = self.stories[row.id], self.dice.random() < 0.7
        try:
            plan = self.client.plan_replay(row.id)
            redo = [each.step for each in plan.repeats] if consent else []
            self.client.replay(row.id, redo=redo)
        except Refused:
            self.reached["replay refused"] += 1
            return
        within = plan.from_step in CLEAN_UP
        promise(within or not story.cleaning or "release" in redo, "a resume after clean-up needs consent", row)
        self.reached["replay after clean-up"] += story.cleaning and not within
        self.stories[row.id] = Story(redo, cleaning=within)
        self.stories[row.id].cancelled = within and story.cancelled


def explore(client, seeds):
    reached = Counter()
    with client._session() as session:
        for seed in seeds:
            try:
                History(client, session, reached, seed).run()
            except Exception as error:
                error.add_note(f"with the seed {seed}")
                raise
    return reached


@pytest.mark.timeout(600)
def test_random_histories_keep_the_promises(client):
    reached = explore(client, range(30))
    assert {name for name in DEEP if not reached[name]} == set()


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_many_more_histories_keep_the_promises(client):
    explore(client, range(100, 100 + int(os.environ.get("EXAMPLES", "500"))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "rule", "stand_in", "broken"),
    [
        (ways_out, "divert", lambda move, graph: move, "a job that stops cleans up"),
        (ways_out, "is_cleaning_up", lambda job: False, None),
    ],
)
def test_the_model_notices_a_missing_rule(client, monkeypatch, module, rule, stand_in, broken):
    monkeypatch.setattr(module, rule, stand_in)
    with pytest.raises(Broken, match=broken):
        explore(client, range(30))


@pytest.mark.slow
def test_the_model_notices_a_start_after_the_deadline(client, monkeypatch):
    """The rules and the statement each prevent that, so both are taken out."""
    real, guard = sessions.statement, b"m.expires_at <= clock_timestamp()"
    assert guard in real("jobs_move", "worker")
    monkeypatch.setattr(sessions, "statement", lambda name, schema: real(name, schema).replace(guard, b"false"))
    monkeypatch.setattr(path, "is_overdue", lambda job: False)
    with pytest.raises(Broken, match="no step starts after the deadline"):
        explore(client, range(30))
