"""The transaction that a `transaction=True` step shares with its own result."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus

from stepworker.errors import DatabaseError, DatabaseUnavailable
from stepworker.rules.records import Move, Row
from stepworker.runtime.attempts import Attempt
from stepworker.runtime.logs import Log, place
from stepworker.runtime.recovery import is_same_claim
from stepworker.runtime.threads import EventLoop
from stepworker.store import jobs
from stepworker.store.address import Address
from stepworker.store.connection import translated
from stepworker.store.database import Pool
from stepworker.store.session import LoopSession, Session
from stepworker.store.watchdog import Socket

_SPARE_SECONDS = 10
_RETRY_SECONDS = 0.2


class NoConnection(Exception):
    """The step was not called. Its job should leave the slot to others, and come back after `seconds`."""

    def __init__(self, why: str, seconds: float) -> None:
        super().__init__(f"no connection could be had for its transaction: {why}")
        self.seconds = seconds


class Transaction:
    """It rolls back unless `commit_with` is called. The step's statements may take as long as its timeout; ours not."""

    def __init__(self, session: Session, block: Any, socket: Socket, reply_timeout: float, role: str) -> None:
        self.connection, self._role = session.connection, role
        self._session, self._block, self._socket, self._reply_timeout = session, block, socket, reply_timeout
        block.force_rollback = True

    def end_of_step(self) -> None:
        if self.connection.pgconn.transaction_status != TransactionStatus.INTRANS:
            raise DatabaseError("the step ended the transaction, or went on after an error in it")
        try:
            self._session.all("transaction_deferred")
        except DatabaseError as error:  # It is the step's own SQL that failed, so it is reported by psycopg's name.
            raise psycopg.errors.lookup(error.sqlstate)(str(error)) if error.sqlstate else error from None

    def lock(self, job: Row) -> Row | None:
        """The job's row, locked for the result. None if the job is no longer this attempt's."""
        self._socket.expect_reply(self._reply_timeout)
        self._session.all("transaction_reclaim", role=self._role)
        self._session.all("session_settings", local=True)
        self._session.all("session_timeout", local=True, reply_timeout=self._reply_timeout)
        return next((row for row in jobs.lock(self._session, [job.id]) if is_same_claim(row, job)), None)

    def commit_with(self, move: Move) -> Row:
        """Gives the job's new row, which counts once the `with` block has been left without an error."""
        row = jobs.move(self._session, [move], worker=move.job.worker)[move.job.id]
        self._block.force_rollback = False
        return row


class Transactions:
    def __init__(
        self,
        address: Address,
        loop: EventLoop,
        log: Log,
        *,
        slots: int,
        reply_timeout: float,
        worker_is_connected: Callable[[], bool],
    ) -> None:
        self._address, self._loop, self._log = address, loop, log
        self._reply_timeout, self._worker_is_connected = reply_timeout, worker_is_connected
        self._pool = Pool(address, size=2 * slots, plain=True)
        self._last_trouble = ""

    def close_idle(self) -> None:
        """Connections that are in use are closed when their steps end."""
        self._pool.close()

    @contextmanager
    def open(self, attempt: Attempt) -> Iterator[Transaction]:
        """It is psycopg's own transaction block, inside which a step's `connection.commit()` is refused."""
        transaction, stack = self._open_when_possible(attempt)
        with stack:
            try:
                yield transaction
            finally:
                assert attempt.socket is not None
                attempt.socket.expect_reply(self._reply_timeout)

    def _open_when_possible(self, attempt: Attempt) -> tuple[Transaction, ExitStack]:
        """Having no connection is not the step's failure, so this waits as long as for a reply."""
        why, deadline = "the worker is short of its own", time.monotonic() + self._reply_timeout
        while attempt.open and time.monotonic() < deadline:
            # Where connections are short, the worker's own come first. Without them no step's result is of any use.
            if self._worker_is_connected():
                try:
                    with ExitStack() as stack, translated():
                        return self._begin(attempt, stack), stack.pop_all()
                except DatabaseUnavailable as error:
                    if (why := str(error)) != self._last_trouble:
                        self._log.warning("no_connection_for_step", **place(attempt.job), error=why)
                    self._last_trouble = why
            time.sleep(_RETRY_SECONDS)
        raise NoConnection(why, self._reply_timeout)

    def _begin(self, attempt: Attempt, stack: ExitStack) -> Transaction:
        run, is_async = self._loop.run, attempt.step.function.is_async
        if is_async:
            connection = self._address.connect().as_async()  # not on the loop, which a slow password would block
            stack.callback(lambda: run(connection.close()))
            run(connection.set_autocommit(True))
            session: Session = LoopSession(connection, self._address.schema, self._loop.loop)
        else:
            session = stack.enter_context(self._pool.session())
        socket = attempt.socket = Socket(session.connection.fileno())
        stack.callback(socket.close)
        stack.callback(socket.expect_reply, None)
        socket.expect_reply(self._reply_timeout)
        manager = session.connection.transaction()
        if is_async:
            block = run(manager.__aenter__())
            stack.push(lambda *raised: run(manager.__aexit__(*raised)))
        else:
            block = stack.enter_context(manager)
        session.all("transaction_isolation")
        role = session.value("transaction_limits", seconds=attempt.step.timeout + _SPARE_SECONDS)
        socket.expect_reply(None)
        return Transaction(session, block, socket, self._reply_timeout, role)
