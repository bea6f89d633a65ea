"""The JSON Schema that workers publish for a type, and what it says of each field."""

import sys
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, get_args

import msgspec

Schema = dict[str, Any]

_TYPES: dict[type, str] = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    Decimal: "number",
    str: "string",
    list: "array",
    tuple: "array",
    dict: "object",
}


@dataclass(frozen=True)
class Field:
    """One top-level field of a state or a payload."""

    name: str
    type: str  # string, integer, number, boolean, array, object or any
    format: str | None  # date, date-time, time, uuid, decimal...; a decimal's type is string
    required: bool
    nullable: bool
    default: Any  # None when the schema gives none
    choices: tuple[Any, ...] | None  # without null
    schema: Schema  # complete with its $defs, so it can be validated against or passed to fields()


def pydantic_adapter(annotation: Any) -> Any:
    """For a Pydantic model or dataclass, also inside a list or a union: msgspec would skip its validators."""

    def uses_pydantic(kind: Any) -> bool:
        return hasattr(kind, "__pydantic_validator__") or any(map(uses_pydantic, get_args(kind)))

    return sys.modules["pydantic"].TypeAdapter(annotation) if uses_pydantic(annotation) else None


def schema_of(annotation: Any) -> Schema:
    """The schema to publish for a type. Unlike msgspec's own, it tells a datetime or a time from other text."""
    if adapter := pydantic_adapter(annotation):
        return dict(adapter.json_schema())
    schema = msgspec.json.schema(annotation)
    _mark_times(msgspec.inspect.type_info(annotation), schema, schema, set())
    return schema


def fields(schema: Schema) -> dict[str, Field]:
    """The top-level fields in the schema's order, which JSONB does not keep. A `dict` state has none."""
    top = resolve(schema, schema)
    shared = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    found = {}
    for name, declared in top.get("properties", {}).items():
        own = resolve(declared, schema)
        branches = branches_of(own, schema)
        solid = [branch for branch in branches if types_of(branch) != ["null"]]
        kind, form = _kind(solid)
        listed = [some for some in map(choices_of, solid) if some]
        choices = tuple(c for some in listed for c in some if c is not None) if len(listed) == len(solid) else ()
        required, nullable = name in top.get("required", ()), any(map(_takes_null, branches))
        found[name] = Field(name, kind, form, required, nullable, own.get("default"), choices or None, own | shared)
    return found


def _mark_times(info: Any, node: Any, root: Schema, seen: set[type]) -> None:
    kinds = msgspec.inspect
    if "$ref" in node:
        node = root["$defs"][node["$ref"].rpartition("/")[2]]
    if isinstance(info, kinds.Metadata):
        _mark_times(info.type, node, root, seen)
    elif isinstance(info, kinds.DateTimeType | kinds.TimeType) and node.get("type") == "string" and info.tz is None:
        node.setdefault("format", "time" if isinstance(info, kinds.TimeType) else "date-time")
    elif isinstance(info, kinds.UnionType):
        # msgspec allows a union one member of each JSON type, so a member can mark only its own branch.
        for member in info.types:
            for branch in node.get("anyOf", ()):
                _mark_times(member, branch, root, seen)
    elif isinstance(info, kinds.CollectionType) and node.get("items"):
        _mark_times(info.item_type, node["items"], root, seen)
    elif hasattr(info, "fields") and "properties" in node and info.cls not in seen:
        seen.add(info.cls)
        for field in info.fields:
            _mark_times(field.type, node["properties"].get(field.encode_name, {}), root, seen)


def resolve(node: Any, root: Schema) -> Schema:
    if not isinstance(node, dict):
        return {}
    if "$ref" in node:
        target = root.get("$defs", {}).get(node["$ref"].rpartition("/")[2])
        return resolve(target, root) | {key: value for key, value in node.items() if key != "$ref"}
    return node


def branches_of(node: Any, root: Schema) -> list[Schema]:
    node = resolve(node, root)
    options = node.get("anyOf") or node.get("oneOf")
    return [branch for option in options for branch in branches_of(option, root)] if options else [node]


def choices_of(node: Schema) -> list[Any]:
    return [node["const"]] if "const" in node else list(node.get("enum", ()))


def type_of(value: Any) -> str:
    return _TYPES.get(type(value)) or type(value).__name__


def types_of(node: Schema) -> list[str]:
    declared = node.get("type") or sorted({type_of(choice) for choice in choices_of(node)})
    return [declared] if isinstance(declared, str) else list(declared)


def _takes_null(node: Schema) -> bool:
    if choices := choices_of(node):
        return None in choices
    return "null" in (types_of(node) or ["null"])


def _kind(branches: list[Schema]) -> tuple[str, str | None]:
    kinds = [kind for branch in branches for kind in types_of(branch) or ["any"] if kind != "null"]
    formats = {branch.get("format") for branch in branches}
    if kinds == ["number", "string"] and formats <= {None, "decimal"} and not any(map(choices_of, branches)):
        return "string", "decimal"  # All that Pydantic says of a Decimal.
    if len(set(kinds)) == 1:
        return kinds[0], formats.pop() if len(formats) == 1 else None
    return "number" if set(kinds) == {"integer", "number"} else "any", None
