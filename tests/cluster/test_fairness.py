"""API keys share a router and its workers, and a costly request slows only itself."""

import grpc
import pytest

from cluster.test_balancing import Mute
from harness import tiny
from harness.protos import pb
from harness.server import TIMEOUT, Router, Worker, bits, eventually, request

HOG, OTHER = ([("authorization", f"Bearer {letter * 32}")] for letter in "ab")


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys").write_text(f"{'a' * 32}\n{'b' * 32}\n")
    return ["--api-keys-file", tmp_path / "keys"]


def status(router):
    return router.stub.GetStatus(pb.GetStatusRequest(), metadata=OTHER, timeout=TIMEOUT)


def start(router, message, key):
    return router.stub.Generate.future(message, metadata=key, timeout=TIMEOUT)


@pytest.mark.parametrize("limit", ["--max-queue", "--max-requests", "no replica"])
def test_a_key_that_fills_a_limit_does_not_shut_out_another(limit, tiny_model, keys):
    flag = "--max-queue" if limit == "no replica" else limit
    with Mute(tiny.VOCAB_SIZE) as worker:
        if limit == "no replica":
            worker.info.ClearField("protocol_version")
        with Router(tiny_model, [worker], flag, 8, *keys) as router:
            eventually(lambda: status(router).replicas[0].state != pb.REPLICA_STATE_UNREACHABLE)
            calls = []
            for key, taken in [(HOG, 8), (OTHER, 4)]:
                for _ in range(taken):
                    calls.append(start(router, request("a"), key))
                    eventually(lambda: status(router).queued_requests == len(calls))
                refused = start(router, request("a"), key)
                assert refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
                assert flag in refused.details()
            assert not any(call.done() for call in calls)


@pytest.mark.parametrize(("prompt_tokens", "output_tokens"), [(600, 16), (3, 1000)])
def test_another_key_is_answered_before_a_batch(prompt_tokens, output_tokens, tiny_model, keys):
    message = request("z" * 600, 16, sampling={"seed": 1}, logprobs={})
    batch = [
        request(
            [index % 250, index // 250] + [97] * (prompt_tokens - 2),
            output_tokens,
            stopping={"ignore_eos": True},
        )
        for index in range(1000)
    ]
    with (
        Worker(tiny_model, "--threads", 1) as worker,
        Router(tiny_model, [worker], *keys) as router,
    ):
        calls = [start(router, one, HOG) for one in batch]
        eventually(lambda: worker.load().waiting_sequences > 400)
        beside = start(router, message, OTHER).result()
        load = worker.load()
        assert load.running_sequences + load.waiting_sequences > 300
        for call in calls:
            call.cancel()
        eventually(worker.idle)
        assert bits(beside) == bits(start(router, message, HOG).result())


@pytest.mark.parametrize("rules", ["s ::= s s | s s s | [a-z ]", "s ::= s s s s | s s | [a-z ]"])
def test_ambiguous_grammars_slow_only_themselves(rules, tiny_server):
    """If they held up every pass, they would reach their limit before the others end."""
    endless = {"seed": 1, "logit_bias": {tiny.END: -99}}
    costly = request("a", 2000, constraint={"grammar": f"root ::= s\n{rules}"}, sampling=endless)
    others = [
        request("b", 300, sampling=endless, logprobs={}, **fields)
        for fields in ({}, {"constraint": {"regex": "[a-f]+"}})
    ]
    expected = [bits(tiny_server.generate(message)) for message in others]
    before = tiny_server.status().completion_tokens
    calls = [start(tiny_server, costly, None) for _ in range(16)]
    eventually(lambda: tiny_server.status().completion_tokens > before + 16 * 20)
    assert [bits(reply) for reply in tiny_server.generate_all(others)] == expected
    assert [call.cancel() for call in calls] == [True] * 16
    eventually(tiny_server.worker.idle)
