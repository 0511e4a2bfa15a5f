"""Routers and ranks use one model, which they know by all of its weights and settings."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack

import grpc
import pytest

from cli.mock_hub import NAME, MockHub
from cluster.test_failover import LONG, held, workers_of
from harness import quantize, tiny
from harness.protos import pb, pb_grpc
from harness.server import (
    BIN,
    Program,
    Router,
    Worker,
    bits,
    eventually,
    rank_flags,
    request,
    serve,
)

READY, REFUSED = pb.REPLICA_STATE_READY, pb.REPLICA_STATE_REFUSED
OTHER_WEIGHTS = "its weights have the hash"


def editing(edit):
    return lambda folder: quantize.edit_tensors(folder, edit)


def configuring(**changes):
    return lambda folder: tiny.edit_json(folder / "config.json", **changes)


def swap_two_layers(tensors):
    first, second = (f"model.layers.{layer}.mlp.up_proj.weight" for layer in (0, 1))
    tensors[first], tensors[second] = tensors[second], tensors[first]


tune = editing(lambda tensors: tensors["model.embed_tokens.weight"][97].neg_())
CHANGES = {
    "an embedding row": (tune, OTHER_WEIGHTS),
    "a norm's value": (editing(lambda t: t["model.norm.weight"][40].neg_()), OTHER_WEIGHTS),
    "two tensors' names": (editing(swap_two_layers), OTHER_WEIGHTS),
    "rope_theta": (
        configuring(rope_parameters={"rope_type": "default", "rope_theta": 5e5}),
        "rope_parameters.rope_theta is 500000, not 10000",
    ),
    "rms_norm_eps": (configuring(rms_norm_eps=0.01), "rms_norm_eps is 0.01, not 1e-06"),
}


def changed(model, folder, change):
    change(shutil.copytree(model, folder))
    return folder


def without_weights(model, folder):
    return shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors"))


def await_states(router, *states):
    eventually(lambda: tuple(replica.state for replica in router.status().replicas) == states)


def port_of(worker):
    return worker.address.rsplit(":", 1)[1]


@pytest.mark.parametrize("name", CHANGES)
def test_a_small_difference_is_refused_by_routers_and_ranks(
    name, tiny_model, tiny_server, tmp_path
):
    change, reason = CHANGES[name]
    other = changed(tiny_model, tmp_path / "other", change)
    with Worker(other) as wrong, Router(tiny_model, [wrong, tiny_server.worker]) as router:
        await_states(router, REFUSED, READY)
        assert reason in router.status().replicas[0].refusal

    flags = ["tandem-worker", "--device", "cpu", "--port", 0, "--model"]
    with Program(*flags, tiny_model, *rank_flags(0, 2, "127.0.0.1:0"), wait=False) as leader:
        command = [*flags, other, *rank_flags(1, 2, leader.await_line("leading on "))]
        follower = subprocess.run(
            [BIN / command[0], *map(str, command[1:])], capture_output=True, text=True, timeout=60
        )
        leader.kill()
    assert follower.returncode == 1 and "the model's hash is" in follower.stderr


def test_shards_rounding_and_idle_settings_make_no_other_model(tiny_model, tmp_path):
    sharded = tiny.save_model(tmp_path, shard_size="100KB")
    assert len(list(sharded.glob("*.safetensors"))) > 3
    configuring(transformers_version="9", use_cache=False, hidden_size=96.0)(sharded)
    with (
        Worker(sharded, "--quantize", "int8") as rounded,
        Worker(sharded, ranks=2) as group,
        Router(tiny_model, [rounded, group]) as router,
    ):
        await_states(router, READY, READY)
    # Nor another class, so such replicas can take over from each other.
    with (
        Worker(tiny_model) as usual,
        Worker(sharded) as other,
        Router(tiny_model, [usual, other]) as router,
    ):
        await_states(router, READY, READY)
        assert len(router.model().fingerprints) == 1


def test_a_router_without_weights_never_forgets_its_first_replica(tiny_model, tmp_path):
    text = without_weights(tiny_model, tmp_path / "text")
    tuned = changed(tiny_model, tmp_path / "tuned", tune)
    with ExitStack() as stack:
        first, second = (stack.enter_context(Worker(model)) for model in (tiny_model, tuned))
        second.pause()
        router = stack.enter_context(Router(text, [first, second], "--replica-wait-seconds", 3))
        eventually(lambda: router.model().ready_replicas)
        second.process.send_signal(signal.SIGCONT)
        await_states(router, READY, REFUSED)
        expected = router.generate(LONG)

        rest = held(router)
        first.kill()
        with pytest.raises(grpc.RpcError) as error:
            rest()
        assert error.value.code() == grpc.StatusCode.UNAVAILABLE
        assert second.load().passes == 0
        stack.enter_context(Worker(tiny_model, port=port_of(first)))
        await_states(router, READY, REFUSED)
        assert bits(router.generate(LONG)) == bits(expected)


def test_the_operator_can_name_other_weights(tiny_model, tiny_server, tmp_path):
    with Worker(changed(tiny_model, tmp_path / "tuned", tune)) as tuned:
        workers = [tuned, tiny_server.worker]
        with Router(tiny_model, workers) as router:
            await_states(router, REFUSED, READY)
            refusal = router.status().replicas[0].refusal
        assert "--weights-hash" in refusal
        (theirs,) = re.findall(r"have the hash (\w+)", refusal)
        with Router(tiny_model, workers, "--weights-hash", theirs) as router:
            await_states(router, READY, REFUSED)


def test_a_router_knows_a_hub_model_by_the_listing(tiny_model, tmp_path):
    files = {path.name: path.read_bytes() for path in tiny_model.iterdir()}
    tuned = changed(tiny_model, tmp_path / "tuned", tune)
    sharded = tiny.save_model(tmp_path / "sharded", shard_size="100KB")
    with ExitStack() as stack:
        hub = stack.enter_context(MockHub(files).running())
        workers = [stack.enter_context(Worker(model)) for model in (tuned, tiny_model, sharded)]
        workers[1].pause()
        env = {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url}
        router = stack.enter_context(Router(NAME, workers, env=env))
        await_states(router, REFUSED, pb.REPLICA_STATE_UNREACHABLE, REFUSED)
        assert "not those that the hub lists" in router.status().replicas[0].refusal
        assert quantize.FILE not in hub.downloads()
        # The listed files teach it the hash of the tensors, which other shards have too.
        workers[1].process.send_signal(signal.SIGCONT)
        await_states(router, REFUSED, READY, READY)


def test_a_draft_worker_cannot_change_its_model(tiny_model, tiny_server, tmp_path):
    tuned = changed(tiny_model, tmp_path / "tuned", tune)
    message = request("a", 8, sampling={"seed": 1}, speculate=True)
    with ExitStack() as stack:
        helper = stack.enter_context(Worker(tiny_model))
        flags = ["--draft-workers", helper.address]
        router = Router(tiny_model, [tiny_server.worker], *flags, stderr=subprocess.PIPE)
        stack.enter_context(router)
        eventually(lambda: router.generate(message) and helper.load().passes)
        helper.kill()
        other = stack.enter_context(Worker(tuned, port=port_of(helper)))
        assert OTHER_WEIGHTS in next(line for line in router.process.stderr if "refused" in line)
        router.generate(message)
        assert other.load().passes == 0


@pytest.mark.parametrize("name", ["an embedding row", "rms_norm_eps"])
def test_serve_starts_over_when_its_files_were_replaced(name, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    message = request("a", 20, sampling={"seed": 1}, logprobs={})
    flags = ["serve", folder, "--port", 0, "--http-port", 0, "--device", "cpu"]
    with Program("tandem", *flags, stderr=subprocess.PIPE) as server:
        stub = pb_grpc.InferenceServiceStub(server.channel)
        old, url = stub.Generate(message, timeout=60), server.url
        rest = held(server)
        CHANGES[name][0](folder)
        os.kill(workers_of(server)[0], signal.SIGKILL)
        assert any("to serve the new files" in line for line in server.process.stderr)
        assert (server.await_line("listening on "), server.url) == (server.address, url)
        with pytest.raises(grpc.RpcError):
            rest()
        with grpc.insecure_channel(server.address) as channel:
            stub = pb_grpc.InferenceServiceStub(channel)
            new = stub.Generate(message, timeout=60, wait_for_ready=True)
    with serve(folder) as fresh:
        assert bits(new) == bits(fresh.generate(message)) != bits(old)
    assert new.fingerprint != old.fingerprint
