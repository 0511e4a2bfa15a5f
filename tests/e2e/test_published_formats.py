"""The formats of SmolLM3, Gemma 4, gpt-oss, GLM-4.5, MiniMax M2 and Mistral, through a real router.

The templates are the published ones, but for MiniMax's. mistral-common writes Mistral's older ones.
"""

import json
import re
import shutil
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache

import openai
import pytest
import transformers
from mistral_common.integrations.chat_templates.chat_templates import generate_chat_template
from mistral_common.tokens.tokenizers.base import TokenizerVersion

from e2e.scripted_family import ARGUMENTS, JSON, PARAMETERS, TOOLS, Family, Served, chat
from e2e.scripted_worker import ScriptedWorker
from harness.protos import pb
from harness.server import ids, request, route
from harness.templates import TEMPLATES, published_templates, smollm3_folder

HI = [{"role": "user", "content": "Hi"}]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
REQUIRED = {"mode": pb.TOOL_MODE_REQUIRED}
MISTRAL_MARKERS = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]", "[INST]", "</s>")


def published(name):
    return lambda: (published_templates() / f"{name}.jinja").read_text()


def mistral_template(version):
    unused = ["default_system_prompt", "model_settings_fields", "reasoning_effort_values"]
    return lambda: generate_chat_template(
        tokenizer_version=TokenizerVersion(version),
        thinking_support=version == "v13",
        use_special_token_variables=True,
        **dict.fromkeys(["spm", "image_support", "audio_support", "plain_thinking_support"], False),
        **dict.fromkeys([*unused, "reasoning_effort_default"]),
    )


@dataclass
class Format:
    model_type: str
    template: callable
    end: str
    thought: str  # The reasoning "Hm.", or nothing if the model has none.
    call: str  # Of find with ARGUMENTS.
    markers: tuple = ()
    gap: str = ""  # Between text and calls.
    answer_head: str = ""
    call_end: str | None = None  # What ends a reply with calls, if not `end`.
    shown: str | None = None  # How the next prompt has the thought and the call, if not as said.

    def with_call(self, call=None):
        return self.thought + (call or self.call) + (self.call_end or self.end)

    def with_answer(self, text):
        return self.thought + self.answer_head + text + self.end


MISTRAL = Format(
    "mistral3",
    published("mistral_medium_3_5_v2"),
    "</s>",
    "[THINK]Hm.[/THINK]",
    f"[TOOL_CALLS]find[ARGS]{JSON}",
    MISTRAL_MARKERS,
)
FORMATS = {
    "smollm3": Format(
        "smollm3",
        lambda: (smollm3_folder() / "chat_template.jinja").read_text(),
        "<|im_end|>",
        "<think>Hm.</think>\n",
        f'<tool_call>\n{{"name": "find", "arguments": {JSON}}}\n</tool_call>',
        gap="\n",
    ),
    "gemma4": Format(
        "gemma4",
        published("gemma4_v10"),
        "<turn|>",
        "<|channel>thought\nHm.\n<channel|>",
        '<|tool_call>call:find{_id:<|"|>12<|"|>,n:7}<tool_call|>',
        (
            *("<|turn>", "<turn|>", "<|channel>", "<channel|>", '<|"|>'),
            *("<|tool_call>", "<tool_call|>", "<|tool_response>"),
        ),
        call_end="<|tool_response>",
    ),
    "gpt-oss": Format(
        "gpt_oss",
        published("gptoss"),
        "<|return|>",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.find <|constrain|>json<|message|>{JSON}",
        answer_head="<|channel|>final<|message|>",
        call_end="<|call|>",
        shown="<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
        f" to=functions.find<|channel|>commentary json<|message|>{JSON}<|call|>",
    ),
    "glm-4.5": Format(
        "glm4_moe",
        published("glm4moe"),
        "<|observation|>",
        "\n<think>Hm.</think>\n",
        "<tool_call>find\n<arg_key>_id</arg_key>\n<arg_value>12</arg_value>\n"
        "<arg_key>n</arg_key>\n<arg_value>7</arg_value>\n</tool_call>",
        gap="\n",
    ),
    "minimax-m2": Format(
        "minimax_m2",
        (TEMPLATES / "minimax_m2.jinja").read_text,
        "[e~[",
        "Hm.\n</think>\n\n",
        '\n<minimax:tool_call>\n<invoke name="find">\n<parameter name="_id">12</parameter>\n'
        '<parameter name="n">7</parameter>\n</invoke>\n</minimax:tool_call>',
        ("]~b]", "[e~[", "<minimax:tool_call>", "</minimax:tool_call>"),
    ),
    "mistral": MISTRAL,
    "mistral-v13": replace(MISTRAL, template=mistral_template("v13")),
    # Like Ministral 3's, this one takes reasoning only as a part of the content.
    "mistral-parts": replace(
        MISTRAL, template=lambda: mistral_template("v13")().replace("reasoning_content", "unread")
    ),
    "mistral-v11": replace(
        MISTRAL,
        template=mistral_template("v11"),
        thought="",
        shown=f"[TOOL_CALLS]find[CALL_ID]$ID[ARGS]{JSON}</s>[TOOL_RESULTS]$ID",
    ),
    "mistral-v3": replace(
        MISTRAL,
        template=mistral_template("v3"),
        thought="",
        call=f'[TOOL_CALLS][{{"name": "find", "arguments": {JSON}, "id": "abcdefghi"}}]',
        shown=f'[TOOL_CALLS][{{"name": "find", "arguments": {JSON}, "id": "$ID"}}]</s>',
    ),
}


