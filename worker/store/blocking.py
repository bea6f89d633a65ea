"""A session on which each statement is one blocking call of libpq.

psycopg returns to Python several times in each statement, and each time must win the GIL back from the steps. This
wins it once. It uses psycopg's documented `pq` and `adapt` modules, and behaves like any other `Session`.
"""

from typing import Any

import psycopg
from psycopg import abc
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import DiagnosticField, ExecStatus, Format
from psycopg.pq.abc import PGresult
from psycopg.rows import tuple_row

from stepworker.store.connection import Connection, error_for
from stepworker.store.session import Session, with_loaders


class BlockingSession(Session):
    """It prepares each statement, so it is not for use behind a pooler."""

    def __init__(self, connection: Connection, schema: str) -> None:
        super().__init__(connection, schema)
        self._adapters = with_loaders(psycopg.RawCursor(connection))
        self._prepared: dict[str | bytes, tuple[bytes, abc.Transformer]] = {}
        self._have_loaders: set[bytes] = set()  # A prepared statement's columns keep their types.

    def _execute(self, text: str | bytes, values: list[Any] | None, shape: Any) -> list[Any]:
        if values is None or shape is not tuple_row:
            return super()._execute(text, values, shape)
        libpq = self.connection.pgconn
        if text not in self._prepared:
            name = b"stepworker_%d" % len(self._prepared)
            _checked(libpq.prepare(name, text if isinstance(text, bytes) else text.encode()))
            self._prepared[text] = name, Transformer(self._adapters)
        name, convert = self._prepared[text]
        sent = convert.dump_sequence(values, [PyFormat.TEXT] * len(values))
        result = _checked(libpq.exec_prepared(name, sent, result_format=Format.BINARY))
        convert.set_pgresult(result, set_loaders=name not in self._have_loaders)
        self._have_loaders.add(name)
        rows = convert.load_rows(0, result.ntuples, tuple)
        convert.set_pgresult(None, set_loaders=False)  # Otherwise each statement's last result would stay in memory.
        return rows


def _checked(result: PGresult) -> PGresult:
    if result.status in (ExecStatus.TUPLES_OK, ExecStatus.COMMAND_OK):
        return result
    code = result.error_field(DiagnosticField.SQLSTATE)
    message = result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message.partition(b"\n")[0]
    raise error_for(code.decode() if code else None, message.decode(errors="replace"))
