"""`tandem pull` and LocateModel, against a hub of our own."""

import fcntl
import itertools
import json
import os
import pty
import random
import shutil
import socket
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack
from pathlib import Path

import pytest

from cli.hub_user import User, contents, error, folder
from cli.mock_hub import CONFIG, NAME, MockHub, blob_hash
from harness.protos import ROOT
from harness.server import eventually

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
TEXT = {
    "config.json": json.dumps(CONFIG).encode(),
    "tokenizer.json": b'{"model": {}}',
    "tokenizer_config.json": b"{}",
    "chat_template.jinja": b"{{ messages }}",
}
NEEDED = {**TEXT, WEIGHTS: random.Random(0).randbytes(300_000)}
UNNEEDED = {"README.md": b"#", "pytorch_model.bin": b"pickle", "onnx/model.safetensors": b"other"}
WEIGHTS_HASH = blob_hash(WEIGHTS, NEEDED[WEIGHTS])


@pytest.fixture
def hub():
    with MockHub(NEEDED | UNNEEDED).running() as hub:
        yield hub


@pytest.fixture
def user(build, tmp_path, hub):
    return User(build, tmp_path / "my home", hub)


def config(**changes):
    return json.dumps(CONFIG | changes).encode()


def ranges(hub):
    return [request.range for request in hub.requests if request.path.endswith(WEIGHTS)]


def shard(hub, names):
    del hub.files[WEIGHTS]
    hub.files[INDEX] = json.dumps({"weight_map": dict(enumerate(names))}).encode()


def test_pull_fetches_only_what_is_needed_and_only_once(user, hub):
    result = user.pull()
    assert contents(result) == NEEDED
    assert folder(result) == user.cache / "models--acme--tiny/snapshots" / hub.commit
    assert os.readlink(folder(result) / WEIGHTS) == f"../../blobs/{WEIGHTS_HASH}"
    assert folder(user.pull()) == folder(result)
    assert sorted(hub.downloads()) == sorted(NEEDED)


def test_pull_takes_a_tiktoken_vocabulary_only_in_place_of_tokenizer_json(user, hub):
    hub.files["tiktoken.model"] = b"IQ== 0"
    assert contents(user.pull()) == NEEDED
    del hub.files["tokenizer.json"]
    assert set(contents(user.pull())) ^ set(NEEDED) == {"tokenizer.json", "tiktoken.model"}
    assert folder(user.locate(HF_HUB_OFFLINE="1")).name == hub.commit


def test_pull_takes_tekken_json_with_or_without_tokenizer_json(user, hub):
    hub.files["tekken.json"] = b"{}"
    assert contents(user.pull()) == NEEDED | {"tekken.json": b"{}"}
    del hub.files["tokenizer.json"]
    assert set(contents(user.pull())) ^ set(NEEDED) == {"tokenizer.json", "tekken.json"}
    assert folder(user.locate(HF_HUB_OFFLINE="1")).name == hub.commit


@pytest.mark.parametrize(
    "name", ["encoding/encoding_dsv4.py", "additional_chat_templates/tool_use.jinja"]
)
def test_pull_takes_chat_formats_from_their_subfolders(user, hub, name):
    hub.files[name] = b"text"
    assert (folder(user.pull()) / name).read_bytes() == b"text"


def test_pull_of_a_new_commit_fetches_only_the_change(user, hub):
    old = folder(user.pull())
    hub.files["config.json"] = config(model_type="qwen3")
    hub.requests.clear()
    assert folder(user.pull()) == folder(user.locate()) != old
    assert hub.downloads() == ["config.json"]


def test_shards_are_those_that_the_index_names(user, hub):
    shards = {"a 1.safetensors": b"one", "b#2.safetensors": b"two"}
    copies = ["consolidated.safetensors", "consolidated-00001-of-00002.safetensors"]
    copies += ["consolidated.safetensors.index.json", "metal/model.bin", "original/config.json"]
    hub.files |= shards | dict.fromkeys([*copies, "original/model.safetensors"], b"all")
    shard(hub, [*shards, *shards])
    assert contents(user.pull()) == TEXT | shards | {INDEX: hub.files[INDEX]}
    (folder(user.locate()) / "b#2.safetensors").unlink()
    assert "lacks b#2.safetensors" in error(user.locate(HF_HUB_OFFLINE="1"))
    assert contents(user.locate())["b#2.safetensors"] == b"two"


