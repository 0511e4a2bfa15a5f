"""Each family's folder, chat format, reasoning and calls, through a real router."""

import json
import re
from contextlib import ExitStack
from functools import cache

import pytest

from e2e.scripted_family import BOS, EOS, JSON, MARKUP, THINK, TOOLS, Family, Served, chat
from harness.protos import pb
from harness.server import request
from harness.templates import TEMPLATES


def shipped(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def without_tools(sample):
    """Like DeepSeek's own templates, it shows how calls look but ignores the tools."""
    loop = "{% for m in messages %}<｜User｜>{{ m.content }}{% endfor %}<｜Assistant｜>"
    return loop + "{# </think> <｜tool▁calls▁begin｜>" + sample + " #}"


def dsml(section):
    return (
        f'<｜DSML｜{section}>\n<｜DSML｜invoke name="find">\n'
        '<｜DSML｜parameter name="_id" string="true">12</｜DSML｜parameter>\n'
        '<｜DSML｜parameter name="n" string="false">7</｜DSML｜parameter>\n'
        f"</｜DSML｜invoke>\n</｜DSML｜{section}>"
    )


def k3(tag, body, attributes=""):
    return f"<|open|>{tag}{attributes}<|sep|>{body}<|close|>{tag}<|sep|>"


def k3_result(text, index):
    return k3("message", text, f' role="tool" tool="find" index="{index}"') + "<|end_of_msg|>"


FAMILIES = {
    "qwen3.5": Family(
        {"model_type": "qwen3_5", "text_config": {}},
        shipped("qwen_xml"),
        "<|im_end|>",
        "<tool_call>\n<function=find>\n<parameter=_id>\n12\n</parameter>\n"
        "<parameter=n>\n7\n</parameter>\n</function>\n</tool_call>",
        "\n<|im_start|>tool\nB<|im_end|>\n<|im_start|>tool\nA<|im_end|>\n",
        gap="\n\n",
        thought="Hm.\n</think>\n\n",
    ),
    "glm": Family(
        {"model_type": "glm_moe_dsa"},
        shipped("glm"),
        "<|observation|>",
        "<tool_call>find<arg_key>_id</arg_key><arg_value>12</arg_value>"
        "<arg_key>n</arg_key><arg_value>7</arg_value></tool_call>",
        "B<|observation|>A<|assistant|>",
    ),
    "deepseek-v3": Family(
        {"model_type": "deepseek_v3"},
        without_tools("```json"),
        EOS,
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>find\n"
        f"```json\n{JSON}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "<｜tool▁outputs▁begin｜><｜tool▁output▁begin｜>A<｜tool▁output▁end｜>\n"
        "<｜tool▁output▁begin｜>B<｜tool▁output▁end｜><｜tool▁outputs▁end｜>",
        thought="<think>Hm.</think>",
    ),
    "deepseek-v3.1": Family(
        {"model_type": "deepseek_v3"},
        without_tools("") + "{{ '<think>' if thinking else '</think>' }}",
        EOS,
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>find<｜tool▁sep｜>{JSON}"
        "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        "<｜tool▁output▁begin｜>A<｜tool▁output▁end｜><｜tool▁output▁begin｜>B<｜tool▁output▁end｜>",
    ),
    "deepseek-v3.2": Family(
        {"model_type": "deepseek_v32"},
        None,
        EOS,
        dsml("function_calls"),
        "\n\n<function_results>\n<result>A</result>\n<result>B</result>\n</function_results>\n\n",
        gap="\n\n",
    ),
    "deepseek-v4": Family(
        {"model_type": "deepseek_v4"},
        None,
        EOS,
        dsml("tool_calls"),
        "<｜User｜><tool_result>A</tool_result>\n\n<tool_result>B</tool_result><｜Assistant｜>",
        gap="\n\n",
    ),
    "kimi-k2": Family(
        {"model_type": "kimi_linear"},
        shipped("kimi_k2"),
        "<|im_end|>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.find:0"
        f"<|tool_call_argument_begin|>{JSON}<|tool_call_end|><|tool_calls_section_end|>",
        "<|im_system|>tool<|im_middle|>## Return of functions.find:1\nB<|im_end|>"
        "<|im_system|>tool<|im_middle|>## Return of functions.find:0\nA<|im_end|>",
    ),
    "kimi-k3": Family(
        {"model_type": "kimi_k3", "text_config": {"model_type": "kimi_linear"}},
        None,
        "<|end_of_msg|>",
        k3(
            "tools",
            k3(
                "call",
                k3("argument", "12", ' key="_id" type="string"')
                + k3("argument", "7", ' key="n" type="number"'),
                ' tool="find" index="1"',
            ),
        ),
        k3_result("A", 1) + k3_result("B", 2),
        thought="Hm.<|close|>think<|sep|><|open|>response<|sep|>",
        answer="{text}<|close|>response<|sep|>{calls}<|close|>message<|sep|>",
    ),
}

# Laid out as the releases' encoders are, in words of our own.
DEEPSEEK_ENCODER = '''
"""It's a docstring."""
unrelated = {"max": "no", 'quote': '"'}  # Don't read "this".
EFFORTS: dict[str, str] = {
    "high": "Reasoning Effort: some.\\n",
    "max": (
        "Reasoning Effort: "  # Joined.
        'all of "it".\\n'
    ),
}
TOOLS = """## Tools
Use "<{dsml_token}invoke>" after {thinking_end_token}, 100%}:\\
 {tool_schemas}
"""
"Not joined."
'''
KIMI_ENCODER = r"""
def declare(tools, effort):
    yield message("tool-declare", ("# Tools\n" "These:\n"
                                   f"{compact(tools)}\n"))
    yield message("thinking-effort", "Think with " f"`thinking_effort={effort}`.")
    yield message("tool-choice", "Obey `tool_choice=required`.")
"""
ENCODERS = {
    "deepseek_v32": ("encoding/encoding_dsv32.py", DEEPSEEK_ENCODER),
    "deepseek_v4": ("encoding/encoding_dsv4.py", DEEPSEEK_ENCODER.replace("\n", "\r\n")),
    "kimi_k3": ("encoding_k3.py", KIMI_ENCODER),
}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(
            lambda name: Served(stack, tmp_path_factory.mktemp("family"), FAMILIES[name], ENCODERS)
        )


@pytest.fixture(params=FAMILIES)
def model(request, served):
    return served(request.param)


def test_a_round_trip(model):
    said = model.will_say("Wait.", model.family.calls)
    messages = [{"role": "user", "content": "Hi"}]
    choice = model.create(messages).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "Wait.")
    assert (call.function.name, call.function.arguments) == ("find", JSON)
    assert choice.finish_reason == "tool_calls"
    first_prompt = model.last_prompt()
    assert "find" in first_prompt

    deltas = [chunk.choices[0].delta for chunk in model.create(messages, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hm."
    assert "".join(delta.content or "" for delta in deltas) == "Wait."
    pieces = [piece for delta in deltas for piece in delta.tool_calls or []]
    assert (pieces[0].id, "".join(p.function.arguments for p in pieces)) == (call.id, JSON)

    # The next prompt has the reply as it was written, less the reasoning that V3 drops.
    model.create(
        [*messages, choice.message, {"role": "tool", "tool_call_id": call.id, "content": ""}]
    )
    prompt = model.last_prompt()
    if "<｜tool▁sep｜>" in said:
        assert said.removeprefix(model.family.thought) in prompt and "Hm." not in prompt
    else:
        assert prompt.startswith(first_prompt + said)


def test_results_that_come_out_of_order_find_their_calls(model):
    calls = [{"id": name, "name": "find"} for name in "AB"]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "BA"]
    messages = [{"role": "user"}, {"role": "assistant", "tool_calls": calls}, *results]
    for tools in (TOOLS, []):
        prompt = model.encoding.decode(model.tokenize(chat(tools=tools, messages=messages)))
        assert model.family.end + model.family.results in prompt


def test_a_required_call_must_fit_its_schema(model):
    message = chat(tool_choice={"mode": pb.TOOL_MODE_REQUIRED})
    good = model.family.calls
    for text, calls, allowed in [
        ("", good, True),
        ("Hi", "", False),
        ("", good.replace("7", "77"), False),
    ]:
        model.will_say(text, calls)
        assert model.allows(message) == allowed


def test_a_constraint_holds_after_the_reasoning(model):
    message = chat(constraint={"regex": "[0-9]{2}"})
    model.will_say("1x")
    assert not model.allows(message)
    model.will_say("12")
    reply = model.router.generate(message)
    assert (reply.reasoning, reply.text, reply.finish_reason) == (
        "Hm.",
        "12",
        pb.FINISH_REASON_STOP,
    )


def test_an_answer_without_tools_or_reasoning(model):
    for constraint in (None, {"regex": "Yes"}):
        model.will_say("Yes", thought=False)
        reply = model.router.generate(chat("Hi", {"enable_thinking": False}, [], constraint))
        assert (reply.reasoning, reply.text) == ("", "Yes")
    model.router.worker.script = model.encoding.encode("a<|other_end|>b", allowed_special="all")
    assert len(model.router.generate(chat()).tokens) == 2


def test_stop_strings_apply_to_the_answer_alone(model):
    model.will_say("Yes. Hm. No")
    for stop, text in [("Hm", "Yes. "), ("\n\n", "Yes. Hm. No"), ("think", "Yes. Hm. No")]:
        message = chat(tools=[])
        message.stopping.stop_strings.extend([stop, "response"])
        reply = model.router.generate(message)
        assert (reply.reasoning, reply.text) == ("Hm.", text)
    message = chat(tools=[], raw_output=True)
    message.stopping.stop_strings.append("Hm")
    assert model.router.generate(message).text == model.family.thought.split("Hm")[0]


def test_a_blank_line_after_empty_reasoning_is_no_stop(served):
    model = served("qwen3.5")
    said = "\n\n</think>\n\nYes\n\nNo"
    model.router.worker.script = model.encoding.encode(said, allowed_special="all")
    message = chat(tools=[])
    message.stopping.stop_strings.append("\n\n")
    reply = model.router.generate(message)
    assert (reply.reasoning, reply.text, reply.stop_string) == ("", "Yes", "\n\n")


@pytest.mark.parametrize("name", ["kimi-k2", "kimi-k3"])
def test_kimis_markers_are_text_unless_its_config_calls_them_special(tmp_path, name):
    family = FAMILIES[name]
    ordinary = re.findall(MARKUP, family.thought + family.calls)
    with ExitStack() as stack:
        model = Served(stack, tmp_path, family, ENCODERS, ordinary)
        said = model.will_say(BOS + "Hi", family.calls)
        text = model.router.generate(request("Hi", 999)).text
        assert text == said.replace(BOS, "").removesuffix(family.end)
        test_a_round_trip(model)
        test_a_required_call_must_fit_its_schema(model)
        test_what_a_user_typed_stays_text(model)


def test_what_a_user_typed_stays_text(model):
    def markup(text):
        return [token for token in model.tokenize(chat(text)) if token > 256]

    assert markup(model.will_say("Hi", model.family.calls)) == markup("Hi") != []


def test_k3_tokenizes_attribute_values_apart(served):
    model = served("kimi-k3")
    message = {"role": "user", "name": '_"&', "content": '"_\ufdd0'}
    tokens = model.tokenize(chat(arguments={"thinking": False}, tools=[], messages=[message]))
    opening = '<|open|>message role="assistant"<|sep|><|open|>response<|sep|>'
    turn = k3("message", '"_\ufdd0', ' role="user" name="_&quot;&amp;"')
    assert model.encoding.decode(tokens) == turn + "<|end_of_msg|>" + opening
    assert tokens.count(256) == 1


@pytest.mark.parametrize(
    ("name", "fields", "shown"),
    [
        ("kimi-k3", {"arguments": {}}, "`thinking_effort=max`"),
        ("kimi-k3", {"arguments": {"reasoning_effort": "low"}}, "`thinking_effort=low`"),
        ("kimi-k3", {"arguments": {"reasoning_effort": "medium"}}, "`thinking_effort=high`"),
        ("deepseek-v4", {"arguments": THINK | {"reasoning_effort": "medium"}}, "Effort: some.\n"),
        ("kimi-k3", {"tool_choice": {"mode": pb.TOOL_MODE_REQUIRED}}, "`tool_choice=required`"),
        ("deepseek-v4", {"arguments": THINK | {"reasoning_effort": "high"}}, "Effort: some.\n"),
        ("deepseek-v4", {"arguments": THINK | {"reasoning_effort": "max"}}, 'all of "it".\n'),
    ],
)
def test_settings_of_built_in_formats(served, name, fields, shown):
    model = served(name)
    assert shown in model.encoding.decode(model.tokenize(chat(**fields)))
    assert shown not in model.encoding.decode(model.tokenize(chat(arguments={"thinking": False})))
    _, error = model.router.refusal(chat(arguments={"reasoning_effort": "some"}))
    assert "effort must be low, high or max" in error
    _, error = model.router.refusal(chat(messages=[{"role": "critic"}]))
    assert "the role critic is unknown" in error


def test_instructions_come_from_the_folders_encoder(served):
    model = served("deepseek-v4")
    schema = json.dumps(TOOLS[0]["function"])
    assert model.encoding.decode(model.tokenize(chat())) == (
        f'{BOS}\n\n## Tools\nUse "<｜DSML｜invoke>" after </think>, 100%}}: {schema}\n'
        "<｜User｜>Hi<｜Assistant｜><think>"
    )


def test_without_its_encoder_a_family_refuses_only_what_needs_it(tmp_path):
    with ExitStack() as stack:
        model = Served(stack, tmp_path, FAMILIES["deepseek-v4"])
        assert "Hi" in model.encoding.decode(model.tokenize(chat(tools=[])))
        hardest = chat(arguments=THINK | {"reasoning_effort": "max"}, tools=[])
        for message in [chat(), hardest]:
            assert "needs its encoding_dsv4.py" in model.router.refusal(message)[1]
