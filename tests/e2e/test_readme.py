"""The README's clients, run as it shows them, against `tandem serve`."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from harness.protos import ROOT
from harness.server import BIN, Program

BLOCKS = re.findall(r"```\w+\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)


def block(start, address=""):
    (found,) = [one for one in BLOCKS if one.startswith(start)]
    return found.replace("127.0.0.1:50051", address)


def run(*command, **options):
    return subprocess.check_output(command, text=True, timeout=300, **options)


@pytest.fixture(scope="module")
def address():
    model = block("build/bin/tandem serve").split()[2]
    with Program("tandem", "serve", model, "--port", 0, "--http-port", 0) as server:
        yield server.address
        children = server.children()
    assert len(children) == 2
    assert not any(Path(f"/proc/{pid}").exists() for pid in children)


def test_grpcurl(address):
    assert "Paris" in json.loads(run("bash", "-c", block("grpcurl", address)))["text"]
    assert "SERVING" in run("grpcurl", "-plaintext", address, "grpc.health.v1.Health/Check")


def test_python(address, tmp_path):
    (tmp_path / "proto").symlink_to(ROOT / "proto")
    run(sys.executable, *block("python -m grpc_tools").split()[1:], cwd=tmp_path)
    assert "Paris" in run(sys.executable, "-c", block("import grpc", address), cwd=tmp_path)


def test_the_command_line_clients(address):
    server = ["--server", address]
    chat = run(BIN / "tandem", "chat", *server, "--temperature", "0", input="Capital of France?\n")
    assert "Paris" in chat
    sizes = ["--streams", "3", "--requests", "4", "--prompt-tokens", "20", "--output-tokens", "5"]
    result = json.loads(run(BIN / "tandem", "bench", *server, *sizes, "--json"))
    assert (result["prompt_tokens"], result["output_tokens"]) == (80, 20)


def test_batch_and_verify(tmp_path):
    (tmp_path / "build").symlink_to(ROOT / "build")
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 8}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    assert "1 equal" in run("bash", "-ec", block("build/bin/tandem batch"), cwd=tmp_path)
