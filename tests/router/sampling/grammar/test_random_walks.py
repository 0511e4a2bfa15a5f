"""Random tokens under a constraint, judged by Python's jsonschema and re.

A model keeps to likely text. Random tokens reach the corners: escapes, broken UTF-8, range edges.
"""

import datetime
import enum
import json
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest


class Colour(enum.StrEnum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    lives: int = 1


class Owner(pydantic.BaseModel):
    """Most of what pydantic emits."""

    id: uuid.UUID
    name: str = pydantic.Field(pattern=r"^[A-Z][a-z]+$", max_length=6, examples=["Ada"])
    site: pydantic.HttpUrl | None = None
    born: datetime.date
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    colour: Colour = pydantic.Field(description="A $ref with a sibling.")
    scores: dict[Colour, pydantic.PositiveFloat]
    place: tuple[float, bool]
    friend: "Owner | None" = None


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


NULL = {"type": "null"}
FORMATS = "date time date-time duration email hostname ipv4 ipv6 uuid uri".split()  # noqa: SIM905
SCHEMAS = [
    Owner.model_json_schema(),
    True,
    {"type": "object"},
    {"type": ["string", "null"], "minLength": 2, "maxLength": 5},
    {"minLength": 3},
    # XGrammar gives these strings one rule for the repeat that they begin with.
    record(
        a={"pattern": "^[ab]{1,2}c$"},
        b={"pattern": "^[ab]{1,2}c{61}d*$", "maxLength": 70},
        c={"pattern": "^[ab]{1,2}c{61}d*$", "maxLength": 64},
    ),
    {"items": {"pattern": "^a{60}b|^[a-c]{62,}$", "maxLength": 64}, "minItems": 1},
    {"items": {"minLength": 1, "maxLength": 1}, "minItems": 2},
    {"propertyNames": {"maxLength": 2}, "additionalProperties": {"minLength": 3, "maxLength": 4}},
    {"anyOf": [record(a={"maxLength": 2}, b={"const": 1}), record(a={"maxLength": 4}, c=True)]},
    {"type": "string", "pattern": r'^[^a]\W\S\D.["\\\n]é$'},
    {"type": "string", "pattern": r"^ab|c$", "maxLength": 4},
    {"type": "string", "pattern": r"^\d{2}-[a-c]+$", "minLength": 5, "maxLength": 6},
    {"type": "string", "pattern": r"\S", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": r'"é\d', "maxLength": 64},
    {"type": "string", "pattern": r"^.{1,70}$"},
    {"type": "string", "format": "email", "maxLength": 9},
    {"type": "integer", "multipleOf": 7},
    {"type": "integer", "multipleOf": 3, "exclusiveMinimum": 0},
    {"type": "number", "multipleOf": 5, "minimum": -12, "maximum": 11},
    {"type": "string", "enum": ['a"\n', "é", 3, "long"], "maxLength": 3},
    {"const": {"title": [1.5, None]}},
    {"prefixItems": [{"type": "null"}, {"enum": [1, 2]}], "items": {"const": 3}, "maxItems": 4},
    {"type": "array", "prefixItems": [{"type": "boolean"}], "minItems": 3},
    {"properties": {"a": {"const": 1}, "b": False, "c": {"const": 2}}, "minProperties": 1},
    {"required": ["x"], "additionalProperties": {"type": "boolean"}},
    {"patternProperties": {"^[ab]{2}$": {"type": "null"}}, "additionalProperties": False},
    {"additionalProperties": {"type": "boolean"}, "minProperties": 1, "maxProperties": 2},
    record(a=record(title={"type": "null"}), b=record(title={"type": "boolean"})),
    {"allOf": [record(a={"type": "number", "minimum": 2}), record(a={"type": "integer"})]},
    {
        "properties": {"a": {"type": "null"}, "b": {"type": "null"}},
        "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
    },
    {"oneOf": [{"type": "integer"}, {"enum": [1.5, "a"]}, {"type": "array"}]},
    {"type": "object", "properties": {"next": {"$ref": "#", "type": "object"}}},
    {"multipleOf": 0.25},
    {"multipleOf": 0.5, "exclusiveMinimum": -2.5, "maximum": 7.25},
    {"multipleOf": 1.5, "minimum": -4, "exclusiveMaximum": 6},
    {"type": "integer", "multipleOf": 2.5, "minimum": -99, "maximum": 99},
    {"enum": ["a", "ab", "b", 1], "pattern": "^a", "not": {"const": "a"}},
    {"not": {"type": ["string", "number", "array"]}},
    {"properties": dict.fromkeys("abcd", NULL), "minProperties": 2, "maxProperties": 3},
    {"properties": dict.fromkeys("abc", NULL), "required": ["c"], "maxProperties": 2},
    {"properties": dict.fromkeys("ab", NULL), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {"properties": dict.fromkeys("ab", NULL), "required": ["a"], "dependentRequired": {"a": ["b"]}},
    {"properties": {"a1": {}}, "patternProperties": {r"^a\d$": NULL, "^b$": {"const": 1}}},
    {"properties": {"a": NULL, "b": {"minimum": 1, "maximum": 0}, "c": {"not": {}}}},
    {"allOf": [{"properties": {"a": {}}, "additionalProperties": NULL}, record(a=NULL, b={})]},
    {"allOf": [{"prefixItems": [{}], "items": NULL}, {"prefixItems": [NULL, {}], "minItems": 3}]},
    {"allOf": [{"anyOf": [NULL, {"const": 1}]}, {"anyOf": [{"const": 1}, {"const": 2}]}]},
    *({"type": "string", "format": name} for name in FORMATS),
]
REGEXES = [
    r"(?:ab|c|)+?x{2,}y{,2}",
    r"^[\^\]\-a-c]\d\s\w$|^é+$",
    r"\D\S\W[^\d\s][^\W]..",
    r"(?P<name>\x41\u00e9a){2}{x}\.",
]


@pytest.fixture(scope="module")
def driver(ask_driver):
    def run(**constraint):
        (answer,) = ask_driver([constraint])
        assert "error" not in answer
        return answer

    return run


@pytest.fixture(scope="module")
def walk(driver):
    """Gives the texts that finished under a constraint."""

    def run(**constraint):
        answer = driver(**constraint)
        assert len(answer["texts"]) >= 20
        return answer["texts"]

    return run


def check(walk, schema):
    draft = jsonschema.Draft202012Validator
    validator = draft(schema, format_checker=draft.FORMAT_CHECKER)
    for text in walk(json_schema=schema):
        validator.validate(json.loads(text))


@pytest.mark.parametrize("schema", SCHEMAS)
def test_what_finishes_validates(walk, schema):
    check(walk, schema)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("time", datetime.time),
        ("date-time", datetime.datetime),
        ("uri", pydantic.AnyUrl),
    ],
)
def test_formats_that_jsonschema_checks_only_with_extras(walk, name, kind):
    adapter = pydantic.TypeAdapter(kind)
    for text in walk(json_schema={"type": "string", "format": name}):
        adapter.validate_json(text)


SHAPES = {
    "duration": r"P(?=.)(\d+W|(\d+Y)?(\d+M)?(\d+D)?(T(?=.)(\d+H)?(\d+M)?(\d+S)?)?)",
    "email": r"[\w+-]+(\.[\w+-]+)*@[a-z0-9]+([.-][a-z0-9]+)+",
    "hostname": r"[a-z0-9]+([.-][a-z0-9]+)*",
}


@pytest.mark.parametrize("name", SHAPES)
def test_formats_that_neither_library_checks(walk, name):
    for text in walk(json_schema={"type": "string", "format": name}):
        assert re.fullmatch(SHAPES[name], json.loads(text), re.ASCII), text


@pytest.mark.parametrize(
    "name", [*FORMATS, "uuid4", "uri-reference", "json-pointer", "relative-json-pointer"]
)
def test_a_format_generates_only_what_passes_its_check(driver, walk, name):
    schema = {"type": "string", "format": name}
    assert not any(driver(json_schema=schema, texts=walk(json_schema=schema))["checks"])


def test_fractional_multiples_are_exactly_those_in_range(driver):
    texts = [f"{thousandths / 1000}" for thousandths in range(-3000, 3001, 5)]
    for step, low, high in [(10, -1070, 70), (250, 0, 2600), (300, -2000, -300), (50, -9000, 9000)]:
        schema = {"multipleOf": step / 1000, "exclusiveMinimum": low / 1000, "maximum": high / 1000}
        expected = [low < n <= high and n % step == 0 for n in range(-3000, 3001, 5)]
        assert driver(json_schema=schema, texts=texts)["matches"] == expected, schema


@pytest.mark.parametrize("kind", ["integer", "number"])
def test_random_ranges(walk, kind):
    rng = random.Random(0)
    for _ in range(30):
        low = round(rng.uniform(-1, 1) * 10 ** rng.randint(0, 6), rng.choice([0, 1, 8]))
        high = low + rng.choice([2, 2.5, 1000])
        bounds = [
            (rng.choice(["minimum", "exclusiveMinimum"]), low),
            (rng.choice(["maximum", "exclusiveMaximum"]), high),
        ]
        check(walk, {"type": kind, **dict(rng.sample(bounds, rng.randint(1, 2)))})


def random_pattern(rng):
    def sequence(depth):
        atoms = ["a", "b", ".", r"\S", '"', r"[^a]", r"[\\\n]", "é"]
        if depth < 1:
            atoms.append(f"({sequence(1)}|{sequence(1)})")
        counts = ["", "", "*", "+", "?", "{2}", "{1,3}"]
        return "".join(rng.choice(atoms) + rng.choice(counts) for _ in range(rng.randint(1, 3)))

    return rng.choice(["", "^"]) + sequence(0) + rng.choice(["", "$"])


def test_a_pattern_allows_exactly_the_strings_in_which_it_is_found(driver):
    rng = random.Random(0)
    for _ in range(40):
        pattern = random_pattern(rng)
        values = ["".join(rng.choices('aab "\\\né\x01', k=rng.randint(0, 6))) for _ in range(200)]
        # Python's $ also matches before a last newline, and JSON Schema's does not.
        found = [bool(re.search(pattern.replace("$", r"\Z"), value)) for value in values]
        texts = [json.dumps(value, ensure_ascii=False) for value in values]
        schema = {"type": "string", "pattern": pattern}
        assert driver(json_schema=schema, texts=texts)["matches"] == found, pattern

        fits = [one and 2 <= len(value) <= 5 for one, value in zip(found, values, strict=True)]
        if any(fits) and not (pattern.startswith("^") and pattern.endswith("$")):
            schema |= {"minLength": 2, "maxLength": 5}
            assert driver(json_schema=schema, texts=texts)["matches"] == fits, pattern


@pytest.mark.parametrize("regex", REGEXES)
@pytest.mark.parametrize("flags", [re.UNICODE, re.ASCII])
def test_what_finishes_matches(walk, regex, flags):
    for text in walk(regex=regex):
        assert re.fullmatch(regex, text, flags), text
