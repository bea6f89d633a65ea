"""A job's page, and the page of one of its events."""

import sys
from collections import Counter
from collections.abc import Collection
from typing import Any

import msgspec
from flask import Blueprint, request

from worker.client import overview
from worker.client.base import job_id, no_job
from worker.errors import NotFound
from worker.rules import history, path
from worker.store import jobs
from worker.store.session import Session
from worker.web import layout, masking, timeline
from worker.web.pages import console, number, page
from worker.workflow.values import text

routes = Blueprint("job", __name__, url_prefix="/jobs/<int:id>")

_PAGE = 100
_STATE_BUDGET = 1_500_000  # Bytes of state compared for one page. Further changes are a click away.
_RELATIVES = 12


class View:
    """What every page about one job needs. The only way to a mask that hides nothing is through here."""

    def __init__(self, session: Session, id: int, *, events: Collection[timeline.Event] = ()) -> None:
        rows, found = jobs.read(session, [job_id(session, id)]), session.dicts("console_one_job", id=id)
        if not (rows and found):
            raise no_job(id)
        self.row, self.job = rows[0], found[0]
        self.state: dict[str, Any] = msgspec.json.decode(self.row.state)
        self.graph = jobs.graph(session, self.row.workflow, self.row.version)
        self.node = self.graph.nodes.get(self.row.step_id) if self.graph else None
        self.entries = jobs.entries(session, [id])
        self.path = history.path_of(self.row, self.entries)
        self.reason = overview.reasons(session, [id]).get(id)
        quoting = [event["seq"] for event in events if event["error"]]
        self.mask = masking.masks(session, [(id, self.row.workflow)], seqs=quoting)[id]
        if "reveal" in request.form and self.mask.active:
            self.mask = masking.reveal(session, id, self.mask.fields or self.state)
        self.mask.learn(self.state)
        self.mask.learn([entry.detail.get("payload") for entry in self.entries])
        self.mask.learn([event["detail"].get("attached") for event in events])

    @property
    def awaits_signal(self) -> bool:
        return bool(self.row.status == "waiting" and self.node and self.node.wait) and not path.awaits_children(
            self.row
        )

    @property
    def may_replay(self) -> bool:
        row = self.row
        return bool(self.graph and row.salt and row.status != "running" and not row.doubt)

    @property
    def starts(self) -> dict[str, int | None]:
        """The steps that a replay can start from, each with the event that ended its latest visit."""
        found: dict[str, int | None] = {self.current(entry.step_id): entry.seq for entry in self.path}
        if self.row.status != "succeeded" and self.graph:
            found[self.current(self.row.step_id or self.graph.start)] = None
        return found

    def current(self, step: str) -> str:
        return self.graph.current(step) if self.graph else step


@routes.route("", methods=["GET", "POST"])
def show(id: int) -> str:
    step = request.args.get("step")
    with console().client._session() as session:
        events = _events(session, id, number("before") or sys.maxsize, _names(session, id, step), _PAGE + 1)
        earlier, events = len(events) > _PAGE, events[-_PAGE:]
        view = View(session, id, events=events)
        wanted = [event["seq"] for event in reversed(events) if event["has_states"]]
        states = _states(session, view, wanted)
        relatives = session.dicts("console_relatives", id=id, most=_RELATIVES)
    on_path = {entry.seq for entry in view.path}
    return page(
        "job.html",
        view=view,
        lines=timeline.lines(events),
        diffs={seq: timeline.differences(*pair, view.mask, most=8) for seq, pair in states.items()},
        left_behind={e.seq for e in view.entries if e.next_step and e.kind != "late" and e.seq not in on_path},
        replays=[entry for entry in view.entries if entry.kind == "replayed"][-_RELATIVES:],
        earlier=events[0]["seq"] if earlier else None,
        step=step,
        relatives=relatives,
        drawing=view.graph and layout.draw(view.graph),
        visits=Counter(view.current(entry.step_id) for entry in view.path),
        taken={(view.current(entry.step_id), view.current(entry.next_step or "")) for entry in view.path},
    )


@routes.route("/state", methods=["GET", "POST"])
def state(id: int) -> str:
    with console().client._session() as session:
        view = View(session, id)
    return page("state.html", view=view)


@routes.route("/events/<int(max=2147483646):seq>", methods=["GET", "POST"])
def event(id: int, seq: int) -> str:
    with console().client._session() as session:
        events = _events(session, id, seq + 1, None, 1)
        if not events or events[0]["seq"] != seq:
            raise NotFound(f"job {id} has no event {seq}")
        view = View(session, id, events=events)
        old, new = _states(session, view, [seq])[seq]
    diff = timeline.differences(old, new, view.mask, most=500) if events[0]["has_states"] else None
    return page("event.html", view=view, event=events[0], old=old, new=new, diff=diff)


def _events(session: Session, id: int, before: int, steps: list[str] | None, limit: int) -> list[timeline.Event]:
    return session.dicts("console_events", id=job_id(session, id), before=before, steps=steps, limit=limit)[::-1]


def _names(session: Session, id: int, step: str | None) -> list[str] | None:
    """The log has a step under whichever name it had at the time."""
    if not step:
        return None
    found = session.dicts("console_one_job", id=job_id(session, id))
    graph = jobs.graph(session, found[0]["workflow"], found[0]["version"]) if found else None
    return list(graph.nodes[step].names) if graph and step in graph.nodes else [text(step, "a step's name")]


def _states(session: Session, view: View, seqs: list[int]) -> dict[int, tuple[Any, Any]]:
    rows = session.all("console_states", id=view.row.id, seqs=seqs, budget=_STATE_BUDGET)
    found = {seq: (old and msgspec.json.decode(old), new and msgspec.json.decode(new)) for seq, old, new in rows}
    view.mask.learn([list(pair) for pair in found.values()])
    return found
