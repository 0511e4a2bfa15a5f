"""What holds alike in chat completions, /v1/responses and /v1/messages."""

import json
from typing import Literal

import pydantic
import pytest

from e2e.transcript import COUNT, HI, written_call
from harness.dialects import DIALECTS, Chat, Messages, Responses
from harness.protos import ROOT, pb
from harness.server import Router, ids, request
from harness.web import call, send

each_dialect = pytest.mark.parametrize("dialect", DIALECTS)
whole_and_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
PLACE = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("has_tools", [False, True])
def test_one_seed_gives_the_same_tokens_over_grpc_and_every_dialect(server, has_tools):
    turns = [("system", "Be brief."), ("user", "Tell me about a city.")]
    chat = {"tools_json": json.dumps([Chat.tool("visit", PLACE)])} if has_tools else {}

    def over_grpc(seed):
        return request(turns, 12, chat=chat, sampling={"seed": seed, "temperature": 1.5})

    first, other = server.generate_all([over_grpc(7), over_grpc(8)])
    assert ids(first) != ids(other)
    prompt = server.stub.Tokenize(pb.TokenizeRequest(chat=over_grpc(7).chat)).ids
    expected = {"seed": 7, "system_fingerprint": first.fingerprint}
    expected |= {"prompt_token_ids": list(prompt), "token_ids": ids(first)}

    system, user = ({"role": role, "content": content} for role, content in turns)
    for dialect, messages, own in [
        (Chat, [system, user], {}),
        (Responses, user["content"], {"instructions": system["content"]}),
        (Messages, [user], {"system": system["content"]}),
    ]:
        fields = {"seed": 7, "temperature": 1.5, "return_token_ids": True, dialect.limit: 12, **own}
        if has_tools:
            fields["tools"] = [dialect.tool("visit", PLACE)]
        for stream in (False, True):
            answer = dialect(server).ask(messages, stream, **fields)
            assert (answer.own, answer.text) == (expected, first.text), (dialect, stream)
            assert answer.prompt_tokens == len(prompt)
            assert answer.output_tokens == len(first.tokens)


@each_dialect
def test_a_streamed_chat_on_trained_weights(server, dialect):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = dialect(server).ask(question, stream=True, temperature=0, **{dialect.limit: 12})
    assert "Paris" in answer.text


@each_dialect
def test_an_extraction_on_trained_weights(server, dialect):
    question = [{"role": "user", "content": "I live in Rome. Which city do I live in?"}]
    answer = dialect(server).ask(question, temperature=0, **dialect.format(PLACE))
    assert (json.loads(answer.text), answer.ending) == ({"city": "Rome"}, "stop")


class City(pydantic.BaseModel):
    name: Literal["Paris", "Rome"]


def test_the_sdks_parse_an_extraction_themselves(server):
    question = [{"role": "user", "content": "I live in Rome. Which city do I live in?"}]
    fields = {"model": "smollm", "extra_body": {"temperature": 0}}
    response = Responses(server).client.responses.parse(input=question, text_format=City, **fields)
    message = Messages(server).client.messages.parse(
        messages=question, output_format=City, max_tokens=50, **fields
    )
    assert response.output_parsed == message.parsed_output == City(name="Rome")


