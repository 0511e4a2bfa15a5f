"""A group on two hosts, which are network namespaces joined by a virtual cable."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest

from harness.server import TIMEOUT, Router, Worker

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
POST = """
import sys, urllib.request as web
post = web.Request(sys.argv[1], sys.argv[2].encode(), {"Content-Type": "application/json"})
sys.stdout.buffer.write(web.build_opener(web.ProxyHandler({})).open(post).read())
"""


@pytest.fixture
def hosts():
    """For each host, the command that runs another there."""
    ip = shutil.which("ip", path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    if not ip:
        pytest.skip("`ip` is not installed, and conda-forge lacks it (apt-get install iproute2)")
    names = [f"tandem-test-{os.getpid()}-{host}" for host in range(2)]
    with ExitStack() as stack:
        for name in names:
            made = subprocess.run([ip, "netns", "add", name], capture_output=True, text=True)
            if "not permitted" in made.stderr or "Permission denied" in made.stderr:
                pytest.skip(f"no privilege to make network namespaces: {made.stderr.strip()}")
            made.check_returncode()
            stack.callback(subprocess.run, [ip, "netns", "delete", name], check=True)

        def configure(name, command):
            subprocess.run([ip, "-netns", name, *command.split()], check=True)

        configure(names[0], f"link add cable type veth peer name cable netns {names[1]}")
        for name, address in zip(names, ADDRESSES, strict=True):
            configure(name, f"address add {address}/24 dev cable")
            configure(name, "link set cable up")
            configure(name, "link set lo up")
        yield [[ip, "netns", "exec", name] for name in names]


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
    spread = {"leader": f"{ADDRESSES[0]}:0", "launch": lambda rank: {"prefix": hosts[rank % 2]}}
    with Worker(model, *flags, ranks=4, **spread) as worker:
        assert complete(model, worker, hosts[0]) == on_one_host
        ip = hosts[1][0]
        subprocess.run([*hosts[1], ip, "link", "set", "cable", "down"], check=True)
        assert [rank.process.wait(TIMEOUT) for rank in worker.ranks] == [1] * 4
        worker.kill()