def test_revisions(user, hub):
    hub.revisions = ["refs/pr/1"]
    assert 'no revision "main"' in error(user.pull())
    snapshot = folder(user.pull("--revision", "refs/pr/1"))
    assert folder(user.pull(TANDEM_REVISION=hub.commit)) == snapshot
    for revision in ["refs/pr/1", hub.commit]:
        assert folder(user.locate(revision=revision, HF_HUB_OFFLINE="1")) == snapshot
    assert "--revision" in error(user.pull("--revision", "../../x"))


@pytest.mark.parametrize(
    ("env", "cache"),
    [
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "~/h"}, "h/hub"),
        ({"HF_HOME": "~/h", "HF_HUB_CACHE": "relative"}, "relative"),
    ],
)
def test_cache_location(user, env, cache):
    assert folder(user.pull(**env)).parents[2] == user.home / cache


def test_huggingface_hub_reads_our_cache(user):
    snapshot = folder(user.pull())
    assert folder(user.python_download("", HF_HUB_OFFLINE="1")) == snapshot
    scan = "from huggingface_hub import *; c = scan_cache_dir(); print(c.size_on_disk, c.warnings)"
    assert user.run(sys.executable, "-c", scan).stdout == f"{sum(map(len, NEEDED.values()))} []\n"


def move_on(hub):
    """The model's owner pushes a new commit."""
    hub.keep_commit()
    hub.files |= {"config.json": config(model_type="qwen3"), WEIGHTS: b"new"}
    hub.requests.clear()


@pytest.mark.parametrize("files", ["all", "text"])
def test_a_whole_cache_of_huggingface_hub_is_used_as_it_is(user, hub, files):
    snapshot = folder(user.python_download(""))
    move_on(hub)
    assert folder(user.locate(files=files)) == snapshot
    assert hub.requests == []
    # Older releases of huggingface_hub keep no listing, so the hub is asked what is missing.
    shutil.rmtree(snapshot.parents[1] / "trees")
    assert folder(user.locate(files=files)) == snapshot
    assert hub.downloads() == []
    assert (snapshot.parents[1] / "refs/main").read_text() == snapshot.name
    assert folder(user.locate(HF_HUB_OFFLINE="1")) == snapshot


def test_a_partial_cache_is_completed_from_its_own_commit(user, hub):
    snapshot = folder(user.python_download(f"allow_patterns=['*.json', {WEIGHTS!r}]"))
    move_on(hub)
    assert folder(user.locate(HF_HUB_OFFLINE="1")) == snapshot
    history, hub.history = hub.history, {}
    assert "warning: using the cached files" in user.locate().stderr
    hub.history = history
    assert contents(user.locate()) == NEEDED
    assert hub.downloads() == ["chat_template.jinja"]


def test_a_worker_gets_the_weights_of_the_commit_that_its_router_cached(user, hub):
    user.locate(files="text")
    move_on(hub)
    history, hub.history = hub.history, {}
    assert "`tandem pull` gets the newest" in error(user.locate())
    hub.history = history
    assert contents(user.locate()) == NEEDED


def test_a_pull_without_weights_leaves_a_whole_model_in_use(user, hub):
    snapshot = folder(user.pull())
    move_on(hub)
    assert "stays in use" in user.pull("--text-only").stderr
    assert folder(user.locate(HF_HUB_OFFLINE="1")) == snapshot
    assert contents(user.pull())[WEIGHTS] == b"new"


def test_locate_downloads_what_is_missing_then_needs_no_network(user, hub):
    assert contents(user.locate(files="text", TANDEM_REVISION="other")) == TEXT
    assert contents(user.locate(TANDEM_TEXT_ONLY="1")) == NEEDED
    hub.requests.clear()
    assert contents(user.locate()) == NEEDED
    assert hub.requests == []


def test_locate_reports_a_failed_download(user):
    assert "neither a folder nor a model" in error(user.locate("acme/typo"))
    (user.home / "bin/tandem").unlink()
    assert "belongs beside locate_model" in error(user.locate())


@pytest.mark.parametrize("name", ["~/a model", "~/a model//", "a model/", "acme/tiny"])
def test_locate_takes_folders(user, hub, name):
    expected = user.home / name.removeprefix("~/")
    expected.mkdir(parents=True)
    assert user.locate(name).stdout == f"{expected}\n"
    assert "is a folder" in error(user.locate(name, revision="v2"))
    assert hub.requests == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("./missing", "No such file"),
        ("~/missing", "my home/missing"),
        ("a/b/c", "cannot open the model folder"),
        ("model.bin", "is a file"),
        ("missing.gguf", "cannot open the model file"),
        ("", "empty"),
    ],
)
def test_locate_refuses_what_is_no_model(user, hub, name, message):
    (user.home / "model.bin").touch()
    assert message in error(user.locate(name))
    assert hub.requests == []


