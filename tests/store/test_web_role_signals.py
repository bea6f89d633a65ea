"""The database's rules for a web login's signals give what the rules in Python give for anyone else's."""

import random
import re

import pytest

from stepworker import END, Child, Client, Goto, Refused, Workflow
from stepworker.testing import Harness
from support.databases import query
from support.roles import logins

part = Workflow("part", state=dict)


@part.wait
def finish(state, _: None): ...


flow = Workflow("flow", state=dict, on_cancel="last_word")


@flow.wait(inbox=2, timeout=3600, on_timeout="listen", to=["listen", "review", "split"], formerly="hear")
def listen(state, number: int):
    return ["listen", "review", "listen", "split"][number]


@flow.step(to="review")
def split(state):
    return Goto("review", children=[Child(part, {})])


@flow.wait(early=True, timeout=3600, on_timeout="listen", to=["listen", "confirm"])
def review(state, number: int):
    return "listen" if number % 2 else "confirm"


@flow.wait(to=["listen", END])
def confirm(state, number: int):
    return "listen" if number else END


@flow.wait(early=True, to=END)
def last_word(state, number: int): ...


STEPS = ["listen"] * 4 + ["review"] * 3 + ["confirm"] * 2 + ["hear", "last_word", "split", "nothing"]
# Without what must differ between two jobs: ids, times, hashes and keys.
ROW = """select token, status, step_id, lane, visit, attempt, seq, visits, deadline is null,
    regexp_replace(memory::text, '"(job_id|key)": [^,}]*', '', 'g'), (
        select (to_jsonb(e) - '{job_id, started_at, finished_at, role, digest, hash, idempotency_key, error}'::text[])
            #- '{detail, signal, 0}' #- '{detail, children, job_id}'
            || jsonb_build_object('key', e.idempotency_key = j.idempotency_key)
        from worker.job_events e where (e.job_id, e.seq) = (j.id, j.seq))
    from worker.jobs j where id = any(%s) order by id"""


def outcome(send, job, *arguments, **options):
    try:
        return send(job, *arguments, **options).status
    except Refused as error:
        return type(error), re.sub(r"job \d+|\d{4}-\d\d-\d\dT[\d:]+", "", str(error))


@pytest.mark.parametrize("seed", [1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 8))])
@pytest.mark.long
def test_the_same_signals_have_the_same_effects(url, client, seed):
    chance, seen = random.Random(seed), set()
    with logins(url) as roles, Client(roles.web) as web:
        query(url, "select worker.grant_workflow(%s, 'flow')", [f"{roles.prefix}web_login"])
        kit = Harness(url)
        kit.serve(flow, part)
        pairs = [[each.id for each in client.enqueue_many(flow, [{}, {}])] for _ in range(6)]
        for _ in range(10):
            for pair in pairs:
                for _ in range(chance.randrange(6)):
                    given = chance.choice(STEPS), chance.choice([0, 1, 1, 2, 3, 3])
                    options = {"id": chance.choice([None, None, *"abcdef"]), "reason": "why"}
                    options["visit"] = chance.choice([None, None, None, client.get(pair[0]).visit, 2])
                    if chance.random() < 0.05:
                        given, options = ("listen", "no number"), {}
                    tokens = [row[0] for row in query(url, ROW, [pair])]
                    usual, other = (
                        outcome(each.signal, job, *given, **options)
                        for each, job in zip((client, web), pair, strict=True)
                    )
                    if "is invalid" in str(other):  # The web login's client looks at the payload first.
                        assert not isinstance(usual, str)
                    else:
                        assert other == usual, (given, options)
                    first, second = query(url, ROW, [pair])
                    assert (second[0] - tokens[1], second[1:]) == (first[0] - tokens[0], first[1:]), (given, options)
                    seen.add(str(usual))
                upset(url, client, pair, chance.random())
            kit.run(skip=False)
        kit.close()
    assert client.verify_audit().findings == []
    for wanted in ("queued", "waiting", "InboxFull", "answered already", "earlier signal", "not waiting", "for visit"):
        assert any(wanted in each for each in seen), wanted


def upset(url, client, pair, luck):
    for job in pair:
        if luck < 0.15:
            query(
                url, "update worker.jobs set deadline = now(), run_at = now() where id = %s and deadline > now()", [job]
            )
        elif luck < 0.25:
            outcome(client.cancel, job)
        elif luck < 0.4:
            outcome(client.cancel, job, clean_up=False)
            outcome(client.replay, job, from_step="listen", redo=["listen", "review", "confirm", "last_word", "split"])
        elif luck < 0.7:
            for child in client.jobs(parent=job, status="waiting"):
                client.signal(child, "finish")
