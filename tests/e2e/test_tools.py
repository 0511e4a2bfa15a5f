"""Tool calls and reasoning over gRPC: scripted outputs, and the real model under a grammar."""

import json
import re
import shutil
from contextlib import ExitStack
from functools import cache

import grpc
import openai
import pytest
import tokenizers
import transformers

from e2e.scripted_worker import ScriptedWorker
from harness import tiny
from harness.protos import pb
from harness.server import TIMEOUT, ids, request, route
from harness.templates import TEMPLATES

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]
HI = [("user", "Hi")]
REQUIRED = {"mode": pb.TOOL_MODE_REQUIRED}


def tool(name, properties, **fields):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    parameters["additionalProperties"] = False
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


COUNT = {"n": {"type": "integer", "minimum": 0, "maximum": 9}}
TOOLS = [tool("count", COUNT), tool("weather", {"city": {"enum": ["Oslo", "Rome"]}})]
STRICT_TOOLS = [tool("count", COUNT, strict=True), TOOLS[1]]


def hermes(arguments, name="count"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def llama3(arguments, name="count"):
    return f'{{"name": "{name}", "parameters": {arguments}}}'


FORMATS = {"hermes": hermes, "llama3": llama3}


def chat(tools=TOOLS, *, max_tokens=400, messages=HI, thinking=None, fields=None, **chat_fields):
    if tools is not None:
        chat_fields["tools_json"] = json.dumps(tools)
    if thinking is not None:
        chat_fields["template_args_json"] = json.dumps({"enable_thinking": thinking})
    if isinstance(messages[0], dict):
        chat_fields["messages"], messages = messages, HI
    fields = {"sampling": {"seed": 0}, **(fields or {})}
    return request(messages, max_tokens, chat=chat_fields, **fields)


def calls(reply):
    return [(call.name, call.arguments_json) for call in reply.tool_calls]


def joined(pieces):
    """What a client makes of pieces: text, reasoning, [id, name, arguments]s and finish reason."""
    found = []
    for call in (call for piece in pieces for call in piece.tool_calls):
        if call.index == len(found):
            assert call.id and call.name
            found.append([call.id, call.name, ""])
        else:
            assert not call.id and not call.name
        found[call.index][2] += call.arguments_json
    text = "".join(piece.text for piece in pieces)
    return text, "".join(piece.reasoning for piece in pieces), found, pieces[-1].finish_reason


class Scripted:
    """A router whose model says what it is told to, in bytes and perhaps special markers."""

    def __init__(self, router, folder):
        self.router = router
        self.folder = folder
        self.tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    def say(self, text, message):
        """The reply, which is checked against the streamed one."""
        self.router.worker.script = [*self.tokenizer.encode(text).ids, tiny.END]
        reply = self.router.generate(message)
        assert joined(list(self.router.stream(message))) == joined([reply])
        return reply

    def allows(self, text, message):
        """Whether the request's grammar lets the model say `text` and end."""
        try:
            reply = self.say(text, message)
        except grpc.RpcError as error:
            assert "bad winner" in error.details()
            return False
        return self.tokenizer.decode(ids(reply), False).removesuffix("<|end|>") == text

    def prompt(self, message):
        reply = self.router.stub.Tokenize(pb.TokenizeRequest(chat=message.chat), timeout=TIMEOUT)
        return self.tokenizer.decode(list(reply.ids), skip_special_tokens=False)


@pytest.fixture(scope="module")
def model(tiny_model, tmp_path_factory):
    """Gives the Scripted of a template's name. With `special`, markers are special tokens."""
    marked = shutil.copytree(tiny_model, tmp_path_factory.mktemp("marked") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(marked / "tokenizer.json"))
    tokenizer.add_special_tokens([*MARKERS, "<|other|>"])
    tokenizer.save(str(marked / "tokenizer.json"))
    with ExitStack() as stack:

        @cache
        def start(template, special=False):
            folder = marked if special else tiny_model
            worker = stack.enter_context(ScriptedWorker(tiny.VOCAB_SIZE))
            flags = ["--chat-template", TEMPLATES / f"{template}.jinja"]
            return Scripted(stack.enter_context(route(folder, [worker], *flags)), folder)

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
        ("no_tools", chat(), "template ignores tools"),
        ("no_tools", chat(None, messages=history()), "tool_calls, which the model's chat template"),
        ("python_calls", chat(), "none of the supported formats"),
        ("hermes", chat(None, tools_json="[oops"), "tools_json is not valid JSON"),
        ("hermes", chat([TOOLS[0], tool("a b", {})]), 'tools_json[1].function.name is "a b"'),
        ("hermes", chat([], tool_choice=REQUIRED), "tools_json has no tools"),
        ("hermes", chat(tool_choice={**REQUIRED, "name": "x"}), 'tool_choice.name is "x"'),
        ("hermes", chat(tool_choice={"name": "count"}), "needs the mode TOOL_MODE_REQUIRED"),
        ("hermes", chat(tool_choice={"mode": 9}), "tool_choice.mode is 9"),
        ("hermes", chat(tool_choice=REQUIRED, continue_final_message=True), "continue_final"),
        ("hermes", chat(tool_choice=REQUIRED, fields={"constraint": {"regex": "a"}}), "conflicts"),
        ("hermes", chat([tool("f", {"a": {"contains": {}}})], tool_choice=REQUIRED), "contains"),
        ("hermes", chat(messages=history(arguments_json="[]")), "tool_calls[0].arguments_json"),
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
    """The real model, which was not trained to call tools, behind a template that offers them."""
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
