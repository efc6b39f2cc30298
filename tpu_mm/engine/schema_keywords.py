"""The keywords of one JSON schema that llguidance lacks or reads inexactly, in terms that it enforces."""

import math
from typing import Any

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
