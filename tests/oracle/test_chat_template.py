"""Prompts from real chat templates equal transformers', byte for byte."""

import json
import subprocess
from datetime import UTC, datetime

import pytest
from transformers import AutoTokenizer
from transformers.utils import chat_template_utils

from harness.templates import published_templates, smollm3_folder

NOW = datetime(2025, 3, 7, 9, 5, 1, tzinfo=UTC)
INJECTED = "<|injected|>"


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, arguments, number=1):
    function = {"name": name, "arguments": arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(name, content, number=1):
    return say("tool", content, name=name, tool_call_id=f"call0000{number}")


def tool(name, description, properties):
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def text_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


TOOLS = [
    tool(
        "weather",
        "it's <é> & more",
        {
            "z": {"type": "string", "description": 'A "city"\nor town', "enum": ["Oslo", "東京"]},
            "a": {"type": "integer", "description": "Days", "default": 3, "maximum": 2**64 - 1},
        },
    ),
    tool(
        "plot",
        f"Draws {INJECTED}.",
        {
            "points": {"type": "array", "description": "Values", "items": {"type": "number"}},
            "style": {
                "type": "object",
                "description": "Looks",
                "properties": {INJECTED: {"type": "boolean", "description": "Bold"}},
            },
            "scale": {"type": "number", "description": INJECTED, "minimum": 1e-7},
        },
    ),
]
NESTED = {"points": [1, 2.5, -1e21], "style": {INJECTED: True, "n": None}, "note": f"'{INJECTED}\n"}
SYSTEM = say("system", "Be brief.")
ASK = say("user", "What is the weather?")
TURNS = [ASK, say("assistant", "Where?"), say("user", "In Oslo.")]
CALL = [call("weather", {"z": "Oslo", "a": 2})]
SUNNY = result("weather", '{"sky": "clear"}')
THOUGHT = say("assistant", "Rain.", reasoning_content="Clouds.\n", thinking="Clouds.")
NO_PROMPT = {"add_generation_prompt": False}

CONVERSATIONS = {
    "one turn": {"messages": [ASK]},
    "system": {"messages": [SYSTEM, ASK]},
    "developer": {"messages": [say("developer", "Be brief."), ASK]},
    "turns": {"messages": [SYSTEM, *TURNS]},
    "finished": {"messages": TURNS[:2], "arguments": NO_PROMPT},
    "out of order": {"messages": [ASK, ASK, SYSTEM, say("critic", "No.")]},
    "empty": {"messages": [say("system", ""), say("user", ""), say("assistant", ""), ASK]},
    "unicode": {
        "messages": [
            say("system", "\u3000 Réponds 한글🙂 \n"),
            say("user", f"\n {INJECTED} e\u0301 \\ \"'\t{{{{ x }}}}\r\n\x00\u2028 "),
            say("assistant", f" ß {INJECTED}\xa0"),
            ASK,
        ]
    },
    "parts": {
        "messages": [
            say("system", text_parts("Be brief.")),
            say("user", text_parts("One ", INJECTED)),
            say("assistant", text_parts("Two")),
            say("user", [{"type": "image"}, *text_parts("Three")]),
        ]
    },
    "tools": {"messages": [ASK], "tools": TOOLS},
    "no tools": {"messages": [SYSTEM, ASK], "tools": []},
    "tool call": {
        "messages": [SYSTEM, ASK, say("assistant", "", tool_calls=CALL), SUNNY],
        "tools": TOOLS,
    },
    "tool call without content": {
        "messages": [ASK, say("assistant", None, tool_calls=CALL), SUNNY, *TURNS[1:]],
        "tools": TOOLS[:1],
    },
    "tool call as a string": {
        "messages": [ASK, say("assistant", "", tool_calls=[call("weather", '{"z": "é"}')]), SUNNY],
        "tools": TOOLS[:1],
    },
    "two tool calls": {
        "messages": [
            ASK,
            say("assistant", "Wait.", tool_calls=[call("plot", NESTED), call("weather", {}, 2)]),
            result("plot", INJECTED),
            result("weather", "clear", 2),
            say("assistant", "Done."),
        ],
        "tools": TOOLS,
        "arguments": NO_PROMPT,
    },
    "reasoning": {"messages": [ASK, THOUGHT, ASK, THOUGHT], "arguments": NO_PROMPT},
    "inline reasoning": {
        "messages": [ASK, say("assistant", f"<think>\n{INJECTED}\n</think>\n\nRain."), ASK]
    },
    "thinking on": {
        "messages": TURNS,
        "arguments": {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"},
    },
    "thinking off": {"messages": TURNS, "arguments": {"enable_thinking": False, "thinking": False}},
    "documents": {
        "messages": [ASK],
        "arguments": {"documents": [{"title": "Oslo", "text": INJECTED}], "date_string": INJECTED},
    },
    "continued": {"messages": [ASK, say("assistant", "It is ")], "continue_final_message": True},
    "continued parts": {
        "messages": [ASK, say("assistant", text_parts("It", " is"))],
        "continue_final_message": True,
    },
}


class FrozenClock:
    @staticmethod
    def now():
        return NOW.replace(tzinfo=None)


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return AutoTokenizer.from_pretrained(real_model)


@pytest.fixture(scope="module")
def templates():
    return sorted(published_templates().glob("*.jinja"))


@pytest.fixture
def compare(build, real_model, tokenizer, monkeypatch):
    """Renders every conversation both ways, and returns the differences and the prompts' count."""
    monkeypatch.setattr(chat_template_utils, "datetime", FrozenClock)

    def reference(source, messages, arguments=(), continue_final_message=False, tools=None):
        options = {"add_generation_prompt": not continue_final_message, **dict(arguments)}
        return tokenizer.apply_chat_template(
            messages,
            tools=tools,
            chat_template=source,
            continue_final_message=continue_final_message,
            tokenize=False,
            **options,
        )

    def run(path):
        common = {"model": str(real_model), "template": str(path or "")}
        common["unix_time"] = int(NOW.timestamp())
        answers = render(build, [common | case for case in CONVERSATIONS.values()])
        source = path and path.read_text(encoding="utf-8")
        differences, prompts = [], 0
        for (name, case), ours in zip(CONVERSATIONS.items(), answers, strict=True):
            try:
                expected = reference(source, **case)
            except Exception as error:
                raised = type(error).__name__ == "TemplateError"
                if "error" not in ours or (raised and str(error)[:200] not in ours["error"]):
                    differences.append((path, name, ours, error))
                continue
            prompts += 1
            if ours.get("text") != expected or INJECTED.encode() in unmarked(ours):
                differences.append((path, name, ours, expected))
        return differences, prompts

    return run


def unmarked(answer):
    """The bytes of a prompt, with those from the request blanked."""
    text = bytearray(answer["text"].encode())
    for begin, end in answer["spans"]:
        text[begin:end] = b" " * (end - begin)
    return text


def render(build, requests):
    lines = subprocess.run(
        [build / "testbin" / "render_driver"],
        input="".join(json.dumps(request) + "\n" for request in requests),
        capture_output=True,
        encoding="utf-8",
        check=True,
    ).stdout.split("\n")[:-1]
    return [json.loads(line) for line in lines]


def test_the_checkpoints_own_template(compare):
    differences, prompts = compare(None)
    assert differences == []
    assert prompts >= 15


def test_smollm3s_template(compare):
    differences, prompts = compare(smollm3_folder() / "chat_template.jinja")
    assert differences == []
    assert prompts >= 15


@pytest.mark.parametrize("share", range(8))
def test_published_templates(compare, templates, share):
    assert len(templates) >= 200
    for path in templates[share::8]:
        differences, prompts = compare(path)
        assert differences == []
        assert prompts > 0, path


def test_the_formats_of_published_templates_are_detected(build, templates, real_model):
    expected = dict.fromkeys(["glm4_7", "glm5", "glm5_1", "glm5_2", "glm5_3"], "GLM")
    expected |= {"qwen3": "Qwen/Hermes", "qwen3_5_think": "Qwen XML", "qwen3_5_nothink": "Qwen XML"}
    expected |= {"llama3_1": "Llama 3", "qwen3_coder": "Qwen XML"}
    expected |= dict.fromkeys(["smollm2", "gemma", "llama3", "gemma3"], "general")
    expected |= dict.fromkeys(["phi3", "phi3_5", "phi4", "phi4_mini", "mistral"], "general")
    expected |= dict.fromkeys(["qwen3_vl", "qwen3_thinking_2507"], "Qwen/Hermes")
    expected |= dict.fromkeys(["gemma4", *(f"gemma4_v{n}" for n in range(2, 11))], "Gemma 4")
    expected |= dict.fromkeys(["mistral_medium_3_5_v2", "mistral_large_4_v2"], "Mistral")
    expected |= {"gptoss": "Harmony", "glm4moe": "GLM-4.5"}
    paths = [str(templates[0].with_stem(name)) for name in expected]
    answers = render(build, [{"model": str(real_model), "template": path} for path in paths])
    assert [answer["calls"] for answer in answers] == list(expected.values())


@pytest.mark.parametrize("share", range(4))
def test_an_agents_conversation_is_shown_whole_by_published_templates(
    build, real_model, templates, share
):
    calls = [call("find", {"word": "CALL1"}, 1), call("find", {"word": "CALL2"}, 2)]
    messages = [
        say("system", "SYSTEM1"),
        say("system", "SYSTEM2"),
        say("user", "USER1"),
        say("assistant", "ANSWER"),
        say("system", "SYSTEM3"),
        say("user", "USER2"),
        say("assistant", "", tool_calls=calls),
        result("find", "RESULT2", 2),
        result("find", "RESULT1", 1),
    ]
    tools = [tool("find", "DESCRIPTION", {"word": {"type": "string", "description": "A word."}})]
    words = ["DESCRIPTION", "CALL1", "CALL2", *(message["content"] for message in messages)]
    common = {"model": str(real_model), "messages": messages, "tools": tools, "prepare": True}
    # These image models read only lists of parts, and so show no text of any chat.
    for_images = ("idefics", "llava", "smolvlm")
    paths = [path for path in templates[share::4] if not path.stem.startswith(for_images)]
    answers = render(build, [common | {"template": str(path)} for path in paths])
    faults = {
        path.stem: answer.get("error") or [word for word in words if word not in answer["text"]]
        for path, answer in zip(paths, answers, strict=True)
    }
    assert {name: fault for name, fault in faults.items() if fault} == {}


def save_deepseek(folder, shipped):
    tokens = {"bos_token": "<｜begin▁of▁sentence｜>", "eos_token": "<｜end▁of▁sentence｜>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokens))
    (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v3"}))
    (folder / "chat_template.jinja").symlink_to(shipped)


# R1, R1-0528, V3, V3-0324, V3.1 and V3.2-Exp.
@pytest.mark.parametrize("version", ["", "_v2", "_v3", "_v4", "_v5", "_v6"])
def test_tools_add_nothing_but_their_list_to_deepseeks_prompts(build, templates, tmp_path, version):
    shipped = templates[0].with_stem(f"deepseekv3{version}")
    save_deepseek(tmp_path, shipped)
    thought = "<think>\nClouds.\n</think>\n\nRain."

    def conversations(write):
        calls = [call("plot", write(NESTED)), call("weather", write({}), 2)]
        results = [result("plot", "Done"), SUNNY]
        called = [ASK, say("assistant", thought, tool_calls=calls), *results]
        yield from [[ASK], [ASK, say("assistant", thought), ASK]]
        if version != "_v3":  # It drops the calls of a message that has content.
            yield from [called, [*called, say("assistant", thought), ASK]]

    model = {"model": str(tmp_path)}
    for messages, as_strings in zip(conversations(dict), conversations(json.dumps), strict=True):
        for thinking in (False, True):
            ours = model | {"messages": messages, "arguments": {"enable_thinking": thinking}}
            theirs = model | {"messages": as_strings, "arguments": {"thinking": thinking}}
            theirs["template"] = str(shipped)
            listed, plain, expected = render(build, [ours | {"tools": TOOLS}, ours, theirs])
            assert plain["text"] == expected["text"]
            assert listed["text"].endswith(expected["text"].removeprefix("<｜begin▁of▁sentence｜>"))


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("deepseekv3_v2", "DeepSeek V3"),  # R1-0528
        ("deepseekv3_v4", "DeepSeek V3"),  # V3-0324
        ("deepseekv3_v5", "DeepSeek V3.1"),
        ("deepseekv3_v6", "DeepSeek V3.1"),  # V3.2-Exp
    ],
)
def test_built_in_tool_templates_write_calls_as_deepseeks_do(
    build, templates, tmp_path, name, calls
):
    shipped = templates[0].with_stem(name)
    save_deepseek(tmp_path, shipped)

    def conversation(write, size):
        both = [call("plot", write(NESTED)), call("weather", write({}), 2)]
        turn = [ASK, say("assistant", "Wait.", tool_calls=both), result("plot", "Done"), SUNNY]
        return [SYSTEM, *turn, say("assistant", "Clear."), *turn][:size]

    model = {"model": str(tmp_path)}
    assert render(build, [model]) == [{"calls": calls}]
    for size in (5, 7, 10):
        theirs = {"template": str(shipped), "messages": conversation(json.dumps, size)}
        ours, theirs = render(
            build, [model | {"messages": conversation(dict, size)}, model | theirs]
        )
        assert ours["text"] == theirs["text"]
        assert INJECTED.encode() not in unmarked(ours)


def test_kimis_template_gets_its_tools_as_typescript(build, real_model, tmp_path):
    (tmp_path / "kimi.jinja").write_text("{{ tools_ts_str or 'JSON' }}")
    chat = {"model": str(real_model), "template": str(tmp_path / "kimi.jinja"), "messages": [ASK]}
    properties = {
        "z": {"type": "string", "pattern": "^a", "description": f"One\n\n{INJECTED}"},
        "flag": {"type": "boolean", "default": True},
        "rows": {"type": "array", "minItems": 1, "items": {"type": "integer", "maximum": 9}},
        "unit": {"enum": ["c", 1, None], "default": "c"},
        "at": {"anyOf": [{"$ref": "#/$defs/Point"}, {"type": ["integer", "null"]}]},
    }
    plot = tool("plot", "Draws.", properties)
    point = {"type": "object", "description": "A point.", "additionalProperties": False}
    plot["function"]["parameters"]["$defs"] = {"Point": point}
    bare = {"type": "function", "function": {"name": "now"}}
    odd = tool("odd", "", {"a": {"oneOf": []}})
    typed, untyped = render(build, [chat | {"tools": [plot, bare]}, chat | {"tools": [plot, odd]}])
    assert typed["text"].split("\n") == [
        *["# Tools", "", "## functions", "namespace functions {"],
        *["// A point.", "interface Point {", "  [k: string]: never", "}"],
        *["// Draws.", "type plot = (_: {"],
        *["  // One", "", f"  // {INJECTED}", "  // pattern: ^a", "  z: string,"],
        "  at?: Point | number | null,",
        *["  // Default: True", "  flag?: boolean,"],
        *["  // minItems: 1", "  rows?: Array<", "    // maximum: 9", "    number", "  >,"],
        *['  // Default: "c"', '  unit?: "c" | 1 | None', "}) => any;"],
        *["type now = (_: {}) => any;", "}", ""],
    ]
    assert INJECTED.encode() not in unmarked(typed)
    assert untyped["text"] == "JSON"
