"""What every system is given to do, and how it is timed."""

import threading
import time
from dataclasses import dataclass
from statistics import quantiles

import psycopg


@dataclass
class Request:
    request_id: str
    insurer: str
    provider_code: str
    diagnosis: str
    notes: str
    documents: list[str]
    hops: int


def request(number, *, scale=1):
    """About 500 bytes of JSON, or `scale` times that."""
    return {
        "request_id": f"req-{number:08d}",
        "insurer": ("north", "east", "south")[number % 3],
        "provider_code": "94000001",
        "diagnosis": "M17.1",
        "notes": "Six months of physiotherapy and painkillers brought no relief. " * 4 * scale,
        "documents": [f"scan-{number}-{page}.pdf" for page in range(5 * scale)],
        "hops": 0,
    }


def sql(url, statement, parameters=None):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters)
        return cursor.fetchone() if cursor.description else None


def in_background(function):
    threading.Thread(target=function, daemon=True).start()


class Stopwatch:
    """Runs from the first step's call until the database shows every job finished."""

    def __init__(self):
        self._began = None
        self._calls = []

    def step(self):
        self._began = self._began or time.perf_counter()
        self._calls.append(None)  # Unlike +=, this is atomic.

    def rate(self, url, *, steps, count, rows):
        """Steps a second, once the query `count` gives `rows`. The number of calls must be exact."""
        give_up = time.monotonic() + 600
        with psycopg.connect(url, autocommit=True) as connection:
            while len(self._calls) < steps or connection.execute(count).fetchone()[0] != rows:
                if time.monotonic() > give_up:
                    raise TimeoutError(f"{len(self._calls)} of {steps} steps")
                time.sleep(0.005)
        seconds = time.perf_counter() - self._began
        if len(self._calls) != steps:
            raise AssertionError(f"{len(self._calls)} steps ran, not {steps}")
        return steps / seconds


class Pickups:
    """Times jobs one by one, from just before the enqueue until the first step's call on an idle worker."""

    def __init__(self):
        self._called = threading.Event()
        self._at = 0

    def step(self):
        self._at = time.perf_counter()
        self._called.set()

    def measure(self, enqueue):
        waits = []
        for number in range(550):
            time.sleep(0.02)
            self._called.clear()
            began = time.perf_counter()
            enqueue(request(number))
            if not self._called.wait(30):
                raise TimeoutError("the job did not start")
            waits.append((self._at - began) * 1000)
        percentiles = quantiles(waits[50:], n=100)  # The first ones open connections and fill caches.
        return {"median": percentiles[49], "p99": percentiles[98]}