def start(stack, folder, form):
    # SmolLM3's calls are part of a message's text, and its tokenizer does not call these special.
    markers = () if form.model_type == "smollm3" else (form.thought + form.call, form.call_end)
    family = Family(
        {"model_type": form.model_type},
        form.template(),
        form.end,
        calls=repr(markers),
        results="",
        thought="",
        markers=form.markers,
    )
    left_out = ("<think>", "</think>", "<tool_call>", "</tool_call>") if not markers else ()
    model = Served(stack, folder, family, left_out=left_out)
    model.form = form
    return model


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with ExitStack() as stack:
        yield cache(lambda name: start(stack, tmp_path_factory.mktemp("format"), FORMATS[name]))


@pytest.fixture(params=FORMATS)
def model(request, served):
    return served(request.param)


def prompt_of(model, **fields):
    return model.encoding.decode(model.tokenize(chat(**fields)))


def test_a_round_trip(model):
    form = model.form
    reasoning = "Hm." if form.thought else ""
    said = model.script(form.with_call())
    choice = model.create(HI).choices[0]
    (call,) = choice.message.tool_calls
    assert getattr(choice.message, "reasoning_content", "") == reasoning
    assert (call.function.name, call.function.arguments) == ("find", JSON)
    assert (choice.message.content or "", choice.finish_reason) == ("", "tool_calls")
    first_prompt = model.last_prompt()

    deltas = [chunk.choices[0].delta for chunk in model.create(HI, stream=True)]
    assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == reasoning
    assert "".join(delta.content or "" for delta in deltas) == ""
    pieces = [piece for delta in deltas for piece in delta.tool_calls or []]
    assert (pieces[0].id, "".join(p.function.arguments for p in pieces)) == (call.id, JSON)

    result = {"role": "tool", "tool_call_id": call.id, "content": "FOUND"}
    model.create([*HI, choice.message, result])
    before = first_prompt + (form.shown or said).replace("$ID", call.id)
    assert model.last_prompt()[: len(before)] == before
    assert "FOUND" in model.last_prompt()[len(before) :]


def test_an_answer(model):
    model.script(model.form.with_answer("Yes. Hm. No"))
    for tools in (TOOLS, STRICT, []):
        reply = model.router.generate(chat(tools=tools))
        assert (reply.text, reply.finish_reason) == ("Yes. Hm. No", pb.FINISH_REASON_STOP)
    message = chat()
    message.stopping.stop_strings.append("Hm")
    reply = model.router.generate(message)
    assert (reply.reasoning, reply.text) == ("Hm." if model.form.thought else "", "Yes. ")


def test_text_and_calls_of_other_clients_are_shown_in_order(model):
    calls = [{"id": f"call_{name}", "name": "find"} for name in "AB"]
    for call in calls:
        call["arguments_json"] = json.dumps({"_id": call["id"].upper()})
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"GOT_{n}"} for n in "BA"]
    text = "" if model.form is FORMATS["mistral-v3"] else "WAIT"  # That template refuses any.
    turn = {"role": "assistant", "content": text, "reasoning": "Hm.", "tool_calls": calls}
    prompt = prompt_of(model, messages=[*HI, turn, *results])
    assert prompt.index(text) < prompt.index("CALL_A") < prompt.index("CALL_B")
    if text:
        assert prompt.index("GOT_A") < prompt.index("GOT_B")
    else:
        assert re.findall(r'"(?:call_)?id": "(\w+)"', prompt) == [f"c0000000{n}" for n in "0110"]


