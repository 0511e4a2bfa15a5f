"""Chats with tools, and routers whose model says what a test tells it to."""

import json
import shutil
from contextlib import ExitStack, contextmanager
from functools import cache

import grpc
import tokenizers

from e2e.scripted_worker import ScriptedWorker
from harness import tiny
from harness.protos import pb
from harness.server import TIMEOUT, ids, request, route
from harness.templates import TEMPLATES

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]
HI = [("user", "Hi")]
REQUIRED = {"mode": pb.TOOL_MODE_REQUIRED}


def tool(name, properties, **fields):
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    parameters["additionalProperties"] = False
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


COUNT = {"n": {"type": "integer", "minimum": 0, "maximum": 9}}
TOOLS = [tool("count", COUNT), tool("weather", {"city": {"enum": ["Oslo", "Rome"]}})]
STRICT_TOOLS = [tool("count", COUNT, strict=True), TOOLS[1]]


def hermes(arguments, name="count"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def llama3(arguments, name="count"):
    return f'{{"name": "{name}", "parameters": {arguments}}}'


def general(arguments, name="count"):
    return f'<tool_call>[{{"name": "{name}", "arguments": {arguments}}}]</tool_call>'


# By the name of a template.
FORMATS = {"hermes": hermes, "llama3": llama3, "no_tools": general}


def chat(tools=TOOLS, *, max_tokens=400, messages=HI, thinking=None, fields=None, **chat_fields):
    if tools is not None:
        chat_fields["tools_json"] = json.dumps(tools)
    if thinking is not None:
        chat_fields["template_args_json"] = json.dumps({"enable_thinking": thinking})
    if isinstance(messages[0], dict):
        chat_fields["messages"], messages = messages, HI
    fields = {"sampling": {"seed": 0}, **(fields or {})}
    return request(messages, max_tokens, chat=chat_fields, **fields)


def calls(reply):
    return [(call.name, call.arguments_json) for call in reply.tool_calls]


def joined(pieces):
    """What a client makes of pieces: text, reasoning, [id, name, arguments]s and finish reason."""
    found = []
    for call in (call for piece in pieces for call in piece.tool_calls):
        if call.index == len(found):
            assert call.id and call.name
            found.append([call.id, call.name, ""])
        else:
            assert not call.id and not call.name
        found[call.index][2] += call.arguments_json
    text = "".join(piece.text for piece in pieces)
    return text, "".join(piece.reasoning for piece in pieces), found, pieces[-1].finish_reason


class Scripted:
    """A router whose model says what it is told to, in bytes and perhaps special markers."""

    def __init__(self, router, folder):
        self.router = router
        self.folder = folder
        self.tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))

    def say(self, text, message):
        """The reply, which is checked against the streamed one."""
        self.router.worker.script = [*self.tokenizer.encode(text).ids, tiny.END]
        reply = self.router.generate(message)
        assert joined(list(self.router.stream(message))) == joined([reply])
        return reply

    def allows(self, text, message):
        """Whether the request's grammar lets the model say `text` and end."""
        try:
            reply = self.say(text, message)
        except grpc.RpcError as error:
            assert "bad winner" in error.details()
            return False
        return self.tokenizer.decode(ids(reply), False).removesuffix("<|end|>") == text

    def prompt(self, message):
        reply = self.router.stub.Tokenize(pb.TokenizeRequest(chat=message.chat), timeout=TIMEOUT)
        return self.tokenizer.decode(list(reply.ids), skip_special_tokens=False)


@contextmanager
def scripted_models(tiny_model, scratch):
    """Gives the Scripted of a template's name. With `special`, markers are special tokens."""
    marked = shutil.copytree(tiny_model, scratch / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(marked / "tokenizer.json"))
    tokenizer.add_special_tokens([*MARKERS, "<|other|>"])
    tokenizer.save(str(marked / "tokenizer.json"))
    with ExitStack() as stack:

        @cache
        def start(template, special=False):
            folder = marked if special else tiny_model
            worker = stack.enter_context(ScriptedWorker(tiny.VOCAB_SIZE))
            flags = ["--chat-template", TEMPLATES / f"{template}.jinja"]
            return Scripted(stack.enter_context(route(folder, [worker], *flags)), folder)

        yield start
