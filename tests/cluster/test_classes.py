"""A request stays in the numeric class in which it began."""

import subprocess
from contextlib import ExitStack

import grpc
import pytest

from cluster.test_failover import LONG, held, paced
from cluster.test_operations import scrape
from e2e.scripted_worker import ScriptedWorker
from harness import tiny
from harness.protos import pb
from harness.server import BIN, Router, Worker, bits, eventually, join, request, route, serve
from harness.web import COMPLETIONS, call

INT8 = ["--quantize", "int8"]


def busy(workers):
    (one,) = [worker for worker in workers if worker.load().passes]
    return one


@pytest.mark.parametrize("flags", [INT8, ["--dtype", "float32"], ["--context", 2040]])
def test_a_stream_whose_class_is_gone_fails(flags, tiny_model):
    with (
        Worker(tiny_model) as doomed,
        Worker(tiny_model, *flags) as other,
        route(tiny_model, [doomed, other], "--replica-wait-seconds", 1) as router,
    ):
        own = router.status().replicas[0].fingerprint
        rest = held(router)
        doomed.kill()
        with pytest.raises(grpc.RpcError) as error:
            rest()
        assert error.value.code() == grpc.StatusCode.UNAVAILABLE
        assert own in error.value.details() and "allow_other_class" in error.value.details()
        assert other.load().passes == 0


def test_a_stream_waits_for_its_class_to_come_back(tiny_model, tiny_server):
    with (
        Worker(tiny_model) as doomed,
        Worker(tiny_model, *INT8) as other,
        route(tiny_model, [doomed, other]) as router,
    ):
        rest = held(router)
        doomed.kill()
        with Worker(tiny_model, port=doomed.address.rsplit(":", 1)[1]):
            assert bits(rest()) == bits(tiny_server.generate(LONG))


def test_a_stream_moves_between_replicas_of_any_shape(tiny_model, tiny_server):
    """Each replica serves a part of it, and then the next takes that replica's address."""
    shapes = [{"stages": 2}, {"ranks": 2}, {"stages": 3}, {"stages": 2, "ranks": 2}, {}]
    with ExitStack() as stack:
        worker = stack.enter_context(Worker(tiny_model))
        port = worker.address.rsplit(":", 1)[1]
        stream = paced(stack.enter_context(route(tiny_model, [worker])))
        pieces = []
        for shape in shapes:
            while worker.load().passes < 50:
                pieces.append(next(stream))
            worker.kill()
            worker = stack.enter_context(Worker(tiny_model, port=port, **shape))
        reply = join([*pieces, *stream])
    expected = tiny_server.generate(LONG)
    assert reply.usage.migrations == len(shapes)
    assert (bits(reply), reply.fingerprint) == (bits(expected), expected.fingerprint)


def test_a_client_that_allows_another_class_is_told_both(tiny_model):
    message = pb.GenerateRequest(allow_other_class=True)
    message.MergeFrom(LONG)
    with (
        Worker(tiny_model) as doomed,
        Worker(tiny_model, *INT8) as other,
        route(tiny_model, [doomed, other]) as router,
    ):
        first, second = (replica.fingerprint for replica in router.status().replicas)
        rest = held(router, message)
        doomed.kill()
        reply = rest()
    assert (reply.earlier_fingerprints, reply.fingerprint) == ([first], second)
    assert len(reply.tokens) == 2000


def test_a_request_that_has_no_row_yet_may_take_any_class(tiny_model):
    message = request("a", sampling={"seed": 1}, logprobs={})
    with (
        Worker(tiny_model) as doomed,
        Worker(tiny_model, *INT8) as other,
        route(tiny_model, [doomed, other], "--worker-timeout-seconds", 60) as router,
    ):
        doomed.pause()
        future = router.stub.Generate.future(message, timeout=60)
        eventually(lambda: router.status().replicas[0].queued_requests)
        doomed.kill()
        reply, again = future.result(), router.generate(message)
    assert (bits(reply), reply.fingerprint) == (bits(again), again.fingerprint)
    assert reply.earlier_fingerprints == []


@pytest.mark.parametrize("fields", [{"prompt": "a", "n": 8}, {"prompt": list("abcd"), "n": 2}])
def test_all_choices_and_prompts_share_one_class(fields, tiny_model):
    body = {**fields, "seed": 1, "max_tokens": 8, "logprobs": 0}
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(tiny_model, *flags)) for flags in ([], INT8)]
        reply = call(stack.enter_context(route(tiny_model, workers)), COMPLETIONS, body)
        alone = call(stack.enter_context(route(tiny_model, [busy(workers)])), COMPLETIONS, body)
    for key in ("choices", "system_fingerprint"):
        assert reply[key] == alone[key]


def test_a_router_says_that_it_has_several_classes(tiny_model, tiny_server):
    with (
        Worker(tiny_model, *INT8) as other,
        Router(tiny_model, [tiny_server.worker, other], stderr=subprocess.PIPE) as router,
    ):
        line = next(line for line in router.process.stderr if "2 numeric classes" in line)
        assert [name in line for name in router.model().fingerprints] == [True, True]
        assert scrape(router.url)["tandem_numeric_classes"] == 2
        other.kill()
        eventually(lambda: scrape(router.url)["tandem_numeric_classes"] == 1)


def test_the_command_line_resumes_only_in_its_class(tiny_model):
    """Its first router dies, and the next one has only another class."""
    with ExitStack() as stack:
        routers = []
        for numeric_class, script in [("own", b"be"), ("other", b"bent"), ("own", b"best")]:
            worker = stack.enter_context(ScriptedWorker(tiny.VOCAB_SIZE))
            worker.info.numeric_class, worker.script = numeric_class, list(script)
            routers.append(stack.enter_context(route(tiny_model, [worker])))
        servers = ",".join(router.address for router in routers)
        command = [BIN / "tandem", "generate", "--server", servers, "--raw", "--max-tokens=4", "a"]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        assert process.stdout.read(2) == b"be"
        routers[0].kill()
        assert (process.stdout.read(), process.wait()) == (b"st\n", 0)


@pytest.mark.parametrize(
    ("model_context", "cache", "context"),
    [(2048, 256, 256), (2048, 4096, 2048), (50000, 10000, 9216)],
)
def test_the_served_context_fits_the_cache_and_is_named(model_context, cache, context, tmp_path):
    folder = tiny.save_model(tmp_path, max_position_embeddings=model_context)
    with serve(folder, "--cache-tokens", cache) as server:
        assert server.model().context_length == context
        code, details = server.refusal(request([97] * (context + 1)))
        assert code == grpc.StatusCode.INVALID_ARGUMENT and f"the context is {context}" in details
        assert f"-ctx{context}-" in server.model().fingerprints[0]
        if context > 2048:
            return
        for max_tokens in (None, 5000):
            reply = server.generate(request([97] * 16, max_tokens, stopping={"ignore_eos": True}))
            assert len(reply.tokens) == context - 16
            assert reply.finish_reason == pb.FINISH_REASON_LENGTH