@pytest.mark.parametrize("fields", [{"tool_choice": REQUIRED}, {"tools": STRICT}])
def test_a_required_or_strict_call_must_fit_its_schema(model, fields):
    form = model.form
    model.script(form.with_call())
    assert model.allows(chat(**fields))
    (call,) = model.router.generate(chat(**fields)).tool_calls
    assert json.loads(call.arguments_json) == ARGUMENTS
    model.script(form.with_call(form.call.replace("7", "77")))
    assert not model.allows(chat(**fields))
    model.script(form.with_answer("Hi"))
    assert model.allows(chat(**fields)) == ("tools" in fields)


@pytest.mark.parametrize("tools", [[], TOOLS])
def test_a_constraint_holds_after_the_reasoning(model, tools):
    message = chat(tools=tools, constraint={"json_schema": json.dumps(PARAMETERS)})
    model.script(model.form.with_answer('{"n": 1}'))
    assert not model.allows(message)
    answer = json.dumps({"_id": model.form.thought})
    model.script(model.form.with_answer(answer))
    reply = model.router.generate(message)
    assert (reply.reasoning, reply.text) == ("Hm." if model.form.thought else "", answer)


def test_a_continued_answer_is_text(model):
    model.script("12" + model.form.end)
    messages = [*HI, {"role": "assistant", "content": "It is"}]
    for constraint in (None, {"regex": "[0-9]+"}):
        message = chat(messages=messages, continue_final_message=True, constraint=constraint)
        reply = model.router.generate(message)
        assert (reply.reasoning, reply.text) == ("", "12")


def test_what_a_user_or_a_tool_wrote_stays_text(model):
    def markup(text):
        turn = {"role": "assistant", "tool_calls": [{"id": "a", "name": "find"}]}
        result = {"role": "tool", "tool_call_id": "a", "content": text}
        tools = [{"type": "function", "function": {"name": "find", "description": text}}]
        messages = [{"role": "user", "content": text}, turn, result]
        tokens = model.tokenize(chat(messages=messages, tools=tools))
        return [token for token in tokens if token > 256]

    assert markup(model.form.with_call() + "".join(model.form.markers)) == markup("Hi") != []


@pytest.mark.parametrize(
    ("name", "arguments", "shown"),
    [
        ("gpt-oss", {}, "Reasoning: medium"),
        ("gpt-oss", {"enable_thinking": True}, "Reasoning: medium"),
        ("gpt-oss", {"enable_thinking": False}, "Reasoning: low"),
        ("gpt-oss", {"reasoning_effort": "minimal"}, "Reasoning: low"),
        ("gpt-oss", {"reasoning_effort": "xhigh"}, "Reasoning: high"),
        ("mistral", {}, '"reasoning_effort": "none"'),
        ("mistral", {"enable_thinking": True}, '"reasoning_effort": "high"'),
        ("mistral", {"reasoning_effort": "medium"}, '"reasoning_effort": "high"'),
        ("mistral", {"enable_thinking": False}, '"reasoning_effort": "none"'),
    ],
)
def test_efforts(served, name, arguments, shown):
    model = served(name)
    assert shown in prompt_of(model, arguments=arguments)
    _, error = model.router.refusal(chat(arguments={"reasoning_effort": "some"}))
    assert "reasoning_effort must be one of" in error


def test_smollm3s_reasoning_is_its_answer_if_it_gives_no_other(served):
    model = served("smollm3")
    for said, text in [("<think>A", "A"), ("<think>A</think>\n", "A"), ("<think>A</think>B", "B")]:
        model.script(said + model.form.end)
        reply = model.router.generate(chat())
        assert (reply.reasoning, reply.text) == ("A", text)
    model.script("<think>A" + model.form.end)
    cut_off = chat()
    cut_off.stopping.max_tokens = len("<think>A")
    for message in (cut_off, chat(tools=[])):
        reply = model.router.generate(message)
        assert (reply.reasoning, reply.text) == ("A", "")


