"""The jobs that a worker holds, and the queue through which their results reach a writer."""

import asyncio
import socket
import threading
import time
from collections import deque
from contextlib import suppress
from typing import Any

from worker.rules.records import Move, Result, Row
from worker.runtime.outbox import Outbox
from worker.workflow.declare import Definition


class Held:
    """One job at one token: an open attempt or, if `began.started_at` is None, a job to prepare."""

    __slots__ = (
        "_open", "answer_by", "began", "claimed", "deadline", "flow", "job", "late", "limited", "move", "result",
        "settled", "since", "socket", "state", "step", "task", "trusted",
    )  # fmt: skip

    def __init__(self, job: Row, flow: Definition[Any], before: "Held | None") -> None:
        now = time.monotonic()
        self.began = job
        self.job = job  # read again if something was logged meanwhile
        self.flow = flow
        self.step = flow.steps[job.step_id]
        self.claimed: float = before.claimed if before else now
        self.trusted: bool = before.trusted if before else False  # the state holds no field unknown to this code
        self.since = now
        self.deadline = now + self.step.timeout
        self.limited = self.step.limit is not None
        self.state: Any = None  # what the code is working on
        self.task: asyncio.Task[Any] | None = None
        self.socket: socket.socket | None = None  # of the step's transaction
        self.answer_by: float | None = None  # while that transaction waits for a statement of ours
        self.result: Result | None = None
        self.move: Move | None = None
        self.late: Result | None = None
        self.settled = False  # the database has the job at a later token
        self._open = bytearray(1)  # Its pop is atomic, and unlike a list it is no work for the garbage collector.

    @property
    def closed(self) -> bool:
        return not self._open

    def close(self) -> bool:
        """True for the first caller only: the code's end, a timeout, a cancel or a shutdown. That one decides."""
        try:
            self._open.pop()
        except IndexError:
            return False
        return True

    def interrupt(self) -> None:
        if task := self.task:
            task.get_loop().call_soon_threadsafe(task.cancel)
        self.hang_up()

    def hang_up(self) -> None:
        """End the step's transaction from any thread, so that neither its locks nor a wait for it go on."""
        if line := self.socket:
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)


class Hand:
    """A job leaves the hand only when the database has it at a later token. Nothing is ever just dropped."""

    def __init__(self, slots: int, outbox: Outbox[Held]) -> None:
        self.slots = slots
        self.held: set[Held] = set()
        self.strays: set[Held] = set()  # given up, but the code is still running or its late result is unwritten
        self.room_for_strays = max(32, 2 * slots)  # Any more take up slots.
        self.outbox = outbox
        self.postponed: deque[Held] = deque()
        self.suspect: Held | None = None  # a job that must run alone
        self.draining = False
        self.hungry = True  # there may be jobs to claim
        self._reserved = 0
        self._lock = threading.Lock()

    @property
    def empty(self) -> bool:
        return not self._reserved and not self.held

    @property
    def free(self) -> int:
        taken = self._reserved + len(self.held) + max(len(self.strays) - self.room_for_strays, 0)
        return 0 if self.draining or self.suspect else self.slots - taken

    def holds_only(self, held: Held) -> bool:
        return not self._reserved and self.held == {held}

    def reserve(self, most: int) -> int:
        with self._lock:
            count = max(min(most, self.free), 0)
            self._reserved += count
            return count

    def unreserve(self, count: int) -> None:
        with self._lock:
            self._reserved -= count

    def isolate(self, held: Held) -> bool:
        """Make this the job that runs alone, unless another one is."""
        with self._lock:
            if self.suspect is None or self.suspect.job.id == held.job.id:
                self.suspect = held
            return self.suspect is held

    def release(self, held: Held) -> None:
        held.settled = True
        self.held.discard(held)
        if self.suspect is held:
            self.suspect = None

    def send(self, held: Held, move: Move) -> None:
        held.move = move
        self.outbox.put(held)

    def hint(self) -> None:
        if not self.hungry:
            self.wake()

    def wake(self) -> None:
        """Have a writer look for jobs, also if one knew of some but had no slot or no lease for them."""
        self.hungry = True
        self.outbox.ring()

    def snapshot(self) -> list[Held]:
        return list(self.held)
