"""Routers on folders like a family's own, whose model says what a test tells it to."""

import json
import re
from dataclasses import dataclass

import grpc
import openai
import tiktoken

from e2e.scripted_worker import ScriptedWorker
from harness.protos import pb
from harness.server import TIMEOUT, ids, request, route
from harness.vocabularies import KIMI_PATTERN, save_tiktoken

BOS, EOS = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
PROPERTIES = {"_id": {"type": "string"}, "n": {"type": "integer", "maximum": 9}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["_id"]}
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": PARAMETERS}}]
ARGUMENTS = {"_id": "12", "n": 7}
JSON = json.dumps(ARGUMENTS)
MARKUP = r"<\|\w+\|>|<｜[^｜]+｜>|｜DSML｜|</?(?:think|tool_call|arg_key|arg_value)>"
THINK = {"enable_thinking": True}


@dataclass
class Family:
    config: dict
    template: str | None  # The one that its folder ships.
    end: str
    calls: str  # Of find with ARGUMENTS.
    results: str  # How the prompt goes on after a reply's end, given the results A and B.
    gap: str = ""  # Between text and calls.
    thought: str = "Hm.</think>"
    answer: str = "{text}{calls}"
    markers: tuple = ()  # Its special tokens that MARKUP does not find.


class Served:
    """A router on a folder like the family's. Every marker is a special token, the hardest case."""

    def __init__(self, stack, folder, family, encoders=(), ordinary=(), left_out=()):
        self.family = family
        found = re.findall(MARKUP, repr(family) + BOS + "<think><｜User｜>")
        markup = sorted({*found, *family.markers} - set(left_out))
        tokens = [bytes([byte]) for byte in range(256)] + [b'"_']
        named = {"bos_token": BOS, "eos_token": family.end}
        special = save_tiktoken(folder, tokens, ["<|other_end|>", *markup], ordinary, **named)
        ranks = {token: rank for rank, token in enumerate(tokens)}
        self.encoding = tiktoken.Encoding(
            "test", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special
        )
        # As in Qwen3.5's release, only the tokenizer names the token that ends a turn.
        sizes = {"vocab_size": self.encoding.n_vocab, "eos_token_id": [special["<|other_end|>"]]}
        config = family.config | sizes
        if "text_config" in family.config:
            config = family.config | {"text_config": family.config["text_config"] | sizes}
        (folder / "config.json").write_text(json.dumps(config))
        if family.template:
            (folder / "chat_template.jinja").write_text(family.template)
        if config["model_type"] in encoders:
            name, source = encoders[config["model_type"]]
            (folder / "encoding").mkdir()
            (folder / name).write_text(source)
        worker = stack.enter_context(ScriptedWorker(self.encoding.n_vocab))
        self.router = stack.enter_context(route(folder, [worker]))
        self.client = stack.enter_context(
            openai.OpenAI(base_url=f"{self.router.url}/v1", api_key="none", max_retries=0)
        )

    def will_say(self, text="", calls="", thought=True):
        """Sets the script, and returns it as text."""
        family = self.family
        answer = family.answer.format(
            text=text + (family.gap if text and calls else ""), calls=calls
        )
        return self.script((family.thought if thought else "") + answer + family.end)

    def script(self, said):
        self.router.worker.script = self.encoding.encode(said, allowed_special="all")
        return said

    def create(self, messages, **fields):
        fields = {"model": self.router.model().name, "tools": TOOLS, "seed": 0, **fields}
        extra = {"chat_template_kwargs": THINK}
        return self.client.chat.completions.create(messages=messages, extra_body=extra, **fields)

    def allows(self, message):
        """Whether the request's grammar lets the script through."""
        try:
            reply = self.router.generate(message)
        except grpc.RpcError as error:
            assert "bad winner" in error.details()
            return False
        return len(ids(reply)) >= len(self.router.worker.script) - 1

    def last_prompt(self):
        return self.encoding.decode(list(self.router.worker.opens[-1].prompt))

    def tokenize(self, message):
        call = pb.TokenizeRequest(chat=message.chat)
        return list(self.router.stub.Tokenize(call, timeout=TIMEOUT).ids)


def chat(text="Hi", arguments=THINK, tools=TOOLS, constraint=None, **fields):
    fields |= {"tools_json": json.dumps(tools), "template_args_json": json.dumps(arguments)}
    return request([("user", text)], 999, chat=fields, constraint=constraint)
