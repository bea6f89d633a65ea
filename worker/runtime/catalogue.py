"""What a worker serves, and how it tells the database."""

import hashlib
import inspect
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from worker.errors import InvalidWorkflow
from worker.store.jobs import as_json
from worker.store.session import Session
from worker.workflow.declare import Definition, Workflow, definition_of
from worker.workflow.steps import Limit
from worker.workflow.values import seconds


class Catalogue:
    def __init__(self, workflows: Iterable[Workflow[Any]]) -> None:
        self.flows: dict[str, Definition[Any]] = {}
        self.limits: dict[str, Limit] = {}
        for flow in map(definition_of, workflows):
            if self.flows.setdefault(flow.name, flow) is not flow:
                raise InvalidWorkflow(f"two workflows are named {flow.name!r}; a worker serves one version of each")
            for step in flow.steps.values():
                if step.limit:
                    self.add_limit(step.limit)
        if not self.flows:
            raise InvalidWorkflow("a worker needs at least one workflow")
        self.names = list(self.flows)
        self.lanes = as_json([lane for flow in self.flows.values() for lane in _lanes(flow)])
        self.serves = as_json(
            {
                name: {"versions": [flow.version, *flow.upgrades], "steps": list(flow.graph.nodes)}
                for name, flow in self.flows.items()
            }
        )

    def add_limit(self, limit: Limit) -> None:
        known = self.limits.setdefault(limit.name, limit)
        if _numbers(known) != _numbers(limit):
            raise InvalidWorkflow(f"limit {limit.name!r} is declared twice, with different numbers")

    def publish(self, session: Session) -> None:
        now = session.value("clock_now")
        for limit in self.limits.values():
            publish_limit(session, limit)
        for flow in self.flows.values():
            session.all("workflow_publish", name=flow.name, version=flow.version, graph=as_json(flow.graph))
            session.all("schedules_retire", workflow=flow.name, version=flow.version, names=list(flow.schedules))
            for each in flow.schedules.values():
                settings = {"name": each.name, "cron": each.cron, "timezone": each.timezone, "missed": each.missed}
                session.all("schedule_publish", workflow=flow.name, next_at=each.next_after(now), **settings)

    def code_version(self) -> str | None:
        """WORKER_CODE_VERSION, or else a digest of the files in which the steps are written."""
        if given := os.environ.get("WORKER_CODE_VERSION"):
            return given
        calls = (inspect.unwrap(step.function.call) for flow in self.flows.values() for step in flow.steps.values())
        files = {Path(call.__code__.co_filename) for call in calls if hasattr(call, "__code__")}
        sources = sorted(file.read_bytes() for file in files if file.is_file())
        return hashlib.sha256(b"".join(sources)).hexdigest()[:12] if sources else None


def publish_limit(session: Session, limit: Limit) -> None:
    session.all("limit_publish", name=limit.name, **_numbers(limit))


def _numbers(limit: Limit) -> dict[str, float | None]:
    return {"rate": limit.rate, "per": seconds(limit.per, "per"), "concurrency": limit.concurrency}


def _lanes(flow: Definition[Any]) -> Iterable[dict[str, Any]]:
    """The ranges of the index jobs_queued to claim from. A job of version 0 was enqueued before any worker ran."""
    graph = flow.graph
    places = [(version, name, node) for version in (flow.version, *flow.upgrades) for name, node in graph.nodes.items()]
    for version, lane, node in [*places, (0, "", graph.nodes[graph.start])]:
        yield {
            "workflow": flow.name,
            "version": version,
            "lane": lane,
            "step": node.name,
            "adopts": version or flow.version,
            "direct": version in (0, flow.version) and not (node.wait or node.limit or node.once),
            "max_steps": flow.max_steps,
            "subject": graph.has_subject,
        }
