"""Runs named statements on one connection."""

import asyncio
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import psycopg
from psycopg import sql
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.pq import Format, TransactionStatus
from psycopg.rows import dict_row, tuple_row
from psycopg.types.json import set_json_loads
from psycopg.types.string import TextBinaryLoader

from stepworker.errors import DatabaseError
from stepworker.store.connection import Connection, error_for, translate
from stepworker.store.statements import for_web_role, numbered, quoted, statement
from stepworker.workflow import jsonb

_POSTGRES_EPOCH = datetime(2000, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)
_as_int64 = struct.Struct("!q").unpack
_UNKNOWN_TYPE = 0
_Cursor = TypeVar("_Cursor", psycopg.RawCursor[Any], psycopg.AsyncRawCursor[Any])


class _UtcLoader(Loader):
    """Python adds to and subtracts datetimes by the wall clock, which is elapsed time only in a zone such as UTC."""

    format = Format.BINARY

    def load(self, data: Buffer) -> datetime:
        microseconds: int = _as_int64(data)[0]
        try:
            return _POSTGRES_EPOCH + _MICROSECOND * microseconds
        except OverflowError:  # PostgreSQL has more years than Python, and 'infinity'.
            return datetime.max.replace(tzinfo=UTC) if microseconds > 0 else datetime.min.replace(tzinfo=UTC)


def with_loaders(cursor: _Cursor) -> _Cursor:
    cursor.adapters.register_loader("timestamptz", _UtcLoader)
    cursor.adapters.register_loader(_UNKNOWN_TYPE, TextBinaryLoader)  # An enum comes as its label.
    set_json_loads(jsonb.decode_for_display, cursor)
    return cursor


def _options(values: list[Any] | None) -> dict[str, Any]:
    """Without parameters there is no plan to keep, and the text may hold several statements."""
    return {"prepare": False} if values is None else {"binary": True}


class Session:
    """Each statement commits by itself, unless it runs inside `transaction()` or the caller's own.

    Rows are read in binary, so that no setting of a caller's connection changes them. Every time is in UTC.
    """

    def __init__(self, connection: Any, schema: str, *, preamble: tuple[str, ...] = ()) -> None:
        self.connection = connection
        self.schema = schema
        self.behind_pooler = bool(preamble)
        self.as_web = False  # whether the login has the web role, and so no right on the tables
        self.statements = 0  # how many have ended, which shows that its user is not stuck
        self._cursors: dict[object, psycopg.RawCursor[Any]] = {}  # Each remembers how to convert its values.
        self._timed = isinstance(connection, Connection)
        self._preamble = preamble  # settings to repeat in each transaction, where a pooler keeps no session

    def all(self, name: str, /, **parameters: Any) -> list[Any]:
        """The rows, as tuples."""
        return self._run(name, parameters, tuple_row)

    def one(self, name: str, /, **parameters: Any) -> Any:
        """The first row, or None."""
        return next(iter(self._run(name, parameters, tuple_row)), None)

    def value(self, name: str, /, **parameters: Any) -> Any:
        """The first column of the first row, or None."""
        row = self.one(name, **parameters)
        return row and row[0]

    def dicts(self, name: str, /, **parameters: Any) -> list[dict[str, Any]]:
        return self._run(name, parameters, dict_row)

    def close(self) -> None:
        self.connection.close()

    def listen(self) -> None:
        """Subscribe to what the function `notify` sends."""
        self.execute(sql.SQL("listen {}").format(sql.Identifier(f"{quoted(self.schema)}.jobs")).as_bytes())

    def apply_settings(self, names: tuple[str, ...], *, local: bool) -> None:
        """Run these statements of session.sql, for the transaction or else for the session."""
        for name in names:
            self.all(name, local=local, reply_timeout=self.connection.reply_timeout)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """A transaction, or a savepoint inside one. It is READ COMMITTED, which the locking relies on."""
        outermost = self.outside_transaction()
        self.execute("begin isolation level read committed" if outermost else "savepoint stepworker")
        try:
            self.apply_settings(self._preamble if outermost else (), local=True)
            yield
        except BaseException:
            with suppress(DatabaseError):  # A lost connection has rolled back already.
                self.execute("rollback" if outermost else "rollback to stepworker; release stepworker")
            raise
        self.execute("commit" if outermost else "release stepworker")

    def execute(self, text: str | bytes, parameters: dict[str, Any] | None = None, shape: Any = tuple_row) -> list[Any]:
        values = None
        if parameters is not None:
            text, names = numbered(text if isinstance(text, bytes) else text.encode())
            values = [parameters[name] for name in names]
        try:
            return (self._execute_in_time if self._timed else self._execute)(text, values, shape)
        except psycopg.Error as error:
            raise translate(error) from None

    def _execute_in_time(self, text: str | bytes, values: list[Any] | None, shape: Any) -> list[Any]:
        socket = self.connection.socket
        socket.expect_reply(self.connection.reply_timeout)
        try:
            return self._execute(text, values, shape)
        except (psycopg.Error, DatabaseError):
            if socket.timed_out_after is None:
                raise
            raise error_for(None, f"the server gave no answer in {socket.timed_out_after:g} seconds") from None
        finally:
            socket.expect_reply(None)
            self.statements += 1

    def _run(self, name: str, parameters: dict[str, Any], shape: Any) -> list[Any]:
        if self._preamble and self.outside_transaction():
            with self.transaction():
                return self._run(name, parameters, shape)
        if self.as_web:
            name = for_web_role().get(name, name)
        return self.execute(statement(name, self.schema), parameters, shape)

    def outside_transaction(self) -> bool:
        return bool(self.connection.autocommit and self.connection.pgconn.transaction_status == TransactionStatus.IDLE)

    def _execute(self, text: str | bytes, values: list[Any] | None, shape: Any) -> list[Any]:
        # A caller's connection may have cursors and rows of another kind.
        if (cursor := self._cursors.get((text, shape))) is None:
            cursor = self._cursors[text, shape] = with_loaders(psycopg.RawCursor(self.connection, row_factory=shape))
        cursor.execute(text, values, **_options(values))
        return cursor.fetchall() if cursor.rownumber is not None else []


class LoopSession(Session):
    """The same on an AsyncConnection, used from a thread other than its event loop's."""

    def __init__(self, connection: Any, schema: str, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(connection, schema)
        self._loop = loop

    def _execute(self, text: str | bytes, values: list[Any] | None, shape: Any) -> list[Any]:
        async def run() -> list[Any]:
            cursor = with_loaders(psycopg.AsyncRawCursor(self.connection, row_factory=shape))
            await cursor.execute(text, values, **_options(values))
            return await cursor.fetchall() if cursor.rownumber is not None else []

        return asyncio.run_coroutine_threadsafe(run(), self._loop).result()
