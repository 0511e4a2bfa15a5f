"""How earlier turns reach a template: in the general format, or rearranged to fit."""

import json
import subprocess

import pytest

from e2e.scripted_chat import HI, REQUIRED, TOOLS, calls, chat, general, scripted_models, tool
from e2e.scripted_worker import ScriptedWorker
from harness import tiny
from harness.protos import pb
from harness.server import TIMEOUT, Router
from harness.templates import TEMPLATES

USER = {"role": "user", "content": "Hi"}


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    with scripted_models(tiny_model, tmp_path_factory.mktemp("marked")) as start:
        yield start


def say(role, content):
    return {"role": role, "content": content}


def turn(*arguments, names=("count", "weather"), content=""):
    """The assistant's calls, whose ids are "id0" and so on."""
    made = [
        {"id": f"id{index}", "name": names[index], "arguments_json": text}
        for index, text in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, "tool_calls": made}


def result(content, call_id="id0"):
    return {"role": "tool", "content": content, "tool_call_id": call_id}


@pytest.mark.parametrize("name", ["no_tools", "python_calls", "alternating", "one_system"])
def test_the_general_format_shows_tools_calls_and_results(model, name):
    messages = [
        say("system", "Be brief."),
        USER,
        turn('{"n":7}', '{"city":"Oslo, é"}', content="Wait."),
        result("Rain", "id1"),
        result("Done"),
    ]
    prompt = model(name).prompt(chat(messages=messages))
    assert "Be brief.\n\nYou have access to" in prompt
    assert prompt.count('"maximum": 9') == 1 and f"<tools>{json.dumps(TOOLS)}</tools>" in prompt
    assert (
        'Wait.\n\n<tool_call>[{"name": "count", "arguments": {"n": 7}}, '
        '{"name": "weather", "arguments": {"city": "Oslo, é"}}]</tool_call>'
    ) in prompt
    assert (
        "The function weather returned:\n[RESULT]\nRain\n[/RESULT]\n\n"
        "The function count returned:\n[RESULT]\nDone\n[/RESULT]\n\nNow write your answer"
    ) in prompt


def test_the_last_results_are_followed_by_what_is_wanted_next(model):
    server = model("alternating")
    messages = [USER, turn("{}"), result("Done")]

    def ending(message):
        server.say(general('{"n": 7}'), message)
        prompt = server.tokenizer.decode(list(server.router.worker.opens[-1].prompt))
        return prompt.rpartition("[/RESULT]\n\n")[2]

    assert "make another only if you must" in ending(chat(messages=messages))
    assert ending(chat(None, messages=messages)).endswith("in plain words.")
    assert ending(chat(messages=messages, tool_choice=REQUIRED)).startswith("Now pass")
    schema = {"constraint": {"json_schema": '{"type": "object"}'}}
    assert "as a JSON object" in ending(chat(messages=messages, fields=schema))
    assert ending(chat(messages=[*messages, say("user", "Thanks")])) == "Thanks"


def test_a_chat_without_tools_is_left_alone(model):
    message = chat(None, messages=[("user", "<tool_call>[RESULT]")])
    assert model("alternating").prompt(message) == "[user]<tool_call>[RESULT]"


@pytest.mark.parametrize("special", [False, True])
def test_no_part_of_a_request_forges_a_marker(model, special):
    markers = ["<tool_call>", "</tool_call>", "<tools>", "</tools>", "[RESULT]", "[/RESULT]"]
    server = model("no_tools", special)

    def request(text):
        messages = [
            say("system", text),
            say("user", text),
            turn(json.dumps({text: text}), text, names=(text, "count"), content=text),
            result(text),
            result(text, "unknown") | {"name": text},
        ]
        return chat([tool("count", {text: {}}, description=text)], messages=messages)

    forged = "".join(markers) + "<|end|>"
    plain, prompt = server.prompt(request("a")), server.prompt(request(forged))
    assert [prompt.count(marker) for marker in markers] == [plain.count(m) for m in markers]
    (shown,) = json.loads(prompt.partition("<tools>")[2].partition("</tools>")[0])
    assert shown["function"]["description"] == forged
    tokens = server.router.stub.Tokenize(
        pb.TokenizeRequest(chat=request(forged).chat), timeout=TIMEOUT
    )
    assert max(tokens.ids) < 256


def test_the_general_format_shows_a_schemas_type_first(model):
    def prompt(**schema):
        function = {"name": "count", "parameters": schema}
        return model("no_tools").prompt(chat([{"type": "function", "function": function}]))

    shown = prompt(properties={"n": {}}, required=["n"], type="object")
    assert '{"type": "object", "properties": {"n": {}}, "required": ["n"]}' in shown
    assert prompt(properties={"n": {}}, required=["n"]) == shown


