"""`Worker`: the public face of the runtime."""

import os
import time
from collections.abc import Iterable
from typing import Any

from worker.errors import InvalidInput
from worker.runtime.catalogue import Catalogue
from worker.runtime.health import STARTING, Health, health_of
from worker.runtime.logs import Log
from worker.runtime.parts import Observer
from worker.runtime.shift import Shift
from worker.runtime.tally import Tally
from worker.store.database import Address
from worker.workflow.context import Hook
from worker.workflow.declare import Workflow
from worker.workflow.values import Duration, seconds, whole

_YES, _NO = ("1", "true", "t", "yes", "y", "on"), ("0", "false", "f", "no", "n", "off")


class Worker:
    """Runs the jobs of these workflows, up to `concurrency` at a time.

    If the process dies, its jobs are rescued once `lease` has passed. After `stop()`, running steps get `grace` to
    end. With `log_error_text=False` (or WORKER_LOG_ERROR_TEXT=0) exception texts go to the database only.
    """

    _exits_after_run = False  # whether the process then ends, and with it any stuck thread

    def __init__(
        self,
        workflows: Iterable[Workflow[Any]] | Workflow[Any],
        *,
        database_url: str | None = None,
        schema: str | None = None,
        concurrency: int = 16,
        lease: Duration = 30,
        grace: Duration = 25,
        hooks: Iterable[Hook] = (),
        log_error_text: bool | None = None,
    ) -> None:
        self._catalogue = Catalogue([workflows] if isinstance(workflows, Workflow) else workflows)
        self._address = Address(database_url, schema)
        self._concurrency = whole(concurrency, "concurrency")
        self._lease = seconds(lease, "lease", positive=True)
        self._grace = seconds(grace, "grace")
        self._hooks = tuple(hooks)
        self._log_error_text = logs_error_text(log_error_text)
        self._observers: list[Observer] = []
        self._stop_at: float | None = None
        self._shift: Shift | None = None

    def run(self, *, until_idle: bool = False) -> None:
        """Work until `stop()`. With `until_idle`, until no job is running anywhere or due within ten seconds."""
        shift = self._shift = Shift(
            self._address,
            self._catalogue,
            Log(error_text=self._log_error_text),
            slots=self._concurrency,
            lease=self._lease,
            hooks=self._hooks,
            observers=self._observers,
            until_idle=until_idle,
        )
        try:
            shift.start()
            try:
                while self._stop_at is None and not shift.upkeep.idle:
                    shift.beat()
                    shift.check_strays()
            finally:
                self.stop()
                shift.drain(lambda: self._stop_at or 0)
        finally:
            self._stop_at = None
            shift.end(abandon_strays=self._exits_after_run)

    def stop(self, *, grace: Duration | None = None) -> None:
        """Ask `run` to return. Safe from any thread and from a signal handler."""
        at = time.monotonic() + (self._grace if grace is None else seconds(grace, "grace"))
        self._stop_at = min(at, self._stop_at or at)


class ProcessWorker(Worker):
    """The worker of `worker run`, which has its process to itself and reports on it. Not public."""

    _exits_after_run = True

    def count_into(self, tally: Tally) -> None:
        tally.expect(self._catalogue)
        self._observers.append(tally.observe)

    def health(self) -> Health:
        return health_of(self._shift.parts) if self._shift else STARTING

    @property
    def started(self) -> bool:
        return bool(self._shift and self._shift.parts.services.started)

    @property
    def left_code_running(self) -> bool:
        return bool(self._shift and self._shift.left_code_running)


def logs_error_text(given: bool | None) -> bool:
    """What was given, else what the environment says, else yes."""
    if given is not None:
        return given
    word = os.environ.get("WORKER_LOG_ERROR_TEXT", "").strip().lower() or "1"
    if word not in _YES + _NO:
        raise InvalidInput(f"WORKER_LOG_ERROR_TEXT must be 1 or 0 (or true or false, yes or no), not {word!r}")
    return word in _YES
