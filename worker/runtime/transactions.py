"""The transaction that a `transaction=True` step shares with its own result."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import psycopg
from psycopg.pq import TransactionStatus

from worker.errors import DatabaseError
from worker.runtime.hand import Held
from worker.runtime.parts import Parts
from worker.store import jobs
from worker.store.connection import parameters
from worker.store.session import LoopSession, Session

_IDLE_SECONDS = 10


@contextmanager
def opened(parts: Parts, held: Held) -> Iterator[tuple[Session, Callable[[], None]]]:
    """Gives the session, and a function that makes the transaction roll back instead of commit.

    It is psycopg's own transaction block, inside which a step's `connection.commit()` is refused.
    """
    with ExitStack() as stack:
        if held.step.function.is_async:
            run = parts.loop.run
            connection = run(psycopg.AsyncConnection.connect(**parameters(parts.address.url)))
            stack.callback(lambda: run(connection.close()))
            block = connection.transaction()
            transaction = run(block.__aenter__())
            stack.push(lambda *raised: run(block.__aexit__(*raised)))
            session: Session = LoopSession(connection, parts.address.schema, parts.loop.loop)
        else:
            session = stack.enter_context(parts.user_pool.session())
            transaction = stack.enter_context(session.connection.transaction())
        session.all("transaction_isolation")
        # A frozen worker's locks must not outlast the step's timeout.
        session.all("session_may_idle", seconds=held.step.timeout + _IDLE_SECONDS)
        yield session, lambda: setattr(transaction, "force_rollback", True)


def lock(session: Session, held: Held) -> bool:
    """Lock the job for the result. False if the job is no longer this attempt's."""
    if session.connection.pgconn.transaction_status != TransactionStatus.INTRANS:
        raise DatabaseError("the step ended the transaction, or went on after an error in it")
    session.all("session_durable")
    session.all("session_may_idle", seconds=_IDLE_SECONDS)
    for job in jobs.lock(session, [held.job.id]):
        if job.token == held.job.token:
            held.job = job
            return True
    return False