@each_dialect
def test_a_tool_round_trip_on_trained_weights(server, dialect):
    client = dialect(server)
    question = [{"role": "user", "content": "What is the weather in Paris?"}]
    fields = {"tools": [dialect.tool("get_weather", PLACE)], "temperature": 0}
    one_call = {"tool_choice": "required", "parallel_tool_calls": False}
    if dialect is Messages:
        one_call = {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    first = client.ask(question, stream=True, **fields, **one_call)
    ((call_id, name, arguments),) = first.calls
    assert (name, arguments, first.ending) == ("get_weather", {"city": "Paris"}, "tool_calls")

    result = dialect.result(call_id, "It is 23 degrees in Paris.")
    # Left to itself, so small a model only repeats its call.
    start = {"role": "assistant", "content": "The number of degrees in Paris is"}
    fields |= {"continue_final_message": True, dialect.limit: 8}
    assert "23" in client.ask([*question, *first.history, result, start], **fields).text


@each_dialect
@whole_and_streamed
def test_reasoning_text_and_calls_go_out_and_come_back(transcript, dialect, stream):
    calls = written_call("count", '{"n": 7}') + written_call("count", '{"n": "한🙂"}')
    said = f"<think>Let me see.</think>One moment.{calls}"
    transcript.will_say(said)
    client, tools = dialect(transcript.router), [dialect.tool("count", COUNT)]
    answer = client.ask(HI, stream, tools=tools)
    assert (answer.reasoning, answer.text) == ("Let me see.", "One moment.")
    (first, *seven), (second, *korean) = answer.calls
    assert (seven, korean) == (["count", {"n": 7}], ["count", {"n": "한🙂"}])
    assert answer.ending == "tool_calls"

    results = [dialect.result(first, "8"), dialect.result(second, "9")]
    client.ask([*HI, *answer.history, *results], stream, tools=tools)
    offer = json.dumps({"name": "count", "parameters": COUNT})
    turns = f"user:Hi|assistant:{said}|tool{first}:8|tool{second}:9|assistant:"
    assert transcript.prompt() == f"{offer}|{turns}"


@each_dialect
@whole_and_streamed
def test_where_an_answer_ends(transcript, dialect, stream):
    transcript.will_say("abcdef")
    client = dialect(transcript.router)
    stop = "stop_sequences" if dialect is Messages else "stop"
    for fields, expected in [
        ({dialect.limit: 3}, ("abc", "length")),
        ({dialect.limit: -1}, ("abcdef", "stop")),
        ({stop: ""}, ("abcdef", "stop")),
        ({stop: ["", "e"]}, ("abcd", "stop")),
    ]:
        answer = client.ask(HI, stream, **fields)
        assert (answer.text, answer.ending) == expected


@each_dialect
def test_a_strict_tool_is_held_to_its_schema(transcript, dialect):
    transcript.will_say(written_call("count", '{"n": 70}'))
    client = dialect(transcript.router)
    assert client.ask(HI, tools=[dialect.tool("count", COUNT, strict=False)]).calls
    # The scripted worker ignores the mask that forbids a second digit.
    with pytest.raises(dialect.refused, match="bad winner"):
        client.ask(HI, tools=[dialect.tool("count", COUNT, strict=True)])


@pytest.mark.parametrize(
    ("dialect", "field"),
    [(Chat, "response_format"), (Responses, "text.format"), (Messages, "output_config.format")],
)
def test_an_output_that_breaks_its_schema_at_the_end_is_an_error(transcript, dialect, field):
    transcript.will_say("[1, 1]")
    schema = {"type": "array", "items": {"type": "integer"}, "uniqueItems": True}
    body = {dialect.conversation: HI, **dialect.format(schema)}
    error = call(transcript.router, dialect.path, body, 400)["error"]
    assert error["message"].startswith(field) and "uniqueItems" in error["message"]
    with send(transcript.router, dialect.path, {**body, "stream": True}) as connection:
        last = json.loads(connection.getresponse().read().split(b"data: ")[-1])
    assert last.get("response", last)["error"]["message"] == error["message"]


@each_dialect
@whole_and_streamed
@pytest.mark.parametrize("length", [2048, 3000, 30000])
def test_a_prompt_past_the_context_is_too_long(tiny_server, dialect, stream, length):
    fits_exactly = {"truncate_prompt_tokens": 2048} if length == 2048 else {}
    with pytest.raises(dialect.refused, match="prompt is too long: .* context is 2048") as error:
        dialect(tiny_server).ask(
            [{"role": "user", "content": "a" * length}], stream, **fits_exactly
        )
    assert error.value.status_code == 400
    assert dialect is Messages or error.value.code == "context_length_exceeded"


@each_dialect
def test_a_result_that_was_cut_inside_an_emoji(transcript, dialect):
    transcript.will_say(written_call("count", "{}"))
    tools = [dialect.tool("count", COUNT)]
    answer = dialect(transcript.router).ask(HI, tools=tools)
    turns = [*HI, *answer.history, dialect.result(answer.calls[0][0], "🎉 ok \ud83c")]
    call(transcript.router, dialect.path, {dialect.conversation: turns, "tools": tools})
    assert transcript.prompt().endswith(":🎉 ok \ufffd|assistant:")


@pytest.mark.parametrize(
    ("dialect", "fields", "variables"),
    [
        *((dialect, {}, "") for dialect in DIALECTS),
        *((dialect, {"enable_thinking": False}, "thinks=False|") for dialect in DIALECTS),
        *(
            (dialect, {"reasoning_effort": "low"}, "thinks=True|effort=low|")
            for dialect in DIALECTS
        ),
        (Chat, {"reasoning_effort": "none"}, "thinks=False|"),
        (Chat, {"reasoning_effort": "low", "enable_thinking": False}, "thinks=False|effort=low|"),
        (
            Chat,
            {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "own"}},
            "thinks=True|effort=own|",
        ),
        (Responses, {"reasoning": {"effort": "high"}}, "thinks=True|effort=high|"),
        (Responses, {"reasoning": {"effort": "none", "summary": "auto"}}, "thinks=False|"),
        (Responses, {"reasoning": {"summary": "auto"}}, ""),
        (Messages, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "thinks=True|"),
        (Messages, {"thinking": {"type": "adaptive"}}, "thinks=True|"),
        (
            Messages,
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}},
            "thinks=False|effort=max|",
        ),
    ],
)
def test_the_template_is_told_how_to_think(transcript, dialect, fields, variables):
    transcript.will_say("")
    dialect(transcript.router).ask(HI, **fields)
    assert transcript.prompt() == f"{variables}user:Hi|assistant:"


