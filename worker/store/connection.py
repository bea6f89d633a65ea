"""Opens connections that do not hang for ever, and turns psycopg's errors into ones that name the cause."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from worker.errors import DatabaseError, DatabaseUnavailable, InvalidInput

# The system's own keepalive takes two hours to notice a vanished server.
_DEFAULTS = {
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 3,
    "fallback_application_name": "stepworker",
}
# Lost connections, rollbacks, shortages, shutdowns, a read-only server, an idle transaction ended, a lock not had.
_PASSING = ("08", "40", "53", "57", "58", "25006", "25P03", "55P03")


class Connection(psycopg.Connection[Any]):
    """Gives up on a server that is silent for `patience` seconds. Keepalives miss a proxy that stops forwarding."""

    patience: float | None = None

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        if timeout is not None or self.patience is None:
            return super().wait(gen, interval, timeout)
        try:
            return super().wait(gen, interval, self.patience)
        except psycopg.errors._WaitTimeout:
            self.pgconn.finish()
            raise psycopg.OperationalError(f"the server gave no answer in {self.patience:g} seconds") from None


def parameters(url: str) -> dict[str, Any]:
    """What to connect with. A SQLAlchemy URL works too."""
    url = re.sub(r"^postgres(ql)?\+\w+://", "postgresql://", url)
    try:
        given = conninfo_to_dict(url)
    except psycopg.Error:
        given = None
    # libpq's own message quotes the URL. With an unescaped "@" or "/", part of the password is taken for the address.
    if given is None or "@" in str(given.get("host", "")) + str(given.get("dbname", "")) or not _are_ports(given):
        raise InvalidInput(
            "the database URL is malformed: expected postgresql://user:password@host:port/database, "
            "with any @ / : ? % or space in the password percent-encoded"
        )
    defaults = {name: value for name, value in _DEFAULTS.items() if f"PG{name.upper()}" not in os.environ}
    return defaults | given | {"client_encoding": "UTF8", "autocommit": True, "prepare_threshold": None}


def _are_ports(given: dict[str, Any]) -> bool:
    return re.fullmatch(r"[\d,]*", str(given.get("port", ""))) is not None


@contextmanager
def translated() -> Iterator[None]:
    try:
        yield
    except psycopg.Error as error:
        raise translate(error) from None


def translate(error: psycopg.Error) -> DatabaseError:
    """Only the primary message is kept: the detail and the context can quote a job's state."""
    code = error.sqlstate
    message = error.diag.message_primary or " ".join(str(error).split("\n")[0].split())
    if code.startswith(_PASSING) if code else isinstance(error, psycopg.OperationalError):
        return DatabaseUnavailable(f"the database is unavailable: {message}", code)
    return DatabaseError(message if code == "22023" else f"the database refused: {message}", code)
