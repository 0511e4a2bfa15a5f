"""Past each stated limit comes a refusal that names it, within caps on memory and CPU time."""

import json
import resource
import shutil
import socket
from contextlib import ExitStack, contextmanager

import grpc
import pytest

from e2e.scripted_worker import ScriptedWorker
from harness import tiny
from harness.protos import pb, pb_grpc
from harness.server import TIMEOUT, bits, eventually, request, route
from harness.templates import TEMPLATES
from harness.web import CHAT, COMPLETIONS, RESPONSES, call, send, stream

MESSAGES = [{"role": "user", "content": "a"}]
MIB = 1 << 20


@contextmanager
def capped(model, worker, *flags):
    """The kernel ends a router that overruns its caps, and afterwards it must answer as before."""
    probe = request("a", sampling={"seed": 1})
    with route(model, [worker], *flags) as router:
        resource.prlimit(router.process.pid, resource.RLIMIT_DATA, (2048 * MIB,) * 2)
        resource.prlimit(router.process.pid, resource.RLIMIT_CPU, (30, 30))
        before = bits(router.generate(probe))
        yield router
        assert bits(router.generate(probe)) == before


@pytest.fixture
def router(tiny_model, tiny_server):
    with capped(tiny_model, tiny_server.worker) as router:
        yield router


def nested(depth, wrap):
    value = {}
    for _ in range(depth):
        value = wrap(value)
    return value


