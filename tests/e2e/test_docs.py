"""The commands in docs/, run as they are shown but on loopback and on free ports."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import pytest
from transformers import AutoModelForCausalLM

from bench.chart import chart
from harness import dspark
from harness.certificates import Authority
from harness.network import free_port
from harness.protos import ROOT
from harness.server import route
from harness.templates import TEMPLATES

PAGES = {page.name: page.read_text() for page in sorted(ROOT.glob("docs/*.md"))}
BLOCKS = [block for page in PAGES.values() for block in re.findall(r"```sh\n(.*?)```", page, re.S)]
# Where these are run instead, or why they are not.
ELSEWHERE = {
    "cmake -S tests/embedding": "test_install.py",
    "deploy/install": "test_install.py and test_deployment.py",
    "deploy/train-adapter": "test_adapter_training.py",
    "deploy/train-drafter": "it takes an hour",
    "docker build": "it needs a Docker engine",
    "helm install": "test_chart.py",
    "kubectl": "it needs a cluster",
    "lm_eval": "tests/clients/run",
    "mkdir -p adapters": "test_adapter_training.py",
    "tests/gpu/pack": "it needs a GPU",
}
SERVERS = ("build/bin/tandem serve", "build/bin/tandem-router", "build/bin/tandem-worker")


class Reader:
    """Types commands in a scratch folder that has the files which the docs take for granted."""

    def __init__(self, folder, model):
        self.folder, self.port = folder, str(free_port())
        for name in ("build", "deploy", "tests"):
            (folder / name).symlink_to(ROOT / name)
        self.words = {"MODEL_FOLDER": model, "MODEL": model, "DRAFTER": folder.parent / "drafter"}
        self.words |= dict.fromkeys(["0.0.0.0", "10.0.0.1", "HOST", "localhost"], "127.0.0.1")
        self.words |= {port: free_port() for port in ("50061", "50062", "50070")}
        self.words |= {"50051": self.port, "python": sys.executable, "on-gpu": "on-cpu"}
        self.words["1,504,6403,314,253,1123"] = "1,50,64,31,25,11"
        self.env = {**os.environ, "TANDEM_HTTP_PORT": "0", "TANDEM_DEVICE": "cpu"}

    def spell(self, text):
        pattern = rf"\b({'|'.join(map(re.escape, self.words))})\b"
        return re.sub(pattern, lambda word: str(self.words[word[1]]), text)

    def run(self, text):
        command = ["bash", "-eo", "pipefail", "-c", self.spell(text)]
        env = {**self.env, "TANDEM_MAX_TOKENS": "4"}
        return subprocess.check_output(
            command, cwd=self.folder, env=env, input=b"Hi\n", timeout=600
        )

    @contextmanager
    def serving(self, lines):
        env = {**self.env, "TANDEM_PORT": self.port}
        with ExitStack() as stack:
            for line in lines:
                command = shlex.split(self.spell(line))
                last = subprocess.Popen(command, cwd=self.folder, env=env, stdout=subprocess.PIPE)
                stack.enter_context(last)
                stack.callback(last.send_signal, signal.SIGINT)
            assert any(line.startswith(b"listening on") for line in last.stdout)
            yield


@pytest.fixture(scope="module")
def home(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    target = AutoModelForCausalLM.from_pretrained(tiny_model).float()
    dspark.Dense(folder / "drafter", target, target_layer_ids=[0, 1])
    return folder


@pytest.fixture
def reader(home, tiny_model):
    folder = home / str(len(list(home.iterdir())))
    folder.mkdir()
    return Reader(folder, tiny_model)


def serve_and_ask(reader, block):
    lines = block.splitlines()
    for group in [[line] for line in lines] if " serve " in lines[0] else [lines]:
        with reader.serving(group):
            assert reader.run("build/bin/tandem generate --server HOST:50051 --seed 1").strip()


def serve_securely(reader, block):
    authority = Authority(reader.folder / "made")
    files = (authority.certificate, *authority.issue("tandem"))
    for name, file in zip(("authority.crt", "server.crt", "server.key"), files, strict=True):
        (reader.folder / name).symlink_to(file)
    (reader.folder / "keys").write_text("KEY\n")
    server, client = block.splitlines()
    with reader.serving([server]):
        assert reader.run(client).strip()


def call_a_server(reader, block, server, model):
    template = TEMPLATES / "hermes.jinja"
    with route(model, [server.worker], "--chat-template", template) as router:
        reader.words |= {"50051": router.address.split(":")[1], "8000": router.url.split(":")[2]}
        reply = json.loads(reader.run(block))
    if block.startswith("grpcurl"):
        assert re.fullmatch(r"\d{4}", reply["text"])
    else:
        assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "weather"


@pytest.mark.parametrize(
    "block",
    [block for block in BLOCKS if not block.startswith(tuple(ELSEWHERE))],
    ids=lambda block: block.split("\n")[0][:60],
)
def test_a_shell_block(block, reader, request):
    if block.startswith(("curl", "grpcurl")):
        call_a_server(reader, block, *map(request.getfixturevalue, ["server", "real_model"]))
    elif block.startswith("tests/bench/run"):
        # A benchmark takes minutes of an idle machine, so only its command line is checked.
        name, *words = block.split()[1:]
        usage = reader.run(f"PYTHONPATH=tests python -m bench.{name} --help").decode()
        assert all(
            word in usage for word in [name, *words] if word.startswith("--") or word == name
        )
    elif "--tls-cert" in block:
        serve_securely(reader, block)
    elif block.startswith(SERVERS) and not re.search("--plan|--capture", block):
        serve_and_ask(reader, block)
    elif block.startswith("openssl"):
        assert b"OK" in reader.run(f"{block}openssl verify -CAfile ca.crt tls.crt")
    else:
        assert reader.run(block).strip()


@pytest.mark.parametrize("page", ["http.md", "messages.md", "responses.md"])
def test_the_python_block(server, page):
    (block,) = re.findall(r"```python\n(.*?)```", PAGES[page], re.S)
    code = block.replace("http://127.0.0.1:8000", server.url)
    assert b"Paris" in subprocess.check_output([sys.executable, "-c", code], timeout=300)


def test_what_is_run_elsewhere_is_still_shown():
    assert all(any(block.startswith(start) for block in BLOCKS) for start in ELSEWHERE)


def test_the_chart_shows_the_table():
    assert (ROOT / "docs/images/peers.svg").read_text() == chart()


def test_links_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            assert not anchor or anchor in anchors(target), (page, file, anchor)
