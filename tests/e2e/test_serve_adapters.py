"""`tandem` with LoRA adapters: by folder or hub name, and in the place of a model."""

import json
import shutil
import subprocess

import pytest

from cli.hub_user import User, contents, error
from cli.mock_hub import MockHub
from harness import lora, oracle, tiny
from harness.server import BIN, Program
from harness.web import call

ADAPTER_FILES = {"adapter_config.json", "adapter_model.safetensors"}
FREE_PORTS = ["--port", 0, "--http-port", 0, "--device", "cpu", "--threads", 1]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), num_hidden_layers=1)


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("my adapter")
    lora.adapt(oracle.load_model(base)).save_pretrained(folder)
    (folder / "training_args.bin").write_bytes(b"pickle")
    return folder


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def with_config(files, **changes):
    config = json.loads(files["adapter_config.json"]) | changes
    return files | {"adapter_config.json": json.dumps(config).encode()}


@pytest.fixture
def hub(base, adapter):
    files = with_config(files_of(adapter), base_model_name_or_path="acme/base", revision="v1")
    with MockHub(files).running() as hub:
        hub.others.append(MockHub(files_of(base), "acme/base"))
        hub.others[0].revisions = ["v1"]
        yield hub


@pytest.fixture
def user(build, tmp_path, hub):
    return User(build, tmp_path / "home", hub)


def answer(server, **fields):
    body = {"prompt": [1, 2, 3], "max_tokens": 4, "temperature": 0, "logprobs": 0, **fields}
    return call(server, "/v1/completions", body)["choices"][0]["logprobs"]["token_logprobs"]


def model_names(server):
    return [model["id"] for model in call(server, "/v1/models")["data"]]


def test_every_way_to_name_an_adapter_gives_one_answer(base, adapter, user):
    as_json = json.dumps({"name": "json", "path": str(adapter), "base_model_name": "x"})
    modules = ["--lora-modules", f"local={adapter}", "hub=acme/tiny", "--lora-modules", as_json]
    vllm = ["--enable-lora", "--max-loras", 4, "--max-lora-rank", 64]
    with Program("tandem", "serve", base, *modules, *vllm, *FREE_PORTS, env=user.env) as server:
        assert sorted(model_names(server)) == sorted([str(base), "local", "hub", "json"])
        plain, adapted = answer(server), answer(server, model="local")
        assert plain != adapted
        assert answer(server, model="hub") == answer(server, model="json") == adapted

    for model, its_base in [(adapter, base), ("acme/tiny", "acme/base")]:
        with Program("tandem", "serve", model, *FREE_PORTS, env=user.env) as server:
            assert model_names(server) == [str(model), str(its_base)]
            assert answer(server) == answer(server, model=str(model)) == adapted
            assert answer(server, model=str(its_base)) == plain


def test_pull_takes_only_an_adapters_own_files(user, hub, base):
    assert set(contents(user.pull())) == ADAPTER_FILES
    hub.files |= files_of(base)  # A repository with the merged model too.
    assert set(contents(user.pull("--adapter"))) == ADAPTER_FILES
    assert "model.safetensors" in contents(user.locate())


def test_an_unsupported_adapter_is_refused_before_any_weights(user, hub):
    hub.files = with_config(hub.files, use_dora=True)
    assert "use_dora is true" in error(user.serve())
    assert hub.downloads() == ["adapter_config.json"]


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("nameless", "--lora-modules has nameless; write each adapter as NAME=PATH"),
        ('{"name": 1}', "write each adapter as NAME=PATH"),
        ("a=/missing/folder", "--lora-modules a: cannot open the model folder /missing/folder"),
    ],
)
def test_a_bad_module(base, user, module, message):
    assert message in error(user.serve("--lora-modules", module, name=base))


def test_an_adapter_whose_base_is_gone(adapter, tmp_path):
    folder = shutil.copytree(adapter, tmp_path / "adapter")
    tiny.edit_json(folder / "adapter_config.json", base_model_name_or_path="/trainer/models/base")
    command = [BIN / "tandem", "generate", "Hi", "--model", folder]
    message = error(subprocess.run(command, capture_output=True, text=True, timeout=60))
    assert 'base_model_name_or_path is "/trainer/models/base"' in message
    assert "give the base as MODEL" in message
