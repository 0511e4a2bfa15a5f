"""Tool calls and reasoning over gRPC: scripted outputs, and the real model under a grammar."""

import json
import re

import grpc
import openai
import pytest
import transformers

from e2e.scripted_chat import (
    FORMATS,
    HI,
    REQUIRED,
    STRICT_TOOLS,
    TOOLS,
    calls,
    chat,
    hermes,
    joined,
    llama3,
    scripted_models,
    tool,
)
from harness.protos import pb
from harness.server import ids, route
from harness.templates import TEMPLATES


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    with scripted_models(tiny_model, tmp_path_factory.mktemp("marked")) as start:
        yield start


@pytest.mark.parametrize("arguments", ["{}", '{"n": 7}', '{"z": "한🙂</tool_call>", "a": 1.50}'])
@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_comes_byte_by_byte(model, name, arguments):
    reply = model(name).say(FORMATS[name](arguments), chat())
    assert (reply.text, calls(reply)) == ("", [("count", arguments)])
    assert reply.finish_reason == pb.FINISH_REASON_TOOL_CALLS


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_is_cut_off(model, name):
    text = FORMATS[name]('{"n": 7}')
    reply = model(name).say(text, chat(max_tokens=text.index("7")))
    assert (calls(reply), reply.finish_reason) == ([("count", '{"n": ')], pb.FINISH_REASON_LENGTH)
    reply = model(name).say(text, chat(max_tokens=15))
    assert joined([reply]) == (text[:15], "", [], pb.FINISH_REASON_LENGTH)
    reply = model(name).say(text, chat(fields={"stopping": {"stop_strings": ["7"]}}))
    assert (calls(reply), reply.finish_reason) == ([("count", '{"n": ')], pb.FINISH_REASON_STOP)


@pytest.mark.parametrize("name", FORMATS)
def test_what_is_no_call_of_an_offered_tool_stays_text(model, name):
    call = FORMATS[name]("{}")
    for text, message in [
        (FORMATS[name]("{}", "unknown"), chat()),
        (FORMATS[name]("oops"), chat()),
        (call, chat(None)),
        (call, chat(tool_choice={"mode": pb.TOOL_MODE_NONE})),
        ("<think>a</think>b", chat()),
    ]:
        assert joined([model(name).say(text, message)]) == (text, "", [], pb.FINISH_REASON_STOP)


def test_mode_none_offers_no_tools(model):
    prompt = model("hermes").prompt
    assert prompt(chat(tool_choice={"mode": pb.TOOL_MODE_NONE})) == prompt(chat(None))
    assert prompt(chat()) != prompt(chat(None))


@pytest.mark.parametrize("name", FORMATS)
def test_single_call_ends_the_output(model, name):
    first = FORMATS[name]('{"n": 1}')
    text = first + "\n" + FORMATS[name]("{}", "weather")
    assert calls(model(name).say(text, chat())) == [("count", '{"n": 1}'), ("weather", "{}")]
    reply = model(name).say(text, chat(tool_choice={"single_call": True}))
    assert (calls(reply), len(reply.tokens)) == ([("count", '{"n": 1}')], len(first))
    assert reply.finish_reason == pb.FINISH_REASON_TOOL_CALLS


@pytest.mark.parametrize("special", [False, True])
def test_reasoning_then_text_then_calls(model, special):
    server = model("reasoning", special)
    answer = "Wait.\n" + hermes("{}") + "\n" + hermes('{"n": 7}')
    for start, thinking, reasoning in [
        ("<think>\nHm.\n</think>\n\n", None, "Hm."),
        ("Hm.\n</think>\n\n", True, "Hm."),
        ("", None, ""),
        ("", False, ""),
    ]:
        reply = server.say(start + answer, chat(thinking=thinking))
        assert (reply.reasoning, reply.text) == (reasoning, "Wait.")
        assert calls(reply) == [("count", "{}"), ("count", '{"n": 7}')]
        raw = server.say(start + answer, chat(thinking=thinking, raw_output=True))
        assert joined([raw])[:3] == (start + answer, "", [])


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("end", ["", "\n</think>", "\n</think>\n\n"])
def test_a_call_that_ends_the_reasoning_is_a_call(model, special, end):
    xml = "<function=count>\n<parameter=n>\n7\n</parameter>\n</function>"
    for name, call in [
        ("reasoning", hermes('{"n": 7}')),
        ("qwen_xml", f"<tool_call>\n{xml}\n</tool_call>"),
        ("qwen_xml", xml),
    ]:
        reply = model(name, special).say(f"Hm.\n\n{call}{end}", chat(thinking=True))
        assert (reply.reasoning, reply.text, calls(reply)) == ("Hm.", "", [("count", '{"n": 7}')])
        assert reply.finish_reason == pb.FINISH_REASON_TOOL_CALLS


