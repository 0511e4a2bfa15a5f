"""Structured output from the real model, over gRPC."""

import json
import re

import grpc
import jsonschema
import pytest

from harness.protos import pb
from harness.server import ids, request

STRING = {"type": "string"}
INTEGER = {"type": "integer"}
BOOLEAN = {"type": "boolean"}


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": list(properties),
        "additionalProperties": False,
    }


def formatted(name):
    return {"type": "string", "format": name}


PERSON = record(name=STRING, age=INTEGER)
POINT = {"$ref": "#/$defs/point"}
SCHEMAS = {
    "a person": PERSON,
    "a sentiment": {"enum": ["positive", "negative", "neutral"]},
    "a yes or no": BOOLEAN,
    "a year": {"type": "integer", "minimum": 1900, "maximum": 2030},
    "a probability": record(p={"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
    "a price in cents": record(cents={"type": "integer", "multipleOf": 5, "minimum": 0}),
    "three colours": {"type": "array", "items": STRING, "minItems": 3, "maxItems": 3},
    "a title": record(title={"type": "string", "minLength": 3, "maxLength": 20}),
    "a product code": record(code={"type": "string", "pattern": r"^[A-Z]{3}-\d{4}$"}),
    "a meeting": record(day=formatted("date"), host=formatted("email")),
    "a server": record(address=formatted("ipv4"), up=BOOLEAN),
    "a city and its country": record(city=STRING, country=record(code={"maxLength": 2})),
    "a pair": {"type": "array", "prefixItems": [STRING, INTEGER], "minItems": 2, "items": False},
    "a nickname": record(nickname={"type": ["string", "null"]}, version={"const": 2}),
    "some settings": {"type": "object", "properties": {"dark": BOOLEAN, "size": INTEGER}},
    "fruit counts": {"type": "object", "additionalProperties": INTEGER, "maxProperties": 2},
    "a line": {**record(start=POINT, end=POINT), "$defs": {"point": record(x=INTEGER)}},
    "a linked list": record(value=INTEGER, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]}),
    "a shape": {
        "oneOf": [
            record(kind={"const": "circle"}, radius={"type": "number"}),
            record(kind={"const": "square"}, side=INTEGER),
        ]
    },
    "a user": {
        "allOf": [
            {"type": "object", "properties": {"id": INTEGER}, "required": ["id"]},
            {"properties": {"role": {"enum": ["admin", "guest"]}}, "required": ["role"]},
        ]
    },
}


def ask(subject, constraint, seed, sampling=None, **fields):
    # The empty system message replaces the template's long one.
    chat = [("system", ""), ("user", f"Give {subject}, as short JSON.")]
    sampling = {"seed": seed, **(sampling or {"temperature": 0.8})}
    return request(chat, 64, constraint=constraint, sampling=sampling, **fields)


def as_schema(schema):
    return {"json_schema": json.dumps(schema)}


def finished(response):
    return response.finish_reason == pb.FINISH_REASON_STOP


def validate(response, schema):
    draft = jsonschema.Draft202012Validator
    draft(schema, format_checker=draft.FORMAT_CHECKER).validate(json.loads(response.text))


def test_most_generations_finish_and_all_of_those_validate(server):
    cases = [(subject, seed) for seed in range(10) for subject in SCHEMAS]
    assert len(cases) == 200
    responses = server.generate_all(
        [ask(subject, as_schema(SCHEMAS[subject]), seed) for subject, seed in cases]
    )
    unfinished = []
    for (subject, _), response in zip(cases, responses, strict=True):
        if finished(response):
            validate(response, SCHEMAS[subject])
        else:
            unfinished.append(subject)
    print(f"{200 - len(unfinished)} of 200 finished; unfinished: {unfinished}")
    assert len(unfinished) <= 20


@pytest.mark.parametrize(
    ("constraint", "expected"),
    [
        ({"regex": r"\(\d{3}\) \d{3}-\d{4}"}, r"\(\d{3}\) \d{3}-\d{4}"),
        ({"regex": "[한글🙂]{3}"}, "[한글🙂]{3}"),
        ({"grammar": 'root ::= n (" + " n){1,2} "."\nn ::= [1-9]'}, r"[1-9]( \+ [1-9]){1,2}\."),
    ],
)
def test_regex_and_ebnf(server, constraint, expected):
    for response in server.generate_all([ask("anything", constraint, seed) for seed in range(4)]):
        assert finished(response)
        assert re.fullmatch(expected, response.text)


def test_mirostat_inside_a_grammar(server):
    schema = record(name={"type": "string", "maxLength": 12}, admin=BOOLEAN)

    def run(tau):
        sampling = {"mirostat": {"tau": tau}}
        return server.generate_all(
            [ask("a user", as_schema(schema), seed, sampling) for seed in range(4)]
        )

    calm, wild = run(1), run(12)
    for response in calm + wild:
        assert finished(response)
        validate(response, schema)
    assert [r.text for r in calm] != [r.text for r in wild]


@pytest.mark.parametrize("sampling", [{"temperature": 0.8}, {"mirostat": {"tau": 4}}])
def test_resume_tokens_restore_the_grammar(server, sampling):
    schema = record(story={"type": "string", "minLength": 15, "maxLength": 20}, true=BOOLEAN)
    message = ("a story", as_schema(schema), 1, sampling)
    whole = server.generate(ask(*message))
    assert finished(whole)
    cuts = range(1, len(whole.tokens), 2)
    rests = server.generate_all([ask(*message, resume_tokens=ids(whole)[:cut]) for cut in cuts])
    for cut, rest in zip(cuts, rests, strict=True):
        assert ids(rest) == ids(whole)[cut:]
        assert finished(rest)


def test_resume_tokens_outside_the_grammar_are_refused(server):
    message = ask("a person", as_schema(PERSON), 0, resume_tokens=server.tokenize("Hello"))
    code, details = server.refusal(message)
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert "resume_tokens" in details


@pytest.mark.parametrize(
    ("constraint", "name"),
    [
        (as_schema(record(a={"not": 1})), "not must be a schema (at #/properties/a)"),
        (as_schema({"$ref": "other.json"}), "none is fetched"),
        (as_schema(False), "false"),
        (as_schema({"enum": []}), "enum"),
        (as_schema({"type": "integer", "minimum": 2, "maximum": 1}), "minimum"),
        (as_schema({"type": "array", "minItems": 2, "maxItems": 1}), "minItems"),
        ({"json_schema": "{"}, "JSON"),
        ({"regex": "a(?=b)"}, "lookahead"),
        ({"grammar": "root ::= missing"}, "missing"),
    ],
)
def test_refusals_name_the_field_and_the_cause(server, constraint, name):
    code, details = server.refusal(ask("anything", constraint, 0))
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert f"{next(iter(constraint))}: " in details
    assert name in details
