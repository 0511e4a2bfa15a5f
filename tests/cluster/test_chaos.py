"""Workers are killed, paused, cut off and drained under mixed requests, and no answer changes."""

import random
import re
import shutil
import signal
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass

import grpc
import pytest

from harness import quantize
from harness.network import Namespaces, need
from harness.protos import pb, pb_grpc
from harness.relay import Relay
from harness.server import TIMEOUT, Router, Worker, bits, eventually, join, request, serve

FAULTS = ["kill", "pause", "partition", "drain"]
WORKER_PORT, ADMIN_PORT = 50061, 50062
WORKER_FLAGS = ["--threads", 1, "--cache-tokens", 16384, "--rank-timeout-seconds", 4]
LETTERS = {"logit_bias": {ord(letter): 6 for letter in "abcdef"}}
KINDS = [
    {"sampling": {"temperature": 0}},
    {"sampling": {"top_k": 30, "top_p": 0.9}, "logprobs": {"top": 2, "prompt": True}},
    {"sampling": {"repeat_penalty": 1.3, "frequency_penalty": 0.2, "repeat_last_n": 20}},
    {"sampling": {"mirostat": {"tau": 3}}},
    {"sampling": {"mirostat": {}}, "constraint": {"regex": "(a[b-f]{3}é,){25}"}},
    {
        "constraint": {
            "json_schema": '{"type": "array", "items": {"enum": [1, "x"]}, "minItems": 40}'
        }
    },
    {"sampling": LETTERS, "stopping": {"stop_strings": ["abc", "fedc"]}},
    {"sampling": LETTERS, "speculate": True},
]


def mixed_requests(count, rng):
    requests = []
    for index in range(count):
        kind = {"logprobs": {}, **KINDS[index % len(KINDS)]}
        kind["sampling"] = {**kind.get("sampling", {}), "seed": index}
        kind["stopping"] = {**kind.get("stopping", {}), "ignore_eos": True}
        prompt = rng.choice("xyz") * 50 + "".join(rng.choices("abcdef ", k=rng.randint(1, 150)))
        requests.append(request(prompt, rng.randint(60, 200), **kind))
    return requests


@dataclass(frozen=True)
class Shape:
    stages: int = 1
    ranks: int = 1  # In each stage.

    @property
    def processes(self):
        return self.stages * self.ranks


LONE = Shape()
FLEETS = {
    "lone": [LONE] * 3,
    "ranks": [Shape(ranks=2)] * 3,
    "stages": [Shape(stages=2), Shape(stages=3), Shape(stages=2, ranks=2)],
}


class Replica:
    """A group that comes back at the same address. `hosts` has one for each rank, or is None."""

    def __init__(self, model, shape, hosts, *flags):
        self.model, self.shape, self.hosts, self.flags = model, shape, hosts, flags
        self.port = WORKER_PORT if hosts else 0
        self.start()
        self.port = self.worker.address.rsplit(":", 1)[1]
        self.cables = hosts or [Relay(self.worker.address)]
        self.address = f"{hosts[0].address}:{self.port}" if hosts else self.cables[0].address

    def start(self):
        flags, options = [*WORKER_FLAGS, *self.flags], asdict(self.shape)
        if hosts := self.hosts:
            flags = [*flags, "--host", "0.0.0.0", "--admin-port", ADMIN_PORT]
            options["leader"] = f"{hosts[0].address}:0"
            options["launch"] = lambda rank: {"prefix": hosts[rank].prefix}
        self.worker = Worker(self.model, *flags, port=self.port, **options)

    def cable(self, rank):
        """On loopback the only one that can be cut is the routers' way to the leader."""
        return self.cables[rank if self.hosts else 0]

    def strike(self, fault, rank):
        if fault == "partition":
            return self.cable(rank).cut_off()
        number = {"kill": signal.SIGKILL, "pause": signal.SIGSTOP, "drain": signal.SIGTERM}[fault]
        self.worker.ranks[rank].process.send_signal(number)

    def mend(self, fault, rank):
        if fault == "partition":
            self.cable(rank).cut_off(False)
        if fault == "drain":
            codes = [rank.process.wait(60) for rank in self.worker.ranks]
            assert codes == [0] * self.shape.processes
        self.worker.ranks[rank].process.send_signal(signal.SIGCONT)
        # A lone rank outlives these, and must then let go of the sequences that it had.
        if self.shape != LONE or fault not in ("pause", "partition"):
            self.worker.kill()
            self.start()


