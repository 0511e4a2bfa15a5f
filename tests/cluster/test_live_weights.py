"""Adapters and weights that change while a cluster serves: one answer has one version."""

import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import grpc
import pytest
from transformers import AutoModelForCausalLM

from cluster.test_failover import held
from cluster.test_identity import await_states, configuring, editing, port_of
from cluster.versions import (
    LOAD,
    UNLOAD,
    UPDATE,
    ask,
    failure,
    load,
    save_adapter,
    save_weights,
    start_update,
    unload,
    update,
)
from harness.protos import pb, pb_grpc, worker_grpc, worker_pb
from harness.server import BIN, TIMEOUT, Program, Worker, bits, eventually, ids, route, serve
from harness.web import CHAT, COMPLETIONS, MESSAGES, RESPONSES, call, send

Code = grpc.StatusCode
READY, REFUSED = pb.REPLICA_STATE_READY, pb.REPLICA_STATE_REFUSED
LONG = 1200  # Tokens of a stream that flow control holds up.
MESSAGE = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def root(tiny_model, tmp_path_factory):
    """The folder that updates may read, with the adapters a and b and the weights v1 and v2."""
    folder = tmp_path_factory.mktemp("updates")
    for name in ("a", "b"):
        save_adapter(tiny_model, folder / name)
    for name in ("v1", "v2"):
        save_weights(tiny_model, folder / name)
    return folder


@pytest.fixture(scope="module")
def fresh(tiny_model, root):
    """The answer of a server that was started with some weights, and with a and b."""
    with ExitStack() as stack:
        modules = ["--lora-modules", f"a={root / 'a'}", f"b={root / 'b'}"]
        models = {"": tiny_model, "v1": root / "v1", "v2": root / "v2"}
        routers = {
            name: stack.enter_context(serve(model, "--threads", 1, *modules))
            for name, model in models.items()
        }

        def answer(message, weights=""):
            return routers[weights].generate(message)

        answer.router = routers[""]
        yield answer


def same(reply, expected):
    return (bits(reply), reply.fingerprint) == (bits(expected), expected.fingerprint)


SHAPES = [{}, {"ranks": 2}, {"stages": 2}]


@contextmanager
def cluster(model, root, replicas=1, *router_flags, **shape):
    """A router that takes updates. `start_worker` starts one more, and `start_router` too."""
    with ExitStack() as stack:

        def start_worker(*flags, model=model, **options):
            flags = flags or ("--updates-dir", root)
            worker = Worker(model, "--threads", 1, *flags, **shape, **options)
            return stack.enter_context(worker)

        def start_router(*flags):
            return stack.enter_context(route(model, workers, *flags))

        workers = [start_worker() for _ in range(replicas)]
        router = start_router("--updates-dir", root, *router_flags)
        router.workers, router.start_worker = workers, start_worker
        router.start_router = start_router
        yield router


@pytest.fixture(scope="module")
def shared(tiny_model, root):
    """For tests that leave it as it was."""
    with cluster(tiny_model, root) as router:
        yield router


def post(router, path, body=None, headers=None):
    with send(router, path, body, headers, "POST") as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def await_updating(router):
    def is_updating():
        with send(router, "/metrics") as connection:
            return b"\ntandem_updating 1\n" in connection.getresponse().read()

    eventually(is_updating)


def kill_the_busy_one(router):
    (busy,) = [at for at, one in enumerate(router.status().replicas) if one.running_requests]
    router.workers[busy].kill()


