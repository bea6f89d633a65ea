"""One run of a worker: puts the parts together, giving each only what it uses, and starts and stops them in order."""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from stepworker.errors import DatabaseError, WorkerError
from stepworker.rules.records import Move, Row
from stepworker.runtime import permits
from stepworker.runtime.attachments import AttachmentWriter
from stepworker.runtime.attempts import Attempts
from stepworker.runtime.call_events import CallWriter
from stepworker.runtime.catalogue import Catalogue
from stepworker.runtime.claimer import Claimer
from stepworker.runtime.commit_queue import CommitQueue
from stepworker.runtime.committer import Committer
from stepworker.runtime.context import AttemptContext, ContextSources
from stepworker.runtime.executor import Executor
from stepworker.runtime.gil import Hurry
from stepworker.runtime.health import LOCKED_OUT, STARTING, Health
from stepworker.runtime.hooks import Hooks
from stepworker.runtime.lease import RECONNECT_SECONDS, Lease
from stepworker.runtime.limits import Lines
from stepworker.runtime.listener import Listener
from stepworker.runtime.logs import Log
from stepworker.runtime.output import OutputWriter
from stepworker.runtime.recovery import Recovery
from stepworker.runtime.refusals import Refusals
from stepworker.runtime.resources import Resources
from stepworker.runtime.services import Service
from stepworker.runtime.threads import EventLoop, ThreadPool
from stepworker.runtime.transactions import Transactions
from stepworker.runtime.upkeep import Upkeep
from stepworker.runtime.upkeep.deadlines import Deadlines
from stepworker.runtime.upkeep.doubts import Doubts
from stepworker.runtime.upkeep.idle import Idle
from stepworker.runtime.upkeep.late_results import LateResults
from stepworker.runtime.upkeep.parents import Parents
from stepworker.runtime.upkeep.rescue import Rescue
from stepworker.runtime.upkeep.schedules import Schedules
from stepworker.runtime.upkeep.sweep import Sweep
from stepworker.runtime.upkeep.tidy import Tidy
from stepworker.runtime.upkeep.timers import Timers
from stepworker.runtime.upkeep.turns import Turns
from stepworker.runtime.upkeep.verdicts import Verdicts
from stepworker.runtime.wakeups import Wakeups
from stepworker.runtime.watcher import BEAT_SECONDS, Watcher, stall_checks
from stepworker.store import migrate
from stepworker.store.address import Address
from stepworker.store.database import Link, Pool
from stepworker.store.session import Session
from stepworker.workflow.context import Hook

Observer = Callable[[Row, Move, Row], None]

_COMMITTERS = 2
_SMALLEST_BATCH = 8  # Splitting fewer jobs than this between the committers costs more than it gains.
_LARGEST_BATCH = 128  # More jobs to a statement save no work, and make each wait longer.
_FLUSH_SECONDS = 3
_CLOSE_SECONDS = 2
_STALL_TIMEOUTS = 4  # A thread has stalled when it has been stuck for this many reply timeouts.


@dataclass(frozen=True, kw_only=True)
class Settings:
    address: Address
    catalogue: Catalogue
    slots: int
    lease: float
    hooks: Sequence[Hook]
    log_error_text: bool
    observers: Sequence[Observer] = ()
    on_give_up: Callable[[], None] = lambda: None
    before_exit: Callable[[], None] | None = None  # set if the process ends after the run, and any stuck thread with it


