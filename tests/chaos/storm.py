"""Runs the workers and does things to them."""

import random
import signal
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from chaos.clinic import Clinic
from support.processes import Processes
from support.proxy import Proxy
from support.servers import Server
from worker.demo.prior_auth import SETTLE
from worker.demo.standins import StandIns

FAULTS = ("kill", "freeze", "cut", "stall", "drop_reply", "terminate", "crash", "outage")
LEASE = 2
# A once step is promised not to repeat only if no worker is frozen for longer than its settle time.
LONGEST = 0.6 * SETTLE
_SECONDS_TO_REST = 90


@dataclass(frozen=True)
class Fault:
    kind: str
    during: str  # the call in the middle of which it strikes, if one comes
    seconds: float
    pause: float


def plan(seed, count):
    """Dealt from shuffled decks, so that a short storm has every kind too."""
    dice, kinds = random.Random(seed), []
    while len(kinds) < count:
        kinds += dice.sample(FAULTS, len(FAULTS))
    calls = ("submit", "submit", "submit", "evidence", "coverage")
    return [Fault(kind, dice.choice(calls), dice.uniform(0.5, LONGEST), dice.uniform(0, 1)) for kind in kinds[:count]]


@dataclass
class Seat:
    """A worker process and its own network to the database."""

    proxy: Proxy
    process: object = None
    recovery: threading.Timer | None = None

    @property
    def well(self):
        return not (self.recovery and self.recovery.is_alive())

    def recover(self, seconds, action):
        self.recovery = threading.Timer(seconds, action)
        self.recovery.start()


class Storm:
    def __init__(self, server, standins, clinic, processes, seats):
        self.server, self.standins, self.clinic = server, standins, clinic
        self.struck = Counter()
        self.surprises = []
        self._processes, self._seats = processes, seats

    def run(self, jobs, faults, report=lambda line: None):
        """Send the jobs in one wave for each fault, so that every fault meets work, and wait for them all."""
        waves = max(len(faults), 1)
        for number, fault in enumerate(faults or [None], 1):
            if not self._await_backlog(max(5 * jobs // waves, 100)):
                return
            if fault:
                while not any(seat.well for seat in self._seats):
                    time.sleep(0.05)
                with self.standins.hold(self._aim(fault)) as caught:
                    self.clinic.send(jobs * number // waves - len(self.clinic.sent))
                    self._strike(fault, self._victim(caught))
                self.struck[fault.kind] += 1
                report(f"fault {number} of {waves}: {fault.kind}; {len(self.clinic.sent):,} jobs sent")
                time.sleep(fault.pause)
            else:
                self.clinic.send(jobs)
        self._await_backlog(0)

    def _aim(self, fault):
        def wanted(call):
            return call.action == fault.during and any(s.well and s.process.pid == call.caller.pid for s in self._seats)

        return wanted

    def _victim(self, caught):
        pid = None
        with suppress(TimeoutError):
            pid = caught.result(timeout=3).caller.pid
        return min(self._seats, key=lambda seat: (seat.process.pid != pid, not seat.well))

    def _strike(self, fault, seat):
        process, proxy = seat.process, seat.proxy
        match fault.kind:
            case "kill":
                seat.process = None
                process.kill()
                self._staff()
            case "terminate":
                seat.process = None
                process.terminate()
                self._staff()
            case "freeze":
                seat.recover(fault.seconds, process.thaw)  # The clock starts first: no delay here makes it longer.
                process.signal(signal.SIGSTOP)
            case "cut":
                proxy.refuse()
                proxy.cut()
                seat.recover(fault.seconds, proxy.allow)
            case "stall":
                proxy.freeze()
                seat.recover(fault.seconds, proxy.thaw)
            case "drop_reply":
                proxy.drop_reply(b'"token"')
            case "crash":
                self.server.crash()
                self.server.start()
            case "outage":
                self.standins.outage = True
                time.sleep(fault.seconds / 10)
                self.standins.outage = False

    def _staff(self):
        """Start a worker in each empty seat, as a process supervisor would."""
        for seat in self._seats:
            old = seat.process
            if old and old.alive:
                continue
            # A worker that cannot reach its database when it starts is right to exit. A running one is not.
            if old and "worker_started" in old.output:
                self.surprises.append(f"{old} ended unasked: {old.output[-1000:]}")
            seat.process = self._processes.spawn(
                *("run", "--app", "worker.demo.prior_auth", "--lease", LEASE, "--grace", 0.01),
                env={"WORKER_DATABASE_URL": seat.proxy.url},
            )

    def _await_backlog(self, most):
        """False once the backlog has stopped shrinking. The checker then names the jobs that are stuck."""
        least, since = float("inf"), time.monotonic()
        while time.monotonic() - since < _SECONDS_TO_REST:
            self._staff()
            if (backlog := self.clinic.backlog()) <= most:
                return True
            if backlog < least:
                least, since = backlog, time.monotonic()
            time.sleep(0.1)
        said = next((each.output[-1000:] for each in reversed(self._processes.started) if each.output), "nothing")
        self.surprises.append(f"{backlog} jobs made no progress for {_SECONDS_TO_REST} seconds; a worker said: {said}")
        return False


@contextmanager
def storm(seed, *, workers):
    """Everything that a storm needs, on loopback, and removed afterwards."""
    with ExitStack() as stack:
        server = stack.enter_context(Server(settings={"fsync": "on", "max_connections": 50 + 30 * workers}))
        standins = stack.enter_context(StandIns(latency=0.02))
        clinic = stack.enter_context(Clinic(server.url, seed))
        seats = [Seat(stack.enter_context(Proxy(server.url))) for _ in range(workers)]
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        environment = {"DEMO_STANDINS": standins.address, "WORKER_SCHEMA": "worker", "WORKER_LOG_LEVEL": "info"}
        processes = stack.enter_context(Processes(folder, env=environment))
        try:
            yield Storm(server, standins, clinic, processes, seats)
        finally:
            for seat in seats:
                if seat.recovery:
                    seat.recovery.cancel()
