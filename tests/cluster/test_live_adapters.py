"""Adapters that are picked, loaded and unloaded while a cluster serves."""

import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster.live import (
    LONG,
    MESSAGE,
    SHAPES,
    Code,
    cluster,
    kill_the_busy_one,
    post,
    same,
)
from cluster.test_failover import held
from cluster.versions import (
    LOAD,
    UNLOAD,
    ask,
    failure,
    load,
    unload,
)
from harness.protos import pb_grpc
from harness.server import BIN, TIMEOUT, Program, bits, eventually, ids, route
from harness.web import CHAT, COMPLETIONS, MESSAGES, RESPONSES, call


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


def test_the_adapter_past_the_limit_is_refused(tiny_model, root):
    with cluster(tiny_model, root) as router:
        limit = router.model().max_adapters
        for name in range(limit):
            load(router, str(name), root / "a")
        assert f"{limit} adapters are loaded" in failure(load, router, "more", root / "a")[1]
        load(router, "0", root / "b", replace=True)
        unload(router, "1")
        load(router, "more", root / "a")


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
