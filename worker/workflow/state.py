"""Turns typed state into JSON and back, losing nothing on the way."""

import dataclasses
import typing
from functools import cached_property
from typing import Any, Generic, TypeVar

import msgspec

from worker.errors import InvalidInput, InvalidWorkflow
from worker.workflow import flaws, shapes, validation

T = TypeVar("T")

MAX_BYTES = 16 * 1024 * 1024

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder().decode
_top_level = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class Codec(Generic[T]):
    """Reads and writes one type: a dataclass, a Pydantic model, or anything else that msgspec can decode."""

    def __init__(self, kind: Any, what: str) -> None:
        self.kind = kind
        self.what = what
        self._pydantic = shapes.pydantic_adapter(kind)
        self._untyped = kind in (dict, Any)

    @cached_property
    def schema(self) -> dict[str, Any]:
        try:
            schema = shapes.schema_of(self.kind)
        except Exception as error:
            raise InvalidWorkflow(f"the type of {self.what} cannot be stored as JSON: {error}") from error
        if b'"format":"password"' in _encode(schema):
            raise InvalidWorkflow(f"{self.what} has a Secret field, which Pydantic would store as asterisks")
        return schema

    @cached_property
    def _names(self) -> set[str]:
        return set(shapes.fields(self.schema))

    @cached_property
    def _decoder(self) -> "msgspec.json.Decoder[T]":
        return msgspec.json.Decoder(self.kind)

    def load(self, stored: str | bytes) -> T:
        try:
            if self._pydantic:
                return typing.cast(T, self._pydantic.validate_json(stored))
            return self._decoder.decode(stored)
        except (msgspec.DecodeError, ValueError) as error:
            raise InvalidInput(f"{self.what} is invalid: {_reason(error)}") from None

    def dump(self, value: T) -> bytes:
        """The value's JSON, once it is certain that reading it back gives the same value."""
        try:
            data = self._write(value)
        except Exception as error:
            raise self._unstorable(flaws.find(value) or type(error).__name__) from None
        if len(data) > MAX_BYTES:
            raise self._unstorable(_too_large(data))
        try:
            again = self.load(data)
        except (InvalidInput, RecursionError):
            if flaw := flaws.find(value):
                raise self._unstorable(flaw) from None
            raise
        # The walk is slow, so it runs only when one of these cheap signs calls for it.
        if (again != value or b"\\u0000" in data or flaws.misshapen(value, data)) and (
            flaw := flaws.find(value, again)
        ):
            raise self._unstorable(flaw)
        return data

    def accept(self, value: Any) -> tuple[T, bytes]:
        """Check input given as the type itself or as plain JSON values. An unknown field is refused."""
        if self.kind in type(value).__mro__:
            return typing.cast(T, value), self.dump(typing.cast(T, value))
        if not isinstance(value, dict) and dataclasses.is_dataclass(value):
            raise InvalidInput(f"{self.what} must be a {self.kind.__name__}, not a {type(value).__name__}")
        data = to_json(value, self.what)
        problem = validation.problem(self.schema, _decode(data))
        if problem and problem.startswith("unknown field"):
            raise InvalidInput(f"{self.what} is invalid: {problem}")
        typed = self.load(data)
        return typed, self.dump(typed)

    def has_unknown_fields(self, stored: str, value: T) -> bool:
        """Whether the stored JSON holds fields that `value`, just read from it, has no place for."""
        if self._untyped:
            return False
        if stored.find("{", 1) < 0 and _top_level(stored).keys() <= self._names:
            return False
        raw, known = _decode(stored), _decode(self._write(value))
        return bool(raw != known and _carry_over(raw, known, known) != known)

    def keep_unknown_fields(self, stored: str, written: bytes) -> bytes:
        """Put back what newer code stored and this code cannot see."""
        known = _decode(self._write(self.load(stored)))
        new = _decode(written)
        merged, meant = _carry_over(_decode(stored), known, new), self._write(self.load(written))

        def harmless(name: str) -> bool:  # An alias of a known field would win over the step's own value.
            return name in new or self._write(self.load(_encode(new | {name: merged[name]}))) == meant

        return _encode({name: value for name, value in merged.items() if harmless(name)})

    def pin_defaults(self, stored: str) -> bytes | None:
        """The state written out, if it leaves a field to a default that is new on each load, such as a UUID.

        A once step and its reconciler must see the same value.
        """
        if self._write(value := self.load(stored)) == self._write(self.load(stored)):
            return None
        pinned = self.keep_unknown_fields(stored, self.dump(value))
        if self._write(self.load(pinned)) != self._write(self.load(pinned)):
            raise InvalidInput(f"{self.what} is different each time it is loaded, so a once step cannot rely on it")
        return pinned

    def _write(self, value: Any) -> bytes:
        if self._pydantic:
            return bytes(self._pydantic.dump_json(value, by_alias=True, round_trip=True, warnings=False))
        return _encode(value)

    def _unstorable(self, why: str) -> InvalidInput:
        return InvalidInput(f"{self.what} cannot be stored: {why}")


def to_json(value: Any, what: str) -> bytes:
    """JSON for a value whose reader is not at hand. Dates and the like become text, as that reader expects."""
    if flaw := flaws.find(value):
        raise InvalidInput(f"{what} cannot be stored: {flaw}")
    try:
        data = msgspec.json.encode(value, enc_hook=_plain_model)
    except (TypeError, ValueError, AttributeError) as error:
        raise InvalidInput(f"{what} cannot be stored: {error}") from None
    if len(data) > MAX_BYTES:
        raise InvalidInput(f"{what} cannot be stored: {_too_large(data)}")
    return data


def _plain_model(model: Any) -> Any:
    return model.model_dump(mode="json", by_alias=True, round_trip=True)


def _too_large(data: bytes) -> str:
    fields = _top_level(data) if data.startswith(b"{") else {}
    largest = f", most in field {max(fields, key=lambda name: len(fields[name]))[:200]!r}" if fields else ""
    return f"it takes {len(data):,} bytes of JSON{largest}, and the limit is 16 MiB"


def _reason(error: Exception) -> str:
    """Pydantic's own message quotes the input, which may be patient data."""
    if not hasattr(error, "errors"):
        return str(error)
    found = error.errors(include_input=False)
    return "; ".join(f"field {'.'.join(map(str, each['loc']))!r}: {each['msg']}" for each in found[:5])


def _carry_over(stored: Any, known: Any, new: Any) -> Any:
    """`new`, plus the fields that `stored` has and `known` lacks."""
    if isinstance(stored, dict) and isinstance(known, dict) and isinstance(new, dict):
        unknown = {name: value for name, value in stored.items() if name not in known}
        return unknown | {name: _carry_over(stored.get(name), known.get(name), new[name]) for name in new}
    if isinstance(stored, list) and isinstance(known, list) and isinstance(new, list) and len(stored) == len(known):
        # An item that the step left alone is recognised wherever it moved; a changed one, by its place.
        places: dict[bytes, list[int]] = {}
        for place, item in enumerate(known):
            places.setdefault(_encode(item), []).append(place)
        sources = [same.pop(0) if (same := places.get(_encode(item))) else None for item in new]
        unclaimed = {place for left in places.values() for place in left}
        sources = [n if source is None and n in unclaimed else source for n, source in enumerate(sources)]
        return [
            item if source is None else _carry_over(stored[source], known[source], item)
            for source, item in zip(sources, new, strict=True)
        ]
    return new
