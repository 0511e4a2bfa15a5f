"""What only /v1/responses has."""

import json

import pydantic
import pytest
from openai.types.responses import ResponseStreamEvent

from e2e.transcript import COUNT, HI, written_call
from harness.dialects import Responses
from harness.web import RESPONSES, call, named_events

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
COUNT_TOOL = Responses.tool("count", COUNT)


def checked_events(transcript, body):
    events = named_events(transcript.router, RESPONSES, body)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        EVENT.validate_python(event)
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    return events


def test_the_order_of_events(transcript):
    transcript.will_say("<think>h</think>a" + written_call("count", "{}"))
    events = checked_events(transcript, {"input": "Hi", "tools": [COUNT_TOOL]})
    types = [event["type"].removeprefix("response.") for event in events]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    arguments = [f"function_call_arguments.{step}" for step in ("delta", "delta", "done")]
    output = [*text("reasoning_text"), *text("output_text"), *item(*arguments)]
    assert types == ["created", "in_progress", *output, "completed"]
    response = events[-1]["response"]
    for event in events[2:-1]:
        item_id = event["item"]["id"] if "item" in event else event["item_id"]
        assert item_id == response["output"][event["output_index"]]["id"]
    assert response["usage"]["output_tokens_details"]["reasoning_tokens"] == len("<think>h")


def test_a_call_that_is_cut_off_is_incomplete(transcript):
    said = written_call("count", '{"n": 7}')
    transcript.will_say(said)
    body = {"input": "Hi", "tools": [COUNT_TOOL], "max_output_tokens": said.index("7")}
    last = checked_events(transcript, body)[-1]
    assert last["type"] == "response.incomplete"
    assert last["response"]["incomplete_details"] == {"reason": "max_output_tokens"}
    assert last["response"]["output"][0]["status"] == "incomplete"


def test_a_coding_agents_request(transcript):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "namespace", "name": "math", "description": "Sums", "tools": [COUNT_TOOL]},
        {"type": "custom", "name": "patch", "description": "Edits", "format": grammar},
    ]
    body = {
        "instructions": "Code.",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]}
        ],
        "tools": [{"type": "web_search"}, *tools],
        **{"tool_choice": "auto", "parallel_tool_calls": True, "reasoning": None, "store": False},
        **{"include": ["reasoning.encrypted_content"], "text": {"verbosity": "low"}},
        **{"prompt_cache_key": "k", "client_metadata": {"a": "b"}, "service_tier": "auto"},
    }
    patch = 'a "b"\n'
    said = written_call("math__count", '{"n": 1}') + written_call(
        "patch", json.dumps({"input": patch})
    )
    transcript.will_say(said)
    events = checked_events(transcript, body)
    assert "start: /.+/" in transcript.prompt() and "web_search" not in transcript.prompt()
    response = events[-1]["response"]
    assert response["tools"] == tools
    function, custom = response["output"]
    assert (function["namespace"], function["name"]) == ("math", "count")
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", patch)
    deltas = [event for event in events if event["type"].endswith("custom_tool_call_input.delta")]
    assert "".join(event["delta"] for event in deltas) == patch

    body["input"] += [
        {"type": "reasoning", "id": "r", "summary": [], "content": None, "encrypted_content": "x"},
        function,
        custom,
        Responses.result(function["call_id"], [{"type": "input_text", "text": "2"}]),
        {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "ok"},
    ]
    call(transcript.router, RESPONSES, body)
    results = f"tool{function['call_id']}:2|tool{custom['call_id']}:ok|"
    assert transcript.prompt().endswith(
        f"system:Code.|user:Hi|assistant:{said}|{results}assistant:"
    )


@pytest.mark.parametrize(
    ("fields", "param", "advice"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation in input"),
        ({"conversation": "conv_1"}, "conversation", "whole conversation in input"),
        ({"input": [*HI, {"type": "item_reference", "id": "a"}]}, "input[1]", "whole conversation"),
        ({"input": [{"id": "a"}]}, "input[0]", "whole conversation"),
        ({"input": None}, "input", "required"),
        ({"input": []}, "input", "empty"),
        ({"input": [{"type": "computer_call"}]}, "input[0].type", "function_call"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
            "only kind",
        ),
        ({"messages": HI}, "messages", "as input"),
        ({"prompt": {"id": "p"}}, "prompt", "instructions"),
        ({"background": True}, "background", "stream it"),
        ({"n": 2}, "n", "/v1/chat/completions"),
        ({"include": ["message.output_text.logprobs"]}, "include[0]", "/v1/chat/completions"),
        ({"instruction": "a"}, "instruction", "did you mean instructions?"),
        ({"max_output_tokens": -2}, "max_output_tokens", "-1"),
        ({"tools": [{"type": "funtion", "name": "f"}]}, "tools[0].type", "function"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools[0].function", "tool itself"),
        (
            {"tools": [{"type": "web_search"}, Responses.tool("a b", COUNT)]},
            "tools[1]",
            "tools[1].name is",
        ),
        ({"tools": [Responses.tool("f", [])]}, "tools[0].parameters", "JSON schema"),
        (
            {"tools": [COUNT_TOOL], "tool_choice": {"type": "function", "name": "g"}},
            "tool_choice.name",
            "no function",
        ),
        ({"tool_choice": {"type": "web_search"}}, "tool_choice.type", "allowed_tools"),
        ({"regex": "a", **Responses.format(COUNT)}, "regex", "combined with text.format"),
    ],
)
def test_a_refusal_names_the_field_and_the_way_out(transcript, fields, param, advice):
    error = call(transcript.router, RESPONSES, {"input": "Hi", **fields}, 400)["error"]
    assert error["param"] == param and error["message"].startswith(param)
    assert advice in error["message"]