def test_every_api_picks_an_adapter_by_its_name(fresh):
    router = fresh.router
    replies = {name: fresh(ask(name)) for name in ("", "a", "b")}
    assert len({bits(reply) for reply in replies.values()}) == 3
    base, *adapters = call(router, "/v1/models")["data"]
    assert [(one["id"], one["parent"]) for one in adapters] == [(n, base["id"]) for n in "ab"]
    for one in adapters:
        expected = f"{replies[''].fingerprint}-adapter_{one['adapter_hash'][:16]}"
        assert one["fingerprints"] == [replies[one["id"]].fingerprint] == [expected]
        assert call(router, f"/v1/models/{one['id']}") == one

    chat = ask("a", prompt=[("user", "Hi")])
    bodies = {
        CHAT: {"messages": MESSAGE, "max_tokens": 8},
        MESSAGES: {"messages": MESSAGE, "max_tokens": 8},
        RESPONSES: {"input": "Hi", "max_output_tokens": 8},
        COMPLETIONS: {"prompt": "<|start|>user\nHi<|end|><|start|>assistant\n", "max_tokens": 8},
    }
    for path, body in bodies.items():
        body |= {"seed": 1, "ignore_eos": True, "return_token_ids": True}
        reply = call(router, path, {**body, "model": "a"})
        assert (reply["model"], reply["system_fingerprint"]) == ("a", replies["a"].fingerprint)
        assert reply.get("choices", [reply])[0]["token_ids"] == ids(fresh(chat))
        refusal = call(router, path, {**body, "model": "c"}, 404)
        assert '"a", "b"' in refusal["error"]["message"]
    assert call(router, "/tokenize", {"model": "a", "prompt": "Hi"})["count"] == 2

    assert same(fresh(ask("a", fingerprint=replies["a"].fingerprint)), replies["a"])
    code, message = router.refusal(ask("a", fingerprint=replies["b"].fingerprint))
    assert code == Code.FAILED_PRECONDITION and "another adapter" in message


def test_a_default_adapter_serves_requests_without_a_model(tiny_model, fresh):
    with route(tiny_model, [fresh.router.worker], "--default-adapter", "b") as router:
        assert same(router.generate(ask()), fresh(ask("b")))
        assert same(router.generate(ask(router.model().name)), fresh(ask()))
        assert call(router, "/v1/models")["data"][0]["id"] == "b"
        assert call(router, COMPLETIONS, {"prompt": "a", "max_tokens": 1})["model"] == "b"


def test_prefixes_are_shared_only_within_an_adapter_and_a_salt(fresh):
    scopes = [(name, salt) for name in ("", "a", "b") for salt in ("", "x", "y")]
    for cached in (0, 64):
        for name, salt in scopes:
            reply = fresh(ask(name, prompt="p" * 70, cache_salt=salt))
            assert reply.usage.cached_tokens == cached


def test_a_request_goes_to_the_replica_that_has_its_adapters_prefix(tiny_model, root):
    with cluster(tiny_model, root, 3) as router:
        load(router, "a", root / "a")
        messages = [ask(name, 1, "p" * 70, cache_salt=salt) for name in ("", "a") for salt in "xy"]
        for cached in (0, 64):
            assert [router.generate(one).usage.cached_tokens for one in messages] == [cached] * 4


def test_a_batch_with_adapters_is_resumed_and_verified(fresh, tmp_path):
    def run(*words):
        command = [BIN / "tandem", *words, "--server", fresh.router.address]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    requests, records = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    for name in ("a", "b", ""):
        body = {"model": name, "prompt": "Hi", "max_tokens": 4}
        with requests.open("a") as file:
            print(
                json.dumps({"custom_id": f"_{name}", "url": COMPLETIONS, "body": body}), file=file
            )
        run("batch", requests, "--output", records)
    assert run("verify", records).startswith("3 equal, 0 different, 0 of another class")


@pytest.mark.parametrize(
    ("module", "reason"),
    [("a", "NAME=PATH"), ("a=/no/such/folder", "--lora-modules a: "), ("b=.", "names b twice")],
)
def test_a_worker_does_not_start_with_bad_lora_modules(module, reason, tiny_model, root):
    flags = ["--model", tiny_model, "--port", "0", "--lora-modules", f"b={root / 'b'}", module]
    worker = subprocess.run(
        [BIN / "tandem-worker", *flags], capture_output=True, text=True, timeout=TIMEOUT
    )
    assert worker.returncode == 1 and reason in worker.stderr


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_stream_keeps_its_adapter_through_a_reload_an_unload_and_a_failover(
    shape, tiny_model, root, fresh
):
    with cluster(tiny_model, root, 2, **shape) as router:
        folder = shutil.copytree(root / "a", root / f"deleted-{SHAPES.index(shape)}")
        load(router, "policy", folder)
        rest = held(router, ask("policy", LONG))
        assert "is taken" in failure(load, router, "policy", root / "b")[1]
        load(router, "policy", root / "b", replace=True)
        assert same(router.generate(ask("policy")), fresh(ask("b")))
        unload(router, "policy")
        shutil.rmtree(folder)
        assert router.refusal(ask("policy"))[0] == Code.NOT_FOUND
        kill_the_busy_one(router)
        reply = rest()
    assert reply.usage.migrations == 1 and same(reply, fresh(ask("a", LONG)))


