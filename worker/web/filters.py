"""The templates' filters: times, numbers and values as people read them."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

import msgspec
from flask import g

from worker.workflow.steps import END
from worker.workflow.wording import counted

# These would reorder or hide the text around them.
_UNSEEN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def span(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min")):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    if seconds >= 1:
        return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.1f} s"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.001 else "<1 ms"


def ago(moment: datetime) -> str:
    seconds = (g.now - moment).total_seconds()
    if abs(seconds) < 1:
        return "just now"
    said = span(abs(seconds)) if abs(seconds) >= 10 else f"{abs(seconds):.0f} s"
    return f"{said} ago" if seconds > 0 else f"in {said}"


def utc(moment: datetime, form: str = "%Y-%m-%d %H:%M:%S UTC") -> str:
    return moment.astimezone(UTC).strftime(form)


def clip(text: str, longest: int = 1_000_000_000) -> str:
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text if len(text) <= longest else f"{text[:longest]}…")


def as_json(value: Any, *, indent: int = 0) -> str:
    return msgspec.json.format(msgspec.json.encode(value), indent=indent).decode()


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


FILTERS: dict[str, Callable[..., str]] = {
    "span": span,
    "ago": ago,
    "utc": utc,
    "counted": counted,
    "clip": clip,
    "sentence": sentence,
    "words": lambda name: name.replace("_", " "),
    "step": lambda name: "end" if name == END else name or "its start",
}
