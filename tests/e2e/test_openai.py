"""The official openai package against the real model."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from harness.server import TIMEOUT, route

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
# The model's own template ignores tools.
TOOL_TEMPLATE = """\
{% if tools %}<|im_start|>system
Call a function as <tool_call>{"name": ..., "arguments": ...}</tool_call>. You have:
{% for tool in tools %}{{ tool | tojson }}
{% endfor %}<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ "user" if message.role == "tool" else message.role }}
{% if message.role == "tool" %}The function says: {% endif %}{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>
{%- endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Rome"]
    is_capital: bool


WEATHER = openai.pydantic_function_tool(Place, name="get_weather")


def connect(router):
    return openai.OpenAI(
        base_url=f"{router.url}/v1", api_key="unused", max_retries=0, timeout=TIMEOUT
    )


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


@pytest.fixture(scope="module")
def tool_client(server, real_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "tools.jinja"
    template.write_text(TOOL_TEMPLATE)
    flags = ["--served-model-name", "smollm", "--chat-template", template]
    with route(real_model, [server.worker], *flags) as router, connect(router) as client:
        yield client


def test_models(client):
    assert [model.id for model in client.models.list()] == ["smollm"]
    assert client.models.retrieve("smollm").max_model_len > 0
    with pytest.raises(openai.NotFoundError, match="smollm") as error:
        client.chat.completions.create(model="other", messages=QUESTION, stream=True)
    assert (error.value.code, error.value.param) == ("model_not_found", "model")


def test_chat_whole_and_streamed(client):
    messages = [{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}]
    ask = {"model": "smollm", "messages": messages + QUESTION, "temperature": 0}
    ask |= {"max_completion_tokens": 12, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**ask)
    # The client builds its objects without checking them.
    openai.types.chat.ChatCompletion.model_validate(whole.to_dict())
    (choice,) = whole.choices
    assert "Paris" in choice.message.content
    assert whole.usage.completion_tokens == len(choice.logprobs.content)
    assert whole.system_fingerprint

    *chunks, last = client.chat.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    for chunk in [*chunks, last]:
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    pieces = [chunk.choices[0] for chunk in chunks]
    assert "".join(piece.delta.content or "" for piece in pieces) == choice.message.content
    assert [token for p in pieces for token in p.logprobs.content] == choice.logprobs.content
    assert pieces[-1].finish_reason == choice.finish_reason
    assert last.usage.total_tokens == whole.usage.total_tokens
    assert last.usage.prompt_tokens_details.cached_tokens > 0


def test_several_choices_through_the_stream_helper(tiny_server):
    with connect(tiny_server) as client:
        ask = {"model": tiny_server.model().name, "messages": QUESTION, "n": 3, "max_tokens": 4}
        # Which choice has the first token varies from one request to the next.
        for seed in range(30):
            with client.chat.completions.stream(**ask, seed=seed) as stream:
                streamed = stream.until_done().current_completion_snapshot.choices
            whole = client.chat.completions.create(**ask, seed=seed).choices
            assert [(choice.index, choice.message.content) for choice in streamed] == [
                (choice.index, choice.message.content) for choice in whole
            ]


def test_continuing_the_final_message(client):
    start = {"role": "assistant", "content": "The capital of France is"}
    reply = client.chat.completions.create(
        model="smollm",
        messages=[*QUESTION, start],
        temperature=0,
        stop=".",
        max_tokens=8,
        extra_body={"continue_final_message": True},
    )
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (" Paris", "stop")


def test_structured_output(client):
    ask = {"model": "smollm", "messages": QUESTION, "max_tokens": 100, "seed": 0}
    reply = client.chat.completions.parse(**ask, response_format=Place)
    assert isinstance(reply.choices[0].message.parsed, Place)

    # The bias has the small model close its object soon.
    close = {"logit_bias": {"109": 20}, "response_format": {"type": "json_object"}}
    reply = client.chat.completions.create(**ask, **close)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_a_tool_call_round_trip(tool_client):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    ask = {"model": "smollm", "tools": [WEATHER], "temperature": 0, "max_tokens": 100}
    must_call = {"messages": messages, "tool_choice": "required", "parallel_tool_calls": False}
    first = tool_client.chat.completions.create(**ask, **must_call)
    (choice,) = first.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert Place.model_validate_json(call.function.arguments).city == "Paris"

    with tool_client.chat.completions.stream(**ask, **must_call) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.id
    assert streamed.function.name == call.function.name
    assert streamed.function.arguments == call.function.arguments

    result = {"role": "tool", "tool_call_id": call.id, "content": "It is 23 degrees in Paris."}
    # Left to itself, so small a model only repeats its call.
    start = {"role": "assistant", "content": "The number of degrees in Paris is"}
    answer = tool_client.chat.completions.create(
        **ask | {"max_tokens": 8},
        messages=[*messages, choice.message, result, start],
        extra_body={"continue_final_message": True},
    )
    assert "23" in answer.choices[0].message.content


def test_tools_work_though_the_template_ignores_them(client):
    ask = {"model": "smollm", "messages": QUESTION, "tools": [WEATHER], "temperature": 0}
    reply = client.chat.completions.create(**ask, tool_choice="required", max_tokens=40)
    assert reply.choices[0].message.tool_calls[0].function.name == WEATHER["function"]["name"]
