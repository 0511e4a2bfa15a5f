"""Drains, stalls, poison, restarts, and clients whose router dies."""

import os
import signal
import subprocess
import threading
import urllib.error
import urllib.request
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest

from e2e.scripted_worker import ScriptedWorker
from harness import tiny
from harness.protos import pb, pb_grpc
from harness.server import BIN, Program, Router, Worker, bits, eventually, join, request, route

LONG = request("a", 2000, stopping={"ignore_eos": True}, sampling={"seed": 1}, logprobs={"top": 20})


def probe(program, path):
    try:
        return urllib.request.urlopen(f"{program.admin}/{path}").status == 200
    except urllib.error.HTTPError as error:
        assert error.code == 503
        return False


def paced(router, message=LONG):
    """A stream that flow control keeps from running far ahead of its reader."""
    options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    stub = pb_grpc.InferenceServiceStub(grpc.insecure_channel(router.address, options))
    return stub.StreamGenerate(message, timeout=120)


def held(router, message=LONG):
    """A stream that has begun and, unread, will not end."""
    stream = paced(router, message)
    first = next(stream)
    return lambda: join([first, *stream])


@pytest.mark.parametrize(("other_flags", "migrations"), [([], 1), (["--dtype", "float32"], 0)])
def test_a_drain_moves_streams_within_their_class_or_finishes_them(
    other_flags, migrations, tiny_model, tiny_server
):
    with (
        Worker(tiny_model, "--admin-port", 0) as leaving,
        Worker(tiny_model, *other_flags) as other,
        route(tiny_model, [leaving, other]) as router,
    ):
        rest = held(router)
        assert probe(leaving, "readyz")
        leaving.process.terminate()
        eventually(lambda: router.model().ready_replicas == 1)
        if migrations:
            assert leaving.process.wait(60) == 0
        else:
            assert probe(leaving, "livez") and not probe(leaving, "readyz")
            assert "f32" in router.generate(request("b", 2)).fingerprint
        reply = rest()
        assert leaving.process.wait(60) == 0
    assert reply.usage.migrations == migrations
    assert bits(reply) == bits(tiny_server.generate(LONG))


def test_a_draining_router_finishes_its_streams_and_takes_no_more(tiny_model, tiny_server):
    with route(tiny_model, [tiny_server.worker], "--admin-port", 0) as router:
        rest = held(router)
        router.process.terminate()
        eventually(lambda: not probe(router, "readyz"))
        assert router.refusal(request("a"))[0] == grpc.StatusCode.UNAVAILABLE
        assert bits(rest()) == bits(tiny_server.generate(LONG))
        assert router.process.wait(60) == 0


def test_a_stuck_pass_is_unhealthy_until_it_moves_again(tiny_model):
    flags = ["--stall-seconds", 1, "--rank-timeout-seconds", 100, "--admin-port", 0]
    with Worker(tiny_model, *flags, ranks=2) as worker, route(tiny_model, [worker]) as router:
        message = request("a", sampling={"seed": 1})
        expected = router.generate(message)
        worker.ranks[1].process.send_signal(signal.SIGSTOP)
        waiting = router.stub.Generate.future(message, timeout=120)
        eventually(lambda: not probe(worker, "livez") and router.model().ready_replicas == 0)
        worker.ranks[1].process.send_signal(signal.SIGCONT)
        assert bits(waiting.result()) == bits(expected)
        assert probe(worker, "livez") and probe(worker, "readyz")


def test_a_pass_longer_than_the_limits_is_not_taken_for_a_hang(real_model):
    flags = ["--stall-seconds", 1, "--threads", 1, "--max-batch-tokens", 1024]
    with (
        Worker(real_model, *flags) as worker,
        route(real_model, [worker], "--worker-timeout-seconds", 2) as router,
    ):
        assert router.generate(request(list(range(1000)), 1)).usage.migrations == 0


