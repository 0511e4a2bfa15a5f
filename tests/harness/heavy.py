"""Legal requests that cost a router as much as they can, for a context of 2,048 tokens."""

import http.client
import json
from contextlib import closing
from functools import cache, partial
from typing import Any

import grpc

from harness.protos import pb
from harness.server import TIMEOUT
from harness.web import CHAT, COMPLETIONS

MB = 1_000_000
HELLO = [{"role": "user", "content": "Hello"}]
LONG = {"ignore_eos": True, "max_tokens": 900}
LONG_STOPS = [f"{index:04}" * 1024 for index in range(64)]


def wide_tool(properties):
    schema = {"type": "object", "properties": {f"p{index}": {} for index in range(properties)}}
    return {"type": "function", "function": {"name": "f", "parameters": schema}}


# Bodies that take 25 to 70 times their size. Given 100 percent they reach the limit on a body.
DENSE = {
    "many messages": lambda percent: (CHAT, {"messages": HELLO * 4000 * percent}),
    "token ids": lambda percent: (COMPLETIONS, {"prompt": [1] * 80_000 * percent}),
    "empty objects": lambda percent: (
        COMPLETIONS,
        {"prompt": "a", "metadata": [{}] * 50_000 * percent},
    ),
    "wide tool": lambda percent: (
        CHAT,
        {"messages": HELLO, "tools": [wide_tool(10_000 * percent)]},
    ),
}

# A path and a body, or a gRPC method and a message.
REQUESTS = {
    "stops": lambda: (COMPLETIONS, {"prompt": ["a"] * 7, "n": 128, "stop": LONG_STOPS}),
    "stops of many prompts": lambda: (
        COMPLETIONS,
        {"prompt": ["a"] * 512, "stop": LONG_STOPS, "max_tokens": 1},
    ),
    "logprobs": lambda: (
        CHAT,
        {"messages": HELLO, "n": 128, "logprobs": True, "top_logprobs": 20, **LONG},
    ),
    "scores": lambda: (
        COMPLETIONS,
        {"prompt": "a b " * 400, "n": 16, "echo": True, "logprobs": 20, "max_tokens": 0},
    ),
    "long prompt": lambda: (COMPLETIONS, {"prompt": "word " * 3 * MB, "n": 128}),
    "long word": lambda: (COMPLETIONS, {"prompt": "a" * 15 * MB}),
    "long chat": lambda: (CHAT, {"messages": [{"role": "user", "content": "word " * 3 * MB}]}),
    **{name: partial(make, 100) for name, make in DENSE.items()},
    "large grammar": lambda: (COMPLETIONS, {"prompt": "a", "regex": "([a-z]{1,300} ){1,300}"}),
    "gRPC long prompt": lambda: ("Generate", pb.GenerateRequest(text="word " * 6 * MB)),
    # Field 4 is a chat of 30 MB, which holds 15 million empty messages.
    "gRPC empty messages": lambda: ("Generate", b"\x22\x80\x87\xa7\x0e" + b"\x0a\x00" * 15 * MB),
    "gRPC Tokenize": lambda: ("Tokenize", pb.TokenizeRequest(text="word " * MB)),
    "gRPC Detokenize": lambda: ("Detokenize", pb.DetokenizeRequest(ids=[97] * 8 * MB)),
}

GRPC_STATUSES = {
    grpc.StatusCode.OK: 200,
    grpc.StatusCode.INVALID_ARGUMENT: 400,
    grpc.StatusCode.RESOURCE_EXHAUSTED: 429,
}


def encode(target: str, content: Any) -> tuple[str, bytes]:
    if isinstance(content, dict):
        return target, json.dumps(content, separators=(",", ":")).encode()
    return target, content if isinstance(content, bytes) else content.SerializeToString()


@cache
def encoded(name: str) -> tuple[str, bytes]:
    return encode(*REQUESTS[name]())


def post(router: Any, target: str, data: bytes, key: str = "") -> tuple[Any, int, str]:
    """The HTTP status that the reply has or stands for, its size, and how it ends."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    if target.startswith("/"):
        address = router.url.removeprefix("http://")
        with closing(http.client.HTTPConnection(address, timeout=TIMEOUT)) as connection:
            connection.request("POST", target, data, headers)
            response = connection.getresponse()
            size, end = 0, b""
            while part := response.read(MB):
                size, end = size + len(part), (end + part)[-500:]
            return response.status, size, end.decode(errors="replace")
    options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(router.address, options) as channel:
        method = channel.unary_unary(f"/tandem.v1.InferenceService/{target}")
        call = method.future(data, TIMEOUT, list(headers.items()))
        status = GRPC_STATUSES.get(call.code(), call.code())
        return status, len(call.result()) if status == 200 else 0, call.details()
