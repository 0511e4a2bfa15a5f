"""Weights that change while a cluster serves: one answer has one version."""

import json
import os
import shutil

import pytest
from transformers import AutoModelForCausalLM

from cluster.live import (
    LONG,
    MESSAGE,
    READY,
    REFUSED,
    SHAPES,
    Code,
    await_updating,
    cluster,
    kill_the_busy_one,
    post,
    same,
)
from cluster.test_failover import held
from cluster.test_identity import await_states, configuring, editing, port_of
from cluster.versions import (
    UPDATE,
    ask,
    failure,
    load,
    start_update,
    unload,
    update,
)
from harness.protos import pb
from harness.server import TIMEOUT, eventually, ids
from harness.web import CHAT, COMPLETIONS, MESSAGES, RESPONSES, call, send


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_an_update_waits_for_streams_and_new_requests_wait_for_it(shape, tiny_model, root, fresh):
    with cluster(tiny_model, root, 2, **shape) as router:
        load(router, "a", root / "a")
        old = router.generate(ask("a"))
        rest = held(router, ask("a", LONG, allow_other_class=True))
        updating = start_update(router, root / "v1")
        await_updating(router)
        waiting = router.stub.Generate.future(ask("a"), timeout=TIMEOUT)
        assert failure(update, router, root / "v2")[0] == Code.ABORTED
        kill_the_busy_one(router)
        assert not updating.done() and not waiting.done()
        reply = rest()
        assert same(reply, fresh(ask("a", LONG))) and not reply.weight_version
        assert updating.result().hash
        new = waiting.result()
        assert same(new, fresh(ask("a"), "v1")) and not same(new, old)
        assert (new.weight_version, new.usage.cached_tokens) == ("v1", 0)

        resumed = {"resume_tokens": ids(old)[:3], "allow_other_class": True}
        assert "needs the fingerprint" in router.refusal(ask(**resumed))[1]
        code, _ = router.refusal(ask("a", fingerprint=old.fingerprint, **resumed))
        assert code == Code.FAILED_PRECONDITION


def test_an_update_may_end_streams_and_every_api_names_it(tiny_model, root, fresh):
    with cluster(tiny_model, root) as router:
        rest = held(router, ask("", LONG))
        body = {"model_path": str(root / "v1"), "abort_all_requests": True}
        done = call(router, UPDATE, body)
        assert done["success"] is True
        assert failure(rest) == (Code.UNAVAILABLE, "an update of the weights has ended the request")
        named = (fresh(ask(), "v1").fingerprint, done["weights_hash"])
        for path in (CHAT, MESSAGES, RESPONSES, COMPLETIONS):
            body = {RESPONSES: {"input": "a"}, COMPLETIONS: {"prompt": "a"}}.get(path)
            limit = "max_output_tokens" if path == RESPONSES else "max_tokens"
            reply = call(router, path, {**(body or {"messages": MESSAGE}), limit: 1})
            assert (reply["system_fingerprint"], reply["weight_version"]) == named


def test_all_choices_of_a_request_have_one_version(tiny_model, root, fresh):
    """With this queue the choices run one after another, so most begin during the update."""
    body = {"model": "a", "prompt": ["a", "b"], "n": 8, "max_tokens": 150, "seed": 1}
    body |= {"ignore_eos": True, "logprobs": 0}
    with cluster(tiny_model, root, 1, "--max-queue", 2) as router:
        load(router, "a", root / "a")
        with send(router, COMPLETIONS, body) as connection:
            eventually(lambda: router.status().completion_tokens)
            unload(router, "a")
            update(router, root / "v1")
            reply = json.load(connection.getresponse())
    assert reply["choices"] == call(fresh.router, COMPLETIONS, body)["choices"]


def test_a_stream_whose_weights_are_gone_fails_clearly(tiny_model, root):
    with cluster(tiny_model, root, 2) as router:
        update(router, root / "v1")
        router.workers[1].kill()
        rest = held(router, ask("", LONG))
        updating = start_update(router, root / "v2")
        await_updating(router)
        router.start_worker(port=port_of(router.workers[1]))
        eventually(lambda: router.model().weight_version == "v2")
        router.workers[0].kill()
        code, message = failure(rest)
        assert code == Code.UNAVAILABLE and "have been replaced; send it again" in message
        assert updating.result().hash and router.generate(ask()).weight_version == "v2"


