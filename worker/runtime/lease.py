"""One lease covers all the jobs that a worker holds. It shares no thread and no connection with user code.

A worker ends its own lease when it stops. Another worker ends it in two cases (see upkeep/rescue.py):

- It is not renewed in time.
- The connection that renews it is gone, as when the process was killed. Other workers see that by a session lock, and
  leave it three seconds to connect again. There is no such lock behind a pooler.

A restore ends every lease too, as soon as it is noticed: see the restore guard in schema.sql.

A worker that cannot be sure of its lease claims no job and calls no step: see `covers`. It still commits results,
since the token refuses each one whose job has been rescued. When it finds that its lease has ended, it takes a new one
under a new name. The attempts that it began under the old name are then revoked, by recovery.py.
"""

import os
import secrets
import socket
import time
from collections.abc import Callable

from stepworker.errors import DatabaseError
from stepworker.runtime.logs import Log
from stepworker.store.session import Session

RECONNECT_SECONDS = 3
_RENEW_SECONDS = 1
_GRACE_SECONDS = 5


class Lease:
    def __init__(
        self,
        seconds: float,
        registration: dict[str, object],
        *,
        log: Log,
        on_lost: Callable[[], None],
        on_other_disconnected: Callable[[], None],
        still_running: Callable[[str], list[int]] = lambda name: [],
        before_new_lease: Callable[[Session], None] = lambda session: None,
    ) -> None:
        self.seconds = seconds
        self.name = ""
        self.draining = False
        self.ending = False  # by this worker's own doing
        # After an outage every lease has run out. This is how long the other workers get to renew theirs.
        self.grace = min(seconds, _GRACE_SECONDS)
        self._registration, self._log = registration, log
        self._on_lost, self._on_other_disconnected = on_lost, on_other_disconnected
        self._still_running, self._before_new_lease = still_running, before_new_lease
        self._renewed_at = float("-inf")  # when the last renewal was sent, so no later than the database has it
        self._session: Session | None = None  # on which it was last renewed
        self._locked_as = ""
        self._judges_from = 0.0

    def covers(self, name: str | None) -> bool:
        """Whether it is certain that no job held under this name has been rescued."""
        return name == self.name and time.monotonic() < self._renewed_at + min(self.seconds, RECONNECT_SECONDS)

    @property
    def valid(self) -> bool:
        """Whether the last renewal is less than a whole lease ago."""
        return time.monotonic() < self._renewed_at + self.seconds

    @property
    def may_judge_others(self) -> bool:
        """False during and just after an outage, which may have kept the others away as well."""
        return time.monotonic() > self._judges_from

    def register(self, session: Session) -> None:
        name, sent_at = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(3)}", time.monotonic()
        session.all("worker_register", name=name, lease=self.seconds, **self._registration)
        self.name, self._renewed_at = name, sent_at

    def renew(self, session: Session) -> float:
        """Gives the seconds until the next renewal."""
        try:
            self._renew(session)
        except DatabaseError:
            self._judges_from = float("inf")
            raise
        return min(self.seconds / 4, _RENEW_SECONDS)

    def _renew(self, session: Session) -> None:
        if session is not self._session:
            if self._session is not None:
                self._judges_from = time.monotonic() + self.grace
            self._session, self._locked_as = session, ""
        if self._locked_as != self.name and not session.behind_pooler:
            session.all("worker_lock", name=self.name)
            self._locked_as = self.name
        sent_at = time.monotonic()
        renewed, shortened = session.one(
            "worker_renew",
            name=self.name,
            draining=self.draining,
            locked=not session.behind_pooler,
            judge_others=self.may_judge_others,
            reconnect=RECONNECT_SECONDS,
            still_running=self._still_running(self.name),
        )
        if shortened:
            self._on_other_disconnected()
        if renewed:
            self._renewed_at = sent_at
            return
        self._renewed_at = float("-inf")
        if self.ending:
            return
        self._log.warning("lease_lost", worker=self.name)
        self._before_new_lease(session)
        # Under a new name, no job that is being rescued can be mistaken for a fresh claim.
        self.register(session)
        self._on_lost()
