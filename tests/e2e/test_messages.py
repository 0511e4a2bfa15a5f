"""What only Anthropic's /v1/messages has."""

import anthropic
import pydantic
import pytest

from e2e.transcript import COUNT, HI, written_call
from harness.dialects import Messages
from harness.web import MESSAGES, call, named_events

EVENT = pydantic.TypeAdapter(anthropic.types.RawMessageStreamEvent)
COUNT_TOOL = Messages.tool("count", COUNT)


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def test_the_order_of_events(transcript):
    transcript.will_say("<think>h</think>a" + written_call("count", "{}"))
    events = named_events(transcript.router, MESSAGES, {"messages": HI, "tools": [COUNT_TOOL]})
    for event in events:
        EVENT.validate_python(event)

    def block(index, *deltas):
        return [(index, kind) for kind in ("content_block_start", *deltas, "content_block_stop")]

    assert [(e.get("index"), e.get("delta", {}).get("type", e["type"])) for e in events] == [
        (None, "message_start"),
        *block(0, "thinking_delta", "signature_delta"),
        *block(1, "text_delta"),
        *block(2, "input_json_delta", "input_json_delta"),
        (None, "message_delta"),
        (None, "message_stop"),
    ]
    assert events[0]["message"]["usage"]["input_tokens"] == len(transcript.prompt())


def test_a_coding_agents_request(transcript):
    transcript.will_say("")
    use = {"type": "tool_use", "id": "1", "name": "count", "input": {"n": 1}}
    failure = {"type": "tool_result", "tool_use_id": "1", "content": [text("no")], "is_error": True}
    body = {
        "system": [text("x-anthropic-billing-header: cch=1;"), text("Code."), text("Well.")],
        "messages": [
            *HI,
            {"role": "user", "content": [text("there")]},
            {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, use]},
            {"role": "user", "content": [failure, text("Go on.")]},
            {"role": "system", "content": "Hurry."},
        ],
        "tools": [COUNT_TOOL | {"type": "custom", "defer_loading": False}],
        **{"max_tokens": 32000, "metadata": {"user_id": "u"}, "speed": "standard"},
        **{"context_management": {"edits": []}, "a_later_field": 1},
    }
    call(transcript.router, MESSAGES + "?beta=true", body, headers={"anthropic-beta": "any"})
    called = written_call("count", '{"n": 1}')
    turns = f"user:Hi\nthere|assistant:{called}|tool1:Error: no|user:Go on.|system:Hurry.|"
    assert transcript.prompt().endswith(f"|system:Code.\nWell.|{turns}assistant:")


def test_a_last_turn_of_the_assistant_is_continued(transcript):
    transcript.will_say(" there")
    answer = Messages(transcript.router).ask([*HI, {"role": "assistant", "content": "Hello"}])
    assert (transcript.prompt(), answer.text) == ("user:Hi|assistant:Hello", " there")


def test_the_stop_sequence_is_named(transcript):
    transcript.will_say("abc")
    reply = call(transcript.router, MESSAGES, {"messages": HI, "stop_sequences": ["z", "bc"]})
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "bc")


def test_count_tokens(transcript):
    transcript.will_say("")
    dialect = Messages(transcript.router)
    fields = {"system": "Be brief.", "tools": [COUNT_TOOL], "thinking": {"type": "adaptive"}}
    count = dialect.client.messages.count_tokens(model=dialect.model, messages=HI, **fields)
    assert count.input_tokens == dialect.ask(HI, **fields).prompt_tokens
    long = [{"role": "user", "content": "a" * 20000}]
    count = dialect.client.messages.count_tokens(model=dialect.model, messages=long)
    assert count.input_tokens == 20000 + len("user:|assistant:")
    with pytest.raises(anthropic.NotFoundError, match="this server has"):
        dialect.client.messages.count_tokens(model="other", messages=HI)


@pytest.mark.parametrize("path", [MESSAGES, MESSAGES + "/count_tokens"])
@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role is"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            'messages[0].content[0].type is "image"; it must be text or tool_result',
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "s"}]}, "tools[0].type is"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema is required"),
        ({"tools": [Messages.tool("f", {"type": "array"})]}, "tools[0].input_schema.type is"),
        ({"tool_choice": {"type": "required"}}, "tool_choice.type is"),
        ({"tools": [COUNT_TOOL], "tool_choice": {"type": "tool", "name": "g"}}, "tool_choice.name"),
        ({"thinking": {"type": "on"}}, "thinking.type is"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
        ({"logprobs": True}, "logprobs is not supported"),
    ],
)
def test_a_refusal_names_the_field(transcript, path, fields, start):
    reply = call(transcript.router, path, {"messages": HI, **fields}, 400)
    assert (reply["type"], reply["error"]["type"]) == ("error", "invalid_request_error")
    assert reply["error"]["message"].startswith(start)
