"""Rewrites a request's JSON schema into the one that llguidance enforces.

An object that lists its properties and says nothing of others gets only those. Several schemas may describe one object,
by allOf, $ref or an anyOf beside properties. Each of them then admits what its companions list too.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]

# llguidance reads a number as a float64, and then turns it into an int64.
EXACT = 2**53
HIGHEST = 2**63 - 1
LOWEST = -(2**63) + 1024  # the next float64 above -2^63, which it fails on
WIDEST_FRACTION = 9 * 10**18  # it fails near 2^63 on a number that need not be whole
LONGEST_STRING = 2**31 - 1

# From the grammars in RFC 3986, RFC 6570 and RFC 6901.
_ESCAPE = "%[0-9A-Fa-f]{2}"
_PLAIN = "-A-Za-z0-9._~!$&'()*+,;="
_PATH = f"(/([{_PLAIN}:@]|{_ESCAPE})*)*"
_AUTHORITY = f"(([{_PLAIN}:]|{_ESCAPE})*@)?([{_PLAIN}]|{_ESCAPE})*(:[0-9]*)?"
_QUERY = f"([{_PLAIN}:@/?]|{_ESCAPE})*"
_LOCAL_PATH = f"/(([{_PLAIN}:@]|{_ESCAPE})+{_PATH})?|([{_PLAIN}@]|{_ESCAPE})+{_PATH}"
_RELATIVE = rf"(//{_AUTHORITY}{_PATH}|{_LOCAL_PATH})?(\?{_QUERY})?(#{_QUERY})?"
_VARIABLE = r"[A-Za-z0-9_]+(\.[A-Za-z0-9_]+)*(:[1-9][0-9]{0,3}|\*)?"
_TEMPLATE = rf"([-A-Za-z0-9._~!$&()*+,;=:@/?#\[\]]|{_ESCAPE}|\{{[+#./;?&]?{_VARIABLE}(,{_VARIABLE})*\}})*"
_POINTER = "(/([^/~]|~[01])*)*"
FORMATS: dict[str, Schema] = {
    "uri-reference": {"anyOf": [{"format": "uri"}, {"pattern": f"^{_RELATIVE}$"}]},
    "uri-template": {"pattern": f"^{_TEMPLATE}$"},
    "json-pointer": {"pattern": f"^{_POINTER}$"},
    "relative-json-pointer": {"pattern": f"^(0|[1-9][0-9]*)(#|{_POINTER})$"},
}
ROOT_KEYWORDS = ("$schema", "$id", "$defs", "definitions", "x-guidance")


def translated(schema: Schema) -> Schema:
    """Its subschemas are left as they are."""
    schema = dict(schema)
    _check_constants([schema.get("const"), schema.get("enum")])
    _fit_bounds(schema)
    if _is_number(schema.get("maxLength")):
        schema["maxLength"] = min(schema["maxLength"], LONGEST_STRING)
    if str(schema.get("format")) in FORMATS:
        schema["allOf"] = [*schema.get("allOf", ()), FORMATS[schema.pop("format")]]
    if schema.pop("nullable", None) is True:  # OpenAPI's
        outer = {keyword: schema.pop(keyword) for keyword in ROOT_KEYWORDS if keyword in schema}
        return outer | {"anyOf": [schema, {"type": "null"}]}
    return schema


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _check_constants(value: Any) -> None:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            _check_constants(each)
    elif type(value) is int and value != HIGHEST and (abs(value) > HIGHEST or float(value) != value):
        raise ValueError(f"{value} in const or enum is too large to be written exactly; make it a string")


def _fit_bounds(schema: Schema) -> None:
    """Move each bound that is too large to be exact inwards, so that every answer keeps the bound as it was given."""
    types = schema.get("type")
    whole = types == "integer" or (isinstance(types, list) and "integer" in types and "number" not in types)
    lowest, highest = (LOWEST, HIGHEST) if whole else (-WIDEST_FRACTION, WIDEST_FRACTION)
    lower = _take_large_bound(schema, "minimum", "exclusiveMinimum", inwards=1)
    upper = _take_large_bound(schema, "maximum", "exclusiveMaximum", inwards=-1)
    if lower is not None:
        if lower > highest:
            raise ValueError(f"a minimum may be at most {highest}")
        schema["minimum"] = _nearest_float(max(lower, lowest), inwards=1)
    if upper is not None:
        schema["maximum"] = highest if upper >= highest else _nearest_float(upper, inwards=-1)
    # It fails on a large bound that has no other beyond it.
    if lower is not None and lower > 0:
        schema.setdefault("maximum", highest)
    if upper is not None and upper < 0:
        schema.setdefault("minimum", lowest)


def _take_large_bound(schema: Schema, inclusive: str, exclusive: str, inwards: int) -> int | None:
    """The tighter of one side's bounds, as an inclusive one, if it is large. Large bounds leave the schema."""
    bounds = {}
    for keyword in (inclusive, exclusive):
        if _is_number(schema.get(keyword)):
            is_open = keyword == exclusive or schema.get(exclusive) is True  # a flag, in OpenAPI and in draft 4
            value = max(-(2**64), min(schema[keyword], 2**64))
            bounds[keyword] = int(value) + inwards * is_open
    large = [keyword for keyword, bound in bounds.items() if abs(bound) >= EXACT]
    if not large:
        return None
    for keyword in large:
        del schema[keyword]
    if isinstance(schema.get(exclusive), bool):
        del schema[exclusive]
    tightest = max(bounds.values(), key=lambda bound: bound * inwards)
    return tightest if abs(tightest) >= EXACT else None


def _nearest_float(bound: int, inwards: int) -> int:
    rounded = float(bound)
    if (int(rounded) - bound) * inwards < 0:
        rounded = math.nextafter(rounded, inwards * math.inf)
    return int(rounded)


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
