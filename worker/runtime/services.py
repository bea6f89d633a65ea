"""The worker's own chores, each with a connection that it opens again for as long as the database is away."""

import threading
import time
from collections.abc import Callable

from worker.errors import DatabaseError
from worker.runtime.logs import Log
from worker.store.database import Link

_PAUSES = (0.05, 0.2, 0.5, 1)


class Services:
    def __init__(self, log: Log) -> None:
        self.log = log
        self.stopping = threading.Event()
        self.troubles: dict[str, str] = {}  # by service, for as long as it fails
        self.failure: BaseException | None = None
        self._services: list[Service] = []

    @property
    def started(self) -> bool:
        """They start after all that can make a worker's start fail, and before its first claim."""
        return bool(self._services)

    def add(self, name: str, link: Link, turn: Callable[[Link], None]) -> "Service":
        self._services.append(service := Service(self, name, link, turn))
        return service

    def start(self, name: str, link: Link, turn: Callable[[Link], None]) -> None:
        """Call `turn` again and again, in a thread of its own."""
        threading.Thread(target=self.add(name, link, turn).serve, name=f"stepworker-{name}", daemon=True).start()

    def fail(self, error: BaseException) -> None:
        """A fault of our own. The worker stops, so that its jobs are rescued instead of held by a broken process."""
        self.failure = self.failure or error

    def close(self, seconds: float) -> None:
        """Once `stopping` is set. Turns under way get this long, and close their connections themselves if later."""
        deadline = time.monotonic() + seconds
        for service in self._services:
            service.close(max(deadline - time.monotonic(), 0))


class Service:
    def __init__(self, services: Services, name: str, link: Link, turn: Callable[[Link], None]) -> None:
        self._services, self._name, self._link, self._turn = services, name, link, turn
        self._at_work = threading.Lock()
        self._failures = 0

    @property
    def _over(self) -> bool:
        return self._services.stopping.is_set() or self._services.failure is not None

    def serve(self) -> None:
        while not self._over:
            self.take_turn()

    def take_turn(self) -> None:
        with self._at_work:
            try:
                if not self._over:
                    self._try_turn()
            except BaseException as error:
                self._services.fail(error)
            if self._over:
                self._link.close()

    def close(self, seconds: float) -> None:
        if self._at_work.acquire(timeout=seconds):
            self._link.close()
            self._at_work.release()

    def _try_turn(self) -> None:
        services, name = self._services, self._name
        try:
            self._turn(self._link)
        except DatabaseError as error:
            if services.troubles.get(name) != str(error):
                services.log.events.warning("database_trouble", service=name, error=str(error))
            services.troubles[name] = str(error)
            services.stopping.wait(_PAUSES[min(self._failures, len(_PAUSES) - 1)])
            self._failures += 1
        else:
            if self._failures:
                services.log.events.info("database_back", service=name)
                del services.troubles[name]
                self._failures = 0
