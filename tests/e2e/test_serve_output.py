"""What `tandem serve` says as it starts: ports, progress, the ready block, and JSON logs."""

import json
import os
import re
import signal
import socket
import subprocess

import pytest

from cli.install import PATIENCE, read_until
from cli.mock_hub import NAME, MockHub
from cli.terminal import Terminal
from harness.network import free_port
from harness.server import BIN, Program, eventually
from harness.web import call

FLAGS = ["--port", "0", "--http-port", "0", "--threads", "1"]
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize("flag", ["--port", "--http-port", "--admin-port"])
def test_a_taken_port_is_found_before_anything_is_downloaded(install, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken, MockHub({}).running() as hub:
        port = str(taken.getsockname()[1])
        code, _, errors = install.run("serve", NAME, flag, port, HF_ENDPOINT=hub.url)
    assert (code, hub.requests, install.events("worker")) == (1, [], [])
    assert errors == (
        f"error: cannot listen on 127.0.0.1:{port}: Address already in use; "
        f"choose another port with {flag}\n"
    )


def test_vllms_port_is_explained(install):
    port = str(free_port())
    code, _, errors = install.run("serve", install.model, "--port", port, TANDEM_HTTP_PORT=port)
    assert code == 1 and "--http-port is what vLLM calls --port" in errors


def test_a_terminal_shows_how_far_the_model_has_loaded(install):
    command = [install.bin / "tandem", "serve", install.model]
    with Terminal(*command, env=install.env | {"STAND_IN_FAULT": "worker-hangs"}) as terminal:
        terminal.read_until("Loading  [########            ]  40%")
        terminal.type("\x03")
        assert terminal.wait() == 0


def test_a_terminal_ends_with_one_block(tiny_model):
    command = [BIN / "tandem", "serve", tiny_model, *FLAGS, "--served-model-name", "tiny", "-tp", 2]
    with Terminal(*command, env=NO_GPU) as terminal:
        before = terminal.read_until("Tandem is ready.\r\n")
        block = terminal.read_until("\r\n\r\n")
        rows = dict(line.split(maxsplit=1) for line in block.strip().splitlines())
        terminal.url = rows["HTTP"].split()[0]
        assert call(terminal, "/v1/models")["data"][0]["id"] == rows["Model"] == "tiny"
        answer = subprocess.check_output([*rows["Chat"].split(), "--max-tokens=2"], input=b"hi\n")
        terminal.type("\x03")
        assert answer and terminal.wait() == 0
    assert rows["Chat"].endswith(rows["gRPC"])
    assert re.fullmatch(r"CPU \(\w+ kernels, 1 thread\), for each of 2 workers", rows["Device"])
    assert rows["Access"] == "127.0.0.1 only, with no API key"
    assert "Starting [####################] 100%" in before
    assert "chose the CPU" in before
    assert not re.search("error|warning|cannot|driver|does not exist|listening on", before)


def test_a_workers_progress_rises_to_all_of_its_weights(tiny_model):
    flags = ["--model", tiny_model, "--port", 0, "--device", "cpu"]
    with Program("tandem-worker", *flags, wait=False) as worker:
        output = read_until(worker.process.stdout, "listening on ")
    percents = [int(percent) for percent in re.findall(r"^loaded (\d+)%$", output, re.M)]
    assert percents == sorted(set(percents)) and percents[-1] == 100


def test_a_json_log_has_nothing_but_json(tiny_model, tmp_path):
    def logged(start):
        lines = [json.loads(line) for line in log.read_text().split("\n")[:-1]]
        return [line for line in lines if line["message"].startswith(start)]

    log = tmp_path / "log"
    files = {file.name: file.read_bytes() for file in tiny_model.iterdir()}
    command = [BIN / "tandem", "serve", NAME, *FLAGS, "--log-format=json", "--trust-remote-code"]
    with MockHub(files).running() as hub, log.open("w") as file:
        env = NO_GPU | {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "TANDEM_ADMIN_PORT": "0"}
        server = subprocess.Popen(command, env=env, stdout=file, stderr=file)
        try:
            [listening] = eventually(lambda: logged("listening on "))
            with open(f"/proc/{server.pid}/task/{server.pid}/children") as children:
                worker, router = map(int, children.read().split())
            os.kill(worker, signal.SIGKILL)
            eventually(lambda: logged("a restarted tandem-worker is listening"))
            os.kill(router, signal.SIGKILL)
            assert server.wait(PATIENCE) == 1
        finally:
            server.kill()
    [ready] = logged("ready")
    assert listening["message"].endswith(ready["grpc"]) and ready["model"] == NAME
    assert ready["http"].startswith("http://") and ready["devices"][0].startswith("CPU")
    assert all(map(logged, ["--trust-remote-code", "Downloading", "Loading", "admin on"]))
    assert [line["level"] for line in logged("tandem-")] == ["warning", "error"]
