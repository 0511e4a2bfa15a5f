"""What clients' schemas get, and the check when an output ends. The model says what it is told."""

import datetime
import decimal
import json
from typing import Annotated

import grpc
import openai
import pydantic
import pytest

from e2e.scripted_chat import (
    FORMATS,
    REQUIRED,
    Scripted,
    calls,
    chat,
    hermes,
    scripted_models,
    tool,
)
from e2e.scripted_worker import ScriptedWorker
from harness import tiny
from harness.protos import pb
from harness.server import route
from harness.templates import TEMPLATES


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    with scripted_models(tiny_model, tmp_path_factory.mktemp("marked")) as start:
        yield start


def under(schema, tools=None, **fields):
    return chat(tools, fields={"constraint": {"json_schema": json.dumps(schema)}}, **fields)


def requiring(schema, strict):
    """A required call, among tools of which one has this schema."""
    function = {"name": "f", "parameters": schema, "strict": strict}
    tools = [tool("other", {}), {"type": "function", "function": function}]
    return chat(tools, tool_choice=REQUIRED)


def outcome(server, text, message):
    """The request's error, or "served", or "masked" if the grammar does not allow the text."""
    try:
        reply = server.say(text, message)
    except grpc.RpcError as error:
        if "bad winner" in error.details():
            return "masked"
        assert error.code() == grpc.StatusCode.INVALID_ARGUMENT
        return error.details()
    assert reply.finish_reason in (pb.FINISH_REASON_STOP, pb.FINISH_REASON_TOOL_CALLS)
    return "served"


# Some versions of pydantic give a Decimal this pattern, and others none.
DIGITS = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"
DECIMAL = {"anyOf": [{"type": "number"}, {"type": "string", "pattern": DIGITS}]}


class Order(pydantic.BaseModel):
    tags: set[str]
    price: Annotated[decimal.Decimal, pydantic.WithJsonSchema(DECIMAL)]
    cents: decimal.Decimal = pydantic.Field(max_digits=5, decimal_places=2)
    rating: float = pydantic.Field(multiple_of=0.5)
    wait: datetime.timedelta


def string(name, pattern):
    return {"type": "string", "format": name, "pattern": pattern}


