"""Enqueues the jobs that schedules owe. The schedule's row lock and the tick's key each keep a tick to one job."""

import time
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from msgspec import Raw

from worker.runtime.parts import Parts
from worker.store import jobs
from worker.store.session import Session
from worker.workflow.declare import Definition
from worker.workflow.schedule import Schedule
from worker.workflow.values import describe

_RETRY_SECONDS = 30


class Ticker:
    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._retry_at: dict[tuple[str, str], float] = {}

    def fire(self, session: Session, due: list[list[str]]) -> bool:
        """Whether any schedule has advanced."""
        advanced = False
        for workflow, name in due:
            flow = self._parts.catalogue.flows.get(workflow)
            if flow and name in flow.schedules and time.monotonic() > self._retry_at.get((workflow, name), 0):
                with session.transaction():
                    advanced |= self._fire(session, flow, flow.schedules[name])
        return advanced

    def _fire(self, session: Session, flow: Definition[Any], schedule: Schedule) -> bool:
        which = {"workflow": flow.name, "name": schedule.name}
        if not (found := session.one("schedule_lock", **which)):
            return False
        first, now = found
        ticks, following = schedule.owed(first, now)
        try:
            items = [_item(flow, schedule, tick) for tick in ticks]
        except BaseException as error:
            # The tick stays owed, and `worker schedules` shows why.
            self._parts.log.raised("schedule_failed", error, workflow=flow.name, schedule=schedule.name)
            self._retry_at[flow.name, schedule.name] = time.monotonic() + _RETRY_SECONDS
            session.all("schedule_advance", **which, next_at=first, error=describe(error))
            return False
        jobs.insert(session, flow.name, flow.version, flow.graph.start, items, actor=self._parts.lease.name)
        session.all("schedule_advance", **which, next_at=following, error=None)
        return True


def _item(flow: Definition[Any], schedule: Schedule, tick: datetime) -> jobs.Item:
    state, data = flow.codec.accept(schedule.state(tick.astimezone(ZoneInfo(schedule.timezone))))
    key = f"{schedule.name}@{tick.astimezone(ZoneInfo('UTC')):%Y-%m-%dT%H:%M:%SZ}"
    return jobs.Item(Raw(data), key, flow.subject_of(state))
