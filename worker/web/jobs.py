"""The first page: what needs a person, and the list of jobs."""

from typing import Any

from flask import Blueprint, request

from worker.client import overview
from worker.client.reading import filters
from worker.store.session import Session
from worker.web import masking
from worker.web.pages import console, number, page
from worker.workflow.statuses import STATUSES
from worker.workflow.values import text

routes = Blueprint("jobs", __name__)

_PAGE = 50
_WINDOW = 200_000  # How many ids one page looks through when no index narrows the search.
_MOST_OVERDUE = 1000
_FILTERS = ("workflow", "status", "step", "parent", "origin")


@routes.route("/", methods=["GET", "POST"])
def index() -> str:
    """A search is posted, so that no subject or key lands in an address, a history or a proxy's log."""
    search = request.form.get("search", "").strip()
    chosen = {name: value for name in _FILTERS if (value := request.values.get(name))}
    with console().client._session() as session:
        counts = overview.counts(session)
        attention = overview.attention(session, counts, most=1)
        overdue = session.value("console_overdue_count", overdue=console().overdue_after, most=_MOST_OVERDUE)
        found, older = _find(session, search, chosen)
        masks = masking.masks(session, [(job["id"], job["workflow"]) for job in found])
        reasons = overview.reasons(session, [job["id"] for job in found])
    return page(
        "jobs.html",
        jobs=found,
        masks=masks,
        reasons=reasons,
        older=older,
        cut_short=older and len(found) < _PAGE,
        search=search,
        chosen=chosen,
        counts=counts,
        statuses=STATUSES,
        attention=attention,
        overdue=overdue,
        more_overdue=overdue == _MOST_OVERDUE,
        overdue_after=console().overdue_after,
    )


def _find(session: Session, search: str, chosen: dict[str, str]) -> tuple[list[dict[str, Any]], int | None]:
    """A page of jobs, newest first, and where the next page begins."""
    first, last = session.one("console_id_range")
    before = number("before") or (last or 0) + 1
    ids = _search(session, search) if search else None
    status, parent, origin = chosen.get("status"), number("parent"), number("origin")
    doubted, late = status == "doubted", status == "overdue"
    indexed = search or parent or origin or status not in (None, "succeeded")
    floor = 0 if indexed else before - _WINDOW
    with session.transaction():
        wanted = filters(
            session,
            workflow=chosen.get("workflow"),
            status=None if doubted or late else status,
            step=chosen.get("step"),
            parent=parent,
        )
        wanted |= {"ids": ids, "origin": origin, "doubted": doubted, "late": late, "overdue": console().overdue_after}
        found = session.dicts("console_jobs", **wanted, before=before, floor=floor, limit=_PAGE + 1)
    if len(found) > _PAGE:
        return found[:_PAGE], found[_PAGE - 1]["id"]
    return found, floor if first and floor > first else None


def _search(session: Session, search: str) -> list[int]:
    ids = [id for (id,) in session.all("console_search", text=text(search, "a search", longest=1201))]
    id = search.removeprefix("#")
    return [*ids, int(id)] if id.isascii() and id.isdigit() and len(id) <= 18 else ids
