"""How groups of worker processes form, fail and stop."""

import random
import shutil
import signal
import socket
import struct
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harness import tiny
from harness.protos import worker_grpc
from harness.server import (
    BIN,
    TIMEOUT,
    Program,
    Worker,
    bits,
    eventually,
    join,
    rank_flags,
    request,
    route,
)

IMPATIENT = ["--rank-timeout-seconds", 1]
SERVING, NOT_SERVING = 1, 2


def start(folder, *flags):
    flags = ["--model", folder, "--port", 0, "--device", "cpu", "--threads", 1, *flags]
    return Program("tandem-worker", *flags, wait=False, stderr=subprocess.PIPE)


def failure(program, code=1):
    """The last words of a program that must fail."""
    program.killed = True
    with program:
        error = program.process.communicate(timeout=TIMEOUT)[1]
        assert program.process.returncode == code
    return error.splitlines()[-1]


def long_request():
    options = {"logprobs": {}, "sampling": {"seed": 3, "temperature": 1}}
    return request("Hello", 900, stopping={"ignore_eos": True}, **options)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--rank", 1], "--rank is 1; it must be less than --tensor-parallel, which is 1"),
        (["--tensor-parallel", 2], "--leader is ''; it must be the HOST:PORT"),
        (rank_flags(1, 2, "127.0.0.1:0"), "--leader is '127.0.0.1:0'"),
        (rank_flags(0, 2, "127.0.0.1:70000"), "--leader is '127.0.0.1:70000'"),
    ],
)
def test_flags_that_do_not_fit_together(model, flags, cause):
    assert cause in failure(start(model, *flags), code=2)


def test_the_leader_outlasts_wrong_ranks_and_strangers(model, tmp_path):
    tuned = shutil.copytree(model, tmp_path / "tuned")
    weights = (tuned / "model.safetensors").read_bytes()
    (tuned / "model.safetensors").write_bytes(weights[:-20_000] + bytes(20_000))
    with ExitStack() as stack:
        leader = stack.enter_context(start(model, *rank_flags(0, 4, "127.0.0.1:0")))
        door = leader.await_line("leading on ")
        assert "see --leader" in failure(start(model, *rank_flags(0, 4, door)))

        def header(size):
            return b"tndm" + struct.pack(">I", size)

        noise = [b"", b"GET / HTTP/1.1\r\n\r\n", random.Random(0).randbytes(9999), b"tnd"]
        # Too long, cut short, not a message, an empty one, and a hello without terms.
        frames = [header(1 << 31), header(9) + b"1", header(1) + b"1", header(0)]
        frames.append(header(4) + b"\x0a\x02\x08\x01")
        for words in noise + frames:
            stranger = stack.enter_context(socket.create_connection(door.split(":")))
            stranger.sendall(words)

        for folder, size, flags, cause in [
            (model, 2, [], "--tensor-parallel is 2 on rank 1 but 4 on rank 0"),
            (model, 4, ["--dtype", "float32"], "--dtype is float32 on rank 1 but auto on rank 0"),
            (model, 4, ["--context", 99], "--context is 99 on rank 1 but not given on rank 0"),
            (model, 4, ["--max-batch-tokens", 9], "--max-batch-tokens is 9 on rank 1 but 512"),
            (tuned, 4, [], "the model's hash is"),
        ]:
            assert cause in failure(start(folder, *rank_flags(1, size, door), *flags))

        # One of two takes the place, and frees it when it dies.
        twins = [start(model, *rank_flags(1, 4, door)) for _ in range(2)]
        eventually(lambda: any(twin.process.poll() for twin in twins))
        refused, seated = sorted(twins, key=lambda twin: twin.process.poll() is None)
        assert "the place of rank 1 is not free" in failure(refused)
        with seated:
            seated.kill()

        for rank in [3, 1, 2]:
            stack.enter_context(start(model, *rank_flags(rank, 4, door)))
        leader.await_listening()
        with route(model, [leader]) as router:
            assert router.generate(request("a", 1)).usage.completion_tokens == 1
        leader.process.terminate()
        assert leader.process.wait(TIMEOUT) == 0


def test_a_follower_may_start_first(model):
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        door = f"127.0.0.1:{held.getsockname()[1]}"
        with start(model, *rank_flags(1, 2, door)) as follower:
            assert any("waiting for the leader" in line for line in follower.process.stderr)
            with start(model, *rank_flags(0, 2, door)) as leader:
                leader.await_listening()
            assert follower.process.wait(TIMEOUT) == 0


def test_a_follower_says_when_the_leader_is_something_else(model):
    with Worker(model) as worker:
        assert "does not speak" in failure(start(model, *rank_flags(1, 2, worker.address)))