def test_a_call_in_the_reasoning_does_not_get_round_a_constraint(model):
    message = chat(thinking=True, fields={"constraint": {"regex": "[0-9]{2}"}})
    reply = model("reasoning").say(hermes("{}") + "</think>12", message)
    assert (reply.reasoning, reply.text, calls(reply)) == (hermes("{}"), "12", [])


@pytest.mark.parametrize("tools", [TOOLS, STRICT_TOOLS], ids=["loose", "strict"])
@pytest.mark.parametrize("end", ["", "\n</tool_call>"])
def test_qwen_may_leave_out_the_outer_tag(model, tools, end):
    server, message = model("qwen_xml"), chat(tools, thinking=False)
    text = "Wait.\n<function=count>\n<parameter=n>\n7\n</parameter>\n</function>" + end
    reply = server.say(text, message)
    assert (reply.text, calls(reply)) == ("Wait.", [("count", '{"n": 7}')])
    assert reply.finish_reason == pb.FINISH_REASON_TOOL_CALLS
    assert server.allows(text.replace("7", "77"), message) == (tools is TOOLS)


def test_only_markers_survive_of_special_tokens(model):
    assert model("reasoning", True).say("a<|other|>b<|python_tag|>", chat()).text == "ab"
    reply = model("llama3", True).say("Wait.<|python_tag|>" + llama3("{}"), chat())
    assert (reply.text, calls(reply)) == ("Wait.", [("count", "{}")])


def test_a_continued_message_may_be_inside_its_reasoning(model):
    for prefill, expected in [("<think>So", ("b", " a")), ("So", (" a</think>b", ""))]:
        message = chat(None, messages=[*HI, ("assistant", prefill)], continue_final_message=True)
        assert joined([model("reasoning").say(" a</think>b", message)])[:2] == expected


def test_ids_follow_from_the_request(model):
    def call_ids(message):
        return [call.id for call in model("hermes").say(hermes("{}") * 2, message).tool_calls]

    others = [{"sampling": {"seed": 1}}, {"choice": 1}]
    messages = [chat(), chat(messages=[("user", "Ho")]), *(chat(fields=f) for f in others)]
    assert len({call_id for message in messages for call_id in call_ids(message)}) == 8
    assert call_ids(chat()) == call_ids(chat())


@pytest.mark.parametrize("choice", [{}, REQUIRED])
def test_resuming_anywhere_gives_the_rest(model, choice):
    server = model("reasoning")
    message = chat(tool_choice=choice)
    whole = server.say(
        "<think>é\n</think>\n" + hermes('{"n": 7}') + "\n" + hermes('{"n": 8}'), message
    )
    pieces = list(server.router.stream(message))
    assert len(pieces) == len(whole.tokens) and len(whole.tool_calls) == 2
    for count in range(1, len(pieces) + 1, 1 if not choice else 7):
        message.resume_tokens[:] = ids(whole)[:count]
        assert joined(pieces[:count] + list(server.router.stream(message))) == joined([whole])


