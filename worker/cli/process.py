"""One worker process of `worker run`, alone or as a supervisor's child."""

import json
import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import structlog

from worker.cli import app as apps
from worker.cli.logs import configure_logging
from worker.errors import WorkerError
from worker.runtime.health import STARTING, Health, has_started, health_of
from worker.runtime.tally import Tally
from worker.runtime.worker import Worker
from worker.workflow.context import Hook

# What a process gets, beyond its grace, to record the last results and close its resources.
EXIT_SECONDS = 10
_REPORT_SECONDS = 0.25


@dataclass(frozen=True, kw_only=True)
class Settings:
    app: str
    workflows: tuple[str, ...]
    database_url: str | None
    schema: str | None
    concurrency: int
    lease: float
    grace: float
    until_idle: bool
    log_level: str
    log_error_text: bool
    metrics: bool
    otel: bool


class Process:
    def __init__(self, settings: Settings, tally: Tally) -> None:
        self.worker: Worker | None = None
        self._settings, self._tally = settings, tally
        self._signalled = False

    def health(self) -> Health:
        return health_of(self.worker) if self.worker else STARTING

    def load(self) -> None:
        settings = self._settings
        flows = apps.load(settings.app, tuple(settings.workflows))
        worker = Worker(
            flows.values(),
            database_url=settings.database_url,
            schema=settings.schema,
            concurrency=settings.concurrency,
            lease=settings.lease,
            grace=settings.grace,
            hooks=[_tracing()] if settings.otel else [],
            log_error_text=settings.log_error_text,
        )
        worker._exits_after_run = True
        if settings.metrics:
            self._tally.expect(worker._catalogue)
            worker._observers.append(self._tally.observe)
        self.worker = worker

    def run(self, *, count_signals: bool) -> None:
        """A child may get one signal twice, from the terminal and from its supervisor, so it does not count them."""
        worker = self.worker
        assert worker is not None

        def stop(number: int, frame: object) -> None:
            worker.stop(grace=0 if self._signalled else None)
            self._signalled = count_signals

        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, stop)
        worker.run(until_idle=self._settings.until_idle)

    def end_strays(self, status: int) -> None:
        """The database now says that these steps have stopped, so they must, before any exit handler takes its time."""
        if self.worker and self.worker._shift and self.worker._shift.left_code_running:
            logging.shutdown()
            sys.stdout.flush()
            os._exit(status)


def _tracing() -> Hook:
    try:
        from worker.otel import Tracing
    except ImportError as error:
        raise WorkerError(str(error)) from None
    from opentelemetry import trace

    if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        remedy = "call opentelemetry.trace.set_tracer_provider in the app, or spans go nowhere"
        structlog.get_logger().warning("no_tracer_provider", remedy=remedy)
    return Tracing()


class _Child:
    """Speaks JSON lines with the supervisor. The first gives the settings; anything more means "stop now"."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._sending = channel, threading.Lock()
        with channel.makefile("rb", buffering=0) as lines:
            self._settings = Settings(**json.loads(lines.readline()))
        self._tally = Tally()
        self._process = Process(self._settings, self._tally)

    def main(self) -> int:
        configure_logging(self._settings.log_level, error_text=self._settings.log_error_text)
        threading.Thread(target=self._attend, name="stepworker-report", daemon=True).start()
        error = None
        try:
            self._process.load()
            self._report()
            self._process.run(count_signals=False)
        except WorkerError as refusal:
            error = str(refusal)
        self._report(**{"error": error} if error else {})
        self._process.end_strays(1 if error else 0)
        return 1 if error else 0

    def _report(self, **more: Any) -> None:
        with self._sending, suppress(OSError):
            worker = self._process.worker
            report = {
                "loaded": worker is not None,
                "started": worker is not None and has_started(worker),
                "health": self._process.health(),
                "counts": list(self._tally.read(clear=True).items()),
            }
            self._channel.sendall(json.dumps(report | more).encode() + b"\n")

    def _attend(self) -> None:
        with suppress(OSError):
            while True:
                self._report()
                if select.select([self._channel], [], [], _REPORT_SECONDS)[0]:
                    if not self._channel.recv(100):
                        break
                    self._stop(grace=0)
        # The system closes the channel however the supervisor dies. Running steps may end, so none falls into doubt.
        self._stop(grace=None)
        time.sleep(self._settings.grace + EXIT_SECONDS)
        os._exit(1)

    def _stop(self, *, grace: float | None) -> None:
        if self._process.worker is None:
            os._exit(1)
        self._process.worker.stop(grace=grace)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    os.set_inheritable(int(sys.argv[1]), False)
    sys.exit(_Child(socket.socket(fileno=int(sys.argv[1]))).main())