def test_every_rank_says_why_the_group_cannot_load(model):
    leader = start(model, "--context", 9999, *rank_flags(0, 2, "127.0.0.1:0"))
    follower = start(model, "--context", 9999, *rank_flags(1, 2, leader.await_line("leading on ")))
    assert all("the model allows at most 2048" in failure(rank) for rank in [leader, follower])


def test_an_impossible_split_is_refused_with_the_sizes_that_work(model, tmp_path):
    error = failure(start(model, *rank_flags(0, 3, "127.0.0.1:0")))
    assert "num_attention_heads is 4" in error
    assert error.endswith("--tensor-parallel may be 1, 2 or 4")
    # The heads would allow 3 and 4, but the key heads allow only the first.
    heads = {"num_attention_heads": 12, "num_key_value_heads": 3}
    folder = tiny.save_model(tmp_path, intermediate_size=202, **heads)
    error = failure(start(folder, *rank_flags(0, 4, "127.0.0.1:0")))
    assert "num_key_value_heads is 3" in error and error.endswith("may be 1, 3, 6 or 12")


@pytest.mark.parametrize(
    ("number", "cause"), [(signal.SIGKILL, "closed its connection"), (signal.SIGSTOP, "silent")]
)
def test_an_idle_group_that_loses_a_rank_is_unhealthy_and_ends(model, number, cause):
    worker = Worker(model, *IMPATIENT, ranks=4, launch=lambda _: {"stderr": subprocess.PIPE})
    with worker, ExitStack() as stack:
        stack.callback(worker.kill)
        check = health_pb2.HealthCheckRequest()
        health = health_pb2_grpc.HealthStub(worker.channel).Watch(check, timeout=TIMEOUT)
        assert next(health).status == SERVING
        worker.ranks[2].process.send_signal(number)
        assert next(health).status == NOT_SERVING

        def refuses_routers():
            try:
                next(worker_grpc.WorkerServiceStub(worker.channel).Session(iter([])))
            except grpc.RpcError as error:
                return error.code() == grpc.StatusCode.UNAVAILABLE

        eventually(refuses_routers)
        for rank in [0, 1, 3]:
            error = worker.ranks[rank].process.communicate(timeout=TIMEOUT)[1]
            assert worker.ranks[rank].process.returncode == 1
            assert "rank 2 is lost" in error and cause in error


def test_a_group_that_is_paused_as_a_whole_goes_on(model):
    with Worker(model, *IMPATIENT, ranks=2) as worker, route(model, [worker]) as router:
        message = request("a", 8, sampling={"seed": 1})
        expected = router.generate(message)
        for rank in worker.ranks:
            rank.process.send_signal(signal.SIGSTOP)
        time.sleep(2)  # Twice the timeout.
        for rank in worker.ranks:
            rank.process.send_signal(signal.SIGCONT)
        assert bits(router.generate(message)) == bits(expected)


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_stream_moves_to_another_group_with_equal_bits(model, rank, number):
    with ExitStack() as stack:
        doomed = stack.enter_context(Worker(model, *IMPATIENT, ranks=2))
        stack.callback(doomed.kill)
        spare = stack.enter_context(Worker(model, ranks=2))
        # Only a frozen leader is left for the router to notice.
        patience = ["--worker-timeout-seconds", 2 if rank == 0 else 2 * TIMEOUT]
        router = stack.enter_context(route(model, [doomed, spare], *patience))
        stream = router.stream(long_request())
        first = next(stream)
        doomed.ranks[rank].process.send_signal(number)
        reply = join([first, *stream])
        assert reply.usage.migrations == 1
        assert router.model().ready_replicas == 1
        assert bits(reply) == bits(router.generate(long_request()))
        if rank == 0:
            assert doomed.ranks[1].process.wait(TIMEOUT) == 1


def test_serve_runs_groups_and_ctrl_c_leaves_no_process(model):
    flags = ["--tensor-parallel", 2, "--replicas", 2, "--port", 0, "--http-port", 0]
    gpu = ["--device", "cpu", "--gpu-memory-fraction", "0.5", "--cuda-module", "unused.so"]
    with Program("tandem", "serve", model, *flags, *gpu, stderr=subprocess.PIPE) as server:
        started = server.children()
        commands = [Path(f"/proc/{pid}/cmdline").read_text() for pid in started]
        passed_on = ["--gpu-memory-fraction\x000.5", "--cuda-module\0unused.so"]
        assert sum(all(flag in line for flag in passed_on) for line in commands) == 4
        ask = [BIN / "tandem", "generate", "--server", server.address, "--max-tokens=4", "Hi"]
        subprocess.run(ask, check=True, capture_output=True, timeout=TIMEOUT)
        server.process.send_signal(signal.SIGINT)
        log = server.process.communicate(timeout=TIMEOUT)[1]
    assert log.count("-math_") >= 2 and "error" not in log
    assert [pid for pid in started if Path(f"/proc/{pid}").exists()] == []