def test_gpt_oss_takes_a_choice_whose_default_is_a_number(served):
    parameters = {"properties": {"n": {"type": "integer", "enum": [1, 2], "default": 2}}}
    tools = [{"type": "function", "function": {"name": "find", "parameters": parameters}}]
    assert "// default: 2" in prompt_of(served("gpt-oss"), tools=tools)


def test_a_long_limit_on_gemmas_strings_is_checked_at_the_end(served):
    model = served("gemma4")
    parameters = {"properties": {"_id": {"type": "string", "maxLength": 17}, "n": {}}}
    message = chat(
        tools=[
            tool | {"function": tool["function"] | {"parameters": parameters}} for tool in STRICT
        ]
    )
    model.script(model.form.with_call(model.form.call.replace("12", "a" * 17)))
    assert model.allows(message)
    model.script(model.form.with_call(model.form.call.replace("12", "a" * 18)))
    assert "maxLength" in model.router.refusal(message)[1]


def test_gemma_reasons_again_after_a_result(served):
    model = served("gemma4")
    model.script("Hm.<channel|>Yes<turn|>")
    turn = {"role": "assistant", "content": "Wait.", "tool_calls": [{"id": "a", "name": "find"}]}
    reply = model.router.generate(chat(messages=[*HI, turn, {"role": "tool", "tool_call_id": "a"}]))
    assert model.last_prompt().endswith("<tool_response|><|channel>thought\n")
    assert (reply.reasoning, reply.text) == ("Hm.", "Yes")


def test_a_system_message_outlasts_a_template_that_drops_it_before_a_result(tmp_path):
    """Mistral Nemo's does."""
    only_users = "{% if messages[-1].role != 'user' %}"
    only_users += (
        "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}{% endif %}"
    )
    form = replace(MISTRAL, template=lambda: only_users + mistral_template("v3")())
    turn = {"role": "assistant", "tool_calls": [{"id": "a", "name": "find"}]}
    messages = [{"role": "system", "content": "BRIEF"}, *HI, turn, {"role": "tool", "content": "1"}]
    with ExitStack() as stack:
        assert "[INST]BRIEF\n\nHi" in prompt_of(start(stack, tmp_path, form), messages=messages)


def test_enable_thinking_reaches_kimis_template(tmp_path):
    template = (TEMPLATES / "kimi_k2.jinja").read_text().replace("enable_thinking", "thinking")
    config = {"model_type": "kimi_k25", "text_config": {"model_type": "deepseek_v3"}}
    with ExitStack() as stack:
        model = Served(stack, tmp_path, Family(config, template, "<|im_end|>", "", ""))
        assert prompt_of(model).endswith("<think>")
        assert prompt_of(model, arguments={"enable_thinking": False}).endswith("</think>")


def test_gemma_3s_config_may_leave_out_its_vocabulary(tiny_model, tmp_path):
    shutil.copy(tiny_model / "tokenizer.json", tmp_path)
    config = {"model_type": "gemma3", "eos_token_id": [1, 106], "text_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    size = transformers.Gemma3TextConfig().vocab_size
    with ScriptedWorker(size) as worker, route(tmp_path, [worker]) as router:
        worker.script = [size - 1, 106, 7]
        assert ids(router.generate(request("Hi"))) == [size - 1, 106]


def test_images_and_audio_are_refused_by_name(served):
    client = served("gemma4").client
    result = {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}
    output = {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image"}]}

    def user(part):
        return [{"role": "user", "content": [part if isinstance(part, dict) else {"type": part}]}]

    for path, body, name in [
        ("chat/completions", {"messages": user("image_url")}, "image_url"),
        ("chat/completions", {"messages": user("input_audio")}, "input_audio"),
        ("chat/completions", {"messages": [HI[0] | {"images": ["AA=="]}]}, "images"),
        ("responses", {"input": user("input_image")}, "input_image"),
        ("responses", {"input": user("input_audio")}, "input_audio"),
        ("responses", {"input": [output]}, "input_image"),
        ("messages", {"messages": user("image"), "max_tokens": 1}, "image"),
        ("messages", {"messages": user(result), "max_tokens": 1}, "image"),
    ]:
        with pytest.raises(openai.BadRequestError, match=name):
            client.post(f"/{path}", body=body, cast_to=object)