class Fragile(ScriptedWorker):
    """Answers nothing until `go` is set, and dies whenever it is given the prompt [13]."""

    def __init__(self):
        super().__init__(tiny.VOCAB_SIZE)
        self.script = [97] * 40
        self.go = threading.Event()

    def Session(self, requests, context):
        def guarded():
            for message in requests:
                self.go.wait()
                opens = [order.open for order in message.orders if order.HasField("open")]
                if poison := [order for order in opens if order.prompt == [13]]:
                    self.opens += poison
                    context.abort(grpc.StatusCode.UNAVAILABLE, "crashed")
                yield message

        return super().Session(guarded(), context)


def test_a_request_that_kills_replicas_on_arrival_fails_and_its_neighbours_do_not(tiny_model):
    with Fragile() as worker, route(tiny_model, [worker]) as router:
        calls = []
        for prompt in ([13], [1], [2]):
            calls.append(router.stub.Generate.future(request(prompt, 40), timeout=120))
            eventually(lambda: router.status().queued_requests == len(calls))
        worker.go.set()
        assert calls[0].code() == grpc.StatusCode.INTERNAL
        assert "the last with it alone" in calls[0].details()
        assert [call.result().text for call in calls[1:]] == ["a" * 40] * 2
    assert [order.alone_until for order in worker.opens if order.prompt == [13]][-1] == 16


def test_with_no_replica_a_request_is_unavailable_within_its_deadline(tiny_model):
    with Worker(tiny_model) as worker, route(tiny_model, [worker]) as router:
        worker.kill()
        with pytest.raises(grpc.RpcError) as error:
            router.stub.Generate(request("a"), timeout=2)
    assert error.value.code() == grpc.StatusCode.UNAVAILABLE
    assert "no worker is ready" in error.value.details()


def workers_of(serve):
    pids = serve.children()
    return [pid for pid in pids if "tandem-worker" in Path(f"/proc/{pid}/cmdline").read_text()]


@pytest.mark.parametrize(("stages", "ranks"), [(1, 1), (1, 2), (2, 1)])
def test_serve_restarts_its_workers_and_drains_on_sigterm(stages, ranks, tiny_model):
    flags = ["--port", 0, "--http-port", 0]
    flags += ["--pipeline-parallel", stages, "--tensor-parallel", ranks]
    with Program("tandem", "serve", tiny_model, *flags) as server:
        expected = held(server)()
        for _ in range(2):
            rest = held(server)
            os.kill(workers_of(server)[-1], signal.SIGKILL)
            reply = rest()
            assert (bits(reply), reply.usage.migrations) == (bits(expected), 1)
        rest = held(server)
        server.process.terminate()
        assert bits(rest()) == bits(expected)
        assert server.process.wait(60) == 0


@pytest.mark.parametrize("command", ["generate", "chat"])
def test_the_command_line_resumes_through_another_router(command, real_model):
    def ask(*routers):
        servers = ",".join(router.address for router in routers)
        flags = ["--server", servers, "--max-tokens=60", "--temperature=0.7", "--seed=3"]
        process = subprocess.Popen(
            [BIN / "tandem", command, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        process.stdin.write(b"Tell me a long story.\n")
        process.stdin.close()
        return stack.enter_context(process)

    with ExitStack() as stack:
        worker = stack.enter_context(Worker(real_model))
        doomed, other = (stack.enter_context(route(real_model, [worker])) for _ in range(2))
        process = ask(doomed, other)
        start = process.stdout.read(1)
        doomed.kill()
        answer = start + process.stdout.readall()
        assert process.wait() == 0
        assert 0 < other.status().completion_tokens < 60
        assert answer == ask(doomed, other).stdout.readall()


def test_a_router_starts_before_its_workers(tiny_model):
    with ScriptedWorker(tiny.VOCAB_SIZE) as gone:
        pass
    with Router(tiny_model, [gone], "--admin-port", 0) as router:
        assert [probe(router, path) for path in ("startupz", "livez", "readyz")] == [1, 1, 0]
        assert router.status().replicas[0].state == pb.REPLICA_STATE_UNREACHABLE
