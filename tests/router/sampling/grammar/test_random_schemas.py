"""Random schemas of every keyword, judged by Python's jsonschema."""

import json
import random

import jsonschema
import pytest

NAMES = ["a", "b", "ab"]
SCALARS = [None, True, False, 0, 1, 2, -3, 1.5, 4, "", "a", "ab", "b1", "ééé"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
DRAFT_7 = "http://json-schema.org/draft-07/schema#"
DRAFT_2020 = "https://json-schema.org/draft/2020-12/schema"


def random_value(rng, depth=0):
    kind = rng.randrange(4) if depth < 2 else 2
    if kind == 0:
        return [random_value(rng, depth + 1) for _ in range(rng.randint(0, 3))]
    if kind == 1:
        return {name: random_value(rng, depth + 1) for name in rng.sample(NAMES, rng.randint(0, 3))}
    return rng.choice(SCALARS)


def random_schema(rng, draft, depth=0, may_refer=True):
    if depth > 0 and rng.random() < 0.1:
        return rng.random() < 0.7

    def schema():
        return random_schema(rng, draft, depth + 1, may_refer)

    def schemas():
        return [schema() for _ in range(rng.randint(1, 3))]

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    def each(keywords, make):
        return dict.fromkeys(keywords.split(), make)

    makers = {
        "type": lambda: rng.sample(TYPES, rng.randint(1, 4)),
        "enum": lambda: [random_value(rng) for _ in range(4)],
        "required": names,
        "pattern": lambda: rng.choice(["a", "^a", r"\d$", "^(?!a)..$"]),
        "multipleOf": lambda: rng.choice([2, 0.5, 1.5]),
        "uniqueItems": lambda: True,
        **each("minimum maximum exclusiveMinimum exclusiveMaximum", lambda: rng.randint(-1, 3)),
        **each("minLength maxLength minItems maxItems", lambda: rng.randint(0, 3)),
        **each("minProperties maxProperties", lambda: rng.randint(0, 3)),
    }
    if may_refer:
        makers["$ref"] = lambda: "#/definitions/shared"
    applicators = {
        **each("not if then else contains items additionalProperties propertyNames", schema),
        **each("allOf anyOf oneOf", schemas),
        "properties": lambda: {name: schema() for name in names()},
        "patternProperties": lambda: {rng.choice(["^a", "b$"]): schema()},
    }
    if draft == DRAFT_7:
        applicators["items"] = lambda: rng.choice([lambda: {"allOf": schemas()}, schemas])()
        applicators["additionalItems"] = schema
        applicators["dependencies"] = lambda: {rng.choice(NAMES): rng.choice([names, schema])()}
    else:
        applicators |= each("unevaluatedItems unevaluatedProperties", schema)
        applicators |= each("minContains maxContains", lambda: rng.randint(0, 2))
        applicators["prefixItems"] = schemas
        applicators["dependentRequired"] = lambda: {rng.choice(NAMES): names()}
        applicators["dependentSchemas"] = lambda: {rng.choice(NAMES): schema()}
    keywords = rng.sample(list(makers), rng.randint(0, 2))
    keywords += rng.sample(list(applicators), rng.randint(0, [5, 2, 0][depth]))
    return {keyword: (makers | applicators)[keyword]() for keyword in keywords}


@pytest.mark.parametrize("draft", [DRAFT_7, DRAFT_2020])
def test_the_check_at_the_end_agrees_with_jsonschema(ask_driver, draft):
    rng = random.Random(0)
    cases = []
    for _ in range(300):
        shared = {"shared": random_schema(rng, draft, depth=1, may_refer=False)}
        schema = {"$schema": draft, "definitions": shared, **random_schema(rng, draft)}
        cases.append((schema, [random_value(rng) for _ in range(30)]))
    answers = ask_driver(
        [
            {"json_schema": schema, "texts": [json.dumps(value) for value in values]}
            for schema, values in cases
        ]
    )
    verdicts = []
    for (schema, values), answer in zip(cases, answers, strict=True):
        if "error" in answer:
            assert "unsatisfiable" in answer["error"], schema
            continue
        validator = jsonschema.validators.validator_for(schema)(schema)
        for value, error in zip(values, answer["checks"], strict=True):
            verdicts.append(validator.is_valid(value))
            assert verdicts[-1] == (not error), (schema, value, error)
    assert min(verdicts.count(True), verdicts.count(False)) > 2000
