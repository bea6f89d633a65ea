"""Counts what a worker commits, in plain numbers that can be sent to a supervisor and added up there."""

import threading
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from stepworker.rules.records import Move, Row
from stepworker.runtime.catalogue import Catalogue
from stepworker.runtime.gil import when_free
from stepworker.workflow.statuses import ATTEMPT_KINDS

BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600, 3600, float("inf"))
_ENDINGS = ("succeeded", "failed", "in_doubt")

# What is counted, then its labels.
Key = tuple[Any, ...]


class Counters:
    def __init__(self) -> None:
        self._counts: defaultdict[Key, float] = defaultdict(float)
        self._lock = threading.Lock()

    def expect(self, catalogue: Catalogue) -> None:
        """Start at zero: Prometheus sees no increase in a counter that first appears at one."""
        for name, flow in catalogue.flows.items():
            self.add((("jobs", name, status), 0) for status in _ENDINGS)
            for node in flow.graph.steps:
                self.add((("attempts", name, node.name, kind), 0) for kind in ATTEMPT_KINDS)
                self.add([(("doubts", name, node.name), 0)] if node.once else [])

    def observe(self, before: Row, move: Move, after: Row) -> None:
        counts, workflow, step = self._counts, before.workflow, before.step_id
        with when_free(self._lock):
            if move.event and move.event.kind in ATTEMPT_KINDS:
                counts["attempts", workflow, step, move.event.kind] += 1
                if before.started_at and move.event.kind != "lost":  # Nobody knows when a lost attempt ended.
                    seconds = max((after.now - before.started_at).total_seconds(), 0)
                    counts["seconds", workflow, step] += seconds
                    counts["bucket", workflow, step, bisect_left(BUCKETS, seconds)] += 1
            if after.doubt and not before.doubt:
                counts["doubts", workflow, step] += 1
            if after.status in _ENDINGS:
                counts["jobs", workflow, after.status] += 1

    def add(self, counts: Iterable[tuple[Key, float]]) -> None:
        with when_free(self._lock):
            for key, count in counts:
                self._counts[key] += count

    def read(self, *, clear: bool = False) -> dict[Key, float]:
        with when_free(self._lock):
            counts = dict(self._counts)
            if clear:
                self._counts.clear()
        return counts
