"""REPO:TAG against a hub of our own, and GGUF files through `tandem`."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from cli.hub_user import User, error, folder
from cli.mock_hub import NAME, MockHub
from harness.gguf_files import TinyGguf
from harness.protos import pb
from harness.server import BIN, Router, Worker, eventually, request

FIRST_RANGE = 256 << 10
SPLIT = [f"F32/tiny-F32-0000{part}-of-00002.gguf" for part in (1, 2)]
ASK = ["--device=cpu", "--threads=1", "--max-tokens=8", "--seed=1", "Hi"]


@pytest.fixture(scope="module")
def llama():
    return TinyGguf()


@pytest.fixture(scope="module")
def published(llama, tmp_path_factory):
    """A repository's folder, as people who quantise lay it out."""
    root = tmp_path_factory.mktemp("repository")
    (root / "F32").mkdir()
    llama.save(root / "F32/tiny-F32.gguf", split_max_tensors=20)
    for kind in (Type.F16, Type.BF16):
        # The header is longer than the first range.
        notes = {"general.description": "x" * FIRST_RANGE}
        TinyGguf(type_of=lambda _, kind=kind: kind).save(root / f"tiny.{kind.name}.gguf", notes)
    for other in ("mmproj-F16.gguf", "imatrix.gguf", "config.json", "README.md"):
        (root / other).write_text("{}")
    return root


@pytest.fixture
def hub(published):
    files = {str(path.relative_to(published)): path for path in published.rglob("*.*")}
    with MockHub({name: path.read_bytes() for name, path in files.items()}).running() as hub:
        yield hub


@pytest.fixture
def user(build, tmp_path, hub):
    return User(build, tmp_path / "my home", hub)


def blobs(user):
    return sorted(path.read_bytes() for path in user.blobs.glob("*"))


@pytest.mark.parametrize(
    ("tag", "names"),
    [
        ("F16", ["tiny.F16.gguf"]),
        ("bf16", ["tiny.BF16.gguf"]),
        ("tiny.F16.gguf", ["tiny.F16.gguf"]),
        ("F32", SPLIT),
    ],
)
def test_a_tag_fetches_its_own_files_and_only_once(user, hub, tag, names):
    file = folder(user.pull(name=f"{NAME}:{tag}"))
    assert file == user.blobs.parent / "snapshots" / hub.commit / names[0]
    assert blobs(user) == sorted(hub.files[name] for name in names)
    hub.requests.clear()
    for files in ("all", "text"):
        assert folder(user.locate(f"{NAME}:{tag}", files)) == file
    assert hub.requests == []


def test_the_choices_are_listed(user, hub):
    assert f"name one as {NAME}:TAG, with one of BF16, F16, F32" in error(user.pull())
    assert "no GGUF file for Q4_0; it has BF16, F16, F32" in error(user.pull(name=f"{NAME}:Q4_0"))
    hub.files |= {"tiny-UD-F16.gguf": b"", "../escaped-Q8_0.gguf": hub.files["tiny.F16.gguf"]}
    assert "colon: tiny-UD-F16.gguf, tiny.F16.gguf" in error(user.pull(name=f"{NAME}:F16"))
    assert "no GGUF file for Q8_0" in error(user.pull(name=f"{NAME}:Q8_0"))
    assert hub.downloads() == []


@pytest.mark.parametrize("command", ["pull", "serve"])
@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, '"mamba"'),
        ({"tokenizer.ggml.pre": "falcon"}, {}, '"falcon"'),
        ({}, {"output.weight": (np.zeros((301, 110), np.uint8), Type.Q3_K)}, "Q3_K"),
    ],
)
def test_a_file_is_judged_by_its_headers(user, hub, llama, tmp_path, command, keys, tensors, cause):
    llama.save(tmp_path / "tiny-F32.gguf", keys, tensors, split_max_tensors=20)
    hub.files |= {name: (tmp_path / name.removeprefix("F32/")).read_bytes() for name in SPLIT}
    refusal = error(getattr(user, command)(name=f"{NAME}:F32"))
    assert cause in refusal and "weights are not downloaded" in refusal
    assert hub.sent_bytes == 2 * FIRST_RANGE and blobs(user) == []


def test_a_hub_that_ignores_ranges(user, hub):
    hub.honours_ranges = False
    assert folder(user.pull(name=f"{NAME}:F16")).read_bytes() == hub.files["tiny.F16.gguf"]


def test_a_file_that_huggingface_hub_cached_is_used(user, hub):
    snapshot = folder(user.python_download("allow_patterns=['*.F16.gguf']"))
    hub.requests.clear()
    assert folder(user.locate(f"{NAME}:F16")) == snapshot / "tiny.F16.gguf"
    assert hub.requests == []
    assert "lacks tiny.BF16.gguf" in error(user.locate(f"{NAME}:BF16", HF_HUB_OFFLINE="1"))


def test_a_plan_needs_only_the_headers(user, published):
    plans = [
        user.run(BIN / "tandem-worker", "--model", model, "--plan", "--plan-gib=1", "--device=cpu")
        for model in (f"{NAME}:F32", published / SPLIT[0])
    ]
    assert "LlamaForCausalLM" in plans[0].stdout and plans[0].stdout == plans[1].stdout
    assert blobs(user) == []


def test_a_router_needs_only_the_headers_and_knows_its_file(user, published):
    with (
        Worker(published / "tiny.F16.gguf") as other,
        Worker(published / SPLIT[0]) as right,
        Router(f"{NAME}:F32", [other, right], env=user.env) as router,
    ):
        expected = [pb.REPLICA_STATE_REFUSED, pb.REPLICA_STATE_READY]
        eventually(lambda: [replica.state for replica in router.status().replicas] == expected)
        assert len(router.generate(request("a", 3, stopping={"ignore_eos": True})).tokens) == 3
    assert blobs(user) == []


def test_a_hub_name_a_file_and_a_draft_give_one_answer(user, published):
    def generate(model, *flags):
        result = user.run(user.tandem, "generate", "--model", model, *flags, *ASK)
        assert result.returncode == 0, result.stderr
        return result.stdout

    expected = generate(published / SPLIT[0])
    assert expected.strip()
    assert generate(f"{NAME}:F32") == generate(f"{NAME}:F32", "--draft", f"{NAME}:F16") == expected