def test_offline_mode(user, hub):
    assert "unset HF_HUB_OFFLINE" in error(user.pull(HF_HUB_OFFLINE="1"))
    assert "unset HF_HUB_OFFLINE" in error(user.locate(HF_HUB_OFFLINE="True"))
    assert hub.requests == []
    assert folder(user.pull(HF_HUB_OFFLINE="0")) == folder(user.pull(HF_HUB_OFFLINE="1"))


def test_unreachable_hub(user):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "check the network" in error(user.pull(HF_ENDPOINT=url))


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_broken_transfer_is_resumed(user, hub, honours_ranges):
    hub.cuts, hub.honours_ranges = [100_000, 50_000], honours_ranges
    assert contents(user.pull()) == NEEDED
    assert ranges(hub) == [
        None,
        "bytes=100000-",
        f"bytes={150_000 if honours_ranges else 100_000}-",
    ]


def test_a_later_run_resumes(user, hub):
    hub.cuts = [100_000, 0, 0, 0]
    assert "again to resume" in error(user.pull())
    error(user.locate(HF_HUB_OFFLINE="1"))
    hub.requests.clear()
    assert contents(user.pull()) == NEEDED
    assert ranges(hub) == ["bytes=100000-"]


@pytest.mark.parametrize("size", [1000, 300_000, 400_000])
def test_a_bad_partial_file_is_replaced(user, size):
    user.blobs.mkdir(parents=True)
    (user.blobs / f"{WEIGHTS_HASH}.incomplete").write_bytes(bytes(size))
    assert contents(user.pull()) == NEEDED


@pytest.mark.parametrize("name", ["config.json", WEIGHTS])
def test_a_damaged_file_is_not_kept(user, hub, name):
    hub.damaged = name
    assert f"{name} arrived damaged" in error(user.pull())
    assert list(user.blobs.glob(blob_hash(name, NEEDED[name]) + "*")) == []


def test_a_file_longer_than_listed_is_refused(user, hub):
    hub.claims[WEIGHTS] = {"size": 10}
    assert "more than the 10 bytes" in error(user.pull())


def test_pull_waits_for_the_lock_of_another_download(user, hub):
    path = user.cache / f".locks/models--acme--tiny/{WEIGHTS_HASH}.lock"
    path.parent.mkdir(parents=True)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        pull = subprocess.Popen([user.tandem, "pull", NAME], env=user.env, stderr=subprocess.PIPE)
        assert any(line.startswith(b"Waiting for another") for line in pull.stderr)
        (user.blobs / WEIGHTS_HASH).write_bytes(NEEDED[WEIGHTS])
    assert pull.wait(60) == 0
    assert WEIGHTS not in hub.downloads()


def test_a_gated_model_needs_a_token(user, hub):
    hub.token = "hf_right"
    assert "is gated" in error(user.pull())
    refusal = error(user.pull(HF_TOKEN="hf_wrong"))
    assert "check that your token" in refusal and "hf_wrong" not in refusal
    assert "no token has" in error(user.pull(HF_TOKEN="two\nlines"))
    (user.cache.parent / "token").write_text("hf_right\r\n")
    assert contents(user.pull()) == NEEDED


def test_the_token_goes_to_no_other_server(user, hub):
    hub.token = "hf_right"
    with MockHub(hub.files).running() as other:
        hub.weights_url = hub.pages_url = other.url
        other.cuts = [1000]
        assert contents(user.pull(HF_TOKEN="hf_right")) == NEEDED
    assert ranges(other) == [None, "bytes=1000-"]
    assert [request.authorization for request in other.requests] == [None] * 3


@pytest.mark.parametrize(
    ("missing", "message"),
    [(WEIGHTS, "only pickle files"), ("tokenizer.json", "has no tokenizer.json")],
)
def test_an_unusable_model_is_refused_before_its_weights(user, hub, missing, message):
    del hub.files[missing]
    assert message in error(user.pull())
    assert set(hub.downloads()) <= {"config.json"}