@pytest.mark.parametrize("dialect", [Chat, Responses])
def test_allowed_tools(transcript, dialect):
    def ask(mode, name):
        allowed = {"mode": mode, "tools": [dialect.tool(name, None)]}
        choice = {"type": "allowed_tools"}
        choice |= {"allowed_tools": allowed} if dialect is Chat else allowed
        tools = [dialect.tool("first", COUNT), dialect.tool("second", COUNT)]
        return dialect(transcript.router).ask(HI, tools=tools, tool_choice=choice)

    transcript.will_say(written_call("second", "{}"))
    assert ask("auto", "second").calls and ask("required", "second").calls
    assert "first" not in transcript.prompt()
    assert not ask("auto", "first").calls
    with pytest.raises(dialect.refused, match="bad winner"):
        ask("required", "first")
    with pytest.raises(dialect.refused, match=r"tools\[0\] is .*third.* one of the tools"):
        ask("auto", "third")


@pytest.mark.parametrize(
    ("dialect", "turn"),
    [
        (Chat, {"content": [{"type": "refusal", "refusal": "No."}]}),
        (Chat, {"content": None, "refusal": "No."}),
        (Responses, {"content": [{"type": "refusal", "refusal": "No."}]}),
    ],
)
def test_an_earlier_refusal_is_text(transcript, dialect, turn):
    transcript.will_say("")
    dialect(transcript.router).ask([*HI, {"role": "assistant", **turn}, *HI])
    assert transcript.prompt() == "user:Hi|assistant:No.|user:Hi|assistant:"


@each_dialect
def test_api_keys(tiny_model, tiny_server, tmp_path, dialect):
    (tmp_path / "keys").write_text("right\n")
    flags = ["--api-keys-file", tmp_path / "keys"]
    with Router(tiny_model, [tiny_server.worker], *flags) as router:
        assert (
            dialect(router, "right", str(tiny_model)).ask(HI, **{dialect.limit: 1}).output_tokens
            == 1
        )
        with pytest.raises(dialect.refused, match="not known") as error:
            dialect(router, "wrong", str(tiny_model)).ask(HI)
        assert error.value.status_code == 401
        body = {dialect.conversation: HI, dialect.limit: 1}
        for bearer, own in [("right", "wrong"), ("wrong", "right")]:
            headers = {"Authorization": f"Bearer {bearer}", "X-Api-Key": own}
            call(router, dialect.path, body, headers=headers)
        for path in ("/tokenize", "/detokenize", "/version", "/v1/messages/count_tokens"):
            call(router, path, body, 401)


@each_dialect
@pytest.mark.parametrize(
    ("name", "value", "advice"),
    [("temprature", 0, "did you mean"), ("typical_p", 0.5, "top_p"), ("top_p", 7, "top_p is 7")],
)
def test_a_setting_is_obeyed_or_refused_by_name(transcript, dialect, name, value, advice):
    body = {dialect.conversation: HI, name: value}
    message = call(transcript.router, dialect.path, body, 400)["error"]["message"]
    assert message.startswith(name) and advice in message


def with_one_value_replaced(value, other):
    """Each copy of a JSON value that has `other` in the place of one of its parts."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else []
    )
    for key in keys:
        for part in (other, *with_one_value_replaced(value[key], other)):
            copy = value.copy()
            copy[key] = part
            yield copy


@pytest.mark.parametrize(("dialect", "seed"), [(Responses, "responses"), (Messages, "messages")])
def test_a_wrong_value_anywhere_in_a_body_is_served_or_refused(tiny_server, dialect, seed):
    body = json.loads((ROOT / "tests/fuzz/seeds/http_body" / seed).read_text())
    statuses = set()
    for other in (None, 7, "", [None], {}):
        for changed in with_one_value_replaced(body, other):
            with send(tiny_server, dialect.path, {**changed, "n_predict": 0}) as connection:
                response = connection.getresponse()
                assert response.status in (200, 400), (changed, response.read())
                statuses.add(response.status)
    assert statuses == {200, 400}
