"""A job's events as the lines of its page: tool calls inside their attempt, and what each step changed."""

from dataclasses import dataclass, field
from typing import Any

from msgspec.json import encode

from worker.web.masking import HIDDEN, Mask
from worker.workflow.diff import Change, changes
from worker.workflow.statuses import ATTEMPT_KINDS

Event = dict[str, Any]  # a row of the statement console_events


@dataclass(frozen=True)
class Difference:
    """A change as it is shown: masked, and as text."""

    label: str
    kind: str
    old: str
    new: str


@dataclass
class Call:
    """A tool call: the event before it, the event after it, or both."""

    last: Event
    attached: dict[str, Any]


@dataclass
class Line:
    event: Event
    calls: list[Call] = field(default_factory=list)

    @property
    def is_attempt(self) -> bool:
        return self.event["kind"] in ATTEMPT_KINDS


def lines(events: list[Event]) -> list[Line]:
    """Tool calls whose attempt is still open, or is on another page, make a line of their own."""
    found: list[Line] = []
    attempts = {_attempt(event): Line(event) for event in events if event["kind"] in ATTEMPT_KINDS}
    calls: dict[int, Call] = {}
    for event in events:
        if not event["tool"]:
            found.append(attempts[_attempt(event)] if event["kind"] in ATTEMPT_KINDS else Line(event))
            continue
        attached = event["detail"].get("attached") or {}
        if call := calls.get(event["detail"].get("call")):
            call.last, call.attached = event, call.attached | attached
            continue
        if _attempt(event) not in attempts:
            attempts[_attempt(event)] = Line(event | {"kind": "tool_calls", "error": None, "detail": {}})
            found.append(attempts[_attempt(event)])
        calls[event["seq"]] = Call(event, attached)
        attempts[_attempt(event)].calls.append(calls[event["seq"]])
    return found


def differences(old: dict[str, Any], new: dict[str, Any], mask: Mask, *, most: int) -> tuple[list[Difference], int]:
    """The first few, and how many more there are. Of a sensitive field, only that it changed."""
    found: dict[Any, Change] = {}
    # Comparing the JSON of a large field that has not changed is far quicker than walking it.
    same = {name for name in old if name in new and encode(old[name]) == encode(new[name])}
    for change in changes(*({name: value for name, value in each.items() if name not in same} for each in (old, new))):
        depth = next((n for n, part in enumerate(change.path, 1) if mask.covers(part)), None)
        if depth is None or depth == len(change.path):
            found[change.path, change.kind] = change
        else:
            found[change.path[:depth]] = Change(change.path[:depth], "changed", HIDDEN, HIDDEN)

    def show(change: Change, value: Any) -> str:
        return HIDDEN if mask.covers(change.path[-1]) and value is not None else mask.json(value)

    shown = [
        Difference(mask.text(each.label), each.kind, show(each, each.old), show(each, each.new))
        for each in list(found.values())[:most]
    ]
    return shown, len(found) - len(shown)


def _attempt(event: Event) -> tuple[str, int, int]:
    return event["step_id"], event["visit"], event["attempt"]