@pytest.mark.parametrize("command", ["pull", "serve", "worker"])
@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"config.json": config(architectures=["MambaForCausalLM"])}, "MambaForCausalLM"),
        ({"config.json": config(hidden_act="mish")}, 'hidden_act is "mish"'),
        ({"config.json": config(quantization_config={"quant_method": "aqlm"})}, '"aqlm"'),
        ({"hf_quant_config.json": b'{"quantization": {"quant_algo": "INT8_SQ"}}'}, '"INT8_SQ"'),
    ],
)
def test_an_unsupported_config_is_refused_before_the_first_shard(user, hub, command, files, cause):
    hub.files |= files | {"a.safetensors": b"one"}
    shard(hub, ["a.safetensors"])
    run = {"pull": user.pull, "serve": user.serve, "worker": user.locate}[command]
    for _ in range(2):
        refusal = error(run())
        assert cause in refusal and "weights are not downloaded" in refusal
    assert hub.sent_bytes == 0
    assert (folder(user.pull("--text-only")) / "config.json").exists()


DSPARK = {
    "block_size": 4,
    "mask_token_id": 1,
    "markov_rank": 4,
    "target_layer_ids": [0],
    "num_target_layers": 2,
}


@pytest.mark.parametrize(
    "settings",
    [
        CONFIG | DSPARK | {"architectures": ["Qwen3DSparkModel"]},
        CONFIG | DSPARK | {"architectures": ["DSparkDraftModel"]},
        {"speculators_model_type": "dspark", "transformer_layer_config": CONFIG},
    ],
)
def test_a_drafter_needs_no_tokenizer(user, hub, settings):
    files = {"config.json": json.dumps(settings).encode(), WEIGHTS: b"weights"}
    hub.files = files | {"config.py": b"import os"}
    assert contents(user.pull()) == contents(user.locate(HF_HUB_OFFLINE="1")) == files


def drafter_hub(hub, **changes):
    settings = config(architectures=["Qwen3DSparkModel"], **DSPARK | changes)
    hub.others = [MockHub({"config.json": settings, WEIGHTS: b"drafts"}, "acme/drafter")]
    return hub.others[0]


def test_serve_downloads_a_drafter_for_its_workers(install, hub):
    drafter = drafter_hub(hub)
    install.serve("--draft", drafter.name, model=NAME, HF_ENDPOINT=hub.url)
    [flags] = install.flags("worker")
    assert (Path(flags["--draft"]) / WEIGHTS).read_bytes() == b"drafts"
    assert sorted(hub.downloads()) == sorted(NEEDED)


def test_a_drafter_that_does_not_fit_is_refused_before_any_weights(user, hub):
    drafter = drafter_hub(hub, vocab_size=65)
    assert "vocab_size is 65; the target's is 64" in error(user.serve("--draft", drafter.name))
    assert hub.sent_bytes == drafter.sent_bytes == 0


def test_mtp_needs_no_other_download_and_is_judged_first(install, user, hub):
    assert "--draft: " in error(user.serve("--draft", "mtp"))
    assert hub.sent_bytes == 0
    hub.files["config.json"] = (ROOT / "tests/engine/configs/glm_mtp.json").read_bytes()
    hub.requests.clear()
    install.serve("--draft", "mtp", model=NAME, HF_ENDPOINT=hub.url)
    assert install.flags("worker")[0]["--draft"] == "mtp"
    assert sorted(hub.downloads()) == sorted(NEEDED)
    assert all(NAME in request.path for request in hub.requests)


def waits(hub, part):
    times = [request.time for request in hub.requests if part in request.path]
    return [later - earlier for earlier, later in itertools.pairwise(times)]


@pytest.mark.parametrize(
    ("part", "status", "headers", "least_wait"),
    [
        (WEIGHTS, 429, {"Retry-After": 4}, 4),
        ("config.json", 429, {"RateLimit": '"resolvers";r=0;t=2'}, 2),
        ("/revision/", 503, {}, 1),
        ("/tree/", 503, {}, 1),
        (WEIGHTS, 408, {}, 1),
    ],
)
def test_a_busy_hub_is_given_time(user, hub, part, status, headers, least_wait):
    hub.refusals[part] = [(status, headers)]
    result = user.pull()
    assert contents(result) == NEEDED
    assert f"HTTP {status}; trying again in {least_wait}s" in result.stderr
    assert waits(hub, part)[0] >= least_wait


def test_a_hub_that_stays_busy_is_given_up(user, hub):
    hub.refusals[WEIGHTS] = [(429, {"Retry-After": 0})] * 6 + [(429, {"Retry-After": 7200})]
    assert "answered HTTP 429 6 times" in error(user.pull())
    assert "asks for a wait of 2h" in error(user.pull())
    assert contents(user.pull()) == NEEDED


