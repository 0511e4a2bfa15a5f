"""A group on two hosts, which are network namespaces joined by a bridge."""

import json
import subprocess
import sys

import pytest

from harness.network import Namespaces
from harness.server import TIMEOUT, Router, Worker

POST = """
import sys, urllib.request as web
post = web.Request(sys.argv[1], sys.argv[2].encode(), {"Content-Type": "application/json"})
sys.stdout.buffer.write(web.build_opener(web.ProxyHandler({})).open(post).read())
"""


@pytest.fixture
def hosts():
    with Namespaces() as network:
        yield [network.add_host(), network.add_host()]


def complete(model, worker, host=()):
    body = {"prompt": "Far apart. " * 50, "max_tokens": 20, "seed": 1, "logprobs": 3}
    with Router(model, [worker], prefix=host) as router:
        post = [sys.executable, "-c", POST, f"{router.url}/v1/completions"]
        body = json.dumps({"model": str(model), **body})
        reply = json.loads(subprocess.check_output([*host, *post, body], timeout=TIMEOUT))
    assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) > 1
    return reply["choices"], reply["system_fingerprint"]


def test_a_group_spans_hosts_and_ends_when_they_are_cut_apart(model, hosts):
    flags = ["--dtype", "float32", "--rank-timeout-seconds", 1]
    with Worker(model, *flags, ranks=4) as worker:
        on_one_host = complete(model, worker)
    spread = {
        "leader": f"{hosts[0].address}:0",
        "launch": lambda rank: {"prefix": hosts[rank % 2].prefix},
    }
    with Worker(model, *flags, ranks=4, **spread) as worker:
        assert complete(model, worker, hosts[0].prefix) == on_one_host
        hosts[1].cut_off()
        assert [rank.process.wait(TIMEOUT) for rank in worker.ranks] == [1] * 4
        worker.kill()
