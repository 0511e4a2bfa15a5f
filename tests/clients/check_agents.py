"""Agent frameworks in their default modes, on a model that is trained to call tools.

tests/clients/run installs them. Each finds the server as a user's would, by the SDKs' variables.
"""

import asyncio
import os
import sys

import pydantic
import pytest
from huggingface_hub import snapshot_download

from harness.server import serve

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
NAME = "smollm"
# No tracing, no telemetry, and no tables fetched on import.
OFFLINE = {
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}
CHAT = "What is the capital of France? Answer in one sentence."
WEATHER = "What is the weather in Paris?"
FACTS = "Extract the person: Alice is 31 years old."
TOO_LONG = "word " * 10000
each_provider = pytest.mark.parametrize("provider", ["openai", "anthropic"])


class Person(pydantic.BaseModel):
    """A person's name and age."""

    name: str
    age: int


ALICE = Person(name="Alice", age=31)


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    """The model, made greedy so that every run is alike. No client sets a temperature."""
    files = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    folder = tmp_path_factory.mktemp("greedy")
    for name in set(os.listdir(files)) - {"generation_config.json"}:
        (folder / name).symlink_to(f"{files}/{name}")
    (folder / "generation_config.json").write_text('{"temperature": 0, "max_new_tokens": 150}')
    with (
        serve(folder, router_flags=["--served-model-name", NAME]) as router,
        pytest.MonkeyPatch.context() as patch,
    ):
        urls = {"OPENAI_BASE_URL": f"{router.url}/v1", "ANTHROPIC_BASE_URL": router.url}
        keys = {"OPENAI_API_KEY": "unused", "ANTHROPIC_API_KEY": "unused"}
        for name, value in (OFFLINE | urls | keys).items():
            patch.setenv(name, value)
        yield router


@pytest.fixture(scope="module", autouse=True)
def only_loopback(server):
    """Stops any look-up of another host before it is made, and then fails the run."""
    others, watching = [], True

    def watch(event, arguments):
        if watching and event == "socket.getaddrinfo":
            host = arguments[0].decode() if isinstance(arguments[0], bytes) else arguments[0]
            if host != "127.0.0.1":
                others.append(host)
                raise OSError(f"the tests reach only their own server, not {host}")

    sys.addaudithook(watch)
    yield
    watching = False
    assert not others


@pytest.fixture(scope="module")
def wait():
    """Runs a coroutine. The frameworks keep their connections, so all share one event loop."""
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def get_weather():
    """A tool, which lists the `cities` that it was asked about."""

    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        get_weather.cities.append(city)
        return f"It is sunny and 23 degrees in {city}."

    get_weather.cities = []
    return get_weather


def assert_streamed(pieces):
    pieces = [piece for piece in pieces if piece]
    assert len(pieces) > 1 and "Paris" in "".join(pieces)


def assert_round_trip(get_weather, answer):
    assert get_weather.cities == ["Paris"] and "23" in answer


class TestOpenAiAgents:
    def test_streamed_chat(self, wait):
        from agents import Agent, Runner

        async def pieces():
            run = Runner.run_streamed(Agent(name="assistant", model=NAME), CHAT)
            raw = [e.data async for e in run.stream_events() if e.type == "raw_response_event"]
            return [event.delta for event in raw if event.type == "response.output_text.delta"]

        assert_streamed(wait(pieces()))

    def test_tool_round_trip(self, wait, get_weather):
        from agents import Agent, Runner, function_tool

        agent = Agent(name="assistant", model=NAME, tools=[function_tool(get_weather)])
        assert_round_trip(get_weather, wait(Runner.run(agent, WEATHER)).final_output)

    def test_extraction(self, wait):
        from agents import Agent, Runner

        agent = Agent(name="assistant", model=NAME, output_type=Person)
        assert wait(Runner.run(agent, FACTS)).final_output == ALICE


