"""What a check is given, and what it answers."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from worker.store.database import Address
from worker.store.session import Session


class Finding(NamedTuple):
    """A problem breaks a promise or leaves jobs stuck. A warning may be meant, or costs only speed."""

    level: Literal["ok", "warning", "problem"]
    found: str
    remedy: str | None = None


@dataclass
class Examination:
    address: Address
    session: Session  # has none of a worker's own settings, so it shows the server's
    settings: dict[str, str]
    long_transaction: float
