"""A request's JSON schema -> the one that llguidance enforces.

An object that lists its properties and says nothing of others gets only those. Several schemas may describe one object,
by allOf, $ref or an anyOf beside properties. Each of them then admits what its companions list too.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from tpu_mm.engine.schema_keywords import ROOT_KEYWORDS, Schema, translated

COMBINATIONS = ("allOf", "anyOf", "oneOf")
LISTINGS = ("properties", "patternProperties")
DEFINITIONS = ("$defs", "definitions")
ELEMENTS = ("items", "prefixItems", "additionalItems", "additionalProperties")
STRUCTURE = {*LISTINGS, *ELEMENTS, "required", "minProperties"}  # what a companion can matter by
MOST_STEPS = 500_000  # combinations can multiply without end


class Member(NamedTuple):
    """A schema that applies to the same value as the one that holds it."""

    keyword: str
    schema: Any


def for_llguidance(schema: Any) -> Schema:
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return Rewriter(schema).whole()


class Rewriter:
    def __init__(self, root: Schema) -> None:
        self._root, self._steps = root, 0
        # A definition is rewritten once for each set of companions that it is used with.
        self._names: dict[tuple[str, frozenset[int]], str] = {}
        self._due: list[tuple[str, Any, list[Schema]]] = []

    def whole(self) -> Schema:
        root, definitions = self._rewrite(self._root, []), {}
        while self._due:
            name, target, companions = self._due.pop()
            if target is self._root:  # a second $id would make the references ambiguous
                target = {keyword: value for keyword, value in target.items() if keyword not in ROOT_KEYWORDS}
            definitions[name] = self._rewrite(target, companions)
        return root | {"$defs": _mapping(root, "$defs") | definitions} if definitions else root

    def _rewrite(self, schema: Any, companions: list[Schema]) -> Any:
        """`companions` are the other schemas that may apply to the same value."""
        if isinstance(schema, list):
            return [self._rewrite(each, companions) for each in schema]
        if not isinstance(schema, dict):
            return schema
        members = list(self._members(schema))
        self._spend(1 + len(companions))
        everyone = companions
        if STRUCTURE & schema.keys():
            everyone = companions + self._flatten(member.schema for member in members)
        result = schema | self._rewrite_members(schema, members, companions) | self._rewrite_children(schema, everyone)
        if "additionalProperties" not in schema and any(isinstance(schema.get(each), dict) for each in LISTINGS):
            result |= self._closing(result, everyone)
        return translated(result)

    def _rewrite_members(self, schema: Schema, members: list[Member], companions: list[Schema]) -> Schema:
        shared = [*companions, schema] if STRUCTURE & schema.keys() else companions
        groups = {member.keyword: list[Member]() for member in members}
        for member in members:
            groups[member.keyword].append(member)
        rewritten: Schema = {}
        for keyword, group in groups.items():
            beside = shared + self._flatten(member.schema for member in members if member.keyword != keyword)
            if keyword == "$ref":
                rewritten[keyword] = self._define(schema[keyword], group[0].schema, beside)
                continue
            rewritten[keyword] = []
            for member in group:
                # The branches of anyOf and oneOf are alternatives, and so no companions of each other.
                siblings = [each.schema for each in group if each is not member] if keyword == "allOf" else []
                rewritten[keyword].append(self._rewrite(member.schema, beside + self._flatten(siblings)))
        return rewritten

    def _rewrite_children(self, schema: Schema, everyone: list[Schema]) -> Schema:
        """The schemas of the values inside this one, and its definitions."""
        rewritten: Schema = {}
        for keyword in (*LISTINGS, *DEFINITIONS):
            for name, child in _mapping(schema, keyword).items():
                namesakes = [_mapping(each, keyword).get(name) for each in everyone if keyword in LISTINGS]
                rewritten.setdefault(keyword, {})[name] = self._rewrite(child, self._flatten(namesakes))
        for keyword in ELEMENTS:
            if keyword in schema:
                namesakes = [each.get(keyword) for each in everyone]
                rewritten[keyword] = self._rewrite(schema[keyword], self._flatten(namesakes))
        return rewritten

    def _closing(self, schema: Schema, companions: list[Schema]) -> Schema:
        """The keywords that shut out unlisted properties. There are none if a companion asks for such."""
        if any(each.get("additionalProperties", False) is not False for each in companions):
            return {}
        properties, patterns = dict(_mapping(schema, "properties")), dict(_mapping(schema, "patternProperties"))
        everyone = [schema, *companions]
        listed = [name for each in everyone for name in _mapping(each, "properties")]
        required = [name for each in everyone if isinstance(each.get("required"), list) for name in each["required"]]
        matched = [pattern for each in companions for pattern in _mapping(each, "patternProperties")]
        self._spend(len(listed) + len(required) + len(matched))
        for name in listed + required:
            properties.setdefault(name, True)
        for pattern in matched:
            patterns.setdefault(pattern, True)
        if not patterns and any(each.get("minProperties", 0) > len(properties) for each in everyone):
            return {}
        closing = {"properties": properties, "additionalProperties": False}
        return closing | {"patternProperties": patterns} if patterns else closing

    def _define(self, reference: str, target: Any, companions: list[Schema]) -> str:
        """A reference to the target as it is rewritten beside these companions."""
        key = reference, frozenset(map(id, companions))
        if key not in self._names:
            self._names[key] = f"rewritten-{len(self._names)}"
            self._due.append((self._names[key], target, companions))
        return f"#/$defs/{self._names[key]}"

    def _members(self, schema: Schema) -> Iterator[Member]:
        for keyword, value in schema.items():
            if keyword in COMBINATIONS and isinstance(value, list):
                yield from (Member(keyword, each) for each in value)
            elif keyword == "$ref" and (target := self._resolve(value)) is not None:
                yield Member(keyword, target)

    def _flatten(self, schemas: Iterable[Any]) -> list[Schema]:
        """These, their members and theirs, as far as they describe an object or an array."""
        found: dict[int, Schema] = {}
        queue = list(schemas)
        for schema in queue:
            self._spend(1)
            if isinstance(schema, dict) and id(schema) not in found:
                found[id(schema)] = schema
                queue.extend(member.schema for member in self._members(schema))
        return [schema for schema in found.values() if STRUCTURE & schema.keys()]

    def _resolve(self, reference: Any) -> Any:
        """None unless it is a JSON pointer into the schema. llguidance resolves or refuses the others."""
        start, *steps = unquote(str(reference)).split("/")
        target: Any = self._root
        try:
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
        except (LookupError, TypeError, ValueError):
            return None
        return target if start == "#" else None

    def _spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MOST_STEPS:
            raise ValueError("the schema is too large, or combines too many subschemas")


def _mapping(schema: Schema, keyword: str) -> Schema:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}