def run_batch(stubs, requests, strike):
    """Strikes once a quarter of the streams have begun. One that fails gives its error."""
    begun = threading.Semaphore(0)

    def stream(index):
        pieces = stubs[index % len(stubs)].StreamGenerate(requests[index], timeout=TIMEOUT)
        try:
            first = next(pieces)
            begun.release()
            return join([first, *pieces])
        except grpc.RpcError as error:
            return error

    with ThreadPoolExecutor(len(requests)) as pool:
        replies = pool.map(stream, range(len(requests)))
        for _ in range(len(requests) // 4):
            assert begun.acquire(timeout=60)
        strike()
        return list(replies)


def check_chaos(model, replicas, stubs, direct, workers, batches, batch_size):
    """`direct` has a stub for each router, and `workers` gives a client of each replica."""
    rng = random.Random(7)
    requests = mixed_requests(batches * batch_size, rng)
    with serve(model, "--threads", 1) as calm:
        expected = calm.generate_all(requests)

    def ready(stub):
        return stub.GetModel(pb.GetModelRequest(), wait_for_ready=True, timeout=60).ready_replicas

    moves = Counter()
    for batch in range(batches):
        eventually(lambda: all(ready(stub) == len(replicas) for stub in direct))
        fault = FAULTS[batch % len(FAULTS)]
        victim = rng.choice(replicas)
        rank = rng.randrange(victim.shape.processes)
        some = slice(batch * batch_size, (batch + 1) * batch_size)
        replies = run_batch(stubs, requests[some], lambda: victim.strike(fault, rank))  # noqa: B023
        for reply, calm_reply in zip(replies, expected[some], strict=True):
            assert not isinstance(reply, grpc.RpcError), (fault, reply)
            assert bits(reply) == bits(calm_reply), fault
            assert reply.fingerprint == calm_reply.fingerprint
            assert reply.usage.prompt_tokens == calm_reply.usage.prompt_tokens
        moves[fault] += sum(reply.usage.migrations for reply in replies)
        victim.mend(fault, rank)
    assert all(moves[fault] > 0 for fault in FAULTS), moves
    for worker in workers():
        eventually(worker.idle)
    return moves


def start_replicas(stack, model, fleet, hosts):
    """`hosts` gives those for a number of processes."""
    replicas = [Replica(model, shape, hosts(shape.processes)) for shape in FLEETS[fleet]]
    for replica in replicas:
        stack.callback(lambda replica=replica: replica.worker.kill())
    return replicas


@pytest.mark.parametrize("fleet", ["lone", "stages"])
def test_chaos_on_loopback(fleet, tiny_model):
    with ExitStack() as stack:
        replicas = start_replicas(stack, tiny_model, fleet, lambda _: None)
        flags = ["--worker-timeout-seconds", 2, "--draft", "ngram"]
        stubs = [stack.enter_context(Router(tiny_model, replicas, *flags)).stub for _ in range(2)]
        check_chaos(tiny_model, replicas, stubs, stubs, lambda: [r.worker for r in replicas], 4, 32)


def test_chaos_with_other_weights_and_another_precision(tiny_model, tmp_path):
    rng = random.Random(8)
    tuned = shutil.copytree(tiny_model, tmp_path / "tuned")
    quantize.edit_tensors(tuned, lambda tensors: tensors["model.norm.weight"][5].mul_(2))
    # The router has no weights, so only its memory keeps the tuned replica out.
    text = shutil.copytree(tiny_model, tmp_path / "text", ignore=lambda *_: [quantize.FILE])
    int8 = ["--quantize", "int8"]
    requests = mixed_requests(32, rng)
    expected = {}
    for flags in ([], int8):
        with serve(tiny_model, "--threads", 1, *flags) as calm:
            replies = calm.generate_all(requests)
        expected[replies[0].fingerprint] = list(map(bits, replies))
    assert len(set(map(tuple, expected.values()))) == 2

    with ExitStack() as stack:
        usual, twin = (Replica(tiny_model, LONE, None) for _ in range(2))
        rounded, stranger = Replica(tiny_model, LONE, None, *int8), Replica(tuned, LONE, None)
        fleet = [usual, twin, rounded, stranger]
        for replica in fleet:
            stack.callback(lambda replica=replica: replica.worker.kill())
        stranger.strike("pause", 0)
        flags = ["--worker-timeout-seconds", 2, "--replica-wait-seconds", 1, "--draft", "ngram"]
        router = stack.enter_context(Router(text, fleet, *flags))
        eventually(lambda: router.model().ready_replicas)
        stranger.mend("pause", 0)
        states = [pb.REPLICA_STATE_READY] * 3 + [pb.REPLICA_STATE_REFUSED]

        outcomes = Counter()
        for fault, victims in [
            ("kill", [usual]),
            ("kill", [rounded]),
            ("pause", [rounded]),
            ("partition", [usual, twin]),
            ("drain", [rounded]),
            ("kill", [usual, twin, rounded]),
        ]:
            eventually(lambda: [replica.state for replica in router.status().replicas] == states)

            def strike(fault=fault, victims=victims):
                for victim in victims:
                    victim.strike(fault, 0)

            for index, reply in enumerate(run_batch([router.stub], requests, strike)):
                if isinstance(reply, grpc.RpcError):
                    assert reply.code() == grpc.StatusCode.UNAVAILABLE, reply
                    assert re.search("began in the numeric class|no worker is", reply.details())
                    assert fault != "drain" and victims != [usual]
                    outcomes["failed"] += 1
                else:
                    assert bits(reply) == expected[reply.fingerprint][index], fault
                    outcomes[reply.fingerprint] += 1
                    outcomes["moved"] += reply.usage.migrations
            for victim in victims:
                victim.mend(fault, 0)
        assert all(outcomes[name] > 0 for name in ["failed", "moved", *expected]), outcomes
        assert stranger.worker.load().passes == 0
        for replica in fleet:
            eventually(replica.worker.idle)


def haproxy_config(folder, routers, replicas):
    """The test is in none of the namespaces, so it comes in by Unix sockets."""
    lines = ["defaults", "mode tcp", *(f"timeout {t} 5m" for t in ("connect", "client", "server"))]
    lines += ["listen public", "mode http", f"bind {folder}/public proto h2", "balance roundrobin"]
    lines += [f"server router{i} {router.address} proto h2" for i, router in enumerate(routers)]
    admins = [f"{replica.hosts[0].address}:{ADMIN_PORT}" for replica in replicas]
    for i, address in enumerate([*(router.address for router in routers), *admins]):
        lines += [f"listen direct{i}", f"bind {folder}/{i}", f"server one {address}"]
    (folder / "haproxy.cfg").write_text("\n".join(lines) + "\n")
    return folder / "haproxy.cfg"


@pytest.mark.slow
@pytest.mark.parametrize("fleet", FLEETS)
def test_chaos_across_namespaces(fleet, tiny_model, tmp_path_factory, record_property):
    haproxy, folder = need("haproxy", "haproxy"), tmp_path_factory.mktemp("proxy")
    with Namespaces() as network, ExitStack() as stack:
        hosts = lambda count: [network.add_host() for _ in range(count)]  # noqa: E731
        replicas = start_replicas(stack, tiny_model, fleet, hosts)
        routers = []
        for host in (network.add_host(), network.add_host()):
            flags = ["--host", host.address, "--draft", "ngram"]
            routers.append(
                stack.enter_context(Router(tiny_model, replicas, *flags, prefix=host.prefix))
            )
        config = haproxy_config(folder, routers, replicas)
        proxy = stack.enter_context(
            subprocess.Popen([*network.add_host().prefix, haproxy, "-f", config])
        )
        stack.callback(proxy.kill)
        eventually((folder / "4").exists)

        def channel(name):
            options = [("grpc.default_authority", "tandem")]
            return stack.enter_context(grpc.insecure_channel(f"unix:{folder}/{name}", options))

        def workers():
            for index, replica in enumerate(replicas):
                replica.worker.admin_socket = f"{folder}/{len(routers) + index}"
                yield replica.worker

        public, *direct = (pb_grpc.InferenceServiceStub(channel(name)) for name in ("public", 0, 1))
        moves = check_chaos(tiny_model, replicas, [public], direct, workers, 20, 50)
        served = [stub.GetStatus(pb.GetStatusRequest()).completion_tokens for stub in direct]
    assert min(served) > 0
    for fault, count in moves.items():
        record_property(f"moved_by_{fault}", count)
