"""SmolLM3 as an agent, in its own format, through the `openai` package."""

import json

import openai
import pytest

from e2e.scripted_chat import tool
from harness.server import serve
from harness.templates import smollm3_folder

pytestmark = pytest.mark.slow

STRING = {"type": "string"}
TOOLS = [
    tool("find_customer", {"name": STRING}, description="Gives a customer's id."),
    tool("latest_order", {"customer_id": STRING}, description="Gives a customer's latest order."),
    tool("order_status", {"order_id": STRING}, description="Tells where an order is."),
]
# Without the steps, the model guesses the customer's id and skips the first call.
TASK = (
    "Where is Ada Byron's latest order? First find her customer id, then get her latest order, "
    "then get that order's status. Make one tool call at a time, and wait for its result."
)
# Each call needs the last one's result, which the model cannot guess.
STEPS = [
    ("find_customer", {"name": "Ada Byron"}, {"customer_id": "C-417"}),
    ("latest_order", {"customer_id": "C-417"}, {"order_id": "R-9052"}),
    ("order_status", {"order_id": "R-9052"}, {"location": "Trondheim"}),
]


@pytest.fixture(scope="module")
def agent():
    flags = ["--quantize", "int8", "--context", 4096, "--cache-tokens", 8192]
    with (
        serve(smollm3_folder("*.safetensors"), *flags) as router,
        openai.OpenAI(base_url=f"{router.url}/v1", api_key="none", timeout=3600) as client,
    ):
        yield client, router.model().name


@pytest.mark.parametrize("thinking", [False, True])
def test_it_finishes_a_task_of_three_calls(agent, thinking):
    client, model = agent
    messages = [{"role": "user", "content": TASK}]

    def reply():
        completion = client.chat.completions.create(
            model=model,
            messages=messages,
            tools=TOOLS,
            parallel_tool_calls=False,  # Or it makes all three at once, with ids that it made up.
            temperature=0,
            max_tokens=1000,
            # The template shows the date.
            extra_body={"enable_thinking": thinking, "unix_time": 1_760_000_000},
        )
        choice = completion.choices[0]
        print(choice.message.model_dump_json(exclude_none=True), completion.usage, flush=True)
        messages.append(choice.message)
        return choice

    for name, arguments, result in STEPS:
        choice = reply()
        assert choice.finish_reason == "tool_calls"
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == (name, arguments)
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps(result)})
    choice = reply()
    assert choice.finish_reason == "stop"
    assert "Trondheim" in choice.message.content
    assert bool(getattr(messages[1], "reasoning_content", None)) == thinking
