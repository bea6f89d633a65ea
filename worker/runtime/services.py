"""The worker's own threads, each with a connection that it opens again for as long as the database is away."""

import threading
from collections.abc import Callable

from worker.errors import DatabaseError
from worker.runtime.logs import Log
from worker.runtime.threads import join
from worker.store.database import Link

_PAUSES = (0.05, 0.2, 0.5, 1)


class Services:
    def __init__(self, log: Log) -> None:
        self.stopping = threading.Event()
        self.troubles: dict[str, str] = {}  # by service, for as long as it fails
        self.failure: BaseException | None = None
        self._log = log
        self._threads: list[threading.Thread] = []

    @property
    def started(self) -> bool:
        """They start after all that can make a worker's start fail, and before its first claim."""
        return bool(self._threads)

    def start(self, name: str, link: Link, turn: Callable[[Link], None]) -> None:
        """Call `turn` again and again."""
        thread = threading.Thread(target=self._serve, args=(name, link, turn), name=f"stepworker-{name}", daemon=True)
        self._threads.append(thread)
        thread.start()

    def fail(self, error: BaseException) -> None:
        """A fault of our own. The worker stops, so that its jobs are rescued instead of held by a broken process."""
        self.failure = self.failure or error

    def join(self, seconds: float) -> None:
        join(self._threads, seconds)

    def _serve(self, name: str, link: Link, turn: Callable[[Link], None]) -> None:
        failures = 0
        while not self.stopping.is_set():
            try:
                turn(link)
            except DatabaseError as error:
                if self.troubles.get(name) != str(error):
                    self._log.events.warning("database_trouble", service=name, error=str(error))
                self.troubles[name] = str(error)
                self.stopping.wait(_PAUSES[min(failures, len(_PAUSES) - 1)])
                failures += 1
            except BaseException as error:
                self.fail(error)
                break
            else:
                if failures:
                    self._log.events.info("database_back", service=name)
                    del self.troubles[name]
                    failures = 0
        link.close()