def test_an_adapter_of_the_start_can_be_replaced_and_unloaded(tiny_model, root, fresh):
    flags = ["--updates-dir", root, "--port", 0, "--http-port", 0, "--threads", 1]
    with Program("tandem", "serve", tiny_model, "--lora-modules", f"a={root / 'a'}", *flags) as one:
        one.stub = pb_grpc.InferenceServiceStub(one.channel)
        assert same(one.stub.Generate(ask("a")), fresh(ask("a")))
        load(one, "a", root / "b", replace=True)
        assert same(one.stub.Generate(ask("a")), fresh(ask("b")))
        unload(one, "a")
        assert failure(one.stub.Generate, ask("a"))[0] == Code.NOT_FOUND


def test_the_routes_of_adapters(shared, root, fresh):
    body = {"lora_name": "x", "lora_path": os.path.relpath(root / "a")}
    assert post(shared, LOAD, body) == (200, "loaded the adapter x\n")
    assert same(shared.generate(ask("x")), fresh(ask("a")))
    refusals = [
        (LOAD, body, 400, "load_inplace"),
        (LOAD, {"lora_name": "y"}, 400, "lora_path"),
        (LOAD, {**body, "lora_name": ""}, 400, "lora_name is empty"),
        (LOAD, {**body, "lora_name": "a\nb"}, 400, "lora_name has a control character"),
        (LOAD, {**body, "lora_name": shared.model().name}, 400, "the model's own"),
        (LOAD, {"lora_name": "y", "lora_path": str(root / "none")}, 404, "there is no folder"),
        (LOAD, {"lora_name": "y", "lora_path": str(root / "v1")}, 404, "adapter_config.json"),
        (UNLOAD, {"lora_name": "y"}, 404, "no adapter has that name"),
        (UNLOAD, b"{", 400, "JSON"),
        ("/pause?mode=halt", None, 400, "abort, wait or keep"),
    ]
    for path, bad, status, reason in refusals:
        code, text = post(shared, path, bad)
        assert code == status and reason in text, text
    call(shared, LOAD, status=405)

    half = shutil.copytree(root / "b", root / "half")
    os.truncate(half / "adapter_model.safetensors", 5000)
    assert post(shared, LOAD, {**body, "lora_path": str(half), "load_inplace": True})[0] == 400
    assert same(shared.generate(ask("x")), fresh(ask("a")))
    assert post(shared, UNLOAD, {"lora_name": "x"})[0] == 200
    assert not shared.model().adapters


def test_updates_are_off_unless_routers_and_workers_have_a_folder(tiny_model, root, fresh):
    for path in (LOAD, UNLOAD, UPDATE, "/pause", "/resume"):
        code, text = post(fresh.router, path, {"lora_name": "a"})
        assert code == 404 and "--updates-dir" in text
    assert failure(load, fresh.router, "x", root / "a")[0] == Code.FAILED_PRECONDITION
    with route(tiny_model, [fresh.router.worker], "--updates-dir", root) as router:
        assert "was started without --updates-dir" in failure(load, router, "x", root / "a")[1]


def test_no_path_or_link_leads_out_of_the_folder(tiny_model, root, tmp_path):
    inside = tmp_path / "in"
    outside = shutil.copytree(root / "a", tmp_path / "in-name-only")
    shutil.copytree(root / "a", inside / "plain")
    (inside / "latest").symlink_to("plain")
    (inside / "link").symlink_to(outside)
    (inside / "dangling").symlink_to(tmp_path / "none")
    for file in outside.iterdir():
        copy = shutil.copytree(outside, inside / file.name)
        (copy / file.name).unlink()
        (copy / file.name).symlink_to(file)
    paths = [outside, tmp_path / "none", inside / ".." / outside.name, inside / "link"]
    paths += [inside / "none" / ".." / "link"]
    paths += [inside / file.name for file in outside.iterdir()]

    # The second router cannot see the workers' folder, so it leaves links to them.
    unseen = tmp_path / "unseen"
    with cluster(tiny_model, inside) as router:
        blind = router.start_router("--updates-dir", unseen)
        calls = [(router, path) for path in (*paths, inside / "link" / ".." / outside.name)]
        calls += [(blind, str(path).replace(f"{inside}/", f"{unseen}/")) for path in paths]
        for caller, path in calls:
            assert failure(load, caller, "x", path)[0] == Code.PERMISSION_DENIED, path
            message = pb.UpdateWeightsRequest(path=str(path))
            assert failure(caller.stub.UpdateWeights, message)[0] == Code.PERMISSION_DENIED, path
        assert failure(load, router, "x", inside / "dangling")[0] == Code.NOT_FOUND
        assert load(router, "x", inside / "latest") == load(blind, "y", unseen / "latest")