# In the shapes that Zod writes.
ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "email": string(
            "email", r"^(?!\.)(?!.*\.\.)[\w'+\-\.]+@([a-z0-9][a-z0-9\-]*\.)+[a-z]{2,}$"
        ),
        "id": string("uuid", "^([0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12})$"),
        "at": string("time", r"^(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d)?$"),
        "mood": string("emoji", r"^(\p{Extended_Pictographic}|\p{Emoji_Component})+$"),
        "count": {"type": "integer", "minimum": -(2**53 - 1), "maximum": 2**53 - 1},
        "note": {"anyOf": [{"not": {}}, {"type": "string"}]},
        "pair": {"type": "array", "items": [{"type": "string"}, {"type": "number"}]},
    },
    "additionalProperties": False,
}
OLDER = {
    "$schema": "http://json-schema.org/draft-04/schema#",
    "id": "urn:example:thing",
    "self": {"vendor": "example", "format": "jsonschema"},
    "javaType": "org.example.Thing",
    "type": "object",
    "properties": {
        "size": {"type": "integer", "format": "int32", "readonly": True, "id": "#size"},
        "colour": {"type": "string", "format": "colour"},
        "list": {"type": "array", "items": {"type": "null"}, "additionalItems": False},
        "tuple": {"items": [{"type": "null"}], "additionalItems": {"type": "boolean"}},
        "above": {"type": "integer", "minimum": 0, "exclusiveMinimum": True},
    },
    "dependencies": {"colour": ["size"]},
}
ORDER = {"tags": ["a", "b"], "price": "-1.50", "cents": "123.45", "rating": 4.5, "wait": "PT5M"}
# A schema, a valid value, and changes to it with what stops each.
CASES = {
    "pydantic": (
        Order.model_json_schema(),
        ORDER,
        [
            ({"tags": ["a", "a"]}, 'uniqueItems (true) at "/tags"'),
            ({"price": "one"}, "masked"),
            ({"price": "."}, 'at "/price"'),
            ({"rating": 4.25}, "masked"),
        ],
    ),
    "zod": (
        ZOD,
        {"email": "a.b@c.de", "id": "01234567-89ab-4def-8123-456789abcdef", "at": "12:30"}
        | {"mood": "🙂", "count": -7, "note": "", "pair": ["a", 1]},
        [
            ({"email": "nobody"}, "masked"),
            ({"email": "a..b@c.de"}, 'at "/email"'),
            ({"mood": "glad"}, 'at "/mood"'),
            ({"note": 1}, "masked"),
            ({"pair": [1, 1]}, "masked"),
        ],
    ),
    "annotations": (
        OLDER,
        {"size": 1, "colour": "any", "list": [None, None], "tuple": [None, True], "above": 1},
        [
            ({"size": ...}, 'dependencies ({"colour":{"required":["size"]}}) at the top level'),
            ({"tuple": [None, None]}, "masked"),
            ({"above": 0}, "masked"),
        ],
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_clients_schemas_are_served_and_never_broken_in_silence(model, name):
    server = model("hermes")
    schema, valid, faults = CASES[name]
    for change, expected in [({}, "served"), *faults]:
        value = {key: part for key, part in (valid | change).items() if part is not ...}
        text = json.dumps(value, ensure_ascii=False)
        assert expected in outcome(server, text, under(schema)), text
        assert expected in outcome(server, hermes(text, "f"), requiring(schema, strict=True)), text
        loose = outcome(server, hermes(text, "f"), requiring(schema, strict=False))
        assert loose == ("masked" if expected == "masked" else "served"), text


SET = {"type": "array", "uniqueItems": True}
TAGS = [tool("tag", {"tags": SET}, strict=True), tool("loose", {"tags": SET})]
BROKEN_CALL = 'tools: the model\'s call of tag breaks uniqueItems (true) at "/tags"'


def qwen_xml(arguments, name):
    tags = json.dumps(json.loads(arguments)["tags"])
    inside = f"<function={name}>\n<parameter=tags>\n{tags}\n</parameter>\n</function>"
    return f"<tool_call>\n{inside}\n</tool_call>"


@pytest.mark.parametrize("choice", [{}, REQUIRED, {"single_call": True}])
@pytest.mark.parametrize("template", [*FORMATS, "qwen_xml"])
def test_calls_of_strict_tools_are_checked(model, template, choice):
    server, write = model(template), FORMATS.get(template, qwen_xml)
    message = chat(TAGS, tool_choice=choice, thinking=False)
    assert calls(server.say(write('{"tags": [1, 2]}', "tag"), message))[0][0] == "tag"
    assert calls(server.say(write('{"tags": [1, 1]}', "loose"), message))[0][0] == "loose"
    assert outcome(server, write('{"tags": [1, 1]}', "tag"), message).startswith(BROKEN_CALL)


def test_a_whole_call_is_checked_though_the_output_is_cut_later(model):
    server, first = model("hermes"), hermes('{"tags": [1, 1]}', "tag")
    message = chat(TAGS, max_tokens=len(first) + 20)
    assert outcome(server, first + "\n" + first, message).startswith(BROKEN_CALL)
    cut = server.say(first, chat(TAGS, max_tokens=first.index("]")))
    assert cut.finish_reason == pb.FINISH_REASON_LENGTH


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("tools", [None, TAGS])
def test_the_answer_is_checked_without_its_reasoning(model, tools, raw):
    server, message = model("reasoning"), under(SET, tools, thinking=True, raw_output=raw)
    assert outcome(server, "[1, 1]\n</think>\n\n[1, 2]", message) == "served"
    assert "output breaks uniqueItems" in outcome(server, "Hm.\n</think>\n\n[1, 1]", message)


@pytest.mark.parametrize(
    "stopping", [{}, {"ignore_eos": True}, {"include_stop_string": True}], ids=str
)
def test_an_end_token_that_is_shown_is_not_checked(model, stopping):
    constraint = {"json_schema": '{"type": "integer"}'}
    fields = {"constraint": constraint, "keep_special_tokens": True, "stopping": stopping}
    assert outcome(model("hermes"), "12", chat(None, fields=fields)) == "served"


def test_a_broken_output_has_no_finish_reason_however_it_is_resumed(model):
    router, message = model("hermes").router, under(SET)
    router.worker.script = [*b"[1, 1]", tiny.END]
    for resumed in range(len("[1, 1]") + 1):
        message.resume_tokens[:] = router.worker.script[:resumed]
        with pytest.raises(grpc.RpcError, match="breaks uniqueItems"):
            for piece in router.stream(message):
                assert piece.finish_reason == pb.FINISH_REASON_UNSPECIFIED


@pytest.mark.parametrize("stream", [False, True])
def test_the_openai_client_raises_for_a_broken_output(model, stream):
    router = model("hermes").router
    router.worker.script = [*b"[1, 1]", tiny.END]
    client = openai.OpenAI(base_url=f"{router.url}/v1", api_key="none")
    with client, pytest.raises(openai.APIError, match=r"response_format: .* breaks uniqueItems"):
        list(
            client.chat.completions.create(
                model=router.model().name,
                messages=[{"role": "user", "content": "Hi"}],
                response_format={
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": SET},
                },
                stream=stream,
            )
        )


@pytest.mark.parametrize(
    ("faulty", "error"),
    [
        ({"$ref": "other.json"}, "none is fetched"),
        ({"type": "int"}, "type must be"),
        ({"minimum": 2, "maximum": 1}, "unsatisfiable"),
    ],
)
def test_only_a_strict_tool_is_refused_for_its_schema(model, faulty, error):
    server, text = model("hermes"), hermes('{"a": 1}', "f")
    schema = {"properties": {"a": faulty}, "required": ["a"]}
    refusal = outcome(server, text, requiring(schema, strict=True))
    assert refusal.startswith("tools: f: ") and error in refusal and "#/properties/a" in refusal
    assert outcome(server, text, requiring(schema, strict=False)) == "served"


@pytest.mark.parametrize("template", ["hermes", "qwen_xml"])
def test_a_call_can_be_required_among_512_tools(tiny_model, template):
    tools = [
        tool(f"f{i}", {f"city{i}": {"type": "string"}, "tags": SET}, strict=i % 2 == 1)
        for i in range(512)
    ]
    text = hermes('{"city511": "Oslo", "tags": [1]}', "f511")
    if template == "qwen_xml":
        city = "<parameter=city511>\nOslo\n</parameter>\n<parameter="
        text = qwen_xml('{"tags": [1]}', "f511").replace("<parameter=", city)
    flags = ["--chat-template", TEMPLATES / f"{template}.jinja"]
    with (
        ScriptedWorker(tiny.VOCAB_SIZE, context_length=1 << 20) as worker,
        route(tiny_model, [worker], *flags) as router,
    ):
        server = Scripted(router, tiny_model)
        message = chat(tools, tool_choice=REQUIRED, thinking=False)
        ((name, arguments),) = calls(server.say(text, message))
        assert (name, json.loads(arguments)) == ("f511", {"city511": "Oslo", "tags": [1]})
        assert not server.allows(text.replace("city511", "city510"), message)
