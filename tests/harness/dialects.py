"""One conversation in each of the three HTTP dialects, through the official SDKs."""

import json
from dataclasses import dataclass

import anthropic
import openai

from harness.server import TIMEOUT


@dataclass
class Answer:
    """What a client makes of a reply. `ending` is stop, length or tool_calls."""

    text: str
    reasoning: str
    calls: list  # Of (id, name, arguments as a value).
    ending: str
    prompt_tokens: int
    output_tokens: int
    own: dict  # Tandem's members, such as seed and token_ids.
    history: list  # What a client appends to the conversation.


OWN_MEMBERS = ("seed", "system_fingerprint", "prompt_token_ids", "token_ids")


def own_members(*objects):
    members = {name: value for one in objects for name, value in one.model_extra.items()}
    members["system_fingerprint"] = objects[0].system_fingerprint
    return {name: members[name] for name in OWN_MEMBERS if name in members}


def checked(parsed):
    """The SDKs build their objects without checking them."""
    type(parsed).model_validate(parsed.to_dict())
    return parsed


class Dialect:
    """`ask` sends messages in the dialect's own form, and its other arguments as they are."""

    def __init__(self, router, api_key="unused", model=None):
        self.model = model or router.model().name
        self.client = self.sdk(
            base_url=router.url + self.base, api_key=api_key, max_retries=0, timeout=TIMEOUT
        )


class Chat(Dialect):
    sdk, base, path = openai.OpenAI, "/v1", "/v1/chat/completions"
    conversation, limit = "messages", "max_tokens"
    refused = openai.APIError

    @staticmethod
    def tool(name, schema, **more):
        return {"type": "function", "function": {"name": name, "parameters": schema, **more}}

    @staticmethod
    def result(call_id, text):
        return {"role": "tool", "tool_call_id": call_id, "content": text}

    @staticmethod
    def format(schema):
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}

    def ask(self, messages, stream=False, **fields):
        ask = {"model": self.model, "messages": messages, "extra_body": fields}
        if stream:
            usage = {"include_usage": True}
            with self.client.chat.completions.stream(**ask, stream_options=usage) as events:
                chunks = [checked(event.chunk) for event in events if event.type == "chunk"]
                reply = events.current_completion_snapshot
            own = own_members(chunks[0])
            parts = [choice for chunk in chunks for choice in chunk.choices]
            if "prompt_token_ids" in own:
                own["token_ids"] = [token for part in parts for token in part.token_ids]
        else:
            reply = checked(self.client.chat.completions.create(**ask))
            own = own_members(reply, reply.choices[0])
        (choice,) = reply.choices
        message = choice.message
        calls = [(call.id, call.function) for call in message.tool_calls or []]
        return Answer(
            message.content or "",
            getattr(message, "reasoning_content", ""),
            [(call_id, call.name, json.loads(call.arguments)) for call_id, call in calls],
            choice.finish_reason,
            reply.usage.prompt_tokens,
            reply.usage.completion_tokens,
            own,
            [message.to_dict()],
        )


class Responses(Dialect):
    sdk, base, path = openai.OpenAI, "/v1", "/v1/responses"
    conversation, limit = "input", "max_output_tokens"
    refused = openai.APIError

    @staticmethod
    def tool(name, schema, **more):
        return {"type": "function", "name": name, "parameters": schema, **more}

    @staticmethod
    def result(call_id, text):
        return {"type": "function_call_output", "call_id": call_id, "output": text}

    @staticmethod
    def format(schema):
        return {"text": {"format": {"type": "json_schema", "name": "answer", "schema": schema}}}

    def ask(self, messages, stream=False, **fields):
        ask = {"model": self.model, "input": messages, "extra_body": fields}
        if stream:
            with self.client.responses.stream(**ask) as stream:
                events = list(stream)
            reply = events[-1].response
            deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
            assert "".join(deltas) == reply.output_text
        else:
            reply = checked(self.client.responses.create(**ask))
        thoughts = [item.content[0].text for item in reply.output if item.type == "reasoning"]
        calls = [item for item in reply.output if item.type == "function_call"]
        endings = {"completed": "tool_calls" if calls else "stop", "incomplete": "length"}
        return Answer(
            reply.output_text,
            "".join(thoughts),
            [(call.call_id, call.name, json.loads(call.arguments)) for call in calls],
            endings[reply.status],
            reply.usage.input_tokens,
            reply.usage.output_tokens,
            own_members(reply),
            [item.to_dict() for item in reply.output],
        )


class Messages(Dialect):
    sdk, base, path = anthropic.Anthropic, "", "/v1/messages"
    conversation, limit = "messages", "max_tokens"
    refused = anthropic.APIError

    @staticmethod
    def tool(name, schema, **more):
        return {"name": name, "input_schema": schema, **more}

    @staticmethod
    def result(call_id, text):
        block = {"type": "tool_result", "tool_use_id": call_id, "content": text}
        return {"role": "user", "content": [block]}

    @staticmethod
    def format(schema):
        return {"output_config": {"format": {"type": "json_schema", "schema": schema}}}

    def ask(self, messages, stream=False, **fields):
        ask = {"model": self.model, "messages": messages, "max_tokens": 1000, "extra_body": fields}
        if stream:
            with self.client.messages.stream(**ask) as stream:
                (last,) = (event for event in stream if event.type == "message_delta")
                reply = stream.get_final_message()
            own = own_members(last)
        else:
            reply = checked(self.client.messages.create(**ask))
            own = own_members(reply)
        endings = {"max_tokens": "length", "tool_use": "tool_calls"}
        return Answer(
            "".join(block.text for block in reply.content if block.type == "text"),
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            [(b.id, b.name, b.input) for b in reply.content if b.type == "tool_use"],
            endings.get(reply.stop_reason, "stop"),
            reply.usage.input_tokens + reply.usage.cache_read_input_tokens,
            reply.usage.output_tokens,
            own,
            [{"role": "assistant", "content": [block.to_dict() for block in reply.content]}],
        )


DIALECTS = [Chat, Responses, Messages]
