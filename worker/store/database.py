"""Where the database is, and two ways to hold connections to it: a shared pool, and a link of one's own."""

import os
import select
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg_pool import ConnectionPool, PoolTimeout

from worker.errors import DatabaseUnavailable, WorkerError
from worker.local import local_url
from worker.store.connection import Connection, parameters, translated
from worker.store.session import Session
from worker.store.statements import quoted

_CHECKOUT_SECONDS = 60


class Address:
    def __init__(self, url: str | None, schema: str | None) -> None:
        self.schema = schema or os.environ.get("WORKER_SCHEMA") or "worker"
        quoted(self.schema)
        self._url = url or os.environ.get("WORKER_DATABASE_URL") or os.environ.get("DATABASE_URL")

    @property
    def url(self) -> str:
        self._url = self._url or local_url()
        if not self._url:
            raise WorkerError(
                "no database is set: pass --database-url or set WORKER_DATABASE_URL; "
                "`worker db start` makes a local one"
            )
        return self._url

    def connect(self, *, patience: float | None = None) -> Connection:
        with translated():
            connection = Connection.connect(**parameters(self.url))
        connection.patience = patience
        return connection


def open_session(connection: Connection, schema: str, settings: tuple[str, ...]) -> Session:
    """Apply settings for good on a direct connection, and in each transaction behind a pooler."""
    session = Session(connection, schema)
    # A pooler makes up the process id that it reports on connecting.
    if session.value("session_pid") != connection.info.backend_pid:
        return Session(connection, schema, preamble=settings)
    for name in ("session_isolation", *settings):
        session.all(name, local=False)
    connection.prepare_threshold = 1
    return session


class Link:
    """One connection for one thread of a worker. After a failure, the next use connects again."""

    def __init__(self, address: Address, *, patience: float = 15) -> None:
        self._address, self._patience = address, patience
        self._session: Session | None = None

    @contextmanager
    def session(self) -> Iterator[Session]:
        if self._session is None:
            connection = self._address.connect(patience=self._patience)
            try:
                self._session = open_session(connection, self._address.schema, ("session_settings", "session_plans"))
            except BaseException:
                connection.close()
                raise
        try:
            yield self._session
        except DatabaseUnavailable:
            self.close()  # Also when it is alive but read-only: the next connection may find the new primary.
            raise

    def close(self) -> None:
        if self._session:
            self._session.connection.close()
            self._session = None


class Pool:
    """Connections shared between threads, opened on demand. With `plain`, they are for users' SQL: no settings."""

    def __init__(self, address: Address, *, size: int = 10, patience: float | None = None, plain: bool = False) -> None:
        self._address, self._size, self._patience, self._plain = address, size, patience, plain
        self._lock = threading.Lock()
        self._pool: ConnectionPool[Connection] | None = None
        self._pid = 0
        self._sessions: dict[int, Session] = {}

    @contextmanager
    def session(self) -> Iterator[Session]:
        pool = self._open()
        connection = self._checkout(pool)
        try:
            session = self._sessions.get(id(connection))
            if session is None or session.connection is not connection:
                session = self._adopt(connection)
            yield session
        except DatabaseUnavailable:
            connection.close()
            raise
        finally:
            pool.putconn(connection)

    def close(self) -> None:
        with self._lock:
            pool, self._pool = self._pool, None
        if pool and self._pid == os.getpid():
            pool.close(timeout=1)

    def _open(self) -> "ConnectionPool[Connection]":
        with self._lock:
            if self._pool is None or self._pid != os.getpid():  # A forked child must not share its parent's sockets.
                self._address.connect().close()  # The pool would hide the reason for a failure.
                self._pid = os.getpid()
                self._pool = ConnectionPool(
                    kwargs=parameters(self._address.url),
                    connection_class=Connection,
                    min_size=0,
                    max_size=self._size,
                    num_workers=1,
                    reconnect_timeout=0.5,
                    name="stepworker",
                    open=True,
                )
                weakref.finalize(self, _close_if_ours, self._pool, self._pid)
            return self._pool

    def _checkout(self, pool: "ConnectionPool[Connection]") -> Connection:
        for _ in range(_CHECKOUT_SECONDS + self._size):
            try:
                connection = pool.getconn(timeout=1)
            except PoolTimeout:
                if pool.get_stats()["pool_size"] < self._size:
                    self._address.connect().close()
                continue
            except psycopg.Error as error:
                raise DatabaseUnavailable(f"the connections have been closed: {error}") from None
            if not _has_spoken(connection):
                return connection
            connection.close()
            pool.putconn(connection)
        raise DatabaseUnavailable(f"all {self._size} connections to the database stayed busy for a minute")

    def _adopt(self, connection: Connection) -> Session:
        connection.patience = self._patience
        schema = self._address.schema
        session = (
            Session(connection, schema) if self._plain else open_session(connection, schema, ("session_settings",))
        )
        with self._lock:
            self._sessions = {key: each for key, each in self._sessions.items() if not each.connection.closed}
            self._sessions[id(connection)] = session
        return session


def _has_spoken(connection: Connection) -> bool:
    """An idle connection that has something to read has been closed by the server. This costs no round trip."""
    watcher = select.poll()
    watcher.register(connection.fileno(), select.POLLIN)
    return bool(watcher.poll(0))


def _close_if_ours(pool: "ConnectionPool[Any]", pid: int) -> None:
    if pid == os.getpid():
        pool.close(timeout=1)
