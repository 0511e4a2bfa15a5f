"""All requests share one budget of memory, and a large batch is fed in as there is room."""

import json
import random
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest

from harness import heavy, tiny
from harness.protos import pb
from harness.server import TIMEOUT, Router, Worker, bits, eventually, ids, request, route
from harness.web import COMPLETIONS, call, send

MIB = 1 << 20
GIB = 1 << 30
PROBE = request("a", 8, sampling={"seed": 1})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """So small that the router does most of the work."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    return tiny.save_model(tmp_path_factory.mktemp("least"), **sizes, **heads)


@pytest.fixture(scope="module")
def worker(model):
    with Worker(model, "--threads", 1, "--cache-tokens", 1 << 18) as worker:
        yield worker


def metric(router, name):
    with send(router, "/metrics") as connection:
        page = connection.getresponse().read().decode()
    return float(re.search(rf"^tandem_{name} (.*)", page, re.MULTILINE)[1])


def peak_bytes(program):
    status = Path(f"/proc/{program.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024


@contextmanager
def watched(model, worker, *flags, **launch):
    """A router that must give all its memory back, and then answer as before."""
    with Router(model, [worker], *flags, **launch) as router:
        eventually(lambda: router.model().ready_replicas)
        before = bits(router.generate(PROBE))
        yield router
        eventually(lambda: metric(router, "memory_held_bytes") == 0)
        assert bits(router.generate(PROBE)) == before


# A control group counts what is resident. Making one takes root, so the second router is given the
# budget that it would choose in one, and its peak is checked.
HELD_TO_A_GIB = {
    "ulimit": ([], {"prefix": ["prlimit", f"--as={GIB}"]}),
    "resident": (["--memory-budget-mib", 750], {}),
}


@pytest.mark.parametrize("limit", HELD_TO_A_GIB)
def test_a_router_held_to_a_gib_survives_the_largest_requests(model, worker, limit):
    flags, launch = HELD_TO_A_GIB[limit]
    rng = random.Random(limit)
    quick = [name for name in heavy.REQUESTS if name != "logprobs"]
    requests = [heavy.encoded(name) for name in [*heavy.REQUESTS, *rng.choices(quick, k=20)]]
    with watched(model, worker, *flags, **launch) as router, ThreadPoolExecutor(24) as pool:
        budget = metric(router, "memory_budget_bytes")
        assert budget < GIB / 2
        # These are about as large as the budget lets in.
        fitting = [heavy.encode(*make(int(budget / 18 / MIB))) for make in heavy.DENSE.values()]
        requests += fitting * 2
        rng.shuffle(requests)
        answer = bits(router.generate(PROBE))
        replies = [pool.submit(heavy.post, router, *one) for one in requests]
        for reply in replies:
            assert bits(router.generate(PROBE)) == answer
            status, _, end = reply.result()
            assert status in (200, 400) or (status == 429 and "try again" in end), end
        assert metric(router, "memory_refusals_total") > 0
        for one in fitting:
            assert "--memory-budget-mib" not in heavy.post(router, *one)[2]
        assert peak_bytes(router) < GIB


@pytest.mark.parametrize(
    ("name", "reply_bytes", "peak"),
    [("stops", 50_000, 100 * MIB), ("logprobs", 100 * MIB, 350 * MIB)],
)
def test_many_choices_are_served_within_a_gib(model, worker, name, reply_bytes, peak):
    with watched(model, worker, "--memory-budget-mib", 750) as router:
        status, size, end = heavy.post(router, *heavy.encoded(name))
        assert status == 200 and size > reply_bytes, end
        assert peak_bytes(router) < peak


@pytest.mark.parametrize(("name", "count"), [("long prompt", 24), ("gRPC long prompt", 48)])
def test_many_long_prompts_at_once(model, worker, name, count):
    with watched(model, worker, **HELD_TO_A_GIB["ulimit"][1]) as router:
        with ThreadPoolExecutor(count) as pool:
            requests = [heavy.encoded(name)] * count
            replies = list(pool.map(lambda one: heavy.post(router, *one), requests))
        assert {status for status, _, _ in replies} <= {400, 429}


def test_a_long_prompt_is_not_tokenized_to_its_end(model, worker):
    with watched(model, worker) as router:
        for name in ("long prompt", "long chat", "gRPC long prompt"):
            _, _, end = heavy.post(router, *heavy.encoded(name))
            assert "more than 4096 tokens; the context is 2048" in end


@pytest.fixture(scope="module")
def cramped(model, worker):
    """A large request may hold 6 MiB of it, or 7 with its reply."""
    with watched(model, worker, "--memory-budget-mib", 16) as router:
        yield router


def test_a_reply_that_does_not_fit_whole_can_be_streamed(cramped):
    body = {"prompt": ["a"] * 16, "logprobs": 20, "ignore_eos": True, "max_tokens": 1000}
    message = call(cramped, COMPLETIONS, body, 400)["error"]["message"]
    assert "stream it" in message and "--memory-budget-mib" in message
    status, size, end = heavy.post(cramped, *heavy.encode(COMPLETIONS, {**body, "stream": True}))
    assert status == 200 and size > 8 * MIB and end.endswith("data: [DONE]\n\n")


def test_whole_replies_over_grpc_count_too(cramped, worker):
    message = request("a", 2000, stopping={"ignore_eos": True}, logprobs={"top": 20})
    calls = [cramped.stub.Generate.future(message, TIMEOUT) for _ in range(24)]
    codes = {one.code() for one in calls}
    assert codes == {grpc.StatusCode.OK, grpc.StatusCode.RESOURCE_EXHAUSTED}
    assert all(len(one.result().tokens) == 2000 for one in calls if not one.exception())
    eventually(worker.idle)


@pytest.mark.parametrize(
    ("target", "content", "purpose"),
    [
        (COMPLETIONS, {"prompt": "a", "user": "x" * 7 * MIB}, "the body"),
        (COMPLETIONS, {"prompt": "a", "metadata": [{}] * 100_000}, "the parsed body"),
        ("Generate", pb.GenerateRequest(chat={"messages": [{}] * 100_000}), "the message"),
        ("Tokenize", pb.TokenizeRequest(text="a" * MIB), "the tokens"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_can_never_fit_is_not_invited_to_retry(cramped, target, content, purpose):
    status, _, end = heavy.post(cramped, *heavy.encode(target, content))
    assert status == 400 and f"with {purpose}, and one may hold 6 MiB" in end


def test_a_body_takes_memory_as_it_comes_and_a_full_budget_invites_a_retry(cramped):
    body = {"prompt": "a", "max_tokens": 1, "user": "x" * 300_000}
    with socket.create_connection(cramped.url.removeprefix("http://").split(":")) as stalled:
        stalled.sendall(b"POST /v1/completions HTTP/1.1\r\nContent-Length: 5000000\r\n\r\n ")
        call(cramped, COMPLETIONS, body)
        stalled.sendall(b" " * 4_900_000)
        eventually(lambda: metric(cramped, "memory_held_bytes") > 4_900_000)
        assert "try again" in call(cramped, COMPLETIONS, body, 429)["error"]["message"]
        assert cramped.generate(PROBE).tokens
    eventually(lambda: metric(cramped, "memory_held_bytes") == 0)
    call(cramped, COMPLETIONS, body)


def test_a_batch_whose_stop_tables_do_not_fit_at_once(cramped):
    body = {"prompt": ["a"] * 20, "n": 2, "stop": heavy.LONG_STOPS[:32], "max_tokens": 2}
    assert len(call(cramped, COMPLETIONS, body)["choices"]) == 40


@pytest.mark.parametrize(("count", "flags"), [(2000, []), (100, ["--max-queue", 4])])
def test_a_batch_larger_than_the_queue_is_served(model, worker, count, flags):
    rng = random.Random(count)
    prompts = [rng.choices(range(256), k=60) for _ in range(count)]
    body = {"prompt": prompts, "max_tokens": 2, "seed": 1, "return_token_ids": True}
    with watched(model, worker, *flags) as router:
        choices = call(router, COMPLETIONS, body)["choices"]
        assert [choice["index"] for choice in choices] == list(range(count))
        for index in rng.sample(range(count), 20):
            alone = router.generate(request(prompts[index], 2, sampling={"seed": 1}))
            assert choices[index]["token_ids"] == ids(alone)


def test_a_drain_lets_a_batch_finish(model, worker):
    body = {"prompt": ["a"] * 12, "max_tokens": 3, "ignore_eos": True}
    with route(model, [worker], "--max-queue", 2, "--worker-timeout-seconds", 60) as router:
        worker.process.send_signal(signal.SIGSTOP)
        try:
            with send(router, COMPLETIONS, body) as connection:
                eventually(lambda: router.status().queued_requests)
                router.process.terminate()
                eventually(lambda: router.status().draining)
                worker.process.send_signal(signal.SIGCONT)
                assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 36
        finally:
            worker.process.send_signal(signal.SIGCONT)
        assert router.process.wait(TIMEOUT) == 0


@pytest.mark.parametrize("limit", ["--as", "--data"])
def test_the_cache_of_a_huge_context_fits_ulimit(tmp_path, limit):
    model = tiny.save_model(tmp_path, max_position_embeddings=10_000_000)
    launch = {"prefix": ["prlimit", f"{limit}={2 * GIB}"]}
    with Worker(model, launch=lambda _: launch) as worker, route(model, [worker]) as router:
        assert 100_000 < worker.load().cache_tokens < 10_000_000
        assert router.generate(PROBE).tokens
