"""Rewrites a request's JSON schema into the one that llguidance enforces.

The main change is to close objects. An object that lists its properties, and says nothing of others, gets only those,
so that a model cannot invent keys.

Several schemas may describe one object, through allOf, $ref, or an anyOf beside properties. They are called companions
here. Closing each by itself would forbid the others' properties, so each also admits what its companions list.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

Schema = dict[str, Any]

ROOT_KEYWORDS = ("$schema", "$id", "$defs", "definitions", "x-guidance")
COMBINING_KEYWORDS = ("allOf", "anyOf", "oneOf")
PROPERTY_KEYWORDS = ("properties", "patternProperties")
DEFINITION_KEYWORDS = ("$defs", "definitions")
ELEMENT_KEYWORDS = ("items", "prefixItems", "additionalItems", "additionalProperties")
# A schema with none of these has no effect as a companion.
STRUCTURE_KEYWORDS = {*PROPERTY_KEYWORDS, *ELEMENT_KEYWORDS, "required", "minProperties"}
MAX_STEPS = 500_000  # limits the work, since combinations of subschemas can multiply without end

# llguidance reads a number as a float64, and then turns it into an int64.
EXACT_LIMIT = 2**53  # a float64 holds every integer below this
MAX_INTEGER = 2**63 - 1
MIN_INTEGER = -(2**63) + 1024  # llguidance fails on -2^63, and this is the next float64
MAX_NUMBER = 9 * 10**18  # for a number that need not be whole, llguidance fails near 2^63
MAX_STRING_LENGTH = 2**31 - 1

# The string formats that llguidance lacks, from the grammars in RFC 3986, RFC 6570 and RFC 6901.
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
INTEGER_FORMATS = {"int32": 32, "int64": 64}  # OpenAPI's, with their bits


def for_llguidance(schema: Any) -> Schema:
    if not isinstance(schema, dict):
        raise ValueError("a schema must be a JSON object")
    return SchemaRewriter(schema).rewrite_root()


class Member(NamedTuple):
    """A subschema that applies to the same value as its parent: a branch of a combination, or the target of a $ref."""

    keyword: str
    schema: Any


class Definition(NamedTuple):
    """The target of a $ref, waiting to be rewritten under a new name."""

    name: str
    target: Any
    companions: list[Schema]


class DefinitionKey(NamedTuple):
    """A definition is rewritten once for each set of companions that it is used with."""

    reference: str
    companion_ids: frozenset[int]


class SchemaRewriter:
    def __init__(self, root: Schema) -> None:
        self._root = root
        self._num_steps = 0
        self._definition_names: dict[DefinitionKey, str] = {}
        self._pending: list[Definition] = []

    def rewrite_root(self) -> Schema:
        root = self._rewrite(self._root, [])
        definitions = {}
        while self._pending:
            definition = self._pending.pop()
            target = definition.target
            if target is self._root:  # a second $id would make the references ambiguous
                target = {keyword: value for keyword, value in target.items() if keyword not in ROOT_KEYWORDS}
            definitions[definition.name] = self._rewrite(target, definition.companions)
        if definitions:
            root["$defs"] = _mapping(root, "$defs") | definitions
        return root

    def _rewrite(self, schema: Any, companions: list[Schema]) -> Any:
        """`companions` are the schemas outside this one that may apply to the same value."""
        if isinstance(schema, list):
            return [self._rewrite(element, companions) for element in schema]
        if not isinstance(schema, dict):
            return schema
        members = list(self._members(schema))
        self._count_steps(1 + len(companions))
        all_companions = companions
        if _has_structure(schema):
            all_companions = companions + self._flatten(member.schema for member in members)

        rewritten = schema | self._rewrite_members(schema, members, companions)
        rewritten |= self._rewrite_children(schema, all_companions)
        lists_properties = any(isinstance(schema.get(keyword), dict) for keyword in PROPERTY_KEYWORDS)
        if lists_properties and "additionalProperties" not in schema:
            rewritten |= self._closing_keywords(rewritten, all_companions)
        return _translate_keywords(rewritten)

    def _rewrite_members(self, schema: Schema, members: list[Member], companions: list[Schema]) -> Schema:
        """Returns the schema's $ref and combining keywords, rewritten."""
        outer_companions = [*companions, schema] if _has_structure(schema) else companions
        groups: dict[str, list[Member]] = {}
        for member in members:
            groups.setdefault(member.keyword, []).append(member)

        rewritten: Schema = {}
        for keyword, group in groups.items():
            other_groups = self._flatten(member.schema for member in members if member.keyword != keyword)
            group_companions = outer_companions + other_groups
            if keyword == "$ref":
                rewritten[keyword] = self._define(schema[keyword], group[0].schema, group_companions)
                continue
            rewritten[keyword] = []
            for member in group:
                siblings = []
                # The branches of anyOf and oneOf are alternatives, so they are not companions of each other.
                if keyword == "allOf":
                    siblings = self._flatten(sibling.schema for sibling in group if sibling is not member)
                rewritten[keyword].append(self._rewrite(member.schema, group_companions + siblings))
        return rewritten

    def _rewrite_children(self, schema: Schema, companions: list[Schema]) -> Schema:
        """Returns the schema's properties, definitions and elements, rewritten.

        A child's companions are the children that the parent's companions have in the same place.
        """
        rewritten: Schema = {}
        for keyword in PROPERTY_KEYWORDS + DEFINITION_KEYWORDS:
            for name, child in _mapping(schema, keyword).items():
                counterparts = []
                if keyword in PROPERTY_KEYWORDS:
                    counterparts = [_mapping(companion, keyword).get(name) for companion in companions]
                rewritten.setdefault(keyword, {})[name] = self._rewrite(child, self._flatten(counterparts))
        for keyword in ELEMENT_KEYWORDS:
            if keyword in schema:
                counterparts = [companion.get(keyword) for companion in companions]
                rewritten[keyword] = self._rewrite(schema[keyword], self._flatten(counterparts))
        return rewritten

    def _closing_keywords(self, schema: Schema, companions: list[Schema]) -> Schema:
        """Returns the keywords that forbid unlisted properties, or none if the object needs such properties."""
        if any(companion.get("additionalProperties", False) is not False for companion in companions):
            return {}
        schemas = [schema, *companions]
        names: list[str] = []
        for source in schemas:
            names.extend(_mapping(source, "properties"))
        for source in schemas:
            if isinstance(source.get("required"), list):
                names.extend(source["required"])
        companion_patterns: list[str] = []
        for companion in companions:
            companion_patterns.extend(_mapping(companion, "patternProperties"))
        self._count_steps(len(names) + len(companion_patterns))

        properties = dict(_mapping(schema, "properties"))
        for name in names:
            properties.setdefault(name, True)
        patterns = dict(_mapping(schema, "patternProperties"))
        for pattern in companion_patterns:
            patterns.setdefault(pattern, True)

        closing = {"properties": properties, "additionalProperties": False}
        if patterns:
            return closing | {"patternProperties": patterns}
        if any(source.get("minProperties", 0) > len(properties) for source in schemas):
            return {}
        return closing

    def _define(self, reference: str, target: Any, companions: list[Schema]) -> str:
        """Returns a reference to a copy of the target, which will be rewritten with these companions."""
        key = DefinitionKey(reference, frozenset(map(id, companions)))
        if key not in self._definition_names:
            name = f"rewritten-{len(self._definition_names)}"
            self._definition_names[key] = name
            self._pending.append(Definition(name, target, companions))
        return f"#/$defs/{self._definition_names[key]}"

    def _members(self, schema: Schema) -> Iterator[Member]:
        for keyword, value in schema.items():
            if keyword in COMBINING_KEYWORDS and isinstance(value, list):
                for branch in value:
                    yield Member(keyword, branch)
            elif keyword == "$ref":
                target = self._resolve(value)
                if target is not None:
                    yield Member(keyword, target)

    def _flatten(self, schemas: Iterable[Any]) -> list[Schema]:
        """Returns those that describe an object or an array, among these schemas and their members at any depth."""
        visited: dict[int, Schema] = {}
        queue = list(schemas)
        for schema in queue:
            self._count_steps(1)
            if isinstance(schema, dict) and id(schema) not in visited:
                visited[id(schema)] = schema
                queue.extend(member.schema for member in self._members(schema))
        return [schema for schema in visited.values() if _has_structure(schema)]

    def _resolve(self, reference: Any) -> Any:
        """Follows a JSON pointer into the schema. Other references give None: llguidance resolves or refuses them."""
        start, *steps = unquote(str(reference)).split("/")
        if start != "#":
            return None
        target: Any = self._root
        try:
            for step in steps:
                name = step.replace("~1", "/").replace("~0", "~")
                target = target[int(name)] if isinstance(target, list) else target[name]
        except (LookupError, TypeError, ValueError):
            return None
        return target

    def _count_steps(self, num_steps: int) -> None:
        self._num_steps += num_steps
        if self._num_steps > MAX_STEPS:
            raise ValueError("the schema is too large, or combines too many subschemas")