def test_the_prompt_equals_that_of_transformers(model):
    tools = [tool("f", {"z": {}, "a": {}}, description="it's <é> & more")]
    arguments = {"z": "<é>", "a": [1, 2.5]}
    call = {"id": "call_1", "name": "f", "arguments_json": json.dumps(arguments)}
    result = {"role": "tool", "content": "3", "tool_call_id": "call_1", "name": "f"}
    user = {"role": "user", "content": "Hi"}
    ours = [user, {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]}, result]
    call = {"id": "call_1", "type": "function", "function": {"name": "f", "arguments": arguments}}
    turn = {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [call]}
    for name in ["hermes", "llama3", "reasoning"]:
        reference = transformers.PreTrainedTokenizerFast(tokenizer_object=model(name).tokenizer)
        expected = reference.apply_chat_template(
            [user, turn, result],
            tools=tools,
            chat_template=(TEMPLATES / f"{name}.jinja").read_text(),
            add_generation_prompt=True,
            tokenize=False,
        )
        assert "it's <é> & more" in expected and '{"z": "<é>", "a": [1, 2.5]}' in expected
        assert model(name).prompt(chat(tools, messages=ours)) == expected


def test_developer_is_system_unless_the_template_knows_it(model):
    message = chat(None, messages=[("developer", "Be brief."), *HI])
    assert model("hermes").prompt(message).startswith("<|im_start|>system\nBe brief.")
    assert model("reasoning").prompt(message).startswith("<|im_start|>instructions\nBe brief.")


@pytest.mark.parametrize("name", FORMATS)
def test_the_openai_client_makes_a_round_trip(model, name):
    server = model(name)
    messages = [{"role": "user", "content": "Hi"}]
    fields = {"model": server.router.model().name, "messages": messages, "tools": TOOLS, "seed": 0}
    (call,) = server.say(FORMATS[name]('{"n": 7}'), chat()).tool_calls
    with openai.OpenAI(base_url=f"{server.router.url}/v1", api_key="none") as client:
        choice = client.chat.completions.create(**fields).choices[0]
        (made,) = choice.message.tool_calls
        assert (made.id, made.function.arguments) == (call.id, '{"n": 7}')
        assert (made.function.name, choice.finish_reason) == ("count", "tool_calls")
        messages += [choice.message, {"role": "tool", "tool_call_id": made.id, "content": "Done"}]
        client.chat.completions.create(**fields)
    prompt = server.tokenizer.decode(list(server.router.worker.opens[-1].prompt))
    assert FORMATS[name]('{"n": 7}') in prompt and "Done" in prompt


def history(role="assistant", **call):
    return [{"role": role, "tool_calls": [{"name": "count", **call}]}]


