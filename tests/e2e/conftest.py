"""Running servers. harness/server.py has their methods, and ways to start others."""

import pytest

from cli.install import Install
from e2e.scripted_worker import ScriptedWorker
from e2e.transcript import TEMPLATE, Transcript
from harness import tiny
from harness.server import route, serve


@pytest.fixture(scope="session")
def server(real_model):
    """The real model at default settings, named "smollm"."""
    with serve(real_model, router_flags=["--served-model-name", "smollm"]) as router:
        yield router


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Llama's folder. Ids below 256 are bytes, and tiny.END ends a completion."""
    return tiny.save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    with serve(tiny_model) as router:
        yield router


@pytest.fixture
def scripted(tiny_model):
    """A router for the tiny model, whose `worker` emits its `script`."""
    with ScriptedWorker(tiny.VOCAB_SIZE) as worker, route(tiny_model, [worker]) as router:
        yield router


@pytest.fixture(scope="module")
def transcript(tiny_model, tmp_path_factory):
    """A scripted router whose prompts show all that a chat has."""
    template = tmp_path_factory.mktemp("transcript") / "template.jinja"
    template.write_text(TEMPLATE)
    with (
        ScriptedWorker(tiny.VOCAB_SIZE) as worker,
        route(tiny_model, [worker], "--chat-template", template) as router,
    ):
        yield Transcript(router)


@pytest.fixture
def install(build, tmp_path):
    with Install(build, tmp_path) as install:
        yield install


@pytest.fixture(scope="module")
def shared_server(build, tmp_path_factory):
    with Install(build, tmp_path_factory.mktemp("server")) as install:
        install.serve()
        yield install


@pytest.fixture
def served(shared_server):
    """An Install whose commands talk to a stand-in router that has had no request."""
    shared_server.log.write_text("")
    return shared_server