def test_an_update_that_loses_every_worker_is_given_up(tiny_model, root, fresh):
    with cluster(tiny_model, root) as router:
        update(router, root / "v1")
        rest = held(router, ask("", LONG))
        updating = start_update(router, root / "v2")
        await_updating(router)
        router.worker.kill()
        code, message = failure(updating.result)
        assert code == Code.UNAVAILABLE and "the old weights stay" in message
        router.start_worker(port=port_of(router.worker))
        assert same(rest(), fresh(ask("", LONG), "v1"))
        assert router.generate(ask()).weight_version == "v1"


def test_an_update_outlives_the_router_that_began_it(tiny_model, root, fresh):
    with cluster(tiny_model, root) as first:
        second = first.start_router()
        rest = held(second, ask("", LONG))
        updating = start_update(first, root / "v1")
        await_updating(second)
        first.kill()
        assert failure(updating.result)[0] == Code.UNAVAILABLE
        assert same(rest(), fresh(ask("", LONG)))
        assert same(second.generate(ask()), fresh(ask(), "v1"))


NORM, UP = "model.norm.weight", "model.layers.1.mlp.up_proj.weight"
DAMAGE = {
    "half written": (lambda to: os.truncate(to / "model.safetensors", 200_000), "truncated"),
    "empty": (lambda to: os.truncate(to / "model.safetensors", 0), "model.safetensors"),
    "no weights": (lambda to: (to / "model.safetensors").unlink(), "model.safetensors"),
    "no config": (lambda to: (to / "config.json").unlink(), "config.json"),
    "a missing tensor": (editing(lambda tensors: tensors.pop(UP)), UP),
    "another shape": (editing(lambda tensors: tensors.update({UP: tensors[UP][:100]})), UP),
    "not a number": (editing(lambda tensors: tensors[NORM][3].fill_(float("nan"))), "NaN"),
    "another size": (configuring(num_hidden_layers=2), "num_hidden_layers is 2, not 3"),
    "another RoPE": (configuring(rope_parameters=..., rope_theta=5e5), "rope_theta is 500000"),
    "a scaled RoPE": (configuring(rope_scaling={"type": "linear", "factor": 2}), "rope_type"),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_bad_update_is_refused_and_the_old_weights_go_on(name, shared, root, fresh):
    damage, reason = DAMAGE[name]
    damage(folder := shutil.copytree(root / "v1", root / name))
    status, text = post(shared, UPDATE, {"model_path": str(folder)})
    reply = json.loads(text)
    assert status in (400, 404) and reply["success"] is False and reason in reply["message"], text
    answer = shared.generate(ask())
    assert same(answer, fresh(ask())) and not answer.weight_version


def test_a_config_that_is_only_spelt_otherwise_is_no_other_model(tiny_model, root, fresh):
    folder = shutil.copytree(root / "v1", root / "respelt")
    configuring(rope_parameters=..., rope_theta=10000, rope_scaling=None, head_dim=...)(folder)
    with cluster(tiny_model, root) as router:
        update(router, folder)
        assert same(router.generate(ask()), fresh(ask(), "v1"))


def test_a_released_model_takes_its_own_weights_as_transformers_saves_them(real_model, tmp_path):
    AutoModelForCausalLM.from_pretrained(real_model).save_pretrained(tmp_path / "saved")
    with cluster(real_model, tmp_path) as router:
        before = router.generate(ask(tokens=2))
        update(router, tmp_path / "saved")
        after = router.generate(ask(tokens=2))
    assert same(after, before) and after.weight_version == "saved"


def test_changes_reach_other_routers_and_outlive_restarts(tiny_model, root, fresh):
    with cluster(tiny_model, root, 2) as first:
        second, reader = first.start_router("--updates-dir", root), first.start_router()
        for step, (weights, adapter) in enumerate([("v1", "a"), ("v2", "b")] * 2):
            update((first, second)[step % 2], root / weights)
            load((second, first)[step % 2], "policy", root / adapter, replace=True)
            expected = fresh(ask(adapter), weights)
            assert all(
                same(one.generate(ask("policy")), expected) for one in (reader, first, second)
            )

        # Routers bring workers up to date, be they started with the first weights or the last.
        for worker in first.workers:
            worker.kill()
        for at, model in enumerate((tiny_model, root / "v2")):
            first.workers[at] = first.start_worker(model=model, port=port_of(first.workers[at]))
            await_states(reader, *[READY, (pb.REPLICA_STATE_UNREACHABLE, READY)[at]])
            assert same(reader.generate(ask("policy")), expected)

        # And workers do so for routers.
        for router in (first, second, reader):
            router.kill()
        reply = first.start_router().generate(ask("policy"))
        assert same(reply, expected) and reply.weight_version == "v2"


def test_changes_that_cross_between_routers_all_hold(tiny_model, root):
    with cluster(tiny_model, root, 2) as first:
        routers = [first, first.start_router("--updates-dir", root)]
        for step in range(10):
            calls = [
                router.stub.LoadAdapter.future(
                    pb.LoadAdapterRequest(name=f"{step}-{at}", path=str(root / "a"))
                )
                for at, router in enumerate(routers)
            ]
            assert all(one.result().hash for one in calls)
            assert [len(router.model().adapters) for router in routers] == [2 * step + 2] * 2


def test_a_replica_that_cannot_catch_up_is_not_used(tiny_model, root, fresh):
    folder = shutil.copytree(root / "v1", root / "overwritten")
    with cluster(tiny_model, root, 3) as router:
        update(router, folder)
        shutil.copy(root / "v2" / "model.safetensors", folder)
        for at, flags in ((1, ()), (2, ("--device", "cpu"))):
            router.workers[at].kill()
            router.start_worker(*flags, port=port_of(router.workers[at]))
        await_states(router, READY, REFUSED, REFUSED)
        eventually(lambda: "a folder of its own" in router.status().replicas[1].refusal)
        assert "no --updates-dir" in router.status().replicas[2].refusal
        assert all(same(one, fresh(ask(), "v1")) for one in router.generate_all([ask()] * 6))
        update(router, root / "v2")
        await_states(router, READY, READY, REFUSED)


def test_a_pause_that_keeps_requests_holds_them_on_every_router(tiny_model, root, fresh):
    with cluster(tiny_model, root) as router:
        other = router.start_router()
        running = other.stub.Generate.future(ask("", 2000), timeout=TIMEOUT)
        eventually(lambda: other.status().completion_tokens)
        assert post(router, "/pause?mode=keep&clear_cache=false") == (200, '{"status":"paused"}')
        assert call(other, "/is_paused") == {"is_paused": True}
        passes = router.worker.load().passes
        waiting = other.stub.Generate.future(ask(), timeout=TIMEOUT)
        eventually(lambda: other.status().queued_requests == 1)
        load(router, "a", root / "a")
        assert router.worker.load().passes == passes

        # The one that has begun ends on its own weights, and the other still waits.
        update(router, root / "v1")
        assert same(running.result(), fresh(ask("", 2000))) and not waiting.done()
        assert post(router, "/resume") == (200, '{"status":"resumed"}')
        assert same(waiting.result(), fresh(ask(), "v1"))


def test_the_other_pauses_end_requests_or_wait_for_them(shared, fresh):
    other = shared.start_router()
    rest = held(other, ask("", LONG))
    pausing = shared.stub.Pause.future(pb.PauseRequest(mode=pb.PAUSE_MODE_WAIT), timeout=TIMEOUT)
    eventually(lambda: other.model().paused)
    assert other.refusal(ask()) == (
        Code.UNAVAILABLE,
        "the server is paused until a call of /resume",
    )
    assert not pausing.done() and same(rest(), fresh(ask("", LONG)))
    pausing.result()
    shared.stub.Resume(pb.ResumeRequest())

    rest = held(other, ask("", LONG))
    assert post(shared, "/pause")[0] == 200
    assert failure(rest) == (Code.UNAVAILABLE, "an administrator has paused the server")
    assert post(shared, "/resume")[0] == 200
    assert same(other.generate(ask()), fresh(ask()))
