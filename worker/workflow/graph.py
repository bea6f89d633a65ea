"""A workflow's shape as plain data. Workers publish it, so that nothing else needs the application's code."""

from functools import cached_property
from typing import Any, Literal

import msgspec

from worker.errors import InvalidInput, InvalidWorkflow
from worker.workflow.steps import END
from worker.workflow.wording import hint

Once = Literal["job", "visit"]


class Wait(msgspec.Struct, frozen=True):
    payload: dict[str, Any]  # its JSON Schema
    timeout: float | None = None
    on_timeout: str | None = None
    early: bool = False


class Node(msgspec.Struct, frozen=True, omit_defaults=True):
    names: tuple[str, ...]  # today's name first, then the former ones
    to: tuple[str, ...]
    once: Once | None = None
    settle: float | None = None  # set if, and only if, there is a reconciler
    limit: str | None = None
    transaction: bool = False
    wait: Wait | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def exits(self) -> tuple[str, ...]:
        return (*self.to, self.wait.on_timeout) if self.wait and self.wait.on_timeout else self.to


class Graph(msgspec.Struct, frozen=True, dict=True):
    name: str
    version: int
    start: str
    steps: tuple[Node, ...]
    schema: dict[str, Any]
    max_steps: int = 1000
    upgrades: tuple[int, ...] = ()  # the older versions whose state it can convert
    sensitive: tuple[str, ...] = ()
    has_subject: bool = False

    @cached_property
    def nodes(self) -> dict[str, Node]:
        """Each step under every name that it has had."""
        return {name: node for node in self.steps for name in node.names}

    def node(self, name: str) -> Node:
        if name not in self.nodes:
            known = (node.name for node in self.steps)
            raise InvalidInput(f"workflow {self.name!r} has no step {name!r}; {hint(name, known)}")
        return self.nodes[name]

    def current(self, name: str) -> str:
        """Today's name for a step in the log. A step that is gone keeps the name it had."""
        return self.nodes[name].name if name in self.nodes else name

    def names(self, name: str) -> tuple[str, ...]:
        """Every name of that step. One that is gone has only its own."""
        return self.nodes[name].names if name in self.nodes else (name,)

    def reachable(self, start: str) -> list[str]:
        """The steps that a job at `start` could run, nearest first."""
        found = [self.current(start)]
        for name in found:
            exits = self.nodes[name].exits if name in self.nodes else ()
            found.extend(target for target in dict.fromkeys(exits) if target != END and target not in found)
        return found

    def check(self) -> None:
        names = [node.name for node in self.steps]
        for node in self.steps:
            for target in node.exits:
                if target != END and target not in names:
                    raise InvalidWorkflow(
                        f"step {node.name!r} of {self.name!r} leads to {target!r}, which is not a step; "
                        + hint(target, names)
                    )
        reachable = self.reachable(self.start)
        for name in names:
            if name not in reachable:
                raise InvalidWorkflow(f"step {name!r} of {self.name!r} cannot be reached from {self.start!r}")
