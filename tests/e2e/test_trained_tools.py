"""The general format on a model that was trained to call tools, but whose template ignores them."""

import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from e2e.scripted_chat import REQUIRED, calls, chat, tool
from harness.server import serve

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SEEDS = range(20)
STRING, INTEGER = {"type": "string"}, {"type": "integer"}
WEATHER = tool("get_weather", {"city": STRING}, description="Get the current weather in a city.")
ADD = tool("add", {"a": INTEGER, "b": INTEGER}, description="Add two numbers.")
OUTPUT = tool(
    "final_result", {"city": STRING, "temperature": INTEGER}, description="Gives the final answer."
)


@pytest.fixture(scope="module")
def trained():
    folder = Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"]))
    with serve(folder, "--context", 1024, "--cache-tokens", 8192) as router:
        yield router


def ask(router, tools, conversations, **fields):
    """The replies to `conversations`, which are lists of messages by seed."""
    requests = [
        chat(tools, messages=messages, max_tokens=48, fields={"sampling": {"seed": seed}}, **fields)
        for seed, messages in conversations.items()
    ]
    return dict(zip(conversations, router.generate_all(requests), strict=True))


def is_call(reply, name, arguments):
    return [(called, json.loads(text)) for called, text in calls(reply) if text.endswith("}")] == [
        (name, arguments)
    ]


def replies_to_the_result(router, tools, **fields):
    """The second replies of the seeds whose first reply was the right call."""
    question = {"role": "user", "content": "What is the weather in Paris?"}
    first = ask(router, tools, {seed: [question] for seed in SEEDS}, **fields)
    result = {"role": "tool", "content": "Sunny, 22 degrees"}
    conversations = {
        seed: [question, {"role": "assistant", "tool_calls": reply.tool_calls}, result]
        for seed, reply in first.items()
        if is_call(reply, "get_weather", {"city": "Paris"})
    }
    print(f"\nright calls: {len(conversations)} of {len(SEEDS)}")
    return ask(router, tools, conversations, **fields).values()


def test_it_calls_and_then_answers_from_the_result(trained):
    replies = replies_to_the_result(trained, [WEATHER, ADD])
    good = sum("22" in reply.text and not reply.tool_calls for reply in replies)
    print(f"answers from the result: {good} of {len(SEEDS)}")
    assert good >= 14


def test_it_passes_the_result_to_an_output_tool(trained):
    replies = replies_to_the_result(trained, [WEATHER, OUTPUT], tool_choice=REQUIRED)
    expected = {"city": "Paris", "temperature": 22}
    good = sum(is_call(reply, "final_result", expected) for reply in replies)
    print(f"right outputs: {good} of {len(SEEDS)}")
    assert good >= 14


def test_it_may_answer_without_a_call(trained):
    question = [{"role": "user", "content": "Who wrote Hamlet?"}]
    replies = ask(trained, [WEATHER, ADD], dict.fromkeys(SEEDS, question)).values()
    good = sum("Shakespeare" in reply.text and not reply.tool_calls for reply in replies)
    print(f"\nanswers without a call: {good} of {len(SEEDS)}")
    assert good >= 1