def chain(length):
    links = {f"d{i}": {"anyOf": [{"$ref": f"#/$defs/d{i + 1}"}]} for i in range(length)}
    return {"$defs": {**links, f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


TOO_MUCH = {
    "body": (lambda: {"prompt": "a" * 16 * MIB}, 413, "over 16777216 bytes"),
    "prompt": (lambda: {"prompt": "a" * 15 * MIB}, 400, "the context is 2048"),
    "json": (lambda: b'{"prompt":' + b"[" * 8 * MIB, 400, "deeper than 128"),
    "wide-json": (lambda: b'{"x":[' + b"{}," * 5 * MIB + b"0]}", 400, "prompt"),
    "schema": (lambda: {"json_schema": nested(130, lambda one: {"items": one})}, 400, "128"),
    "references": (lambda: {"json_schema": chain(3000)}, 400, "200"),
    "constraint": (lambda: {"regex": "a" * 300_000}, 400, "262144"),
    "regex": (lambda: {"regex": "(" * 100_000}, 400, "nest"),
    "stop-count": (lambda: {"stop": ["a"] * MIB}, 400, "the limit is 64"),
    "stop-size": (lambda: {"stop": "a" * 8 * MIB}, 400, "1 to 4096"),
    "choices": (lambda: {"prompt": ["a"] * MIB}, 400, "2048"),
    "copies": (lambda: {"prompt": ["a"] * 16, "n": 128, "stop": "a" * 8 * MIB}, 400, "4096"),
    "long-copies": (lambda: {"prompt": "a" * 15 * MIB, "n": 128}, 400, "the context is 2048"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_a_request_past_a_limit(router, name):
    make, status, cause = TOO_MUCH[name]
    body = make()
    body = body if isinstance(body, bytes) else {"prompt": "a", **body}
    assert cause in call(router, COMPLETIONS, body, status)["error"]["message"]


def many_tools(count, namespace):
    members = [{"type": "custom", "name": "f"}] * count
    return {"input": "a", "tools": [{"type": "namespace", "name": namespace, "tools": members}]}


TOO_MUCH_ELSEWHERE = {
    "input": (RESPONSES, lambda: {"input": "a" * 15 * MIB}, "prompt is too long"),
    "tools": (RESPONSES, lambda: many_tools(100_000, "n"), "one tool too many"),
    "namespace": (RESPONSES, lambda: many_tools(4000, "n" * 8 * MIB), "at most 128 bytes"),
    "blocks": (
        "/v1/messages",
        lambda: {"messages": [{"role": "user", "content": "a"}] * 300_000},
        "prompt is too long",
    ),
}


@pytest.mark.parametrize("name", TOO_MUCH_ELSEWHERE)
def test_a_request_past_a_limit_in_another_dialect(router, name):
    path, make, cause = TOO_MUCH_ELSEWHERE[name]
    assert cause in call(router, path, make(), 400)["error"]["message"]


def test_a_grpc_message_past_the_limit(router):
    code, details = router.refusal(request("a" * 33 * MIB))
    assert code == grpc.StatusCode.RESOURCE_EXHAUSTED and "33554432" in details


def test_resume_tokens_past_the_context(router):
    message = pb.GenerateRequest(text="a", sampling={"seed": 1}, resume_tokens=[97] * 8 * MIB)
    assert "resume_tokens has 8388608 tokens; the context is 2048" in router.refusal(message)[1]


def test_what_users_really_bring_is_within_the_limits(router):
    schema = nested(30, lambda one: {"type": "object", "properties": {"a": one}})
    body = {"prompt": "a", "stop": ["b" * 4096] * 64, "json_schema": schema, "x": "y" * 15 * MIB}
    assert call(router, COMPLETIONS, body)["usage"]["completion_tokens"] > 0


def test_a_call_of_a_tool_with_a_wide_schema(tiny_model, tmp_path):
    source = (TEMPLATES / "qwen_xml.jinja").read_text()
    template = tmp_path / "template.jinja"
    # The whole schema would not fit the context.
    template.write_text(source.replace("tools | tojson", "tools[0].function.name"))
    properties = {**{f"p{i:06}": {} for i in range(500_000)}, "n": {"type": "string"}}
    tool = {"name": "find", "parameters": {"type": "object", "properties": properties}}
    chat = {"tools_json": json.dumps([{"type": "function", "function": tool}])}
    function = b"<function=find>\n<parameter=n>\n7\n</parameter>\n</function>"
    with ScriptedWorker(tiny.VOCAB_SIZE) as worker:
        worker.script = [*b"<tool_call>\n", *function, *b"\n</tool_call>", tiny.END]
        with capped(tiny_model, worker, "--chat-template", template) as router:
            reply = router.generate(request([("user", "a")], 200, chat=chat))
    assert [json.loads(one.arguments_json) for one in reply.tool_calls] == [{"n": "7"}]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "deeper than"),
        ("{% for a in range(99999) %}{{ 'x' * 99999 }}{% endfor %}", "MiB"),
        ("{% include '../secret' %}", "include"),
    ],
)
def test_a_template_past_a_limit(tiny_model, tiny_server, tmp_path, template, cause):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    with capped(folder, tiny_server.worker) as router:
        assert cause in router.refusal(request([("user", "a")]))[1]


def connect(address):
    return socket.create_connection(address.removeprefix("http://").split(":"), TIMEOUT)


def health(router):
    with send(router, "/health") as connection:
        return connection.getresponse().status


def test_connections_past_the_limit(tiny_model, tiny_server):
    with capped(tiny_model, tiny_server.worker, "--max-connections", 4) as router:

        def on_a_new_channel():
            options = [("grpc.use_local_subchannel_pool", 1)]
            with grpc.insecure_channel(router.address, options) as channel:
                stub = pb_grpc.InferenceServiceStub(channel)
                return stub.GetModel.future(pb.GetModelRequest(), timeout=TIMEOUT).code()

        with ExitStack() as stack:
            for address in [router.url] * 4 + [router.address] * 3:
                stack.enter_context(connect(address))
            assert "--max-connections" in call(router, "/health", status=503)["error"]["message"]
            eventually(lambda: on_a_new_channel() == grpc.StatusCode.UNAVAILABLE)
            assert router.generate(request("a", 1)).tokens
        eventually(lambda: health(router) == 200 and on_a_new_channel() == grpc.StatusCode.OK)


def test_silent_connections_are_closed_and_waiting_calls_are_not(tiny_model, tiny_server):
    with capped(tiny_model, tiny_server.worker, "--idle-seconds", 1) as router:
        long = request("a", 2000, stopping={"ignore_eos": True}, logprobs={"top": 20})
        unread = router.stream(long)
        with connect(router.url) as http, connect(router.address) as rpc:
            http.sendall(b"POST /v1/completions HTTP/1.1\r\n")
            for silent in (http, rpc):
                while silent.recv(4096):
                    continue
        assert sum(len(piece.tokens) for piece in unread) == 2000


def test_text_stays_text_in_event_streams_and_metrics(scripted):
    text = 'a\n\ndata: [DONE]\r\n\r\nevent: x\rid: "1"\u2028'
    scripted.worker.script = list(text.encode())
    body = {"messages": MESSAGES, "max_tokens": len(text.encode()), "user": text}
    chunks = stream(scripted, CHAT, body)
    assert "".join(chunk["delta"].get("content") or "" for chunk in chunks) == text
    error = call(scripted, CHAT, {**body, "model": 'x"} 1\nplanted 1'}, 404)["error"]
    assert "planted" in json.dumps(error)
    with send(scripted, "/metrics") as connection:
        metrics = connection.getresponse().read()
    assert b'code="NOT_FOUND"' in metrics and b"planted" not in metrics