def test_a_worker_keeps_to_its_folder_whatever_a_router_sends(shared, root, tmp_path):
    outside = shutil.copytree(root / "a", tmp_path / "a")
    paths = [str(outside), os.path.relpath(outside, root), "a/../..", str(tmp_path / "none")]
    versions = [{"id": at + 1, "path": path.encode()} for at, path in enumerate(paths)]
    wanted = worker_pb.SessionRequest(
        orders=[{"wanted": {"adapters": versions, "checks": versions}}]
    )
    answered = threading.Event()

    def orders():
        yield wanted
        answered.wait(TIMEOUT)

    session = worker_grpc.WorkerServiceStub(shared.worker.channel).Session(orders(), TIMEOUT)
    holdings = next(one.holdings for one in session if len(one.holdings.adapters) >= len(paths))
    answered.set()
    session.cancel()
    results = [*holdings.adapters, *holdings.weights]
    codes = [one.code for one in results if 0 < one.version.id <= len(paths)]
    assert codes == [Code.PERMISSION_DENIED.value[0]] * 2 * len(paths)


def test_the_adapter_past_the_limit_is_refused(tiny_model, root):
    with cluster(tiny_model, root) as router:
        limit = router.model().max_adapters
        for name in range(limit):
            load(router, str(name), root / "a")
        assert f"{limit} adapters are loaded" in failure(load, router, "more", root / "a")[1]
        load(router, "0", root / "b", replace=True)
        unload(router, "1")
        load(router, "more", root / "a")


def test_with_keys_only_an_administrator_may_update(tiny_model, root, shared, tmp_path):
    for name in ("user", "admin"):
        (tmp_path / name).write_text(f"{name}-key\n")
    flags = ["--model", tiny_model, "--workers", shared.worker.address, "--updates-dir", root]
    flags += ["--port", "0", "--http-port", "0"]
    users, admins = (
        ["--api-keys-file", tmp_path / "user"],
        ["--admin-keys-file", tmp_path / "admin"],
    )
    refused = subprocess.run(
        [BIN / "tandem-router", *flags, *users], capture_output=True, text=True, timeout=TIMEOUT
    )
    assert refused.returncode == 1 and "--admin-keys-file" in refused.stderr

    for keys, stranger in ((users + admins, 401), (admins, 403)):
        with Program("tandem-router", *flags, *keys) as router:
            admin, user = ({"Authorization": f"Bearer {who}-key"} for who in ("admin", "user"))
            eventually(lambda admin=admin: post(router, "/resume", None, admin)[0] == 200)
            for path in (LOAD, UNLOAD, UPDATE, "/pause", "/resume"):
                assert (post(router, path)[0], post(router, path, None, user)[0]) == (stranger, 403)
            stub = pb_grpc.InferenceServiceStub(router.channel)
            as_user = [("authorization", "Bearer user-key")]
            code, _ = failure(stub.Pause, pb.PauseRequest(), metadata=as_user)
            assert code == Code.PERMISSION_DENIED
            assert stub.Post(pb.PostRequest(path="/pause"), metadata=as_user).status_code == 403
            for headers in (admin, user):
                call(router, COMPLETIONS, {"prompt": "a", "max_tokens": 1}, headers=headers)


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


def test_adapters_come_and_go_while_a_pipeline_is_full(tiny_model, root, fresh):
    expected, done = fresh(ask("", 100)), threading.Event()

    def keep_asking():
        while not done.is_set():
            assert same(router.generate(ask("", 100)), expected)

    with cluster(tiny_model, root, stages=2) as router, ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(keep_asking) for _ in range(6)]
        try:
            eventually(lambda: router.worker.load().running_sequences > 2)
            for name in "abab":
                load(router, "policy", root / name, replace=True)
                assert bits(router.generate(ask("policy"))) == bits(fresh(ask(name)))
        finally:
            done.set()
        for client in clients:
            client.result()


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