def _has_structure(schema: Schema) -> bool:
    return not STRUCTURE_KEYWORDS.isdisjoint(schema)


def _mapping(schema: Schema, keyword: str) -> Schema:
    value = schema.get(keyword)
    return value if isinstance(value, dict) else {}


def _translate_keywords(schema: Schema) -> Schema:
    """Replaces the keywords and values that llguidance cannot take. Subschemas are left as they are."""
    schema = dict(schema)
    _check_constants(schema.get("const"))
    _check_constants(schema.get("enum"))
    if bits := INTEGER_FORMATS.get(str(schema.get("format"))):
        bounds = {"type": "integer", "minimum": -(2 ** (bits - 1)), "maximum": 2 ** (bits - 1) - 1}
        if schema.get("type") == "integer":  # a string of that format has no bounds
            schema["allOf"] = [*schema.get("allOf", ()), _translate_keywords(bounds)]
    _fit_bounds(schema)
    if _is_number(schema.get("maxLength")):
        schema["maxLength"] = min(schema["maxLength"], MAX_STRING_LENGTH)
    if str(schema.get("format")) in FORMATS:
        format_schema = FORMATS[schema.pop("format")]
        schema["allOf"] = [*schema.get("allOf", ()), format_schema]
    if schema.pop("nullable", None) is True:  # OpenAPI's keyword
        outer = {keyword: schema.pop(keyword) for keyword in ROOT_KEYWORDS if keyword in schema}
        return outer | {"anyOf": [schema, {"type": "null"}]}
    return schema


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _check_constants(value: Any) -> None:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for element in value:
            _check_constants(element)
    elif type(value) is int and not _is_exact(value):
        raise ValueError(f"{value} in const or enum is too large to be written exactly; make it a string")