def test_shards_come_side_by_side(user, hub):
    shards = {f"{index}.safetensors": bytes([index]) * 1000 for index in range(8)}
    hub.files |= shards
    shard(hub, shards)
    all_under_way = threading.Barrier(len(shards), timeout=20)
    hub.midway = all_under_way.wait
    assert contents(user.pull()).items() >= shards.items()
    assert not all_under_way.broken


def start_held_pull(user, hub, stack):
    """Gives a pull that has a part of the weights, and an event that lets it have the rest."""
    go_on = threading.Event()
    stack.callback(go_on.set)
    hub.midway = go_on.wait
    pull = stack.enter_context(subprocess.Popen([user.tandem, "pull", NAME], env=user.env))
    stack.callback(pull.kill)
    eventually(lambda: [path.stat().st_size for path in partial_files(user)] == [150_000])
    hub.midway = None
    return pull, go_on


def partial_files(user):
    return list(user.blobs.glob(f"{WEIGHTS_HASH}*.incomplete"))


def test_two_pulls_need_no_working_lock(user, hub):
    with ExitStack() as stack:
        first, go_on = start_held_pull(user, hub, stack)
        shutil.rmtree(user.cache / ".locks")  # So the second takes a lock of its own.
        seen = []
        hub.midway = lambda: seen.extend(path.stat().st_ino for path in partial_files(user))
        assert contents(user.pull()) == NEEDED
        assert len(set(seen)) == 2
        blob = (user.blobs / WEIGHTS_HASH).stat()
        go_on.set()
        assert first.wait(60) == 0
    after = (user.blobs / WEIGHTS_HASH).stat()
    assert (after.st_ino, after.st_ctime_ns) == (blob.st_ino, blob.st_ctime_ns)
    assert partial_files(user) == []


def test_a_killed_pull_is_resumed_from_its_own_file(user, hub):
    with ExitStack() as stack:
        start_held_pull(user, hub, stack)
    inode = partial_files(user)[0].stat().st_ino
    assert contents(user.pull()) == NEEDED
    assert ranges(hub) == [None, "bytes=150000-"]
    assert (user.blobs / WEIGHTS_HASH).stat().st_ino == inode


def test_too_little_space(user, hub):
    hub.claims[WEIGHTS] = {"size": 10**18}
    assert "free some space" in error(user.pull())
    assert WEIGHTS not in hub.downloads()


def test_a_disk_that_fills_up(user):
    user.blobs.mkdir(parents=True)
    (user.blobs / f"{WEIGHTS_HASH}.incomplete").symlink_to("/dev/full")
    assert "No space left on device; free some space" in error(user.pull())


@pytest.mark.parametrize("field", ["shard", "absolute shard", "hash", "commit"])
def test_names_from_the_server_stay_in_the_cache(user, hub, field):
    if field == "hash":
        hub.claims[WEIGHTS] = {"oid": "../../../escaped".ljust(64, "0")}
    elif field == "commit":
        hub.claimed_commit = "../../../escaped".ljust(40, "0")
    else:
        name = f"{'../../../..' if field == 'shard' else user.home}/escaped.safetensors"
        hub.files[name] = b"x"
        shard(hub, [name])
    assert ("beside it" if "shard" in field else "malformed") in error(user.pull())
    assert list(user.home.rglob("escaped*")) == []


def test_certificates_are_checked(user, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "req -x509 -nodes -newkey rsa:2048 -subj /CN=hub -addext subjectAltName=IP:127.0.0.1"
    openssl = Path(sys.executable).with_name("openssl")
    made = user.run(openssl, *request.split(), "-keyout", key, "-out", certificate)
    assert made.returncode == 0, made.stderr
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with MockHub(NEEDED).running(tls) as hub:
        assert "set SSL_CERT_FILE" in error(user.pull(HF_ENDPOINT=hub.url))
        assert contents(user.pull(HF_ENDPOINT=hub.url + "/", SSL_CERT_FILE=certificate)) == NEEDED


def test_only_a_terminal_gets_a_progress_bar(user):
    assert "\r" not in user.pull("--text-only").stderr
    screen, terminal = pty.openpty()
    subprocess.run([user.tandem, "pull", NAME], env=user.env, stderr=terminal, check=True)
    os.write(terminal, b"end")
    shown = b""
    while not shown.endswith(b"end"):
        shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)
    assert b"[####################] 100% of 300.0 kB" in shown
