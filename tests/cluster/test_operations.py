"""Metrics, request ids and `tandem status`."""

import json
import re
import subprocess
import urllib.request

from harness.server import BIN, Router, Worker, eventually, request, route, serve

SAMPLE = re.compile(r'([a-z_:]+)(\{[a-z]+="[^"]*"\})? (\S+)')


def scrape(url):
    """Also checks that each sample follows its family's type."""
    samples, family = {}, None
    for line in urllib.request.urlopen(f"{url}/metrics").read().decode().splitlines():
        if line.startswith("# TYPE "):
            family = line.split()[2]
        elif not line.startswith("# HELP "):
            name, labels, value = SAMPLE.fullmatch(line).groups("")
            assert name.startswith(family) and name + labels not in samples
            samples[name + labels] = float(value)
    return samples


def test_metrics_and_status_add_up(tiny_model):
    flags = ["--admin-port", 0]
    with Worker(tiny_model, *flags) as worker, route(tiny_model, [worker], *flags) as router:
        letters = {"logit_bias": {97: 50}}
        message = request("a" * 40, 10, sampling=letters, speculate=True)
        usages = [router.generate(message).usage for _ in range(2)]
        router.refusal(request(""))
        # A request gives its memory back a moment after its reply.
        eventually(lambda: scrape(router.admin)["tandem_memory_held_bytes"] == 0)
        metrics = scrape(router.admin)
        assert metrics == scrape(router.url) | {
            key: metrics[key] for key in metrics if "cache_us" in key
        }
        expected = {
            'tandem_requests_total{code="OK"}': 2,
            'tandem_requests_total{code="INVALID_ARGUMENT"}': 1,
            "tandem_prompt_tokens_total": 80,
            "tandem_cached_tokens_total": 32,
            "tandem_completion_tokens_total": 20,
            "tandem_accepted_tokens_total": sum(usage.accepted_tokens for usage in usages),
            "tandem_migrations_total": 0,
            "tandem_memory_held_bytes": 0,
            "tandem_first_token_seconds_count": 2,
            'tandem_request_seconds_bucket{le="+Inf"}': 2,
            "vllm:num_requests_running": 0,
        }
        assert metrics.items() >= expected.items() and usages[0].accepted_tokens > 0
        assert metrics["tandem_between_tokens_seconds_count"] == 18

        long = request("b", 2000, stopping={"ignore_eos": True}, logprobs={"top": 20})
        streams = [router.stream(long) for _ in range(8)]
        for url in (router.admin, worker.admin):
            eventually(lambda url=url: scrape(url)["vllm:num_requests_running"] > 1)
            eventually(lambda url=url: 0 < scrape(url)["vllm:kv_cache_usage_perc"] < 1)
        for stream in streams:
            stream.cancel()

        status = [BIN / "tandem", "status", "--server", router.address]
        assert re.search(rf"{worker.address} +ready", subprocess.check_output(status, text=True))
        report = json.loads(subprocess.check_output([*status, "--json"]))
        assert report["replicas"][0]["fingerprint"] == router.model().fingerprints[0]
        worker.kill()
        eventually(lambda: subprocess.run(status, capture_output=True).returncode == 1)


def test_every_reply_names_its_request(tiny_server):
    def named(**headers):
        call = urllib.request.Request(f"{tiny_server.url}/v1/models", headers=headers)
        return urllib.request.urlopen(call).headers["X-Request-Id"]

    assert named(**{"X-Request-Id": "mine-1"}) == "mine-1"
    assert len({named(), named(), named(**{"X-Request-Id": "a b"}), "a b"}) == 4
    _, call = tiny_server.stub.Generate.with_call(request("a", 1), metadata=[("x-request-id", "g")])
    assert ("x-request-id", "g") in call.trailing_metadata()


def test_the_release_and_the_hub_commit_are_shown(real_model, tiny_server):
    version = subprocess.check_output([BIN / "tandem", "--version"], text=True).split()[1]
    assert (tiny_server.model().tandem_version, tiny_server.model().hub_commit) == (version, "")
    with serve(real_model) as router:
        model = router.model()
        (entry,) = json.load(urllib.request.urlopen(f"{router.url}/v1/models"))["data"]
        status = subprocess.check_output([BIN / "tandem", "status", "--server", router.address])
    assert model.hub_commit == entry["hub_commit"] == real_model.name
    assert (entry["tandem_version"], entry["fingerprints"]) == (version, list(model.fingerprints))
    assert f"Tandem {version}, hub commit {real_model.name}" in status.decode()


def test_a_requests_log_line_has_its_seed_and_fingerprint(tiny_model, tiny_server):
    flags = ["--log-format", "json"]
    with Router(tiny_model, [tiny_server.worker], *flags, stderr=subprocess.PIPE) as router:
        reply = router.generate(request("a", 2))
        logged = json.loads(next(line for line in router.process.stderr if "request_id" in line))
    assert (logged["seed"], logged["fingerprint"]) == (reply.seed, reply.fingerprint)
