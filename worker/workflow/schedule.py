"""Cron schedules, and which ticks are owed a job."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice, takewhile
from typing import Any, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from worker.errors import InvalidWorkflow

Missed = Literal["latest", "all", "skip"]

_ON_TIME = timedelta(minutes=1)
_AT_ONCE = 100
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


def ticks(cron: str, timezone: str, after: datetime, *, reverse: bool = False) -> Iterator[datetime]:
    """The ticks after a moment (before it, in reverse), in UTC."""
    found = CronSim(_SHORTHANDS.get(cron, cron), after.astimezone(ZoneInfo(timezone)), reverse=reverse)
    # Started in the hour that autumn repeats, cronsim can step the wrong way.
    moments = (tick.astimezone(UTC) for tick in found)
    return (tick for tick in moments if (tick < after if reverse else tick > after))


@dataclass(frozen=True)
class Schedule:
    name: str
    cron: str
    timezone: str
    missed: Missed
    state: Callable[[datetime], Any]

    def __post_init__(self) -> None:
        if self.missed not in ("latest", "all", "skip"):
            raise InvalidWorkflow(f"schedule {self.name!r}: missed is 'latest', 'all' or 'skip', not {self.missed!r}")
        try:
            self.next_after(datetime.now(UTC))
        except (CronSimError, StopIteration) as error:
            raise InvalidWorkflow(f"schedule {self.name!r}: cron {self.cron!r} has no ticks: {error}") from None
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise InvalidWorkflow(f"schedule {self.name!r}: unknown time zone {self.timezone!r}") from None

    def next_after(self, moment: datetime) -> datetime:
        return next(ticks(self.cron, self.timezone, moment))

    def owed(self, first: datetime, now: datetime) -> tuple[list[datetime], datetime]:
        """The ticks from `first` up to `now` that get a job, and the tick to wait for next."""
        after = first if self.missed == "all" else max(first, now - _ON_TIME)
        later = takewhile(lambda tick: tick <= now, ticks(self.cron, self.timezone, after))
        due = [first] if after == first else []
        due += islice(later, _AT_ONCE)
        if not due and self.missed == "latest":
            due = [max(first, next(ticks(self.cron, self.timezone, now, reverse=True), first))]
        return due, self.next_after(due[-1] if self.missed == "all" else max([now, *due]))
