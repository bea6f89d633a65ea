"""Names the field that keeps a value from being stored faithfully. No message quotes a value."""

import dataclasses
import math
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

import msgspec

from worker.workflow.values import text_flaw

MAX_DEPTH = 100

_JSON_LEAVES = (str, int, float, bool, type(None))
_PLAIN = frozenset(_JSON_LEAVES)
_TEXT_LIKE = (date, time, timedelta, Decimal, UUID, Enum, bytes, bytearray)
_PYDANTIC_WRITES = ("pydantic", "pathlib", "ipaddress")
_UNKNOWN: Any = object()


def find(value: Any, again: Any = _UNKNOWN) -> str | None:
    """The first flaw in `value`. With `again`, what reading its JSON gave, a change of type is a flaw too."""
    return _find(value, again, "", ())


def misshapen(value: Any, data: bytes) -> bool:
    """Whether a value, whose JSON is `data`, is too deep or has a stray attribute. Far quicker than `find`."""
    if data.find(b"{", 1) < 0 and data.count(b"[") < MAX_DEPTH:
        return _stray_attribute(value) is not None
    level = [value]
    for _ in range(MAX_DEPTH):
        inner: list[Any] = []
        for each in level:
            if type(each) is list:
                inner += each
            elif type(each) is dict:
                inner += each.values()
            elif _stray_attribute(each):
                return True
            else:
                inner += (_members(each) or {}).values()
        if not (level := [each for each in inner if type(each) not in _PLAIN]):
            return False
    return any(_members(each) is not None for each in level)


def _stray_attribute(value: Any) -> str | None:
    """A misspelt assignment to a dataclass would otherwise vanish without a word."""
    declared = getattr(value, "__dataclass_fields__", None)
    if declared is None or len(getattr(value, "__dict__", declared)) == len(declared):
        return None
    for name in value.__dict__.keys() - declared.keys():
        if not name.startswith("_") and not hasattr(type(value), name):
            return f"{type(value).__name__} has no field {name!r}"
    return None


def _find(value: Any, again: Any, path: str, within: tuple[int, ...]) -> str | None:
    members = _members(value)
    if members is None:
        flaw = _leaf_flaw(value, again)
    elif id(value) in within:
        flaw = "contains itself"
    elif len(within) >= MAX_DEPTH:
        flaw = f"is more than {MAX_DEPTH} levels deep"
    else:
        flaw = _container_flaw(value, again)
    if flaw:
        return f"field {path[:200]!r} {flaw}" if path else f"it {flaw}"
    twins = {} if again is _UNKNOWN or isinstance(value, set | frozenset) else _members(again) or {}
    for name, member in (members or {}).items():
        label = f"{path}[{name}]" if isinstance(name, int) else f"{path}.{name}".lstrip(".")
        if flaw := _find(member, twins.get(name, _UNKNOWN), label, (*within, id(value))):
            return flaw
    return None


def _members(value: Any) -> dict[Any, Any] | None:
    if (declared := getattr(type(value), "__dataclass_fields__", None)) is not None:
        # Most dataclasses hold exactly their fields, and this is on the path of every step.
        if getattr(value, "__dict__", {}).keys() == declared.keys():
            return dict(vars(value))
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple | set | frozenset):
        return dict(enumerate(value))
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.asdict(value)
    return dict(value) if hasattr(type(value), "model_fields") else None


def _container_flaw(value: Any, again: Any) -> str | None:
    if isinstance(value, dict):
        for name in value:
            if isinstance(name, str) and (flaw := text_flaw(name)):
                return f"has a key that {flaw}"
            if isinstance(again, dict) and name not in again:
                if isinstance(name, str):
                    return f"has no field {name!r}"
                return f"has a key of type {type(name).__name__}, which would come back as a string"
        return None
    if type(again) in (dict, list) and not isinstance(value, list | tuple):
        return _changes_type(value, again)
    if again is not _UNKNOWN and not isinstance(value, list | tuple | set | frozenset):
        twins = _members(again) or {}
        read = getattr(again, "model_fields_set", twins)
        for name, member in (_members(value) or {}).items():
            if name not in twins or (name not in read and member != twins[name]):
                return f"would lose {name!r} when it is read back"
    return _stray_attribute(value)


def _leaf_flaw(value: Any, again: Any) -> str | None:
    if isinstance(value, float) and not math.isfinite(value):
        return f"is {'NaN' if math.isnan(value) else 'infinite'}, which JSON cannot hold"
    if isinstance(value, str) and (flaw := text_flaw(value)):
        return flaw
    if again is _UNKNOWN:
        # Pydantic can write more types than these, and has said so if it could not.
        known = isinstance(value, _JSON_LEAVES + _TEXT_LIKE) or type(value).__module__.startswith(_PYDANTIC_WRITES)
        return None if known else f"holds an object of type {type(value).__name__}, which JSON cannot hold"
    if value != again and type(again) in _JSON_LEAVES and type(again) is not type(value):
        return _changes_type(value, again)
    return None


def _changes_type(value: Any, again: Any) -> str:
    return f"holds a value of type {type(value).__name__}, which would come back as {type(again).__name__}"
