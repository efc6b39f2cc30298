"""Which answers a JSON schema lets through, and what becomes of an answer that the parser gives up on."""

import copy
import json

import pytest

from tests.support.jobs import batch_words, outcomes, row
from tests.support.servers import FEW_OPTIONS
from tpu_mm import LLM, SamplingParams, StructuredOutputsParams
from tpu_mm.cli.main import run
from tpu_mm.config.sources import load_config
from tpu_mm.engine.config import EngineConfig
from tpu_mm.engine.grammar_worker import start_matcher
from tpu_mm.engine.grammars import as_bitmask

TOO_COMPLEX = r"(\w{1,100} ?){1000}"  # it starts well, and passes the parser's limits after some tokens
NUMBER = {"type": "integer"}


def having(*names, **more):
    return {"type": "object", "properties": dict.fromkeys(names, NUMBER)} | more


A, B, AB, AC = {"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {"a": 1, "c": 1}
TREE = {"type": "object", "properties": {"a": NUMBER, "next": {"$ref": "#", "nullable": True}}}
# Each has a schema, answers that it lets through, and answers that it does not.
CASES = {
    "listed": (having("a", "b"), [{}, A, AB], [AC]),
    "nested": ({"type": "array", "items": {"properties": {"x": having("a")}}}, [[{"x": A}]], [[{"x": AB}], [A]]),
    "int32": ({"type": "integer", "format": "int32"}, [2**31 - 1, -(2**31)], [2**31]),
    "int64 format": ({"type": "integer", "format": "int64"}, [2**63 - 1], [2**63, -(2**64)]),
    "unlisted": ({"type": "object"}, [AC], []),
    "open": (having("a", additionalProperties=True), [AC], []),
    "typed others": (having("a", additionalProperties=having("b")), [{"c": B}], [{"c": AB}]),
    "patterns": (having("a", patternProperties={"^b": NUMBER}), [AB], [AC]),
    "required but unlisted": (having("a", required=["b"]), [AB], [AB | AC]),
    "more than are listed": (having("a", required=["a"], minProperties=2), [AC], [A]),
    "named as keywords": (having("properties", "nullable"), [{"nullable": 1}], [{"additionalProperties": 1}, None]),
    "constant": ({"const": {"properties": {}, "nullable": True}}, [{"properties": {}, "nullable": True}], [None]),
    "anyOf": ({"anyOf": [having("a"), having("b")]}, [A, B], [AB, AC]),
    "allOf": ({"allOf": [having("a"), having("b", required=["b"])]}, [AB], [A, AB | AC]),
    "allOf, nested": (
        {"allOf": [{"properties": {"x": having("a")}}, {"properties": {"x": having("b")}}]},
        [{"x": AB}],
        [{"x": AC}],
    ),
    "anyOf beside properties": (having("a", anyOf=[having("b"), having("c")]), [AB, AC], [AB | AC, {"d": 1}]),
    "a base, alone and extended": (
        {
            "properties": {"x": {"$ref": "#/$defs/a"}, "y": {"allOf": [{"$ref": "#/$defs/a"}, having("b")]}},
            "$defs": {"a": having("a")},
        },
        [{"x": A, "y": AB}],
        [{"x": AB}, {"y": AC}],
    ),
    "OpenAPI's components": ({"$ref": "#/components/a", "components": {"a": having("a")}}, [A], [AB]),
    "anchor": ({"$ref": "#a", "$defs": {"a": having("a") | {"$anchor": "a"}}}, [A], [AB]),
    "recursive": (TREE | {"$id": "https://example.com/tree"}, [{"next": {"next": None}}], [{"next": AB}, None]),
    "nullable": ({"type": "string", "enum": ["a"], "nullable": True}, ["a", None], ["b"]),
    "nullable root": ({"$ref": "#/$defs/a", "nullable": True, "$defs": {"a": having("a")}}, [A, None], [AB]),
    "not nullable": (NUMBER | {"nullable": False}, [1], [None]),
    "int64": (
        NUMBER | {"minimum": -(2**63), "maximum": 2**63 - 1},
        [0, -9 * 10**18, 2**63 - 1],
        [2**63, -(2**63) - 1],
    ),
    "int64, one side": (NUMBER | {"exclusiveMinimum": -(2**63) - 1}, [-5, 5], [-(2**63) - 1]),
    "large minimum": (NUMBER | {"minimum": 10**18 + 1}, [2 * 10**18], [10**18]),
    "large maximum": (NUMBER | {"maximum": 10**18 - 1}, [10**17], [10**18]),
    "large and exclusive": (NUMBER | {"exclusiveMaximum": 2**60}, [2**59], [2**60]),
    "float64": ({"type": "number", "minimum": -1.797e308, "maximum": 1.797e308}, [-0.5, 10**18], ["a"]),
    "int64 length": ({"type": "string", "maxLength": 2**63 - 1}, ["a"], [1]),
    "uri-reference": (
        {"type": "string", "format": "uri-reference", "maxLength": 20},
        ["https://a.b/c?d#e", "../a%20b", "#top", "//a:80/b", ""],
        ["a b", "%zz", ":a", "a" * 21],
    ),
    "uri-template": ({"type": "string", "format": "uri-template"}, ["/a/{b}{?c,d}"], ["/a/{b"]),
    "json-pointer": ({"type": "string", "format": "json-pointer"}, ["/a~1b/0"], ["a", "/~2"]),
    "relative-json-pointer": ({"type": "string", "format": "relative-json-pointer"}, ["1/a", "0#"], ["/a"]),
}


@pytest.fixture(scope="module")
def engine_config(checkpoint_of):
    return EngineConfig(load_config({"model": checkpoint_of("Llama")}))


def lets_through(engine_config, schema, answer):
    grammars, tokenizer = engine_config.grammars, engine_config.checkpoint.tokenizer
    matcher = start_matcher(grammars.tokenizer, grammars.check(StructuredOutputsParams(json=schema)).params)
    for token in [*tokenizer.encode(json.dumps(answer)), tokenizer.eos_token_id]:
        if not as_bitmask(matcher.compute_bitmask())[token // 32] >> token % 32 & 1:
            return False
        matcher.consume_token(token)
    return True


@pytest.mark.parametrize("name", CASES)
def test_what_a_schema_lets_through(name, engine_config):
    schema, right, wrong = CASES[name]
    before = copy.deepcopy(schema)
    for form in (schema, json.dumps(schema)):
        assert [answer for answer in right + wrong if lets_through(engine_config, form, answer)] == right
    assert schema == before


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"enum": [2**53 + 1]}, "too large to be written exactly"),
        (NUMBER | {"minimum": 2**63}, "a minimum may be at most"),
        ({"allOf": [having(f"p{number}") for number in range(2000)]}, "combines too many subschemas"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ("[]", "must be a JSON object"),
        ({"properties": {"a": {"allOf": 3, "format": "uri-reference"}}}, "cannot be used"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_schema_that_cannot_be_kept_is_refused(schema, message, engine_config):
    with pytest.raises(ValueError, match=message):
        engine_config.grammars.check(StructuredOutputsParams(json=schema))


def test_the_model_invents_no_keys(checkpoint_of, scripted):
    schema = {"type": "object", "properties": {"cat": {"type": "boolean"}}, "required": ["cat"]}
    params = SamplingParams(n=16, max_tokens=40, structured_outputs=StructuredOutputsParams(json=schema))
    answers = LLM(checkpoint_of("Llama"), **FEW_OPTIONS).generate("Hi", params)[0].outputs
    assert {answer.text for answer in answers} == {'{"cat": true}', '{"cat": false}'}


def test_an_answer_that_ends_in_an_error_is_a_failed_row(checkpoint_of, scripted, tmp_path):
    forms = {"broken": TOO_COMPLEX, "whole": "yes"}
    rows = [row(name, prompt="Hi", max_tokens=1500, structured_outputs={"regex": form}) for name, form in forms.items()]
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    run(batch_words(checkpoint_of("Llama"), tmp_path / "in.jsonl", tmp_path / "out.jsonl"))
    found = outcomes((tmp_path / "out.jsonl").read_bytes())
    assert (found["broken"]["code"], found["whole"]) == ("structured_output_failed", "yes")