def _is_exact(value: int) -> bool:
    """Whether an integer is the same after llguidance has made it a float64 and then an int64."""
    return value == MAX_INTEGER or (abs(value) <= MAX_INTEGER and float(value) == value)


def _fit_bounds(schema: Schema) -> None:
    """Moves each bound that is too large to be exact inwards, so that every answer respects the original bound."""
    types = schema.get("type")
    only_integers = types == "integer" or (isinstance(types, list) and "integer" in types and "number" not in types)
    lowest = MIN_INTEGER if only_integers else -MAX_NUMBER
    highest = MAX_INTEGER if only_integers else MAX_NUMBER

    lower = _pop_large_bound(schema, inclusive="minimum", exclusive="exclusiveMinimum", inwards=1)
    upper = _pop_large_bound(schema, inclusive="maximum", exclusive="exclusiveMaximum", inwards=-1)
    if lower is not None:
        if lower > highest:
            raise ValueError(f"a minimum may be at most {highest}")
        schema["minimum"] = _round_to_float(max(lower, lowest), inwards=1)
    if upper is not None:
        schema["maximum"] = highest if upper >= highest else _round_to_float(upper, inwards=-1)

    # llguidance fails on a large positive minimum with no maximum, and on a large negative maximum with no minimum.
    if lower is not None and lower > 0:
        schema.setdefault("maximum", highest)
    if upper is not None and upper < 0:
        schema.setdefault("minimum", lowest)


def _pop_large_bound(schema: Schema, inclusive: str, exclusive: str, inwards: int) -> int | None:
    """Removes one side's bounds that are too large to be exact. If the tightest was one, returns it, made inclusive.

    `inwards` is the direction in which that side's bound gets tighter: 1 for a minimum, and -1 for a maximum.
    """
    bounds = {}
    for keyword in (inclusive, exclusive):
        if _is_number(schema.get(keyword)):
            bounds[keyword] = int(max(-(2**64), min(schema[keyword], 2**64)))
            # In OpenAPI and in draft 4, the exclusive keyword is a flag on the inclusive one.
            if keyword == exclusive or schema.get(exclusive) is True:
                bounds[keyword] += inwards
    large_keywords = [keyword for keyword, bound in bounds.items() if abs(bound) >= EXACT_LIMIT]
    if not large_keywords:
        return None
    for keyword in large_keywords:
        del schema[keyword]
    if isinstance(schema.get(exclusive), bool):
        del schema[exclusive]
    tightest = max(bounds.values(), key=lambda bound: bound * inwards)
    return tightest if abs(tightest) >= EXACT_LIMIT else None


def _round_to_float(bound: int, inwards: int) -> int:
    """Returns the nearest integer that a float64 holds exactly and that does not loosen the bound."""
    rounded = float(bound)
    if (int(rounded) - bound) * inwards < 0:
        rounded = math.nextafter(rounded, inwards * math.inf)
    return int(rounded)