class Run:
    def __init__(self, settings: Settings, *, until_idle: bool) -> None:
        self.started = self.idle = False
        self.failure: BaseException | None = None
        self._settings = settings
        catalogue, slots = settings.catalogue, settings.slots
        self._reply_timeout = max(settings.lease / 2, 5)
        batch = min(max(-(-slots // _COMMITTERS), _SMALLEST_BATCH), _LARGEST_BATCH)

        log = self._log = Log(error_text=settings.log_error_text)
        wakeups = self._wakeups = Wakeups()
        queue = self._queue = CommitQueue(batch)
        attempts = self.attempts = Attempts(
            catalogue.flows,
            slots,
            on_room=wakeups.after_release,
            on_late=partial(wakeups.upkeep.set, "due"),
            on_give_up=settings.on_give_up,
        )
        lease = self.lease = Lease(
            settings.lease,
            {"code_version": catalogue.code_version(), "concurrency": slots, "serves": catalogue.serves},
            log=log,
            on_lost=partial(wakeups.claimer.set, "compare"),
            on_other_disconnected=partial(wakeups.upkeep.set, "expiry", RECONNECT_SECONDS + 0.05),
            still_running=attempts.once_steps_of_others,
            before_new_lease=catalogue.publish_if_lost,
        )
        self._calls = CallWriter(queue, attempts, lease, catalogue, wakeups)
        self._output = OutputWriter(queue, log)
        executor = self._make_executor()
        start, on_commit = executor.start, executor.after_commit
        refusals = Refusals("claim", log)
        recovery = Recovery(attempts, lease, queue, refusals, start=start, on_commit=on_commit, on_move=self._on_move)
        lines = Lines(attempts, catalogue, lease, recovery, refusals, wakeups, start=start)
        self.claimer = Claimer(
            wakeups.claimer, attempts, catalogue, lease, lines, recovery, refusals, batch=batch, start=start
        )
        self.committer = Committer(
            queue, attempts, lease, self._calls, recovery, output=self._output, log=log, on_commit=on_commit
        )
        self.upkeep = Upkeep(self._make_sweeps(until_idle), catalogue.names, wakeups)
        self._listener, self._hurry = Listener(wakeups), Hurry()
        self._make_services()

    def _make_executor(self) -> Executor:
        settings, log = self._settings, self._log
        self._threads = ThreadPool("step", self._on_fault)
        self._loop = EventLoop(slots=settings.slots)
        self._hooks = Hooks(settings.hooks, settings.catalogue.flows, log)
        self._resources = Resources(self._loop, log)
        self._pool = Pool(settings.address, size=4, reply_timeout=self._reply_timeout)  # for what steps read
        self._attachments = AttachmentWriter(self.attempts, settings.address, self._pool, self._reply_timeout)
        self._transactions = Transactions(
            settings.address,
            self._loop,
            log,
            slots=settings.slots,
            reply_timeout=self._reply_timeout,
            worker_is_connected=lambda: all(each.link.connected for each in self.services),
        )
        sources = ContextSources(
            self.attempts,
            self._calls,
            settings.catalogue,
            self._resources.opened,
            self._pool,
            log,
            self._output,
            self._attachments,
        )
        return Executor(
            self.attempts,
            self.lease,
            self._queue,
            self._threads,
            self._loop,
            self._transactions,
            self._hooks,
            pool=self._pool,
            output=self._output,
            attachments=self._attachments,
            context=partial(AttemptContext, sources),
            on_move=self._on_move,
        )

    def _make_sweeps(self, until_idle: bool) -> list[Sweep]:
        catalogue, log, wakeups = self._settings.catalogue, self._log, self._wakeups
        self._doubts = Doubts(Refusals("stop a doubted attempt", log), wakeups)
        sweeps: list[Sweep] = [
            Timers(Refusals("fire a timer", log), wakeups),
            LateResults(self.attempts, wakeups, log),
            Rescue(self.lease, catalogue.names, Refusals("rescue", log), wakeups, log=log, on_move=self._on_move),
            self._doubts,
            Verdicts(Refusals("apply a restore's verdict", log), wakeups),
            Deadlines(self.lease, catalogue.names, Refusals("pass its deadline", log), wakeups, on_move=self._on_move),
            Parents(Refusals("wake its parent", log), wakeups),
            Turns(catalogue.flows.values(), self.lease, Refusals("get its turn", log), wakeups, on_move=self._on_move),
            Schedules(catalogue, self.attempts, self.lease, self._threads, wakeups, log),
            Tidy(),
        ]
        if until_idle:
            sweeps.append(Idle(self.attempts, catalogue, wakeups, partial(setattr, self, "idle", True)))
        return sweeps

    def _make_services(self) -> None:
        service = partial(Service, log=self._log, on_trouble=self._free_connections, on_fault=self._on_fault)
        link = partial(Link, self._settings.address, reply_timeout=self._reply_timeout)
        # Well below the lease, so that a renewal which hangs is tried again in time.
        lease_link = link(reply_timeout=max(self.lease.seconds / 4, 2))
        renewing = service("lease", lease_link, self._renew_and_listen, on_trouble=self._hurry_to_renew)
        committers = [
            service(f"committer-{n}", link(blocking=True), self._commit_and_refill, threads=self._threads)
            for n in range(_COMMITTERS)
        ]
        others = [
            service("claimer", link(blocking=True), self.claimer.turn),
            service("upkeep", link(), self.upkeep.turn),
        ]
        self.services = [renewing, *committers, *others]
        stalled_after = _STALL_TIMEOUTS * self._reply_timeout
        checks = stall_checks(self.attempts, self.lease, self._loop, committers, others, stalled_after)
        self._watcher = Watcher(self.attempts, self._queue, self._wakeups, checks)

    def _commit_and_refill(self, session: Session) -> None:
        if self.committer.turn(session):
            self.claimer.refill(session)

    def _renew_and_listen(self, session: Session) -> None:
        draining = self.lease.draining
        seconds = self.lease.renew(session)
        self._hurry.stop()
        self._listener.listen(session, seconds, until=lambda: self.lease.ending or self.lease.draining != draining)

    def _hurry_to_renew(self) -> None:
        self._hurry.start()
        self._free_connections()

    def _on_move(self, before: Row, move: Move, after: Row) -> None:
        """After each commit that moved a job."""
        self._log.moved(before, move, after)
        for observe in self._settings.observers:
            observe(before, move, after)
        self._wakeups.after_move(move, after)
        if after.has_turn and self.attempts.empty:  # No other job's end is worth waiting for.
            self._wakeups.upkeep.set("due")
        if after.status in ("failed", "in_doubt"):
            self._hooks.notify(after)

    def _on_fault(self, error: BaseException) -> None:
        """The worker stops, so that its jobs are rescued instead of being held by a broken process."""
        self.failure = self.failure or error

    def _free_connections(self) -> None:
        """One of the worker's own threads may be short of one."""
        self._transactions.close_idle()
        self._attachments.close_idle()
        self._pool.close()

    def health(self) -> Health:
        """Asks the database nothing, so it answers at once whatever the database does."""
        if failure := self.failure:
            why = str(failure) if isinstance(failure, WorkerError) else f"a fault of its own: {type(failure).__name__}"
            return Health(f"stopping: {why}", f"stopping: {why}")
        if self.attempts.draining:
            return Health(unready="draining")
        if not self.started:
            return STARTING
        if refusal := self._settings.address.locked_out(self._settings.lease):
            return Health(f"{LOCKED_OUT}: {refusal}", f"{LOCKED_OUT}: {refusal}")
        if trouble := next(filter(None, (each.trouble for each in self.services)), None):
            return Health(unready=trouble)
        return Health(unready=None if self.lease.valid else "its lease has run out: the database has not answered")

    @property
    def left_code_running(self) -> bool:
        """After `end`: whether the process holds a step's code that could keep it from exiting."""
        return bool(not self.attempts.empty or self.attempts.abandoned() or self._loop.alive)

    def start(self) -> None:
        catalogue = self._settings.catalogue
        with self._pool.session() as session:
            migrate.require(session)
        self._resources.open(each for flow in catalogue.flows.values() for each in flow.resources)
        with self._pool.session() as session:
            self.lease.register(session)
            catalogue.publish(session)
        self._pool.close()  # Most workers never need it again.
        self._log.info("worker_started", worker=self.lease.name, workflows=catalogue.names)
        self._attachments.source.open()
        self.started = True
        for service in self.services:
            service.start()

    def beat(self, seconds: float = BEAT_SECONDS) -> None:
        time.sleep(seconds)
        if why := self._watcher.beat():
            self._on_fault(WorkerError(f"{why}; restart this worker"))

    def drain(self, deadline: Callable[[], float]) -> None:
        """Take no more jobs, let the running steps end until the deadline, and interrupt the rest."""
        attempts = self.attempts
        attempts.draining = self.lease.draining = True
        if not attempts.empty:
            self._log.info("worker_draining", running=len(attempts.active()))
        while self._busy and time.monotonic() < deadline():
            self.beat(0.02)
        interrupted_at = time.monotonic()
        # Tasks that were cancelled get a moment to end, so that their late results are logged.
        while time.monotonic() < interrupted_at + (_FLUSH_SECONDS if self._busy else 0.5 * bool(attempts.abandoned())):
            self._watcher.interrupt_all()
            self.beat(0.02)

    @property
    def _busy(self) -> bool:
        return self.claimer.busy or not self.attempts.empty or self._calls.unwritten > 0

    def end(self) -> None:
        if self.attempts.abandoned() and self._settings.before_exit is None:
            # The lease says "this code may still be running", so it must outlive the threads that are.
            threading.Thread(target=self._linger, name="stepworker-linger", daemon=True).start()
        else:
            self._close()

    def _linger(self) -> None:
        while self.attempts.abandoned():
            time.sleep(BEAT_SECONDS)
        self._close()

    def _close(self) -> None:
        renewing, *working = self.services
        self._stop(working)
        self._hooks.close(_FLUSH_SECONDS)
        # Code that is still running may be using the resources or blocking the loop, so nothing waits for it.
        busy = bool(not self.attempts.empty or self.attempts.abandoned())
        if not busy:
            self._resources.close()
        self._loop.close(0 if busy else _CLOSE_SECONDS)
        self._threads.close(0 if busy else _CLOSE_SECONDS)
        self._attachments.source.close()
        self._free_connections()
        if self._settings.before_exit:
            self._settings.before_exit()
        self.lease.ending = True
        renewing.stop()
        self._hurry.close()
        if self.lease.name:
            ending = threading.Thread(target=self._end_lease, name="stepworker-end-lease", daemon=True)
            ending.start()
            ending.join(_CLOSE_SECONDS)  # If the database is away, the lease runs out by itself.
            self._log.info("worker_stopped", worker=self.lease.name)
        renewing.join(time.monotonic())
        self._log.close(_CLOSE_SECONDS)

    def _stop(self, services: list[Service]) -> None:
        for service in services:
            service.stop()
        self._queue.close()
        self._wakeups.claimer.set("room")
        self._wakeups.upkeep.set("stop")
        deadline = time.monotonic() + _CLOSE_SECONDS
        for service in services:
            service.join(deadline)

    def _end_lease(self) -> None:
        link = Link(self._settings.address, reply_timeout=self._reply_timeout)
        with suppress(DatabaseError), link.session() as session:
            session.all("worker_end", name=self.lease.name)
            self._doubts.sweep(session)
            permits.release(session)
        link.close()