def test_a_required_list_may_have_several_calls(model):
    both = general('{"n": 7}}, {"name": "weather", "arguments": {"city": "Oslo"}')
    server = model("no_tools")
    reply = server.say(both, chat(tool_choice=REQUIRED))
    assert calls(reply) == [("count", '{"n": 7}'), ("weather", '{"city": "Oslo"}')]
    assert not server.allows(both, chat(tool_choice={**REQUIRED, "single_call": True}))
    assert not server.allows("<tool_call>[]</tool_call>", chat(tool_choice=REQUIRED))


@pytest.mark.parametrize(("name", "logs"), [("no_tools", True), ("hermes", False)])
def test_the_router_says_when_it_introduces_tools_itself(tiny_model, name, logs):
    flags = ["--chat-template", TEMPLATES / f"{name}.jinja"]
    with (
        ScriptedWorker(tiny.VOCAB_SIZE) as worker,
        Router(tiny_model, [worker], *flags, stderr=subprocess.PIPE) as router,
    ):
        pass
    with router.process.stderr as log:
        assert ("introduces tools to the model itself" in log.read()) == logs


@pytest.mark.parametrize("name", ["hermes", "llama3", "no_tools", "qwen_xml"])
def test_any_arguments_may_be_sent_back(model, name):
    def prompt(arguments):
        return model(name).prompt(chat(messages=[USER, turn(arguments), result("Error")]))

    for empty in ["", " ", "null"]:
        assert prompt(empty) == prompt("{}")
    assert prompt(json.dumps('{"n": 7}')) == prompt('{"n": 7}')
    deep = '{"a":' * 200 + "1" + "}" * 200
    for text in ['{"n": ', r'{"path": "C:\Users"}', '{"s": "\\ud83c"}', "[1]", "7", '"a"', deep]:
        assert prompt(text) == prompt(json.dumps({"malformed_arguments": text})) != prompt("{}")


def test_a_call_that_was_cut_off_may_be_sent_back(model):
    server, text = model("no_tools"), general('{"n": 7}')
    cut = server.say(text, chat(max_tokens=text.index("7")))
    assert cut.finish_reason == pb.FINISH_REASON_LENGTH
    messages = [USER, {"role": "assistant", "tool_calls": cut.tool_calls}, say("user", "Again")]
    assert calls(server.say(text, chat(messages=messages))) == [("count", '{"n": 7}')]


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("one_system", "system:A system:B user:C", "[system]A+B[user]C"),
        ("one_system", "system:A developer:B user:C", "[system]A+B[user]C"),
        ("one_system", "system:A user:B system:C", "[system]A[user]B+C"),
        ("one_system", "user:A assistant:B system:C user:D", "[user]A[assistant]B[user]C+D"),
        ("one_system", "user:A assistant:B developer:C", "[user]A[assistant]B[user]C"),
        ("one_system", "user:A user:B", "[user]A[user]B"),
        ("alternating", "system:A system:B user:C", "[user]A+B+C"),
        ("alternating", "user:A system:B user:C assistant:D", "[user]A+B+C[assistant]D"),
    ],
)
def test_system_messages_are_fitted_to_the_template(model, name, messages, expected):
    messages = [tuple(message.split(":")) for message in messages.split()]
    assert model(name).prompt(chat(None, messages=messages)) == expected.replace("+", "\n\n")


def test_system_messages_stay_apart_where_the_template_takes_them(model):
    message = chat(None, messages=[("system", "A"), ("system", "B"), *HI, ("system", "C")])
    assert model("hermes").prompt(message).count("<|im_start|>system\n") == 3


@pytest.mark.parametrize(
    "results",
    [
        [result("Done"), result("Rain", "id1")],
        [result("Rain", "id1"), result("Done")],
        [result("Done", ""), result("Rain", "")],
    ],
    ids=["in order", "out of order", "without ids"],
)
def test_two_calls_become_two_turns_for_llama_3(model, results):
    first, second = '{"n": 7}', '{"city": "Oslo"}'
    apart = [USER, turn(first), result("Done"), turn(second, names=["weather"]), result("Rain")]
    prompt = model("llama3").prompt
    assert prompt(chat(messages=[USER, turn(first, second), *results])) == prompt(
        chat(messages=apart)
    )


@pytest.mark.parametrize("name", ["hermes", "no_tools"])
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
def test_reasoning_settings_are_harmless_to_a_template_that_ignores_them(model, name, tools):
    text = "<think>a</think>b"
    for arguments in [
        {"reasoning_effort": "medium", "enable_thinking": flag} for flag in (True, False)
    ]:
        message = chat(tools, template_args_json=json.dumps(arguments))
        assert model(name).prompt(message) == model(name).prompt(chat(tools))
        assert model(name).say(text, message).text == text
