"""The worker's log. No line holds a job's state, key or subject."""

import logging
from typing import Any

import structlog

from worker.rules.records import Move, Row
from worker.workflow.statuses import ATTEMPT_KINDS
from worker.workflow.values import describe


class Log:
    """Goes through structlog if the application has configured it, else through the standard logger `worker`."""

    def __init__(self, *, error_text: bool) -> None:
        self._error_text = error_text
        if structlog.is_configured():
            self.events: Any = structlog.get_logger("worker").bind()
        else:
            self.events = structlog.wrap_logger(
                logging.getLogger("worker"),
                processors=[
                    structlog.stdlib.filter_by_level,
                    structlog.processors.KeyValueRenderer(key_order=["event"]),
                ],
                wrapper_class=structlog.stdlib.BoundLogger,
            ).bind()
        enabled = getattr(self.events, "is_enabled_for", None) or getattr(self.events, "isEnabledFor", None)
        self._steps = enabled(logging.DEBUG) if enabled else True
        self._jobs = enabled(logging.INFO) if enabled else True

    def moved(self, before: Row, move: Move, after: Row) -> None:
        event = move.event
        if event is None:
            return
        if event.error is None and not (self._steps or (self._jobs and after.status != "running")):
            return
        fields = place(before) | {"status": after.status}
        if before.started_at:
            fields["seconds"] = round((after.now - before.started_at).total_seconds(), 3)
        if event.error is not None and self._error_text:
            fields["error"] = event.error
        name = f"attempt_{event.kind}" if event.kind in ATTEMPT_KINDS else event.kind
        if after.status in ("failed", "in_doubt"):
            self.events.error(name, **fields)
        elif event.error is not None:
            self.events.warning(name, **fields)
        elif after.status != "running":
            self.events.info(name, **fields)
        else:
            self.events.debug(name, **fields)

    def raised(self, event: str, error: BaseException, **fields: Any) -> None:
        """For an exception of user code, whose text may quote patient data."""
        self.events.error(event, **fields, error=self.text_of(error))

    def text_of(self, error: BaseException) -> str:
        return describe(error) if self._error_text else type(error).__name__


def place(job: Row) -> dict[str, Any]:
    return {"job": job.id, "workflow": job.workflow, "step": job.step_id, "attempt": job.attempt}