@pytest.mark.parametrize(
    ("template", "message", "error"),
    [
        ("no_tools", chat(messages=history(name="")), "messages[0].tool_calls[0] has no name"),
        ("no_tools", chat(messages=history(name="a" * 257)), "257 bytes; the limit is 256"),
        ("hermes", chat(None, tools_json="[oops"), "tools_json is not valid JSON"),
        ("hermes", chat([TOOLS[0], tool("a b", {})]), 'tools_json[1].function.name is "a b"'),
        ("hermes", chat([], tool_choice=REQUIRED), "tools_json has no tools"),
        ("hermes", chat(tool_choice={**REQUIRED, "name": "x"}), 'tool_choice.name is "x"'),
        ("hermes", chat(tool_choice={"name": "count"}), "needs the mode TOOL_MODE_REQUIRED"),
        ("hermes", chat(tool_choice={"mode": 9}), "tool_choice.mode is 9"),
        ("hermes", chat(tool_choice=REQUIRED, continue_final_message=True), "continue_final"),
        ("hermes", chat(tool_choice=REQUIRED, fields={"constraint": {"regex": "a"}}), "conflicts"),
        ("hermes", chat([tool("f", {"a": {"contains": 1}}, strict=True)]), "contains must be"),
        ("hermes", chat(messages=history("user")), 'its role must be "assistant"'),
        ("reasoning", chat(None, fields={"constraint": {"regex": "("}}), "regex: "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(model, template, message, error):
    code, details = model(template).router.refusal(message)
    assert code == grpc.StatusCode.INVALID_ARGUMENT
    assert error in details


@pytest.mark.parametrize("name", FORMATS)
def test_what_each_tool_choice_allows(model, name):
    good, bad = FORMATS[name]('{"n": 7}'), FORMATS[name]('{"n": 77}')
    other = FORMATS[name]('{"city": "Oslo"}', "weather")
    loose = FORMATS[name]('{"town": 1}', "weather")
    digits = {"constraint": {"regex": "[0-9]{2}"}}
    for message, allowed, forbidden in [
        (chat(tool_choice=REQUIRED), [good, other], ["", "Hi", bad, loose]),
        (chat(tool_choice={**REQUIRED, "name": "count"}), [good], [other, f"{good}\n{good}"]),
        (chat(tool_choice={**REQUIRED, "single_call": True}), [other], [f"{good}\n{other}"]),
        (chat(STRICT_TOOLS), ["É {a} <b>", good, loose], [bad]),
        (chat(fields=digits), ["12", good, loose], ["Hi"]),
    ]:
        assert [
            text for text in allowed + forbidden if model(name).allows(text, message)
        ] == allowed


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("fields", "answer"),
    [
        ({"tool_choice": REQUIRED}, hermes('{"n": 7}')),
        ({"tools": None, "fields": {"constraint": {"regex": "[0-9]{2}"}}}, "12"),
        ({"tools": None, "fields": {"constraint": {"grammar": 'root ::= "a" | "b"'}}}, "b"),
        ({"tools": None, "fields": {"constraint": {"json_schema": '{"enum": [true]}'}}}, "true"),
    ],
    ids=["call", "regex", "grammar", "json_schema"],
)
def test_a_grammar_holds_after_the_reasoning(model, special, fields, answer):
    server = model("reasoning", special)
    starts = {"none": "", "whole": "<think>\nHm.\n</think>", "rest": "Hm.\n</think>"}
    for thinking, allowed in [
        (None, ["none", "whole"]),
        (True, ["whole", "rest"]),
        (False, ["none"]),
    ]:
        message = chat(thinking=thinking, **fields)
        assert [key for key in starts if server.allows(starts[key] + answer, message)] == allowed
        assert not any(server.allows(start + "Hi", message) for start in starts.values())
    reply = server.say("<think>\nHm.\n</think>\n\n" + answer, chat(**fields))
    assert reply.reasoning == "Hm."
    assert reply.text == answer or calls(reply) == [("count", '{"n": 7}')]


@pytest.fixture(scope="module", params=FORMATS)
def real(request, server, real_model):
    """The real model, which was not trained to call tools, behind each kind of template."""
    template = TEMPLATES / f"{request.param}.jinja"
    with route(real_model, [server.worker], "--chat-template", template) as router:
        yield router


def test_the_real_model_is_made_to_call(real):
    question = [("user", "Tell me a joke.")]
    assert not real.generate(chat(messages=question, max_tokens=8)).tool_calls
    choices = [{"single_call": True}, {"name": "count"}, {"name": "weather"}]
    messages = [
        chat(messages=question, tool_choice=REQUIRED | choice, fields={"sampling": sampling})
        for choice in choices
        for sampling in [{"temperature": 0, "seed": 0}, {"temperature": 1.5, "seed": 1}]
    ]
    replies = real.generate_all(messages)
    for message, reply in zip(messages, replies, strict=True):
        assert (reply.text, reply.finish_reason) == ("", pb.FINISH_REASON_TOOL_CALLS)
        (call,) = reply.tool_calls
        assert re.fullmatch("call_[0-9a-f]{16}", call.id)
        assert message.chat.tool_choice.name in ("", call.name)
        valid = {"count": [{"n": n} for n in range(10)]}
        valid["weather"] = [{"city": "Oslo"}, {"city": "Rome"}]
        assert json.loads(call.arguments_json) in valid[call.name]
    assert joined(list(real.stream(messages[1]))) == joined([replies[1]])

    turn = {"role": "assistant", "tool_calls": replies[0].tool_calls}
    result = {"role": "tool", "content": "7", "tool_call_id": replies[0].tool_calls[0].id}
    reply = real.generate(chat(messages=[{"role": "user"}, turn, result], max_tokens=4))
    assert reply.usage.prompt_tokens > replies[0].usage.prompt_tokens