@each_provider
class TestPydanticAi:
    def test_streamed_chat(self, wait, provider):
        from pydantic_ai import Agent

        async def pieces():
            async with Agent(f"{provider}:{NAME}").run_stream(CHAT) as run:
                return [piece async for piece in run.stream_text(delta=True, debounce_by=None)]

        assert_streamed(wait(pieces()))

    def test_tool_round_trip(self, wait, provider, get_weather):
        from pydantic_ai import Agent

        agent = Agent(f"{provider}:{NAME}", tools=[get_weather])
        assert_round_trip(get_weather, wait(agent.run(WEATHER)).output)

    def test_extraction(self, wait, provider):
        from pydantic_ai import Agent

        agent = Agent(f"{provider}:{NAME}", output_type=Person)
        assert wait(agent.run(FACTS)).output == ALICE


@each_provider
class TestLangChain:
    @pytest.fixture
    def model(self, provider):
        from langchain.chat_models import init_chat_model

        return init_chat_model(f"{provider}:{NAME}")

    def test_streamed_chat(self, model):
        assert_streamed(chunk.text for chunk in model.stream(CHAT))

    def test_tool_round_trip(self, model, get_weather):
        from langchain.agents import create_agent

        # Without a limit, a model that kept calling would run for hours.
        agent = create_agent(model, [get_weather]).with_config(recursion_limit=10)
        state = agent.invoke({"messages": user(WEATHER)})
        assert_round_trip(get_weather, state["messages"][-1].text)

    def test_extraction(self, model):
        assert model.with_structured_output(Person).invoke(FACTS) == ALICE

    def test_overflow(self, model):
        from langchain_core.exceptions import ContextOverflowError

        with pytest.raises(ContextOverflowError):
            model.invoke(TOO_LONG)
        with pytest.raises(ContextOverflowError):
            list(model.stream(TOO_LONG))


@each_provider
class TestLiteLlm:
    @pytest.fixture
    def complete(self, provider):
        import litellm

        return lambda messages, **more: litellm.completion(f"{provider}/{NAME}", messages, **more)

    def test_streamed_chat(self, complete):
        chunks = complete(user(CHAT), stream=True)
        assert_streamed(chunk.choices[0].delta.content for chunk in chunks)

    def test_tool_round_trip(self, complete, get_weather):
        schema = pydantic.TypeAdapter(get_weather).json_schema()
        function = {"name": "get_weather", "description": get_weather.__doc__, "parameters": schema}
        tools = [{"type": "function", "function": function}]
        message = complete(user(WEATHER), tools=tools).choices[0].message
        (call,) = message.tool_calls
        weather = pydantic.TypeAdapter(get_weather).validate_json(call.function.arguments)
        result = {"role": "tool", "tool_call_id": call.id, "content": weather}
        answer = complete([*user(WEATHER), message, result], tools=tools)
        assert_round_trip(get_weather, answer.choices[0].message.content)

    def test_extraction(self, complete):
        text = complete(user(FACTS), response_format=Person).choices[0].message.content
        assert Person.model_validate_json(text) == ALICE

    def test_overflow(self, complete):
        import litellm

        with pytest.raises(litellm.ContextWindowExceededError):
            complete(user(TOO_LONG))
        with pytest.raises(litellm.ContextWindowExceededError):
            list(complete(user(TOO_LONG), stream=True))


@each_provider
class TestInstructor:
    """It offers only extraction, whole or streamed."""

    @pytest.fixture
    def client(self, provider):
        import instructor

        return instructor.from_provider(f"{provider}/{NAME}")

    def test_extraction(self, client):
        person = client.create(response_model=Person, messages=user(FACTS))
        assert person.model_dump() == ALICE.model_dump()

    def test_streamed_extraction(self, client):
        *earlier, person = client.create_partial(response_model=Person, messages=user(FACTS))
        assert earlier and person.model_dump() == ALICE.model_dump()
