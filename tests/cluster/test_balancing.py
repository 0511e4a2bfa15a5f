"""Finding replicas, choosing among them, and refusing what there is no room for."""

import json
import shutil
import urllib.error
import urllib.request
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import pytest

from e2e.scripted_worker import ScriptedWorker
from harness import quantize, tiny
from harness.network import seeing
from harness.protos import pb, worker_pb
from harness.server import Router, Worker, eventually, request, route


def test_a_chat_finds_its_prefix_through_any_router(tiny_model):
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(tiny_model, "--threads", 1)) for _ in range(3)]
        first = stack.enter_context(route(tiny_model, workers))
        prompts = [[chat] * 100 for chat in range(9)]
        for prompt in prompts:
            first.generate(request(prompt, 1))
        assert [worker.load().prefix_tokens for worker in workers] == [3 * 96] * 3
        late = stack.enter_context(route(tiny_model, workers[::-1]))
        late.generate_all([request([99], 1)] * 3)  # By now it has heard what they hold.
        for router in (first, late):
            for prompt in prompts[::-1]:
                assert router.generate(request(prompt + [1], 1)).usage.cached_tokens == 96


def test_replicas_are_followed_through_dns(tiny_model, tmp_path):
    hosts = tmp_path / "hosts"

    def publish(*numbers):
        with hosts.open("r+" if hosts.exists() else "w") as file:
            file.write("".join(f"127.0.0.{number} replicas.test\n" for number in numbers).ljust(99))

    def ready():
        return {r.address for r in router.status().replicas if r.state == pb.REPLICA_STATE_READY}

    publish(2)
    with Worker(tiny_model, "--host", "127.0.0.2") as first:
        port = first.address.split(":")[1]
        name = SimpleNamespace(address=f"dns:///replicas.test:{port}")
        (tmp_path / "host.conf").write_text("multi on\n")
        launch = {"prefix": ["env", f"RESOLV_HOST_CONF={tmp_path}/host.conf"]}
        launch["prefix"] += seeing({"/etc/hosts": hosts})
        with (
            Worker(tiny_model, "--host", "127.0.0.3", port=port) as second,
            Router(tiny_model, [name], **launch) as router,
        ):
            eventually(lambda: ready() == {first.address})
            publish(2, 3)
            eventually(lambda: ready() == {first.address, second.address})
            publish(3)
            eventually(lambda: [r.address for r in router.status().replicas] == [second.address])
            router.generate(request("a", 3))
            assert first.load().passes == 0 < second.load().passes


def retrain(folder):
    quantize.edit_tensors(folder, lambda tensors: [tensor.mul_(2) for tensor in tensors.values()])


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (retrain, "its weights have the hash"),
        (
            lambda folder: tiny.save_model(folder, num_hidden_layers=2),
            "num_hidden_layers is 2, not 3",
        ),
        (lambda folder: tiny.save_model(folder, vocab_size=400), "400 tokens"),
    ],
)
def test_a_replica_with_another_model_is_refused(change, reason, tiny_model, tiny_server, tmp_path):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    change(other)
    with Worker(other) as wrong, Router(tiny_model, [wrong, tiny_server.worker]) as router:
        states = [pb.REPLICA_STATE_REFUSED, pb.REPLICA_STATE_READY]
        eventually(lambda: [replica.state for replica in router.status().replicas] == states)
        assert reason in router.status().replicas[0].refusal
        router.generate_all([request("a", 2)] * 4)
        assert wrong.load().passes == 0


class Mute(ScriptedWorker):
    def Session(self, requests, context):
        return super().Session((message for message in requests if not message.orders), context)


@pytest.mark.parametrize("flag", ["--max-queue", "--max-requests"])
def test_overload_is_refused_at_once(flag, tiny_model):
    with Mute(tiny.VOCAB_SIZE) as worker, route(tiny_model, [worker], flag, 3) as router:
        calls = [router.stub.Generate.future(request("a")) for _ in range(4)]
        (refused,) = eventually(lambda: [call for call in calls if call.done()])
        assert refused.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and flag in refused.details()
        with pytest.raises(urllib.error.HTTPError) as error:
            urllib.request.urlopen(f"{router.url}/v1/completions", b'{"prompt": "a"}')
        assert (error.value.code, error.value.headers["Retry-After"]) == (429, "1")
        assert flag in json.load(error.value)["error"]["message"]
        assert router.status().queued_requests == 3


class Counting(ScriptedWorker):
    sessions = 0

    def Session(self, requests, context):
        self.sessions += 1
        return super().Session(requests, context)


@pytest.mark.parametrize("version", [0, worker_pb.PROTOCOL_VERSION_CURRENT + 1])
def test_a_worker_of_another_protocol_version_is_left_alone(version, tiny_model, tmp_path):
    why = f"it speaks protocol version {version}" if version else "it names no protocol version"
    log = tmp_path / "log"
    with (
        Counting(tiny.VOCAB_SIZE) as other,
        ScriptedWorker(tiny.VOCAB_SIZE) as ours,
        log.open("w") as stderr,
    ):
        other.info.protocol_version = version
        ours.script = list(b"new")
        with Router(tiny_model, [other, ours], stderr=stderr) as router:
            eventually(lambda: other.sessions >= 3 and router.model().ready_replicas)
            assert [router.generate(request("a", 3)).text for _ in range(4)] == ["new"] * 4
            refused = router.status().replicas[0]
            assert refused.state == pb.REPLICA_STATE_REFUSED
            assert why in refused.refusal and "of one release" in refused.refusal
            assert not other.opens and log.read_text().count(why) == 1

            other.info.protocol_version = worker_pb.PROTOCOL_VERSION_CURRENT
            eventually(lambda: router.model().ready_replicas == 2)


@pytest.mark.parametrize("field", ["weights_hash", "settings"])
def test_a_worker_that_does_not_name_its_model_is_refused(field, tiny_model):
    class Nameless(ScriptedWorker):
        def Session(self, requests, context):
            self.info.ClearField(field)
            return super().Session(requests, context)

    with Nameless(tiny.VOCAB_SIZE) as worker, Router(tiny_model, [worker]) as router:
        assert "does not name its model" in eventually(lambda: router.status().replicas[0].refusal)
